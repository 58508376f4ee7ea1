import ast
import re

import pytest
from programs import ROOT

import veritune as vt

LAYERS = [
    "storage",
    *(
        f"tuner/{name}"
        for name in [
            "compilers",
            "declare",
            "scope",
            "lookup",
            "checking",
            "timing",
            "search",
            "processes",
            "jobs",
            "autotune",
            "service/queue",
            "service/fleet",
            "service/page",
            "service/api",
            "cli",
        ]
    ),
]


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    later = tuple(
        f"veritune.{name.replace('/', '.')}." for name in [*LAYERS[LAYERS.index(layer) + 1 :], "kernels"]
    )
    barred = (*later, "torch", "triton") if layer in ("storage", "tuner/search") else later
    assert [name for name in imports(layer) if name.startswith(barred)] == []


def test_nothing_before_the_service_imports_it():
    before = LAYERS[: LAYERS.index("tuner/service/queue")]
    assert [name for layer in before for name in imports(layer) if ".tuner.service" in name] == []


def test_only_its_compiler_and_the_autotune_adapter_import_triton():
    importers = [layer for layer in LAYERS if any(name.startswith("triton") for name in imports(layer))]
    assert importers == ["tuner/compilers", "tuner/autotune"]


def test_built_in_kernels_use_the_public_interface_alone():
    assert [
        name for name in imports("kernels") if name.startswith(("veritune.tuner", "veritune.storage"))
    ] == []


def test_every_public_name_loads_and_has_a_docstring():
    # A dataclass with none gets its signature as one.
    docstrings = {name: getattr(vt, name).__doc__ or f"{name}(" for name in vt.__all__}
    assert [name for name, text in docstrings.items() if text.startswith(f"{name}(")] == []


def test_the_public_names_are_those_of_the_manual():
    listed = re.findall(r"`vt\.(\w+)`", (ROOT / "docs" / "python.md").read_text())
    assert sorted(listed) == sorted(vt.__all__)
