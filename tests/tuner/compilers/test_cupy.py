"""CuPy, with the real NVRTC. The runner's driver is a pretence, and the pool has none at all."""

import languages
import pytest
from programs import write

pytestmark = pytest.mark.slow

PROGRAM = r'''
    import contextlib, functools, json, os, pathlib, tempfile, languages
    calls = languages.pretend_gpu()
    import cupy, cuda_sum, torch, veritune as vt
    from cupy.cuda import compiler
    from veritune.tuner import compilers
    from veritune.tuner.compilers.intercepting import replaced
    from veritune.tuner.processes import pickling
    from veritune.tuner.scope.fingerprint import Fingerprint

    HERE = pathlib.Path(__file__).parent
    SOURCE = """// A comment comes first.
        #include "scale.cuh"
        template <int N> __global__ void fill(float* x) {
            __shared__ float tile[N];
            tile[threadIdx.x] = x[0];
            __syncthreads();
            x[threadIdx.x] = SCALE * tile[N - 1 - threadIdx.x];
        }"""
    clear = cupy.RawKernel('extern "C" __global__ void clear(float* x) { *x = 0; }', "clear")

    @functools.cache
    def compiled(n):
        options = (f"-I{HERE / 'include'}",)
        module = cupy.RawModule(code=SOURCE, options=options, name_expressions=[f"fill<{n}>"])
        return module.get_function(f"fill<{n}>")

    @vt.tunable(space={"n": [32], "threads": [32]})
    def two_launches(x, *, config):
        compiled(config["n"])((1,), (config["threads"],), (x.data_ptr(),))
        clear((1,), (1,), (x.data_ptr(),))

    job, seen = languages.ByHand(two_launches, x=torch.zeros(4)), {}
    wanted, same = job.trace(n=32, threads=32), job.trace(n=32, threads=16)
    seen["traced"] = [len(wanted), {b.key for b in same} == {b.key for b in wanted}, calls[:]]
    seen["built"] = list(map(job.build, wanted))
    seen["too much"], seen["broken"] = (job.build(job.trace(n=n, threads=1)[0]) for n in (1 << 20, "x"))
    with compilers.KNOWN["cupy"].before_compiles(lambda binary: seen.setdefault("warm-up", binary.key)):
        cuda_sum.compiled(128, 2)

    [unfinished], cache = job.trace(n=64, threads=1)[:1], pathlib.Path(os.environ["CUPY_CACHE_DIR"])
    recipe = pickling.unpack(unfinished.recipe)
    with contextlib.suppress(TypeError), replaced(os, replace=None):  # As if it were killed at that step.
        with compilers.KNOWN["cupy"].without_gpu(recipe):
            compilers.KNOWN["cupy"].build(None, recipe)
    seen["half written"] = [sum(file.suffix != ".cubin" for file in cache.iterdir())]
    compilers.KNOWN["cupy"].clean_up(unfinished.key, os.getpid())
    seen["half written"].append(sum(file.suffix != ".cubin" for file in cache.iterdir()))

    def note_prefix(*args):  # A warm-up builds in the threads of a serving process.
        seen["prefix"] = tempfile.gettempprefix()

    with replaced(compiler._kernel_cache_backend, save=note_prefix):
        compilers.KNOWN["cupy"].build(None, recipe)

    calls.clear()
    compiler._compile_using_nvrtc_no_warning = None  # So the launches can only take what the pool built.
    two_launches(torch.zeros(4), config={"n": 32, "threads": 32})
    seen["ran"] = calls[:]
    seen["traced again"] = [len(job.trace(n=32, threads=32)), len(calls)]

    compiler._NVRTCProgram = None  # Nor does another value of a macro take a compile for CuPy's key.
    kept = {}

    @vt.tunable(space={"n": [1]})
    def sets_an_attribute(x, *, config):
        if not kept:
            kept[0] = cupy.RawKernel(clear.code, "clear", (f"-DN={config['n']}",))
            kept[0].max_dynamic_shared_size_bytes = 70000
        kept[0]((1,), (1,), (x.data_ptr(),), shared_mem=70000)

    job.kernel, job.case.declaration = sets_an_attribute, sets_an_attribute.declaration
    job.build(*job.trace(n=1))
    kept[0].kernel._real()

    def refuse(*args, **kwargs):
        raise cupy.cuda.driver.CUDADriverError.__new__(cupy.cuda.driver.CUDADriverError)

    kept[0].kernel._loaded[0] = refuse
    try:
        sets_an_attribute(torch.zeros(4), config={"n": 1})
    except RuntimeError as error:
        seen["half set up"] = [compilers.diagnose(error).name, str(error)]

    clear.max_dynamic_shared_size_bytes = 70000
    seen["copy"] = pickling.unpack(pickling.pack(clear)).max_dynamic_shared_size_bytes
    seen["scope"] = compilers.version(two_launches.code.compilers, on_cpu=False)
    seen["files"] = sorted(file.name for file in two_launches.code.files)

    TABLE = {}
    for size in (1, 2):
        TABLE[size] = cupy.RawKernel(SOURCE, "fill", (f"-I{HERE}/include",))

    class Holder:
        kernel = cupy.RawKernel(SOURCE, "fill", (f"-I{HERE}/include",))

    held = Fingerprint(lambda: TABLE[1]), Fingerprint(lambda: Holder.kernel)
    seen["held"] = [[compilers.version(code.compilers, on_cpu=False), len(code.files)] for code in held]

    def digest():
        return Fingerprint(two_launches.__wrapped__).digest

    digests = [digest()]
    (HERE / "include/inner.h").write_text("#define SCALE 3")
    digests.append(digest())
    job.kernel = pickling.unpack(pickling.pack_kernel(two_launches, by_value=True))  # As a second job does.
    job.case.declaration = job.kernel.declaration
    seen["after the edit"] = [binary.key == wanted[0].key for binary in job.trace(n=32, threads=32)]
    clear = cupy.RawKernel(clear.code, "clear", ("--use_fast_math",))
    digests.append(digest())
    clear = cupy.RawKernel("// Edited.\n" + clear.code, "clear", clear.options)
    seen["digests"] = len({*digests, digest()})
    print(json.dumps(seen))
'''


def test_cupys_kernels_are_found_without_launching_and_built_with_no_gpu(tmp_path):
    write(tmp_path / "include/scale.cuh", '#include "inner.h"')
    write(tmp_path / "include/inner.h", "#define SCALE 2")
    seen = languages.run(tmp_path, PROGRAM)
    assert seen["traced"] == [2, True, []]
    assert seen["built"] == [True, True]
    assert seen["ran"] == [
        *(["load", "sm_90"], ["launch", "_Z4fillILi32EEvPf", 32]),
        *(["load", "sm_90"], ["launch", "clear", 1]),
    ]
    assert seen["traced again"] == [0, 4]
    assert "warm-up" in seen
    assert seen["half written"] == [1, 0]
    assert seen["prefix"] == "tmp"
    for (status, reason), cause in [(seen["too much"], "too much shared data"), (seen["broken"], '"x"')]:
        assert (status, cause in reason, "\n" in reason) == ("failed", True, False), reason
    assert seen["half set up"][0] == "RAISED", "a refusal would be final, and the config is right"
    assert "attributes" in seen["half set up"][1]
    assert seen["after the edit"] == [False]
    assert seen["copy"] == 70000
    assert seen["scope"] == "cupy 14.2.0, nvrtc 13.0"
    assert seen["held"] == [[seen["scope"], 2]] * 2
    assert (seen["files"], seen["digests"]) == (["inner.h", "scale.cuh"], 4)
