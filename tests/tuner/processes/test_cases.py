import contextlib
import gc
import weakref

import pytest
import torch

import veritune as vt
from veritune.tuner.processes import cases


@vt.tunable(space={"way": [0, 1]}, inputs=lambda N: (torch.randn(N),), shape=lambda x: {"N": len(x)})
def double(x, *, config):
    return 2 * x


@pytest.mark.parametrize(
    ("free", "is_reused", "is_kept"), [(10**9, True, True), (10**5, True, False), (10**4, False, False)]
)
def test_a_case_is_kept_for_as_long_as_memory_allows(monkeypatch, free, is_reused, is_kept):
    monkeypatch.setattr(cases, "free_memory", lambda device: free)
    spec = cases.WorkloadSpec({"N": 1000}, None, "float32", 0, "cold", 60.0)
    made = cases.Cases(double, spec, torch.device("cpu"), lambda voter=None: contextlib.nullcontext())
    gc.disable()  # Memory must be freed without it.
    try:
        (arena := made.fresh(2).arena).load(None)
        first = weakref.ref(arena)
        del arena
        assert (made.fresh(2).arena is first()) == is_reused
        made.at({"N": 900})
        assert (first() is not None) == is_kept
    finally:
        gc.enable()
