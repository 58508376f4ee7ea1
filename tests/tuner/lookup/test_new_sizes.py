"""A new size in a known bucket takes a short way, which gives the very answer of the long one."""

import random

import pytest
import torch
from serving import ran, scaling, winner

import veritune as vt
from veritune.storage.bounded import Bounded
from veritune.storage.records import Revocation
from veritune.tuner.lookup import plans
from veritune.tuner.lookup.dispatch import Dispatcher

pytestmark = pytest.mark.filterwarnings("ignore::veritune.MissWarning")
MEMORY, OTHER = torch.zeros(8192), torch.zeros(8192)
VIEWS = [
    lambda rows, cols: MEMORY[: rows * cols].view(rows, cols),
    lambda rows, cols: MEMORY[1 : 1 + rows * cols].view(rows, cols),
    lambda rows, cols: MEMORY[: rows * cols].view(cols, rows).T,
    lambda rows, cols: MEMORY.view(-1, 8)[:rows, :cols],
    lambda rows, cols: MEMORY[:cols].expand(rows, cols),
    lambda rows, cols: torch.zeros(rows, cols, requires_grad=True),
]


def random_kernel(chance, bundle):
    def step(x, out, k, flag=False, *, config):
        return config["BLOCK"]

    declared = {
        "buckets": chance.choice(["pow2", "min2", [5, 20], {"rows": "pow2", "k": "zero_nonzero"}]),
        "where": chance.choice([None, lambda c, s: c["BLOCK"] == 1 or s["rows"] % c["BLOCK"] != 1]),
        "default": chance.choice([None, {"BLOCK": 2}, lambda s: {"BLOCK": 1 + s["rows"] // 3 % 4}]),
        "fallback": chance.choice([(), (), "borrowed", "nearest"]),
        "outputs": chance.choice([(), "out"]),
    }
    shape = lambda x, k: {"rows": x.shape[0], "cols": x.shape[1], "k": k}  # noqa: E731
    return vt.tunable(space={"BLOCK": [1, 2, 3, 4]}, shape=shape, bundled=bundle, **declared)(step)


def random_call(chance):
    rows, cols = chance.randrange(34), chance.choice([1, 3, 4, 4, 4])
    view = chance.choice(VIEWS) if chance.random() < 0.3 else VIEWS[0]
    out = MEMORY[64:72] if chance.random() < 0.2 else OTHER[:rows]  # It overlaps the larger inputs.
    return view(rows, cols), out, chance.choice([3, 4, 4, 4, 4.0, True]), chance.random() < 0.1


def random_records(chance, kernel, count):
    for _ in range(count):
        call = random_call(chance)
        rows, spread = len(call[0]), chance.choice([0, 2, 9])
        bucket = chance.choice(
            [None, {"rows": (max(rows - spread, 0), rows + spread)}, {"rows": (rows, None)}]
        )
        scope = {"device": "other"} if chance.random() < 0.2 else {}
        entry = winner(kernel, chance.randint(1, 4), *call, bucket=bucket, **scope)
        yield entry
        if chance.random() < 0.3:
            config = {"BLOCK": chance.randint(2, 4)}
            yield Revocation(scope=entry.scope, config=config, shape=entry.shape, reason="wrong")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_the_short_way_agrees_with_the_long_one(db, tmp_path, monkeypatch, seed):
    chance, shipped = random.Random(seed), vt.Database(tmp_path / "shipped.db")
    monkeypatch.setenv("VERITUNE_RECORD_MISSES", "0")
    kernel = random_kernel(chance, tmp_path / "bundle.json")
    db.add(random_records(chance, kernel, 12))
    shipped.add(random_records(chance, kernel, 4))
    shipped.export(tmp_path / "bundle.json")
    vt.refresh()
    for _ in range(300):
        call = random_call(chance)
        query = kernel.query(vt.Call(*call))
        if (expected := next(kernel._dispatcher.planner.candidates(query), None)) is None:
            continue
        plan, *_ = kernel._dispatcher._first_plan(vt.Call(*call))
        assert (plan.query, plan.choice) == (query, expected.choice)
        assert kernel(*call) == expected.choice.config["BLOCK"]


@pytest.mark.parametrize("also_tuned", [[], [1]])
def test_neither_a_hit_nor_a_miss_is_planned_again(db, monkeypatch, also_tuned):
    kernel = scaling()
    db.add([winner(kernel, 3, torch.ones(rows, 4)) for rows in [64, *also_tuned]])
    assert [ran(kernel, torch.ones(rows, 4)) for rows in (64, 63, 128, 127)] == [3, 3, 1, 1]
    monkeypatch.delattr(plans, "choices")
    monkeypatch.delattr(Dispatcher, "query")
    assert [ran(kernel, torch.ones(rows, 4)) for rows in range(33, 129)] == [3] * 32 + [1] * 64


def test_a_size_that_needs_64_bit_offsets_is_not_served_by_its_neighbour(db):
    @vt.tunable(space={"BLOCK": [1, 2]}, shape=lambda x: {"n": x.numel()}, buckets="pow2")
    def flat(x, *, config):
        return config["BLOCK"]

    def huge(size):
        return torch.zeros(1).expand(size)

    db.add([winner(flat, 2, huge(2**31 - 9))])
    assert [flat(huge(2**31 - less)) for less in (9, 2, 1, 0)] == [2, 2, 2, 1]


def test_a_new_size_still_warns_of_an_unchecked_gradient_and_obeys_the_miss_policy(db, monkeypatch):
    kernel = scaling()
    db.add([winner(kernel, 3, torch.ones(64, 4))])
    kernel(torch.ones(64, 4)), kernel(torch.ones(128, 4))
    with pytest.warns(vt.GradientWarning):
        kernel(torch.ones(63, 4, requires_grad=True))
    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    with pytest.raises(vt.MissError, match="rows=127"):
        kernel(torch.ones(127, 4))


@pytest.mark.slow
def test_endless_buckets_do_not_fill_memory(db):
    kernel = scaling(buckets={"rows": "pow2"}, default=lambda shape: {"BLOCK": shape["rows"]})
    rules = kernel._dispatcher.planner._rules = Bounded(8)
    for cols in range(1, 12):
        for rows in range(33, 60):
            assert ran(kernel, torch.ones(rows, cols)) == rows
    assert len(rules) <= 8 and max(map(len, rules.values())) == 16
