import warnings
from types import SimpleNamespace

import pytest
import torch
from programs import python
from servers import free_port
from toys import contest, matrix, row_sum, rows_and_cols, tune

import veritune as vt
from veritune.storage.records import Entry
from veritune.tuner.scope.arguments import Layout

pytestmark = pytest.mark.filterwarnings("ignore::veritune.MissWarning")
X = torch.ones(16, 64)


def test_the_winner_is_launched_in_its_bucket_and_scope_alone():
    kernel = contest(row_sum)
    assert kernel.lookup(X).source == "default"
    tune(kernel)

    assert (kernel.lookup(x=torch.ones(9, 33)).source, kernel.lookup(X).config) == ("exact", {"way": "fast"})
    others = [
        torch.ones(8, 64),
        X.double(),
        torch.ones(64, 16).T,
        torch.ones(16, 128)[:, ::2],
        torch.ones(1025)[1:].view(16, 64),
    ]
    assert {kernel.lookup(x).source for x in others} == {"default"}
    assert contest(row_sum, version=2).lookup(X).source == "default"
    assert vt.Database().best("kernel", {"rows": 10, "cols": 50}, torch.float32).config == {"way": "fast"}


@pytest.mark.slow
def test_the_interpreter_is_a_device_of_its_own(monkeypatch):
    tune(kernel := contest(row_sum))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    vt.refresh()
    assert kernel.lookup(X).source == "default"


def test_flags_strings_and_none_are_in_the_scope_however_the_call_is_spelt():
    @vt.tunable(space={"a": [1, 2]}, shape=rows_and_cols, reference=lambda x: x + 0)
    def flagged(x, bias=None, mode="a", causal=False, eps=0.1, *, config):
        return x + 0

    tune(flagged, (X,))
    assert flagged.lookup(X, None, causal=False, eps=0.5).source == "exact"
    assert {
        flagged.lookup(X, **other).source for other in ({"bias": X}, {"mode": "b"}, {"causal": True})
    } == {"default"}


def test_one_winner_serves_every_value_of_an_unscoped_argument_but_a_tensor():
    @vt.tunable(
        space={"a": [1, 2]}, shape=rows_and_cols, reference=lambda x: x + 0, unscoped=["keep", "bias"]
    )
    def flagged(x, keep=False, bias=None, causal=False, *, config):
        return x + 0

    tune(flagged, (X, True))
    assert {flagged.lookup(X, keep).source for keep in (True, False, None, "yes")} == {"exact"}
    assert {flagged.lookup(X, **other).source for other in ({"bias": X}, {"causal": True})} == {"default"}


def test_a_config_that_declined_in_deterministic_mode_comes_back_after_it():
    @vt.tunable(space={"way": ["racy", "steady"]})
    def kernel(x, *, config):
        if config["way"] == "racy" and torch.are_deterministic_algorithms_enabled():
            raise vt.NotApplicable
        return config["way"]

    ways = []
    try:
        for mode in (False, True, False, True):
            torch._C._set_deterministic_algorithms(mode)  # The public function imports Inductor, slowly.
            ways.append(kernel(X))
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert ways == ["racy", "steady"] * 2


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (torch.ones(4, 1, 8), ""),
        (torch.ones(8, 1).T, ""),
        (torch.ones(0, 3).T, ""),
        (torch.ones(2, 3, 4, 5).permute(0, 3, 1, 2), "order=0,2,3,1"),
        (torch.ones(1, 3, 4, 5).permute(0, 3, 1, 2), "order=0,2,3,1"),
        (torch.ones(4, 8)[:, :5], "padded"),
        (torch.ones(4, 8)[:, 1::2], "strided unaligned"),
        (torch.ones(8).expand(4, 8), "broadcast=0"),
        (torch.ones(8).unfold(0, 4, 1), "overlapping"),
        (torch.empty(2**16, 2**15, device="meta"), "64-bit"),
    ],
)
def test_layouts(tensor, words):
    assert " ".join(Layout.of(tensor).words()) == words


def test_a_config_is_read_only_and_may_be_given():
    @vt.tunable(space={"a": [1]})
    def echo(x, *, config):
        with pytest.raises(TypeError):
            config["a"] = 0
        return config["a"]

    assert (echo(X), echo(X, config={"a": 7})) == (1, 7)


def test_declining_falls_back_to_the_default_then_to_the_first_that_applies():
    @vt.tunable(
        space={"n": [1, 2, 3, 4]},
        default=lambda shape: {"n": 9},
        where=lambda config, shape: config["n"] != 1,
    )
    def picky(x, most, *, config):
        if most < 0:
            raise ZeroDivisionError
        if config["n"] > most:
            raise vt.NotApplicable("too many")
        return config["n"]

    assert [picky(X, 9), picky(X, 5), picky.lookup(X, 5).config] == [9, 2, {"n": 2}]
    with pytest.raises(vt.NotApplicable, match=r"Every config declined picky.*too many"):
        picky(X, 1)
    with pytest.raises(ZeroDivisionError):
        picky(X, -1)


