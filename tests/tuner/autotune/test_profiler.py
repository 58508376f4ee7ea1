"""The profiler of `veritune run --profile`, in processes of its own: it patches torch."""

import re
import sys

import pytest
from programs import forked, veritune, write

TAKING_TURNS = """
    import time, torch
    from veritune.tuner.autotune import profiler

    windows, profiler._WINDOW_S = [], 0.01
    count, profiler._count_kernels = profiler._count_kernels, lambda p: windows.append(count(p))
    ours = profiler.GpuProfiler(use_cpu=True)
    ours.start()
    for schedule in None, torch.profiler.schedule(wait=1, warmup=1, active=1):
        with torch.profiler.profile(schedule=schedule, acc_events=True) as own:
            for _ in range(3):
                torch.ones(4).neg()
                time.sleep(0.03)
                own.step()
        print([event.count for event in own.key_averages() if event.key == "aten::neg"])
    seen = len(windows)
    while len(windows) < seen + 3:
        assert ours._is_alive
        time.sleep(0.01)
"""

IN_NATIVE_CODE = """
    import threading, time
    from veritune.tuner.autotune import profiler

    windows, profiler._WINDOW_S, profiler._LONGEST_WINDOW_S = [], 0.01, 60
    profiler._count_kernels = lambda _: windows.append(time.monotonic())
    profiler.GpuProfiler(use_cpu=True).start()
    began = time.monotonic()
    time.sleep(1)
    while len(windows) < 3:
        time.sleep(0.01)
    print(sum(began + 0.3 < ended < began + 1 for ended in windows))

    # A main thread that never comes back does not hold a window open.
    counted = threading.Event()
    profiler._LONGEST_WINDOW_S, seen = 0.02, len(windows)
    profiler._count_kernels = lambda _: windows.append(0) or len(windows) > seen + 3 and counted.set()
    print(counted.wait(30))
"""

IN_CUDA_CALLS = """
    import torch, triton, triton.language as tl
    from veritune.tuner.autotune import profiler

    @triton.jit
    def plain(out):
        tl.store(out, 1.0)

    profiler._WINDOW_S = 0.001
    x = torch.ones(2048, 2048, device="cuda", dtype=torch.bfloat16)
    for _ in range(1000):
        plain[(1,)](x)
        (x @ x).sum().item()
        torch.cuda.empty_cache()
        x.softmax(0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as own:
        for _ in range(10):
            plain[(1,)](x)
        torch.cuda.synchronize()
    print([event.count for event in own.key_averages() if event.key == "plain"])
"""

ON_A_GPU = """
    import time, torch, triton, triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1024)], [])
    @triton.jit
    def doubled(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

    @triton.autotune([triton.Config({})], [])
    @triton.jit
    def alone(out):
        tl.store(out, 1.0)

    @triton.jit
    def plain(out):
        tl.store(out, 1.0)

    def step():
        doubled[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
        alone[(1,)](one)
        plain[(1,)](one)
        return out @ out

    x = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    out, one = torch.empty_like(x), torch.empty(1, device="cuda")
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
        time.sleep(2.5)  # Longer than a window of the profiler.
    x.normal_()
    graph.replay()
    assert torch.equal(out, 2 * x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as own:
        for _ in range(10):
            step()
    print([event.count for event in own.key_averages() if event.key == "doubled"])
    torch.compile(lambda x: x.sin() + 1)(x)
    torch.cuda.synchronize()
    time.sleep(2.5)
    step()
"""


@pytest.mark.slow
def test_it_takes_turns_with_the_programs_own_profiler(tmp_path):
    done = forked(write(tmp_path / "program.py", TAKING_TURNS))
    assert (done.returncode, done.stdout) == (0, "[3]\n[1]\n"), done.stderr


@pytest.mark.slow
def test_a_window_waits_for_the_main_thread_to_leave_native_code(tmp_path):
    done = forked(write(tmp_path / "program.py", IN_NATIVE_CODE))
    assert (done.returncode, done.stdout) == (0, "0\nTrue\n"), done.stderr


@pytest.mark.gpu
@pytest.mark.triton
def test_a_program_that_is_mostly_inside_cuda_calls_is_profiled_to_its_end(tmp_path):
    program = write(tmp_path / "program.py", IN_CUDA_CALLS)
    done = veritune("run", "--profile", "--", sys.executable, program)
    assert (done.returncode, done.stdout) == (0, "[10]\n"), done.stderr
    assert "profiler failed" not in done.stderr


@pytest.mark.gpu
@pytest.mark.triton
def test_a_profile_sees_every_kind_of_kernel_beside_graphs_and_another_profiler(tmp_path):
    done = veritune("run", "--profile", "--", sys.executable, write(tmp_path / "program.py", ON_A_GPU))
    assert (done.returncode, done.stdout) == (0, "[10]\n"), done.stderr
    rows = re.findall(r"(?m)^(\S.*?) +[\d.]+% +[\d.]+ \w+ +(\d+) +(.*?) *$", done.stderr)
    states = {name: state for name, _, state in rows}
    # The product outweighs all else but Inductor's kernel, which Inductor times for itself.
    assert {state for _, _, state in rows[:2]} >= {"out of reach: a library"}, done.stderr
    assert (states["doubled"], states["plain"]) == ("could be tuned", "out of reach: plain triton.jit")
    assert "out of reach: Inductor" in states.values()
    # There are 13 launches, and the end of a window may cost one.
    assert next(int(count) for name, count, _ in rows if name == "doubled") in (12, 13)
    assert "ERROR" not in done.stderr


@pytest.mark.gpu
@pytest.mark.triton
def test_the_closing_table_has_shares_and_disturbs_neither(tmp_path):
    done = veritune("run", "--tune", "--", sys.executable, write(tmp_path / "program.py", ON_A_GPU))
    assert (done.returncode, done.stdout) == (0, "[10]\n"), done.stderr
    shares = {name: float(share) for name, share in re.findall(r"(?m)^(\w+) +([\d.]+)% +13 ", done.stderr)}
    assert shares["doubled"] > shares["alone"] > 0, done.stderr
