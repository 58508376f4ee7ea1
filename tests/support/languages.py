"""Running programs that use TileLang, CuPy or nvcc, and taking a job's steps by hand, with no GPU."""

import ctypes
import json
import os
import textwrap

from programs import ROOT, python, write

INSTALLED = ROOT / ".venv" / "languages"  # By scripts/test. Without it, the packages must be importable.


def environment(folder):
    """With empty caches in a folder."""
    caches = ("TILELANG_CACHE_DIR", "CUPY_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
    changes = {name: str(folder / name) for name in caches} | {"TRITON_INTERPRET": None}
    paths = [ROOT / "tests/support", ROOT / "examples", *filter(None, [os.environ.get("PYTHONPATH")])]
    if INSTALLED.is_dir():
        paths.append(INSTALLED)
        changes["CUDA_HOME"] = str(INSTALLED / "nvidia/cu13")
        changes["LD_LIBRARY_PATH"] = f"{INSTALLED}/nvidia/cu13/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"
        changes["PATH"] = f"{os.environ['PATH']}:{INSTALLED / 'bin'}"
    return changes | {"PYTHONPATH": ":".join(map(str, paths))}


def run(folder, program, *words, **variables):
    """Runs a script, and returns the JSON on its last line."""
    script = write(folder / "program.py", textwrap.dedent(program))
    done = python(script, *words, env=environment(folder) | variables, cwd=folder)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1])


class ByHand:
    """This process as a job's runner, with a real pool. The arguments are on the CPU."""

    def __init__(self, kernel, **arguments):
        from veritune.tuner.checking.case import Case
        from veritune.tuner.processes import forkserver
        from veritune.tuner.processes.child import Surroundings
        from veritune.tuner.processes.compile_pool import CompilePool

        self.kernel, self.case = kernel, Case(kernel.declaration, arguments)
        self.pool = CompilePool(forkserver.current(), Surroundings(), 1)
        self.pool.start()
        self.pool.prepare(kernel.code.compilers)
        os.environ["VERITUNE_CHILD"] = "1"

    def trace(self, **config):
        from veritune.tuner.processes.compile_pool import missing_binaries

        return missing_binaries(self.case, config, self.kernel.code.compilers)

    def build(self, binary, timeout=300):
        """True, or the status and the reason of the failure."""
        from veritune.tuner.budget import Budget

        built = self.pool.submit(binary, timeout, Budget()).result()
        return built > 0 if isinstance(built, float) else [built.status, built.reason]


def contexts_in_the_pool():
    """How many of the compile pool's children, which a job on a GPU keeps, have a CUDA context."""
    from veritune.tuner.processes import device
    from veritune.tuner.processes.child import Request

    idle = device._kept[0].pool._idle
    children = [idle.get() for _ in range(idle.qsize())]
    answers = [child.ask(Request(_has_context), timeout=60, is_cancelled=lambda: False) for child in children]
    assert answers
    for child in children:
        idle.put(child)
    return sum(answers)


def _has_context(builder):
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    # It fails, and leaves `is_active` false, in a process that has not started CUDA at all.
    ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active))
    return is_active.value


def pretend_gpu():
    """Answers CuPy's calls of the driver as an sm_90 would. Returns the list that they are noted in.

    CuPy's compiled modules take those functions from a table as they are imported, so call this before.
    """
    from cupy_backends.cuda.api import driver, runtime

    calls, functions, attributes = [], [], {}
    number, pointer, anything = ctypes.c_int, ctypes.c_ssize_t, ctypes.py_object
    name_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, anything)(("PyCapsule_GetName", ctypes.pythonapi))
    capsule = ctypes.PYFUNCTYPE(anything, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))

    def answer(module, name, function, *types):
        _callbacks.append(callback := ctypes.PYFUNCTYPE(*types)(function))
        _callbacks.append(original := module.__pyx_capi__[name])
        module.__pyx_capi__[name] = capsule(ctypes.cast(callback, ctypes.c_void_p), name_of(original), None)

    def load(cubin):
        calls.append(["load", f"sm_{cubin[49]}" if cubin[:4] == b"\x7fELF" else "no cubin"])
        return 0  # CuPy then never unloads it, which it would do after Python has ended.

    def get_function(module, name):
        functions.append(name)
        return len(functions)

    def launch(function, *sizes):
        calls.append(["launch", functions[function - 1], sizes[3]])

    answer(runtime, "getDevice", lambda: 0, number)
    answer(runtime, "getDeviceCount", lambda: 1, number)
    answer(runtime, "setDevice", lambda: None, anything)
    answer(runtime, "_ensure_context", lambda: None, anything)
    answer(runtime, "deviceGetAttribute", lambda which: 9 * (which == 75), number, number)
    answer(driver, "moduleLoadData", load, pointer, anything)
    answer(driver, "moduleGetFunction", get_function, pointer, pointer, anything)
    answer(driver, "launchKernel", launch, anything, pointer, *[number] * 4)
    answer(
        driver,
        "funcSetAttribute",
        lambda f, a, v: attributes.update({(f, a): v}),
        anything,
        pointer,
        number,
        number,
    )
    answer(driver, "funcGetAttribute", lambda a, f: attributes.get((f, a), 0), number, number, pointer)
    return calls


_callbacks = []  # The table does not keep them alive.
