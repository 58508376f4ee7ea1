"""TileLang and CUDA C++ on a GPU. Each runs as a script, so that this process imports neither."""

import json

import languages
import pytest
from programs import ROOT, python, write
from servers import RedisServer

import veritune as vt

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# What the scripts share.
TOOLS = """
    import json, torch, veritune as vt
    from languages import contexts_in_the_pool as contexts

    def outcomes(result, name):
        return {str(trial.config[name]): [trial.status, trial.reason] for trial in result.trials}

    def declare(**space):
        return vt.tunable(
            space=space, shape=lambda x: {"n": len(x)}, reference=lambda x: 2 * x,
            inputs=lambda n, device: (torch.randn(n, device=device),),
        )
"""


def failed(outcome, status, cause):
    return outcome[0] == status and cause in outcome[1] and "\n" not in outcome[1]


@pytest.mark.parametrize(("example", "workloads"), [("tilelang_scores_topk", 2), ("cuda_sum", 1)])
def test_an_example_runs_as_it_is(tmp_path, db, example, workloads):
    done = python(ROOT / f"examples/{example}.py", env=languages.environment(tmp_path))
    assert done.returncode == 0, done.stderr
    entries = db.entries()
    assert len(entries) == workloads, done.stdout + done.stderr
    assert [note for entry in entries for note in entry.notes if "`version`" in note] == []
    assert all("triton" not in entry.scope.compiler for entry in entries)


SERVING = """
    import importlib, inspect, json, sys, torch, veritune as vt

    module, name, dtype, workloads = json.loads(sys.argv[1])
    kernel = getattr(importlib.import_module(module), name)
    inputs, seen = kernel.declaration.inputs, [vt.warmup(kernel)]
    for sizes in workloads:
        known = sizes | {"dtype": getattr(torch, dtype), "device": "cuda"}
        arguments = inputs(*(known[parameter] for parameter in inspect.signature(inputs).parameters))
        kernel(*arguments)
        seen.append(kernel.lookup(*arguments).source)
    print(json.dumps(seen))
"""
SCORES = {"rows": 64, "cols": 64, "dim": 64}


@pytest.mark.parametrize(
    ("example", "name", "dtype", "missed", "queued"),
    [
        ("tilelang_scores_topk", "scores_topk", "float16", SCORES | {"k": 8}, SCORES | {"k": 16}),
        ("cuda_sum", "total", "float32", {"n": 1000}, {"n": 100_000}),
    ],
    ids=["tilelang", "cupy"],
)
def test_a_missed_call_and_a_queued_job_are_tuned_and_served(tmp_path, example, name, dtype, missed, queued):
    with RedisServer(tmp_path) as server:
        kernel = f"{ROOT}/examples/{example}.py:{name}"

        def served(*workloads):
            request = json.dumps([example, name, dtype, workloads])
            return languages.run(tmp_path, SERVING, request, VERITUNE_DB=server.url)

        def veritune(*words):
            done = python("-m", "veritune", *words, "--db", server.url, env=languages.environment(tmp_path))
            assert done.returncode == 0, done.stdout + done.stderr

        assert served(missed) == [0, "default"]
        veritune("tune", kernel, "--misses", "--trials", 2)
        sizes = [f"{size}={value}" for size, value in queued.items()]
        veritune("submit", kernel, *sizes, "--dtype", dtype, "--trials", 2)
        assert len(vt.Database(server.url).entries()) == 1
        veritune("worker", "--burst", "--allow", kernel)
        assert served(missed, queued) == [2, "exact", "exact"]


UNFILLED = """
    import faulty

    results = vt.tune(faulty.scores_topk, faulty.WORKLOADS, dtype="float16", exhaustive=True)
    seen = {"trials": [outcomes(result, "threads") for result in results], "contexts": contexts()}
    arguments = faulty.inputs(4000, 3000, 64, 16, torch.float16, "cuda")
    seen["served"] = [vt.warmup(faulty.scores_topk), faulty.scores_topk.lookup(*arguments).source]
    torch.testing.assert_close(faulty.scores_topk(*arguments)[0], faulty.reference(*arguments)[0])
    print(json.dumps(seen))
"""


