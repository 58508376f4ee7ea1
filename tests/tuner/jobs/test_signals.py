"""A signal from outside, or a crash that does not repeat, says nothing about a config."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from toys import SHAPE, contest, row_sum, trial_of, tune

import veritune as vt

pytestmark = pytest.mark.slow

X = torch.randn(16, 64)


def afflicted(folder):
    """Its fast config meets the fate that a file names: each time, or once if the file is called `once`."""
    always, once = str(folder / "always"), str(folder / "once")

    def fast(x):
        for path in filter(os.path.exists, (always, once)):
            with open(path) as file:
                fate = file.read()
            if path == once:
                os.unlink(path)
            if fate == "tool":
                try:
                    subprocess.run([sys.executable, "-Sc", "import os; os.kill(os.getpid(), 9)"], check=True)
                except subprocess.CalledProcessError:
                    raise RuntimeError("the assembler failed") from None
            if fate == "SIGHUP":  # A suite that was started with nohup ignores it.
                signal.signal(signal.SIGHUP, signal.SIG_DFL)
            os.kill(os.getpid(), signal.Signals[fate])
        return x.sum(-1)

    return contest(fast, buckets=None)


def test_a_signal_or_a_crash_that_does_not_repeat_goes_unnoticed(tmp_path, db):
    kernel = afflicted(tmp_path)
    (tmp_path / "once").write_text("SIGTERM")
    entry = tune(kernel).entry
    assert entry.config == {"way": "fast"}
    for fate in ("SIGSEGV", "SIGKILL"):
        (tmp_path / "once").write_text(fate)
        assert [found.status for found in vt.verify(kernel, device="cpu")] == ["ok"]
    (tmp_path / "once").write_text("SIGABRT")
    vt.check(kernel, [SHAPE], entry.config, device="cpu", quick=True)
    assert not (tmp_path / "once").exists() and db.revocations(entry.scope) == []


def test_signals_from_outside_end_no_entry_but_a_crash_that_repeats_does(tmp_path, db):
    kernel = afflicted(tmp_path)
    entry = tune(kernel).entry
    for fate in ("SIGTERM", "SIGHUP", "SIGINT", "SIGSTOP", "tool"):
        (tmp_path / "always").write_text(fate)
        [found] = vt.verify(kernel, device="cpu", timeout=1 if fate == "SIGSTOP" else None)
        assert found.status == "failed" and db.revocations(entry.scope) == [], fate
    assert tune(kernel, retune=True).winner == {"way": "slow"}
    assert kernel.lookup(X).entry.id == entry.id
    (tmp_path / "always").write_text("SIGSEGV")
    statuses = {found.config["way"]: found.status for found in vt.verify(kernel, device="cpu")}
    assert statuses == {"slow": "ok", "fast": "revoked"}


@pytest.mark.parametrize("fate", ["SIGINT", "SIGSTOP"])
def test_a_trial_that_a_signal_cut_short_is_repeated_by_the_next_run(tmp_path, fate):
    kernel = afflicted(tmp_path)
    (tmp_path / "always").write_text(fate)
    result = tune(kernel, timeout=2)
    assert (result.winner, trial_of(result, "fast").status) == ({"way": "slow"}, "crashed")
    (tmp_path / "always").unlink()
    assert tune(kernel, timeout=2).winner == kernel.lookup(X).config == {"way": "fast"}


def test_a_config_that_crashes_in_one_run_of_five_is_still_revoked(db):
    def flaky(x):
        if os.urandom(1)[0] < 52:
            os.abort()
        return row_sum(x)

    result = tune(contest(flaky, buckets=None))
    assert (result.winner, trial_of(result, "fast").status) == ({"way": "slow"}, "crashed")
    assert db.revocations(result.entry.scope)