@pytest.mark.slow
def test_where_is_asked_again_for_each_shape_of_a_bucket():
    def even_only(x):
        return x[:, : x.shape[1] // 2 * 2].sum(-1)

    kernel = contest(even_only, where=lambda config, shape: config["way"] == "slow" or shape["cols"] % 2 == 0)
    assert tune(kernel).winner == kernel.lookup(torch.ones(16, 62)).config == {"way": "fast"}
    assert kernel.lookup(torch.ones(16, 63)).config == {"way": "slow"}


def test_a_space_may_depend_on_the_shape_and_the_device():
    @vt.tunable(
        space=lambda shape, device: {
            "n": [shape["x_0"] * device.sm_count // device.sm_count],
            "on": [device.arch],
        }
    )
    def fitted(x, *, config):
        return config["n"]

    assert fitted(X) == 16


@pytest.mark.slow
def test_nearest_is_opt_in_and_never_crosses_an_exact_size():
    tune(contest(row_sum, buckets={"rows": "pow2"}))
    near = contest(row_sum, buckets={"rows": "pow2"}, fallback=["nearest"])
    assert (near.lookup(torch.ones(99, 64)).source, near.lookup(torch.ones(99, 64)).config) == (
        "nearest",
        {"way": "fast"},
    )
    assert near.lookup(torch.ones(99, 63)).source == "default"


def test_borrowing_from_another_device_is_opt_in(db, tmp_path):
    record = tune(contest(row_sum), db=tmp_path / "elsewhere.db").entry.model_dump()
    record["scope"]["device"] = "Another CPU"
    db.add([Entry(**record)])
    assert contest(row_sum).lookup(X).source == "default"
    assert contest(row_sum, fallback="borrowed").lookup(X).source == "borrowed"


def test_lookups_and_misses_are_cached_until_a_refresh(db, tmp_path, monkeypatch):
    entry = tune(contest(row_sum), db=tmp_path / "elsewhere.db").entry
    kernel = contest(row_sum)
    assert kernel.lookup(X).source == "default"
    db.add([entry])
    assert kernel.lookup(X).source == kernel.lookup(torch.ones(15, 60)).source == "default"
    vt.refresh()
    assert kernel.lookup(X).source == "exact"
    vt.use(tmp_path / "empty.db")
    assert kernel.lookup(X).source == "default"


@pytest.mark.parametrize(("policy", "count"), [("warn", 1), ("default", 0)])
def test_a_miss_warns_once_or_never(monkeypatch, policy, count):
    monkeypatch.setenv("VERITUNE_ON_MISS", policy)
    kernel = contest(row_sum)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (1, 1, 50):
            kernel(torch.ones(rows, 4))
    assert [warning.category for warning in caught] == [vt.MissWarning] * count


def test_a_miss_can_be_an_error(monkeypatch):
    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    with pytest.raises(vt.MissError, match="kernel at rows=16 cols=64"):
        contest(row_sum)(X)


def test_a_database_that_is_down_gives_the_default_and_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("VERITUNE_DB", f"redis://127.0.0.1:{free_port()}")
    for rows in (4, 400):
        assert torch.equal(contest(row_sum, inputs=matrix)(torch.ones(rows, 2)), torch.full((rows,), 2.0))
    assert len(caplog.messages) == 1


@pytest.mark.slow
def test_serving_imports_no_further_than_lookup():
    done = python(
        "-c",
        "import sys, torch, veritune as vt\n"
        "vt.tunable(space={'a': [1]}, name='k')(lambda x, *, config: x)(torch.ones(1))\n"
        "print(*sorted({m.split('.')[2] for m in sys.modules if m.startswith('veritune.tuner.')}),"
        " *{'optuna', 'redis', 'triton', 'typer'} & set(sys.modules))",
    )
    assert done.stdout == "compilers declare failures lookup scope\n", done.stderr


def test_a_helper_that_is_defined_anew_ends_the_entry_at_the_next_refresh():
    helper = row_sum
    tune(kernel := contest(lambda x: helper(x)))
    assert kernel.lookup(X).source == "exact"
    helper = torch.neg
    vt.refresh()
    assert kernel.lookup(X).source == "default"


def test_tensors_inside_objects_and_functions_are_in_the_scope():
    @vt.tunable(space={"a": [1, 2]}, reference=lambda held, act: act(held.weight))
    def activated(held, act, *, config):
        return act(held.weight)

    tune(activated, (SimpleNamespace(weight=X), torch.relu))
    calls = [(X + 1, torch.relu), (X.half(), torch.relu), (X, torch.sin)]
    sources = [activated.lookup(SimpleNamespace(weight=x), act).source for x, act in calls]
    assert sources == ["exact", "default", "default"]


def test_a_kernel_works_as_a_method_and_under_vmap():
    class Layer:
        @vt.tunable(space={"a": [3]})
        def forward(self, x, *, config):
            return x * config["a"]

    assert torch.equal(torch.vmap(Layer().forward)(X), X * 3)
