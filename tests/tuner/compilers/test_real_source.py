"""JIT functions whose source is not that of their file: what children compile, and what fingerprints see."""

import pytest
import torch
import triton
from compiling import run_compiling
from programs import load, write
from serving import winner

import veritune as vt
from veritune.tuner.processes import pickling
from veritune.tuner.scope.fingerprint import Fingerprint

pytestmark = pytest.mark.triton

LIBRARY = """
    import triton, triton.language as tl
    STEP = tl.constexpr(1001)

    @triton.jit
    def remote():
        return 1002
"""

# Each kernel stores a number that says which source was compiled. The files say 1xxx, and the program 2xxx.
KERNELS = """
    import triton, triton.language as tl, library
    VALUE, OTHER = tl.constexpr(1003), tl.constexpr(1004)

    @triton.jit
    def rewritten(x):
        tl.store(x, 1005)

    @triton.jit
    def helper():
        return 1006

    @triton.jit
    def calls_helper(x):
        tl.store(x, helper())

    @triton.jit
    def calls_module(x):
        tl.store(x, library.remote())

    @triton.jit
    def reads_module(x):
        tl.store(x, library.STEP)

    @triton.jit
    def reads_global(x):
        tl.store(x, VALUE)

    @triton.jit
    def edited(x, DEPTH: tl.constexpr = 1):
        if DEPTH:
            edited(x, DEPTH - 1)
        else:
            tl.store(x, 2007)

    @triton.jit
    def hashed_before(x):
        tl.store(x, OTHER)

    @triton.jit
    def asks_target(x):
        tl.store(x, 2009 if tl.target_info.cuda_capability_geq(9, 0) else 1009)
"""

PROGRAM = """
    import inspect, json, linecache, pathlib, re, types, torch, triton, triton.language as tl
    from veritune.tuner import compilers
    from veritune.tuner.budget import Budget
    from veritune.tuner.compilers.protocol import Trace
    from veritune.tuner.processes import forkserver, pickling
    from veritune.tuner.processes.child import Surroundings
    from veritune.tuner.processes.compile_pool import CompilePool, PackedBinary
    import kernels as k, library

    for jit in (k.rewritten, k.helper, library.remote):
        jit._unsafe_update_src(jit.src.replace("100", "200"))
    library.STEP, k.VALUE = tl.constexpr(2001), tl.constexpr(2003)
    file = pathlib.Path(k.__file__)
    file.write_text("import triton\\n" + file.read_text().replace("2007", "1007"))

    def generated(source, **names):  # As triton_kernels.specialize makes them.
        def template():
            pass

        exec(source, made := {"tl": tl})
        function = types.FunctionType(template.__code__, {"__name__": "generated", "tl": tl, **names}, "made")
        function.__signature__ = inspect.signature(made["made"])
        jit = triton.JITFunction(function)
        jit._unsafe_update_src(source)
        return jit

    made = generated("def made(x, N: tl.constexpr = 2):\\n    tl.store(x, op() + N)\\n", op=k.helper)
    text = "@triton.jit\\ndef fileless(x):\\n    tl.store(x, 2010)\\n"
    linecache.cache["<cell>"] = 0, None, text.splitlines(True), "<cell>"
    exec(compile(text, "<cell>", "exec"))
    del linecache.cache["<cell>"]

    x, pool = torch.zeros(1, dtype=torch.int32), CompilePool(forkserver.current(), Surroundings(), 1)
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)

    def stored(jit):
        return int(re.search(r"constant (\\d{4}) ", jit.warmup(x, grid=(1,)).asm["ttir"])[1])

    def copy(value):
        return pickling.pack(value, jit_by_value=True)

    def build(jit):
        with compilers.KNOWN["triton"].trace(trace := Trace()):
            jit[(1,)](x)
        [binary] = trace.missing
        packed = PackedBinary("triton", binary.key, copy(binary.function), copy(binary.recipe))
        return pool.submit(packed, 200, Budget()).result(), binary.key

    jits = [k.reads_module, k.calls_module, k.reads_global, k.rewritten, k.calls_helper, k.edited]
    jits += [made, k.asks_target, fileless]
    for jit in jits:
        assert isinstance(seconds := build(jit)[0], float) and seconds > 0, (jit, seconds)
    seen = {"pool": [stored(jit) for jit in jits], "hits": all(hits)}
    seen["runner"] = [pickling.unpack(copy(jit)).cache_key == jit.cache_key for jit in jits]

    # Triton keeps a key once it has one. That key is not for the new value, and nothing may be put under it.
    k.hashed_before.cache_key
    k.OTHER = tl.constexpr(2004)
    seconds, key = build(k.hashed_before)
    seen["stale key"] = [seconds, triton.runtime.cache.get_cache_manager(key).get_group("hashed_before.json")]
    print(json.dumps(seen))
"""


@pytest.mark.slow
def test_children_compile_the_real_source_for_the_real_target_under_keys_of_their_own(tmp_path):
    write(tmp_path / "library.py", LIBRARY)
    write(tmp_path / "kernels.py", KERNELS)
    seen, errors = run_compiling(tmp_path, PROGRAM)
    assert errors.count("cannot be compiled in parallel") == 1
    assert seen == {
        "pool": [2001, 2002, 2003, 2005, 2006, 2007, 2008, 2009, 2010],
        "hits": True,
        "runner": [True] * 9,
        "stale key": [0.0, None],
    }


SCALING = """
    import triton, triton.language as tl
    TWO, THREE = tl.constexpr(2), tl.constexpr(3)

    @triton.JITFunction
    def scaled(v):
        return v * TWO

    @triton.JITFunction
    def kernel(x):
        tl.store(x, scaled(tl.load(x)))
"""


def test_a_fingerprint_goes_by_what_triton_compiles_and_not_by_the_file(tmp_path):
    module = load(file := tmp_path / "scaling.py", SCALING)
    digests = [Fingerprint(module.kernel).digest]
    write(file, SCALING.replace("v * TWO", "v + TWO + 1"))
    assert Fingerprint(module.kernel).digest == digests[0]

    module.scaled._unsafe_update_src(module.scaled.src.replace("TWO", "THREE"))
    digests.append(Fingerprint(module.kernel).digest)
    module.THREE = triton.language.constexpr(4)  # Only the new source names it.
    digests.append(Fingerprint(module.kernel).digest)
    assert len(set(digests)) == 3
    assert Fingerprint(pickling.unpack(pickling.pack(module.kernel))).digest == digests[-1]


def test_a_winner_is_not_served_to_a_kernel_whose_helper_was_rewritten(tmp_path, db):
    module, x = load(tmp_path / "scaling.py", SCALING), torch.ones(4)
    kernel = vt.tunable(space={"BLOCK": [1, 2]}, name="scale")(lambda x, *, config: module.kernel[(1,)](x))
    db.add([winner(kernel, 2, x)])
    assert kernel.lookup(x).source == "exact"
    module.scaled._unsafe_update_src(module.scaled.src.replace("TWO", "THREE"))
    vt.refresh()
    assert kernel.lookup(x).source == "default"
