"""Compiling side by side, with Triton's real compiler and a driver that only names its target."""

import pytest
from compiling import run_compiling

pytestmark = pytest.mark.triton

PROGRAM = """
    import json, threading, torch, triton, triton.language as tl, veritune as vt
    from serving import winner

    built, finished = [], set()
    triton.knobs.compilation.listener = lambda cache_hit, **_: cache_hit or built.append(
        threading.current_thread() is threading.main_thread()
    )

    @triton.jit
    def fill(x, n, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), n)

    @vt.tunable(
        space={"BLOCK": [16]}, shape=lambda x: {"n": len(x)}, buckets="pow2",
        inputs=lambda n, dtype, device: (torch.zeros(n),),
    )
    def two_launches(x, *, config):
        fill.warmup(x, len(x), config["BLOCK"], grid=(1,))
        fill.warmup(x, 1, 2 * config["BLOCK"], grid=(1,))
        finished.add(len(x))

    vt.Database().add([winner(two_launches, 32, torch.zeros(16))])
    count = vt.warmup(two_launches, device="cpu")
    vt.Database().add([winner(two_launches, 24, torch.zeros(4))])  # No power of two: it does not compile.
    vt.refresh()
    seen = {"count": count, "built here": built[:], "finished": sorted(finished)}
    vt.warmup(two_launches, device="cpu")
    print(json.dumps(seen))
"""


def test_a_warm_up_builds_each_binary_once_off_its_thread_and_finishes_every_call(tmp_path):
    seen, warnings = run_compiling(tmp_path, PROGRAM)
    assert seen == {"count": 1, "built here": [False] * 3, "finished": [9, 10, 12, 16]}
    assert "BLOCK=24 no longer compiles" in warnings