def test_a_config_that_leaves_a_slot_unfilled_at_one_k_is_rejected_only_there(tmp_path):
    source = (ROOT / "examples/tilelang_scores_topk.py").read_text()
    faulty = source.replace("written in T.unroll(k)", "written in T.unroll(k - (k == 8 and threads == 256))")
    faulty = faulty.replace(
        '"block_m": [64, 128], "block_n": [32, 64, 128]', '"block_m": [64], "block_n": [64]'
    )
    write(tmp_path / "faulty.py", faulty)
    seen = languages.run(tmp_path, TOOLS + UNFILLED)
    at_8, at_16 = ({threads: status for threads, (status, _) in each.items()} for each in seen["trials"])
    assert (at_8, at_16) == ({"128": "ok", "256": "wrong"}, {"128": "ok", "256": "ok"})
    assert seen["served"] == [2, "exact"]
    assert seen["contexts"] == 0


TILELANG_FAULTS = """
    import tilelang, tilelang.language as T

    @tilelang.jit(out_idx=[1], pass_configs={"tl.disable_safe_memory_legalize": True})
    def program(fault):
        n, shared = T.dynamic("n"), 1 << 17 if fault == "shared" else 128

        @T.prim_func
        def double(x: T.Tensor((n,), T.float32), y: T.Tensor((n,), T.float32)):
            with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
                tile, thread = T.alloc_shared((shared,), T.float32), T.get_thread_binding()
                at = block * 128 + thread
                tile[thread * (shared // 128)] = x[T.min(at, n - 1)]
                T.sync_threads()
                if at < n + (1 if fault == "overrun" else 0):
                    y[at] = 2 * tile[thread * (shared // 128)]

        return double

    @declare(fault=["none", "shared", "overrun"])
    def double(x, *, config):
        return program(config["fault"])(x)

    double(torch.ones(8, device="cuda"))  # What it has compiled cannot be pickled.
    [result] = vt.tune(double, [{"n": 1000}], exhaustive=True)
    print(json.dumps(outcomes(result, "fault")))
"""


def test_tilelangs_outputs_are_guarded_and_its_refusals_are_one_line(tmp_path):
    seen = languages.run(tmp_path, TOOLS + TILELANG_FAULTS)
    assert seen["none"][0] == "ok"
    assert failed(seen["shared"], "failed", "bytes of shared memory"), seen
    assert failed(seen["overrun"], "wrong", "past the end"), seen


CUPY_FAULTS = r'''
    import cupy, numpy as np

    SOURCE = """
    extern "C" __global__ void twice(const float* x, float* y, int n) {
        int at = blockIdx.x * blockDim.x + threadIdx.x;
        if (FAULT == 1 && at == 0) *(volatile float*)8 = 0;
        if (FAULT == 2) while (clock64() > 0) __nanosleep(1000);
        if (FAULT == 3) for (long long began = clock64(); clock64() - began < 1000000;) {}
        if (at < n + (FAULT == 4) - (FAULT == 5)) y[at] = 2 * x[at % n];
        static_assert(FAULT != 6, "no such tile");
    }"""
    FAULTS = ["none", "crash", "hang", "slow", "overrun", "unwritten", "syntax", "shared"]
    side = {}

    @declare(fault=FAULTS)
    def double(x, *, config):
        kernel = cupy.RawKernel(SOURCE, "twice", (f"-DFAULT={FAULTS.index(config['fault'])}",))
        if not side:
            side["stream"] = cupy.cuda.Stream(non_blocking=True)
        with side["stream"]:
            y = cupy.empty(len(x), np.float32)
            arguments, shared = (x.data_ptr(), y, np.int32(len(x))), (config["fault"] == "shared") << 20
            kernel((-(-len(x) // 128),), (128,), arguments, shared_mem=shared)
        return torch.as_tensor(y, device=x.device)

    [result] = vt.tune(double, [{"n": 1000}], exhaustive=True, timeout=5)
    times = {trial.config["fault"]: trial.time_us for trial in result.trials}
    print(json.dumps([outcomes(result, "fault"), times, result.winner["fault"], contexts()]))
'''


