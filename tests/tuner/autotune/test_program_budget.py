"""How a budget is shared among keys that are met one after another."""

import time

import pytest
import torch
import triton
import triton.language as tl

import veritune as vt
from veritune.tuner.autotune import job, program_budget, tuning, usage
from veritune.tuner.budget import Cancelled
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.jobs.workload import Workload

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]


@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out, 1.0)


def named(name, **options):
    return vt.autotune([triton.Config({"BLOCK": block}) for block in (1, 2)], [], name=name, **options)(fill)


class Simulation:
    """Real launches in a real block, where a tune takes ten seconds of a clock that nothing else moves."""

    def __init__(self, monkeypatch, device):
        self.now, self.tuned, self.times_us, self._out = 0.0, [], {}, torch.zeros(1, device=device)
        self._kernels = {}
        for module in (program_budget, tuning):
            monkeypatch.setattr(module, "time", self)
        monkeypatch.setattr(job, "tune_launch", self._tune)
        monkeypatch.setattr("veritune.tuner.processes.forkserver.prestart", lambda: None)
        monkeypatch.setattr(usage.Usage, "time_us", property(self._time_us, lambda *_: None), raising=False)

    def monotonic(self):
        return self.now

    def run(self, budget, times_us, steps=1):
        """Returns the kernels that it tuned, and the seconds that this took."""
        began, before, self.times_us = self.now, list(self.tuned), times_us
        usage._usage.cache_clear()
        with vt.tuning(budget=budget, skip=before):
            for name in steps * list(times_us):
                self._kernels.setdefault(name, named(name))[(1,)](self._out)
        return self.tuned[len(before) :], self.now - began

    def _time_us(self, key):
        return self.times_us[key.kernel]

    def _tune(self, call, grid, options, database):
        if (ended := self.now + 10) >= options.deadline:
            self.now = options.deadline
            raise Cancelled
        self.now = ended
        self.tuned.append(call.name)
        return job.TuneOutcome(problem="this is a simulation")


@pytest.fixture
def simulation(monkeypatch, device):
    return Simulation(monkeypatch, device)


TRIVIAL = {f"trivial{n}": 5 for n in range(6)}


def test_trivial_early_kernels_leave_the_budget_to_a_heavy_late_one(simulation, caplog):
    tuned, seconds = simulation.run(35, TRIVIAL | {"heavy": 900})
    assert "heavy" in tuned and seconds <= 35
    assert "The budget left these untuned: " in caplog.text and "trivial5 at its one key" in caplog.text


def test_keys_that_were_put_off_are_tuned_at_later_steps(simulation):
    tuned, seconds = simulation.run(64, {"a": 900, "b": 5, "c": 5, "d": 5, "e": 100, "f": 300}, steps=3)
    assert "f" in tuned and "d" not in tuned and seconds <= 64


def test_the_next_run_knows_what_is_coming_and_goes_on_until_all_is_tuned(simulation):
    program = TRIVIAL | {"medium": 100, "heavy": 900}
    assert simulation.run(2, program)[0] == []
    assert "heavy" in simulation.run(22, program)[0]
    simulation.run(200, program)
    assert sorted(simulation.tuned) == sorted(program)


def test_an_ample_budget_tunes_every_key_at_its_first_launch(simulation):
    assert simulation.run(150, TRIVIAL | {"heavy": 900})[0] == [*TRIVIAL, "heavy"]


@pytest.mark.slow
def test_a_tune_that_hangs_ends_at_the_budget_and_blames_no_config(device, db, caplog):
    out = torch.zeros(1, device=device)
    with vt.tuning(budget=4, timeout=3000) as results:
        named("stuck", pre_hook=lambda _: time.sleep(3000))[(1,)](out)
    assert (results, out.item(), db.workloads("stuck")) == ([], 1.0, [])
    assert "The budget left these untuned: stuck at its one key" in caplog.text


@pytest.mark.slow
def test_a_config_that_crashed_before_time_ran_out_does_not_run_in_the_program(device, monkeypatch):
    def run(_workload, config, *_):
        if config["BLOCK"] == 1:
            return Failure(Cause.CRASHED, "it was killed by SIGSEGV.")
        raise Cancelled

    monkeypatch.setattr(Workload, "run", run)
    monkeypatch.setattr(program_budget.ProgramBudget, "charge", lambda *_: 9000.0)
    with vt.tuning(budget=9000):
        (kernel := named("crashes"))[(1,)](torch.zeros(1, device=device))
    assert kernel.best_config.kwargs == {"BLOCK": 2}


@pytest.mark.slow
def test_only_and_skip_choose_the_kernels_that_a_budget_tunes(device, caplog):
    with vt.tuning(budget=9000, only=["chunk_*", "chunks"], skip="*_bwd") as results:
        for name in ("chunk_fwd", "chunk_bwd", "norm"):
            named(name)[(1,)](torch.zeros(1, device=device))
    assert [(result.kernel, bool(result.winner)) for result in results] == [("chunk_fwd", True)]
    assert '"chunks" matches no autotuned kernel' in caplog.text


@pytest.mark.parametrize("options", [{"budget": 0}, {"budget": "3"}, {"only": 3}, {"skip": [""]}], ids=str)
def test_bad_options_are_named(options):
    with pytest.raises(vt.InputError, match=next(iter(options))), vt.tuning(**options):
        pass
    assert tuning.current_block() is None
