"""A right config is not lost for good, and a wrong one does not come back unchecked."""

import json
import os

import pytest
import torch
from facts import rows
from programs import veritune, write
from toys import SHAPE, contest, row_sum, trial_of, tune

import veritune as vt
from veritune.storage.records import Revocation

pytestmark = pytest.mark.slow

X, FAST, SLOW = torch.randn(16, 64), {"way": "fast"}, {"way": "slow"}
STATE = {}


def off_by_one(x):
    return x.sum(-1) + 1


def lifts(kernel, **options):
    return [
        (each.config["way"], each.status) for each in vt.verify(kernel, revoked=True, device="cpu", **options)
    ]


def ails_with(path, where=lambda x: True):
    """A right function that is wrong while a file exists, which no fingerprint shows."""
    name = str(path)
    return lambda x: x.sum(-1) + (os.path.exists(name) and where(x))


@pytest.mark.parametrize(("faulty", "retune"), [("slow", False), ("fast", True)])
def test_once_the_reference_is_fixed_the_right_config_wins_over_one_that_shared_its_fault(faulty, retune):
    ways, right = {"slow": row_sum, "fast": row_sum, faulty: off_by_one}, SLOW if faulty == "fast" else FAST
    assert tune(contest(reference=off_by_one, **ways)).winner == {"way": faulty}
    result = tune(kernel := contest(**ways), retune=retune)
    assert result.winner == kernel.lookup(X).config == vt.Database().best("kernel", SHAPE).config == right
    assert "allowed again" in result.notes[0] and trial_of(result, faulty).status == "wrong"


def test_what_the_first_release_stored_after_the_fix_does_not_keep_the_right_config_out(db):
    scope = tune(contest(row_sum, off_by_one, slow=off_by_one)).entry.scope
    kernel = contest(row_sum, slow=off_by_one)
    reason = "it is revoked until the kernel's code or version changes: output 0 differs"
    db.add([Revocation(scope=scope, config=FAST, shape=SHAPE, reason=reason, judge=kernel.judge_id())])
    assert tune(kernel).winner == kernel.lookup(X).config == FAST


def test_after_an_edit_of_the_reference_a_config_is_checked_just_where_it_failed():
    def rarely_wrong(x):
        return x.sum(-1) + (x.shape == (11, 47))

    def edited(x):
        return x.sum(1)

    assert tune(contest(rarely_wrong), {"rows": 11, "cols": 47}).winner == SLOW
    result = tune(kernel := contest(rarely_wrong, edited, slow=row_sum))
    assert result.winner == kernel.lookup(torch.randn(11, 47)).config == SLOW
    assert "differs" in trial_of(result, "fast").reason and "cols=47" in trial_of(result, "fast").reason


def test_verify_lifts_a_revocation_that_passes_and_the_same_fault_revokes_again(db, tmp_path):
    kernel = contest(ails_with(fault := tmp_path / "fault", lambda x: len(x) == 9))
    tune(kernel)
    for _ in range(2):
        fault.touch()
        assert [each.status for each in vt.verify(kernel, device="cpu")] == ["revoked"]
        db.export(old := tmp_path / "old.json")
        assert lifts(kernel) == [("fast", "revoked")]
        fault.unlink()
        before = rows(db)
        assert lifts(kernel, check=True) == [("fast", "ok")] and rows(db) == before
        assert kernel.lookup(X).source == "default"
        assert lifts(kernel) == [("fast", "lifted")]
        db.import_(old)
        vt.refresh()
        assert kernel.lookup(X).config == FAST and lifts(kernel) == []


def test_a_fault_that_needs_an_earlier_call_on_the_tuned_shape_is_not_lifted():
    def sized_by_its_first_call(x):
        return x[:, : STATE.setdefault("cols", x.shape[1])].sum(-1)

    assert tune(kernel := contest(sized_by_its_first_call), {"rows": 16, "cols": 63}).winner == SLOW
    assert lifts(kernel) == [("fast", "revoked")]


def test_a_vote_does_not_lift_what_a_reference_revoked(tmp_path):
    fast = ails_with(fault := tmp_path / "fault")
    fault.touch()
    tune(contest(fast, buckets=None))
    fault.unlink()
    kernel = contest(fast, None, slow=row_sum, buckets=None)
    assert lifts(kernel) == [("fast", "unchecked")] and tune(kernel).winner == SLOW


def test_a_wrong_gradient_is_not_lifted_by_a_check_of_the_result_alone(db):
    def doubles_its_gradient(x):
        return (x + (x - x.detach())).sum(-1)

    kernel = contest(doubles_its_gradient, buckets=None)
    scope = tune(kernel, (X.clone().requires_grad_(),)).entry.scope
    assert lifts(kernel) == [("fast", "revoked")]
    assert tune(contest(doubles_its_gradient, lambda x: x.sum(1), slow=row_sum, buckets=None)).winner == SLOW
    assert db.revocations(scope, [FAST])


def test_the_command_lifts_and_then_a_finished_search_tries_the_config_again(tmp_path):
    source = """
        import os, time, torch, veritune as vt

        @vt.tunable(space={"way": ["slow", "fast", "wrong"]}, shape=lambda x: {"n": len(x)},
                    inputs=lambda n: (torch.randn(n),), reference=torch.neg)
        def negate(x, *, config):
            time.sleep(0.003 * (config["way"] == "slow"))
            is_ill = config["way"] == "fast" and os.path.exists("ill")
            return x if is_ill or config["way"] == "wrong" else -x
    """

    def winner():
        done = veritune("tune", "k.py:negate", "n=8", "--device", "cpu", "--json", cwd=tmp_path)
        return json.loads(done.stdout)[0]["winner"]

    write(tmp_path / "k.py", source)
    (tmp_path / "ill").touch()
    assert winner() == SLOW
    (tmp_path / "ill").unlink()
    done = veritune("verify", "k.py:negate", "--revoked", "--device", "cpu", cwd=tmp_path)
    assert done.returncode == 0 and "1 lifted" in done.stdout and "1 revoked" in done.stdout, done.stderr
    assert winner() == FAST
