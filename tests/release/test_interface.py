"""A program written against a release keeps working: the interface may gain things, and lose none."""

import copy

import pytest
from releases import FOLDER, breaks, describe_http, describe_interface, describe_outputs, pinned, routes_of


@pytest.mark.slow
def test_python_names_commands_and_variables_are_kept(release, tmp_path):
    assert breaks(pinned(release, "interface"), describe_interface(tmp_path)) == []


@pytest.mark.slow
def test_commands_print_the_same_fields(release, tmp_path):
    old, new = pinned(release, "outputs"), describe_outputs(release, tmp_path)
    for line, fields in new.items():  # A field that is null in this run may have any type.
        fields |= {path: types for path, types in old.get(line, {}).items() if fields.get(path) == []}
    assert breaks(old, new) == []


@pytest.mark.slow
def test_http_routes_are_kept(release, tmp_path):
    old, new = pinned(release, "openapi"), describe_http(tmp_path)
    assert breaks(routes_of(old), routes_of(new)) == []
    # A client that is generated from the document names its types after these.
    assert (
        breaks(*({kind: list(named) for kind, named in each["components"].items()} for each in (old, new)))
        == []
    )


GONE = object()


def edited(document, path, value):
    document = node = copy.deepcopy(document)
    *parents, last = path.split()
    for key in parents:
        node = node[key]
    if value is GONE:
        del node[last]
    else:
        node[last] = value(node[last]) if callable(value) else value
    return document


@pytest.mark.parametrize(
    ("path", "value", "is_compatible"),
    [
        ("python retune", {"demands": ["kernel"]}, True),
        ("python tune keywords", lambda old: ["quietly", *old], True),
        ("python tune demands", ["kernel"], True),
        ("commands tune --quietly", {"takes": "nothing"}, True),
        ("variables", lambda old: [*old, "VERITUNE_QUIETLY"], True),
        ("python warmup", GONE, False),
        ("python kernels.matmul", GONE, False),
        ("python tune keywords", lambda old: old[:-1], False),
        ("python tune positions", {"workloads": 0, "kernel": 1}, False),
        ("python tune defaults seed", "1", False),
        ("python tune demands", lambda old: [*old, "dtype"], False),
        ("python Result members winner", GONE, False),
        ("python InputError bases", ["Exception"], False),
        ("commands prune", GONE, False),
        ("commands tune --trials", GONE, False),
        ("commands tune --retune takes", "one", False),
        ("commands tune --seconds accepts", ["0", "1"], False),
        ("commands tune --retune default", 0, False),
        ("commands tune demands", ["--dtype"], False),
        ("variables", lambda old: old[1:], False),
    ],
)
def test_additions_pass_and_other_changes_fail(path, value, is_compatible):
    old = pinned(FOLDER / "f9cdc81", "interface")
    assert (breaks(old, edited(old, path, value)) == []) == is_compatible


@pytest.mark.parametrize(
    ("path", "value", "is_compatible"),
    [
        ("paths /v2/new", {}, True),
        ("components schemas Order properties priority", {"type": "integer"}, True),
        ("components schemas Order description", "Other words.", True),
        ("components schemas Order required", ["kernel"], True),
        ("components schemas Order properties kernel maxLength", GONE, True),
        ("components schemas Job required", lambda old: [*old, "attempts"], True),
        ("paths /v1/jobs post", GONE, False),
        ("paths /v1/jobs get parameters", lambda old: old[1:], False),
        (
            "paths /v1/jobs get parameters",
            lambda old: [*old, {"name": "a", "in": "query", "required": True}],
            False,
        ),
        ("paths /v1/jobs get security", [{"token": []}], False),
        ("components schemas Order properties seed", GONE, False),
        ("components schemas Order properties kernel maxLength", 10, False),
        ("components schemas Order required", lambda old: [*old, "dtype"], False),
        ("components schemas Job required", ["id"], False),
        ("components schemas Job properties attempts type", "string", False),
        ("components schemas Job properties status enum", ["queued"], False),
    ],
)
def test_additions_to_routes_pass_and_other_changes_fail(path, value, is_compatible):
    old = pinned(FOLDER / "f9cdc81", "openapi")
    assert (breaks(routes_of(old), routes_of(edited(old, path, value))) == []) == is_compatible
