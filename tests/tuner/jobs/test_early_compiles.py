"""The order of a job's requests where configs are compiled, with a kernel that has nothing to compile."""

import logging
import time

import pytest
from toys import SHAPE, contest, matrix, row_sum, rows_and_cols, tune

import veritune as vt
from veritune.tuner.budget import Cancelled
from veritune.tuner.jobs.search import filter_by_sample
from veritune.tuner.jobs.workload import Workload
from veritune.tuner.processes.compile_pool import CompilePool
from veritune.tuner.processes.device import DeviceProcesses
from veritune.tuner.scope import devices


@pytest.fixture
def requests(monkeypatch, caplog):
    monkeypatch.setattr(DeviceProcesses, "compiles", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(CompilePool, "start", lambda _: None)
    monkeypatch.setattr(devices, "usable_cores", lambda: 16)
    caplog.set_level(logging.DEBUG, "veritune")
    monkeypatch.setattr(logging.getLogger("veritune"), "propagate", True)
    return lambda: [message.partition(":")[0] for message in caplog.messages]


def test_the_favourites_bucket_starts_to_compile_before_the_race(requests):
    result = tune(contest(row_sum))
    assert result.winner == {"way": "fast"} and len(result.entry.checked) > 5
    assert "trace" not in requests()[requests().index("race") :]


@pytest.mark.slow
def test_verify_starts_every_compile_before_its_first_check(requests):
    vt.tune(contest(row_sum), [SHAPE, SHAPE | {"rows": 64}], device="cpu")
    before = len(requests())
    found = vt.verify(contest(row_sum, version=2), device="cpu")
    assert [each.status for each in found] == ["adopted", "adopted"]
    assert "trace" not in requests()[requests().index("trial", before) :]


def test_a_check_of_one_config_starts_every_workloads_compiles_before_its_first_check(requests):
    reports = vt.check(contest(row_sum), [SHAPE, SHAPE | {"rows": 64}], config={"way": "fast"}, device="cpu")
    assert [report.passed for report in reports] == [True, True]
    assert "trace" in requests() and "trace" not in requests()[requests().index("check") :]


def test_a_later_shape_traces_only_a_sample_of_the_configs_that_may_be_compiled(requests):
    @vt.tunable(space={"a": range(32)}, shape=rows_and_cols, inputs=matrix, reference=row_sum)
    def kernel(x, *, config):
        return x.sum(-1)

    tune(kernel)
    before = len(requests())
    tune(kernel, SHAPE | {"rows": 64})
    later = requests()[before:]
    # The sample has 8 configs, and the first batch has 20.
    assert 20 <= later[: later.index("run_reference")].count("trace") <= 28


@pytest.mark.parametrize("compiled", [range(100), range(0), range(50), range(0, 100, 5)])
def test_every_config_is_traced_if_only_some_of_the_sample_are_compiled(compiled):
    assert list(filter_by_sample(compiled.__contains__, range(100))) == list(compiled)


@pytest.mark.slow
def test_a_default_that_there_was_no_time_for_is_named_and_is_tried_by_the_next_run(requests, monkeypatch):
    def trial(workload, config, budget, best_us, real=Workload.trial):
        while config == workload.default and workload.options.seconds:  # As if it were slow to compile.
            if budget.is_spent:
                raise Cancelled
            time.sleep(0.01)
        return real(workload, config, budget, best_us)

    monkeypatch.setattr(Workload, "trial", trial)
    kernel = contest(row_sum, default={"way": "fast"})
    hurried = tune(kernel, seconds=1, timeout=60)
    assert (hurried.winner, hurried.default_us) == ({"way": "slow"}, None)
    assert any("before the default config was timed" in note for note in hurried.notes)
    finished = tune(kernel, trials=1)
    assert finished.winner == {"way": "fast"} and finished.notes == []
