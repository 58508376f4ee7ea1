"""The traps of timing on a GPU. These compare readings with one another, with room for noise."""

import statistics
import subprocess
import sys
import time

import pytest
import torch

import veritune as vt
from veritune.tuner.timing import GpuClock, TimedCall

pytestmark = pytest.mark.gpu


def median(run, cold=True, reset=None):
    return statistics.median(GpuClock(cold=cold).read(TimedCall(run, reset), 15))


def test_a_slow_host_is_not_in_the_reading():
    x = torch.randn(2**24, device="cuda")

    def dawdling():
        time.sleep(0.001)
        x.sum()

    assert median(dawdling) == pytest.approx(median(x.sum), rel=0.15)


def test_a_cold_cache_reads_slower_than_a_warm_one():
    x = torch.randn(2**22, device="cuda")
    assert median(x.sum) > 1.1 * median(x.sum, cold=False)


def test_restoring_arguments_is_not_in_the_reading():
    x, big = torch.randn(2**22, device="cuda"), torch.zeros(2**28, device="cuda")
    assert median(x.sum, reset=big.zero_) == pytest.approx(median(x.sum), rel=0.25)


def test_a_kernel_that_waits_for_the_gpu_is_tuned_with_its_host_time():
    @vt.tunable(space={"nap": [0.003, 0.0]}, reference=lambda x: x * x.sum().item())
    def scaled(x, *, config):
        total = x.sum().item()
        time.sleep(config["nap"])
        return x * total

    [result] = vt.tune(scaled, [(torch.rand(1000, device="cuda"),)])
    assert result.winner == {"nap": 0.0}
    assert result.default_us > 3000


def test_another_process_on_the_gpu_is_reported():
    @vt.tunable(space={"way": [0, 1]}, reference=lambda x: x * 2)
    def doubled(x, *, config):
        return x + x

    x = torch.rand(1000, device="cuda")
    assert vt.tune(doubled, [(x,)])[0].notes == []
    program = "import sys, torch; torch.ones(1, device='cuda'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        [result] = vt.tune(doubled, [(x,)], retune=True)
    assert "Another process is using the GPU" in result.notes[0]
