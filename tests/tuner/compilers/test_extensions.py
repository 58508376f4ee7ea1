"""`load_inline`, through whole jobs on the CPU. The C++ leaves out torch's headers, which take a minute."""

import languages
import pytest
from programs import write

from veritune.storage.compilers import installed

pytestmark = pytest.mark.slow

PROGRAM = r'''
    import functools, json, os, pathlib, psutil, torch, veritune as vt, languages, programs
    from torch.utils import cpp_extension
    from veritune.tuner import compilers
    from veritune.tuner.budget import Budget
    from veritune.tuner.lookup.staleness import Staleness
    from veritune.tuner.processes import pickling

    HERE = pathlib.Path(__file__).parent
    SOURCE = """
        #include <Python.h>
        #include "factor.h"
        #if MODE == 3
        #error no such mode
        #elif MODE == 4
        #include "never_written"
        #endif
        static PyObject* scale(PyObject*, PyObject* arguments) {
            float *x, *y;
            long n;
            if (!PyArg_ParseTuple(arguments, "KKl", &x, &y, &n)) return nullptr;
            for (long i = 0; i < n + (MODE == 2); ++i) y[i] = FACTOR * x[i % n];
            Py_RETURN_NONE;
        }
        static PyMethodDef methods[] = {{"scale", scale, METH_VARARGS}, {}};
        #define TEXT(name) #name
        #define MODULE(name) static PyModuleDef made = {PyModuleDef_HEAD_INIT, TEXT(name), 0, -1, methods}; \\
            PyMODINIT_FUNC JOIN(name)() { return PyModule_Create(&made); }
        #define JOIN(name) PyInit_##name
        MODULE(TORCH_EXTENSION_NAME)
    """

    @functools.cache
    def compiled(mode, name="scale"):
        return cpp_extension.load_inline(
            name, SOURCE, extra_cflags=[f"-DMODE={mode}"], extra_include_paths=[str(HERE / "include")],
            no_implicit_headers=True,
        )

    def declare(**space):
        shape, inputs = lambda x: {"n": len(x)}, lambda n: (torch.randn(n),)
        return vt.tunable(space=space, shape=shape, inputs=inputs, reference=lambda x: 2 * x)

    @declare(mode=[1, 2, 3], unused=[0, 1])
    def double(x, *, config):
        y = torch.empty_like(x)
        compiled(config["mode"]).scale(x.data_ptr(), y.data_ptr(), len(x))
        return y

    prebuilt = compiled.__wrapped__(1, "prebuilt")

    @declare(unused=[0])
    def built_on_import(x, *, config):
        y = torch.empty_like(x)
        prebuilt.scale(x.data_ptr(), y.data_ptr(), len(x))
        return y

    [result], x = vt.tune(double, [{"n": 8}], exhaustive=True), torch.ones(8)
    seen = {"trials": {t.config["mode"]: [t.status, t.reason] for t in result.trials}, "notes": result.notes}
    seen["scope"] = result.entry.scope.compiler
    [other] = vt.tune(built_on_import, [{"n": 8}])
    seen["built on import"] = [other.winner, [compiler.name for compiler in built_on_import.code.compilers]]

    build, compilers.KNOWN["load_inline"].build = compilers.KNOWN["load_inline"].build, None
    seen["served"] = [vt.warmup(double), double.lookup(x).source, double(x).tolist() == [2] * 8]

    # A compile that reads from a pipe hangs, until it is no longer wanted.
    os.mkfifo(HERE / "include/never_written")
    job, budget = languages.ByHand(double, x=x), Budget()
    [binary] = job.trace(mode=4)
    compile = job.pool.submit(binary, 300, budget)

    def compilers_at_work():
        found = psutil.process_iter(["cwd", "name"])
        return [p for p in found if binary.key in (p.info["cwd"] or "") and p.info["name"] == "cc1plus"]

    programs.wait_for(compilers_at_work)
    budget.cancel()
    compile.exception()
    programs.wait_for(lambda: not compilers_at_work())
    job.pool.close()
    folder = pathlib.Path(os.environ["TORCH_EXTENSIONS_DIR"])
    seen["kept"] = sorted(path.suffix for path in folder.glob("veritune/**/*") if path.is_file())
    # What is built on import is left to torch, whose newer releases keep a harmless lock file.
    seen["locks"] = [str(lock) for lock in folder.rglob("lock") if lock.parent.name != "prebuilt"]

    # CUDA, for a GPU that is only named.
    cpp_extension.CUDA_HOME = os.environ.get("CUDA_HOME") or cpp_extension._find_cuda_home()

    @declare(size=[1])
    def on_gpu(x, *, config):
        source = "__global__ void k(int* x) { __shared__ int t[N]; t[*x] = 1; __syncthreads(); *x = t[0]; }"
        flags = [f"-DN={config['size']}"]
        cpp_extension.load_inline("gpu", "", source, extra_cuda_cflags=flags, no_implicit_headers=True)

    job.kernel, job.case.declaration = on_gpu, on_gpu.declaration
    [binary] = job.trace(size=1 << 20)
    try:
        build(None, pickling.unpack(binary.recipe))
    except RuntimeError as error:
        seen["too much"] = [compilers.diagnose(error).name, compilers.one_line(error)]
    seen["on a GPU"] = compilers.version(on_gpu.code.compilers, on_cpu=False)

    (HERE / "include/factor.h").write_text("#define FACTOR 2.0f")
    vt.refresh()
    seen["edited"] = [each.lookup(x).reason for each in (double, built_on_import)]
    seen["listed"] = Staleness().reason(result.entry)
    print(json.dumps(seen))
'''


def test_extensions_are_built_side_by_side_checked_and_served(tmp_path):
    write(tmp_path / "include/factor.h", "#define FACTOR 2")
    seen = languages.run(tmp_path, PROGRAM, TORCH_CUDA_ARCH_LIST="9.0", CUDA_VISIBLE_DEVICES="")
    statuses, reasons = zip(*(seen["trials"][mode] for mode in "123"), strict=True)
    assert statuses == ("ok", "wrong", "failed")
    assert "writes past the end" in reasons[1] and "error: #error no such mode." in reasons[2]
    assert (seen["scope"], seen["notes"]) == (installed("torch"), [])
    assert seen["built on import"] == [{"unused": 0}, ["load_inline"]]
    assert seen["served"] == [1, "exact", True], "serving takes the library that the job built"
    assert (seen["kept"], seen["locks"]) == ([".so", ".so"], [])
    assert seen["too much"][0] == "COMPILE_ERROR" and "too much shared data" in seen["too much"][1]
    assert seen["on a GPU"].startswith(f"{installed('torch')}, nvcc 13.0.")
    assert ["changed code" in reason for reason in seen["edited"]] == [True, True]
    assert seen["listed"].endswith("factor.h has changed")
