"""TileLang, with the real nvcc and no GPU."""

import languages
import pytest
from programs import write

pytestmark = pytest.mark.slow

PROGRAM = r"""
    from __future__ import annotations
    from veritune.tuner.processes import forkserver
    server = forkserver.current()
    import json, os, pathlib, shutil, tilelang, tilelang.language as T, torch, veritune as vt, languages
    from tilelang.cache.cuda_binary_cache import CUDABinaryCache
    from tilelang.jit.kernel import JITKernel
    from veritune.tuner import compilers
    from veritune.tuner.compilers.intercepting import replaced
    from veritune.tuner.processes import pickling
    from veritune.tuner.scope.fingerprint import Fingerprint

    HERE, DTYPE, FACTOR = pathlib.Path(__file__).parent, "float32", 2

    @T.macro
    def scale(x, y, at):
        y[at] = x[at] * FACTOR

    @tilelang.jit(out_idx=-1, compile_flags=[f"-I{HERE}/include"])
    def lazy(block):
        n = T.dynamic("n")

        @T.prim_func
        def main(x: T.Tensor((n,), DTYPE), y: T.Tensor((n,), DTYPE)):
            with T.Kernel(T.ceildiv(n, block), threads=32) as b:
                T.import_source('#include "own.cuh"\n')
                for i in T.Parallel(block):
                    scale(x, y, b * block + i)

        return main

    @tilelang.jit
    def eager(y, threads):
        n = T.const("n")
        y: T.Tensor((n,), T.float32)
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(n):
                y[i] = T.call_extern("float32", "undeclared", y[i])

    @vt.tunable(space={"block": [64], "threads": [32]})
    def two_launches(x, *, config):
        y = lazy(config["block"])(x)
        assert y.shape == x.shape
        eager(y, config["threads"])

    job, seen = languages.ByHand(two_launches, x=torch.zeros(100)), {}
    (first, second), other = job.trace(block=64, threads=32), job.trace(block=64, threads=64)
    seen["keys"] = len({binary.key for binary in (first, second, *other)})
    seen["shared"], seen["same server"] = other[0].key == first.key, forkserver.current() is server
    seen["built"], seen["broken"] = job.build(first), job.build(second)

    def staged():
        return sum(path.is_file() for path in HERE.glob("TILELANG*/**/.staging/**/*"))

    with replaced(os, rename=lambda *_: None), replaced(shutil, rmtree=lambda *_, **__: None):
        CUDABinaryCache.save("key", "cubin", b"As if it were killed before the rename.")
    seen["left"] = [staged()]
    compilers.KNOWN["tilelang"].clean_up(first.key, os.getpid())
    seen["left"].append(staged())

    JITKernel._compile_and_create_adapter = None  # So a launch can only take what the pool built.
    seen["loaded"] = "__global__" in lazy(64).get_kernel_source()
    seen["scope"] = compilers.version(two_launches.code.compilers, on_cpu=False)

    copy = pickling.unpack(pickling.pack_kernel(two_launches, by_value=True))
    seen["copy"] = [copy.code.digest == two_launches.code.digest]
    job.kernel, job.case.declaration = copy, copy.declaration
    seen["copy"].append([binary.key for binary in job.trace(block=64, threads=32)] == [second.key])

    autotuned = tilelang.autotune(configs=[{"block": 16}])(lazy)

    @vt.tunable(space={"block": [32]})
    def under_autotune(x, *, config):
        return autotuned(**config)(x)

    job.kernel, job.case.declaration = under_autotune, under_autotune.declaration
    seen["under autotune"] = [len(job.trace(block=32)), len(job.trace())]

    def digest():
        return Fingerprint(two_launches.__wrapped__).digest

    digests = [digest()]
    FACTOR = 3
    digests.append(digest())
    DTYPE = "float16"
    digests.append(digest())
    eager.pass_configs = {"tl.enable_fast_math": True}
    digests.append(digest())

    @vt.tunable(space={"way": [0]})
    def includes(x, *, config):
        flags = [f"-I{HERE}/include"]
        header, options = [
            ("own.cuh", {"compile_flags": flags}),
            ("own.cuh", {"pass_configs": {tilelang.PassConfigKey.TL_DEVICE_COMPILE_FLAGS: flags}}),
            (f"{HERE}/include/own.cuh", {}),
        ][config["way"]]

        @T.prim_func
        def main(y: T.Tensor((100,), T.float32)):
            with T.Kernel(1, threads=32, prelude=f'#include "{header}"\n'):
                y[0] = 1

        tilelang.compile(main, **options)(x)

    def keys():
        job.kernel, job.case.declaration = includes, includes.declaration
        return {binary.key for way in range(3) for binary in job.trace(way=way)}

    before = keys()
    seen["before the edit"] = [len(before), keys() == before]
    (HERE / "include/own.cuh").write_text("// Edited.")
    seen["digests"] = len({*digests, digest()})
    seen["after the edit"] = len(keys() - before)
    print(json.dumps(seen))
"""


def test_tilelangs_kernels_are_found_without_launching_and_built_with_no_gpu(tmp_path):
    write(tmp_path / "include/own.cuh", "// The author's own.")
    seen = languages.run(tmp_path, PROGRAM, TILELANG_DEFAULT_TARGET='{"kind": "cuda", "arch": "sm_90a"}')
    assert (seen["keys"], seen["built"], seen["loaded"], seen["left"]) == (3, True, True, [2, 0])
    assert seen["shared"], "a config must wait for a binary that another config's trace has asked for"
    assert seen["same server"], "importing TileLang changes PYTHONPATH"
    assert seen["under autotune"] == [1, 0]
    status, reason = seen["broken"]
    assert status == "failed" and reason.endswith('error: identifier "undeclared" is undefined')
    assert seen["scope"].startswith("tilelang 0.1.16, nvcc 13.0.")
    assert seen["copy"] == [True, True], "a kernel that has been called is sent without what it compiled"
    assert seen["digests"] == 5
    assert seen["before the edit"] == [3, True]
    assert seen["after the edit"] == 3, "TileLang's own key does not see a header"
