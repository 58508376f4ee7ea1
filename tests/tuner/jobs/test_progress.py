from types import SimpleNamespace

from veritune.tuner.declare.space import Space
from veritune.tuner.jobs import report
from veritune.tuner.jobs.options import Options
from veritune.tuner.search.evaluator import Trial


def test_the_time_left_allows_for_configs_that_compile_side_by_side(monkeypatch):
    clock, steps = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(report, "time", SimpleNamespace(monotonic=lambda: clock.now))
    workload = SimpleNamespace(
        kernel=SimpleNamespace(name="k"),
        shape={},
        chosen=Space([{"a": range(32)}]),
        default={"a": 0},
        processes=SimpleNamespace(compiles=True, pool=SimpleNamespace(size=16)),
    )
    reporter = report.ProgressReporter(Options(progress=steps.append), workloads=3)
    for number in (1, 2):
        reporter.begin(workload, number, 0)
        for ended in (16, 32):  # Each wave of compiles takes five seconds.
            clock.now += 5
            for done in (ended - 15, ended):
                reporter.tell("search", [Trial({}, "ok", 1.0)] * done, None)
    left = [step.seconds_left for step in steps]
    assert (left[0], left[1], left[3], left[4], left[7]) == (None, 25, 20, 15, 10)
