"""The compile pool, with Triton's real compiler and a driver that only names its target."""

import pytest
from compiling import run_compiling
from programs import write

pytestmark = pytest.mark.triton

PROGRAM = """
    import json, torch, triton, triton.language as tl, veritune as vt
    from veritune.tuner.checking.case import Case
    from veritune.tuner.budget import Budget
    from veritune.tuner.processes import forkserver
    from veritune.tuner.processes.child import Surroundings
    from veritune.tuner.processes.compile_pool import CompilePool, missing_binaries

    SCALE, WIDTH = tl.constexpr(3), tl.constexpr(16)

    @triton.jit
    def scaled(v):
        return v * SCALE

    @triton.jit(do_not_specialize=["n"])
    def first(x, y, n, OP: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, OP(scaled(tl.load(x + at, at < n))).to(DTYPE), at < n)

    @triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
    @triton.jit
    def second(y, n, EVEN: tl.constexpr, BLOCK: tl.constexpr = WIDTH):
        tl.store(y + tl.arange(0, BLOCK), 0, tl.arange(0, BLOCK) < n)

    @vt.tunable(space={"BLOCK": [64]})
    def two_launches(x, *, config):
        y = torch.empty_like(x)
        first[(config["GRID"],)](x, y, len(x), scaled, tl.float32, config["BLOCK"])
        second[(1,)](y.mul_(2), len(x))
        while y[0].item() != 7:  # A trace must not wait for a result that never comes.
            pass

    class Trained(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

        @staticmethod
        def backward(ctx, seed):
            second[(1,)](seed, len(seed), BLOCK=256)
            return seed

    trained = vt.tunable(space={"a": [0]}, name="trained")(lambda x, config: Trained.apply(x))
    training = Case(trained.declaration, {"x": torch.ones(100)})
    backward = [len(missing_binaries(training, {}, trained.code.compilers, each)) for each in ([], ["x"])]

    scaled.cache_key  # As after an earlier launch. It changes the key that Triton gives `first`.
    case = Case(two_launches.declaration, {"x": torch.ones(100)})
    pool = CompilePool(forkserver.current(), Surroundings(), 2)

    def orders(**config):
        return missing_binaries(case, config, two_launches.code.compilers)

    def build(order, timeout=60):
        return pool.submit(order, timeout, Budget())

    wanted, same = orders(BLOCK=64, GRID=1), orders(BLOCK=64, GRID=2)
    futures = [build(order) for order in wanted + same]
    built = [future.result() for future in futures]
    broken = build(orders(BLOCK=48, GRID=1)[0]).result()
    slow = build(orders(BLOCK=2**17, GRID=1)[0], timeout=0.3).result()
    print(json.dumps({
        "orders": len(wanted), "compiles": len(set(futures)), "built": [seconds > 0 for seconds in built],
        "left": len(orders(BLOCK=64, GRID=1)), "broken": [broken.status, broken.reason],
        "slow": [slow.status, slow.cause.name, slow.ends_child],
        "after": build(orders(BLOCK=128, GRID=1)[0]).result() > 0, "backward": backward,
    }))
"""


def test_a_scripts_binaries_are_found_without_launching_and_built_once_elsewhere(tmp_path):
    seen, _ = run_compiling(tmp_path, PROGRAM)

    status, reason = seen.pop("broken")
    assert status == "failed" and "power of 2" in reason and "\n" not in reason
    assert seen == {
        "orders": 2,
        "compiles": 2,
        "built": [True] * 4,
        "left": 0,
        "slow": ["timeout", "COMPILE_TIMEOUT", False],
        "after": True,
        "backward": [0, 1],
    }


KEYS = """
    import itertools, json, triton, triton.language as tl
    from veritune import kernels
    from veritune.tuner.processes import pickling
    from limits import LIMIT, clamped

    @triton.jit
    def shares_a_constant(x):
        tl.store(x, clamped(tl.load(x)) - LIMIT)

    @triton.jit
    def has_a_helper_as_default(x, F: tl.constexpr = shares_a_constant):
        F(x)

    def factory(STEP=tl.constexpr(2)):
        @triton.jit
        def step(v):
            return v * STEP

        @triton.jit
        def shares_a_variable(x):
            tl.store(x, step(tl.load(x)) + STEP)

        return [step, shares_a_variable]

    own = [clamped, shares_a_constant, has_a_helper_as_default, *factory()]
    [getattr(kernels, name) for name in kernels.__all__]
    modules = [module for name, module in sys.modules.items() if name.startswith("veritune.kernels.")]
    built_in = [v for module in modules for v in vars(module).values() if isinstance(v, triton.JITFunction)]
    jits, differing = {id(jit): jit for jit in [*own, *built_in]}.values(), []
    # A key depends on which helpers have one already: none of them, or those that come earlier in the list.
    for is_alone, jit in itertools.product([True, False], jits):
        for each in jits if is_alone or jit is own[0] else ():
            each.hash, each.used_global_vals = None, {}
        if jit.cache_key != pickling.unpack(pickling.pack(jit, jit_by_value=True)).cache_key:
            differing.append(jit.__name__)
    print(json.dumps([len(jits), differing]))
"""
LIMITS = """
    import triton, triton.language as tl
    LIMIT = tl.constexpr(7)

    @triton.jit
    def clamped(v):
        return tl.minimum(v, LIMIT)
"""


@pytest.mark.slow
def test_the_pools_copy_has_the_key_that_the_launch_looks_for(tmp_path):
    write(tmp_path / "limits.py", LIMITS)
    (count, differing), _ = run_compiling(tmp_path, KEYS)
    assert count > 50 and differing == []