def test_cupys_own_arrays_are_guarded_its_own_stream_is_timed_and_a_fault_costs_one_trial(tmp_path):
    seen, times, winner, contexts = languages.run(tmp_path, TOOLS + CUPY_FAULTS)
    assert (winner, seen["slow"][0], seen["crash"][0], seen["hang"][0]) == (
        "none",
        "ok",
        "crashed",
        "timeout",
    )
    assert times["slow"] > 300, "a million cycles take longer than that on any GPU"
    assert failed(seen["overrun"], "wrong", "past the end"), seen
    assert failed(seen["unwritten"], "wrong", "1 of 1000"), seen
    assert failed(seen["syntax"], "failed", "no such tile"), seen
    assert failed(seen["shared"], "failed", "too much shared memory"), seen
    assert contexts == 0


LOAD_INLINE = r'''
    import functools
    from torch.utils.cpp_extension import load_inline

    # Only the C++ compiler is given torch's headers, over which nvcc would take a minute.
    CPP = """
    #include <c10/cuda/CUDAStream.h>
    #include <torch/csrc/utils/pybind.h>
    #include <torch/csrc/Exceptions.h>
    #include <ATen/ops/empty_like.h>
    void launch(const float* x, float* y, int n, cudaStream_t stream);
    at::Tensor twice(at::Tensor x) {
        auto y = at::empty_like(x);
        launch(x.data_ptr<float>(), y.data_ptr<float>(), x.numel(), c10::cuda::getCurrentCUDAStream());
        return y;
    }"""
    CUDA = """
    template <int EXTRA> __global__ void twice_kernel(const float* x, float* y, int n) {
        int at = blockIdx.x * blockDim.x + threadIdx.x;
        if (at < n + EXTRA) y[at] = 2 * x[at % n];
    }
    void launch(const float* x, float* y, int n, cudaStream_t stream) {
        twice_kernel<FAULT == 1><<<(n + 127) / 128, 128, (FAULT == 2) << 20, stream>>>(x, y, n);
    }"""

    @functools.cache
    def compiled(fault):
        options = {"extra_cuda_cflags": [f"-DFAULT={fault}"], "no_implicit_headers": True}
        return load_inline("twice", CPP, CUDA, functions="twice", **options)

    @declare(fault=[0, 1, 2])
    def double(x, *, config):
        return compiled(config["fault"]).twice(x)

    [result] = vt.tune(double, [{"n": 1000}], exhaustive=True)
    seen = [outcomes(result, "fault"), result.entry.scope.compiler, contexts()]
    x = torch.ones(1000, device="cuda")
    assert double.lookup(x).source == "exact" and torch.equal(double(x), 2 * x)
    print(json.dumps(seen))
'''


def test_load_inline_is_guarded_and_a_launch_that_fails_unchecked_is_blamed(tmp_path):
    seen, compiler, contexts = languages.run(tmp_path, TOOLS + LOAD_INLINE)
    assert seen["0"][0] == "ok" and compiler.startswith("torch ") and ", nvcc " in compiler
    assert failed(seen["1"], "wrong", "past the end"), seen
    assert failed(seen["2"], "failed", "too much shared memory"), seen
    assert contexts == 0
    libraries = list(tmp_path.glob("TORCH_EXTENSIONS_DIR/**/*.so"))
    assert len(libraries) == 3, "serving takes the library that the job built"
