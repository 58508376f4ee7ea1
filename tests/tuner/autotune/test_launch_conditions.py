"""A repeated launch of an autotuned function notices an overlap, or a setting that has changed."""

import types

import pytest
import torch
import triton
import triton.language as tl
from serving import winner

import veritune as vt
from veritune.tuner.autotune.kernel import Launch, unpruned_kernel
from veritune.tuner.autotune.writes import may_write

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]
SETTINGS = types.SimpleNamespace(factor=2)


def product(x, y, out, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    target = out + at
    tl.store(target, (FACTOR * tl.dot(tl.load(x + at), tl.load(y + at))).to(x.dtype.element_ty))


def test_only_pointers_that_may_reach_a_write_count_as_written():
    def scatter(x, index, total, other):
        tl.atomic_add(total + tl.load(index), tl.load(x))
        product(other)

    assert may_write(product) == {"out"}
    assert may_write(scatter) == {"total", "other"}


def test_a_launch_under_other_conditions_runs_the_default(db, monkeypatch):
    configs = [triton.Config({"BLOCK": block}) for block in (1, 2)]
    scaled = triton.heuristics({"FACTOR": lambda _: SETTINGS.factor})(triton.jit(product))
    tuned = vt.autotune(configs, [])(scaled)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y, out, _ = (memory := torch.ones(4, 16, 16, device=device))
    grid = {"grid": Launch(None)}
    db.add([winner(unpruned_kernel(tuned), configs[1].all_kwargs(), x, y, out, kwargs=grid)])
    vt.refresh()

    def block(*tensors):
        tuned[(1,)](*tensors)
        return tuned.best_config.kwargs["BLOCK"]

    shifted = memory.view(64, 16)[24:40]
    calls = [(x, y, out), (x, x, out), (x, y, x), (x, y, shifted), (x, y, out)]
    assert [block(*call) for call in calls * 2] == [2, 2, 1, 1, 2] * 2
    for change in (
        lambda patch: patch.setattr(SETTINGS, "factor", 3),
        lambda patch: patch.setenv("TRITON_F32_DEFAULT", "ieee"),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert block(x, y, out) == 1
        assert block(x, y, out) == 2
