"""A check that could not have failed is no check. In each contest, the wrong config is the fastest."""

import inspect
import math
import time

import pytest
import torch
from toys import trial_of, tune

import veritune as vt

pytestmark = pytest.mark.slow
X, W = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0))
ZEROS = torch.zeros(8, 16)


def contest(right, fast, ways=("slow", "fast"), **declared):
    """Configs whose way starts with "fast" run `fast`, and the others `right`, which is the reference."""

    def kernel(*args, config, **kwargs):
        if config["way"].startswith("fast"):
            return fast(*args, **kwargs)
        time.sleep(0.001)
        return right(*args, **kwargs)

    config = inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY)
    kernel.__signature__ = inspect.Signature([*inspect.signature(right).parameters.values(), config])
    usual = {"space": {"way": list(ways)}, "reference": right, "shape": lambda x: {"rows": len(x)}}
    return vt.tunable(**usual | declared)(kernel)


def sums(x, ends, most=10**9):
    ends = ends.tolist()
    return torch.stack([x[a : min(b, a + most)].sum() for a, b in zip([0, *ends], ends, strict=False)])


def garbage():
    """What `torch.empty` gives on memory that has held pointers."""
    return torch.tensor([0, 0x7F3A00000000] * 32).view(torch.float32).view(8, 16)


HIDDEN = {
    "zeros times weights": (lambda x, w: x * w, lambda x, w: 2 * x * w, (ZEROS, W)),
    "zeros among real data": (lambda x, w: x.relu() * w + w, lambda x, w: x * w + w, (ZEROS, W)),
    "a weight of ones": (lambda x, w: x * w, lambda x, w: x + 0, (X, torch.ones(16))),
    "uninitialised memory": (lambda x, w: x + w, lambda x, w: w + 0, (garbage(), W)),
    "a padded batch": (lambda x: x + 1, lambda x: x[:1].sum(0) * (x != 0) + 1, (X * torch.eye(8)[:, :1],)),
    "a scalar of zero": (lambda x, beta: x + beta * x, lambda x, beta: x + 0, (X, 0.0)),
    "a scale of one": (lambda x, scale: x * scale, lambda x, scale: x + 0, (X, 1.0)),
    "a tensor's scale of one": (lambda x, scale: x * scale, lambda x, scale: x + 0, (ZEROS, torch.ones(()))),
    "an all-false mask": (lambda x, mask: x * mask, lambda x, mask: 2 * x * mask, (X, ZEROS.bool())),
    "bytes": (lambda x: x.int() * 3, lambda x: (x * 3).int(), (ZEROS.to(torch.int8),)),
    "an empty axis": (lambda x, a, b: 2 * x + a @ b, lambda x, a, b: 2 * x, (X, X[:, :0], W[:0])),
    "indices in order": (lambda x, at: 2 * x[at], lambda x, at: 2 * x, (X, torch.arange(8))),
    "all NaN": (lambda x: x.log(), lambda x: x.log2(), (-X.abs(),)),
    "below a threshold": (lambda x: x * (x > 20), lambda x: x * 0, (X,)),
}


@pytest.mark.parametrize(("right", "fast", "call"), HIDDEN.values(), ids=HIDDEN)
def test_blank_data_is_refilled_so_that_a_wrong_config_fails(right, fast, call):
    result = tune(contest(right, fast), call)
    assert result.winner == {"way": "slow"}
    assert trial_of(result, "fast").reason.startswith("with random values in")


def test_inputs_that_make_zeros_are_refilled_across_the_bucket():
    declared = {"inputs": lambda rows: (torch.zeros(rows),), "buckets": "pow2"}
    result = tune(contest(lambda x: 2 * x, lambda x: (2 + len(x) % 2) * x, **declared), {"rows": 8})
    assert (result.winner, result.entry.bucket) == ({"way": "slow"}, {"rows": (5, 8)})


def test_a_state_of_zeros_is_refilled_and_an_accumulator_is_not():
    decays = contest(lambda x, m: m.mul_(0.9).add_(x), lambda x, m: m.add_(x), mutates="m")
    assert tune(decays, (X, ZEROS)).winner == {"way": "slow"}
    stores = contest(lambda x, total: total.add_(x), lambda x, total: total.copy_(x), mutates="total")
    assert not tune(stores, (X, ZEROS)).rejected


NO_WORK = {
    "an empty batch": (lambda x: 2 * x, (X[:0],), "no elements"),
    "an empty inner axis": (lambda x, b: x @ b + 1, (X[:, :0], W[:0]), 'no elements in "x" and "b"'),
    "lengths of zero": (sums, (X[0], torch.zeros(3, dtype=torch.int32)), 'these values in "ends"'),
    "indices of zero": (lambda x, at: x + x[at], (X, torch.zeros(8, dtype=torch.int64)), '"at" is all zeros'),
    "a count of zero": (lambda x, w, n: x + w[:n].sum(), (X, W, torch.tensor(0)), '"w" has no effect'),
    "a number": (lambda x, n: x[:, :n].sum(1), (X, 0), 'with zero in "n"'),
    "slots of -1": (lambda x, at: x + x * (at >= 0), (X, torch.full((16,), -1)), '"at" is all -1'),
    "a copy": (lambda x, n: torch.cat([2 * x[:n], x[n:]]), (X, 0), '"n", the output is a copy'),
    "no indices": (lambda x, at: x.index_fill(0, at, 1), (X, torch.arange(0)), '"at", the output is a copy'),
    "always NaN": (lambda x: x * math.nan, (X,), "all NaN"),
}


@pytest.mark.parametrize(("right", "call", "why"), NO_WORK.values(), ids=NO_WORK)
def test_a_call_that_does_no_work_stores_nothing_and_says_what_is_needed(db, right, call, why):
    result = tune(contest(right, right), call)
    assert result.needs_other_inputs and why in result.notes[0] and "`inputs`" in result.notes[0]
    assert (db.live(), result.trials) == ([], [])


STILL_TUNE = {
    "a fill": (lambda x, value: torch.full_like(x, value), (X, 0)),
    "a copy from an offset of zero": (lambda x, start: x[start:].clone(), (X, 0)),
    "integer data": (lambda x: x.sum(1), ((X * 100).int(),)),
    "an empty argument": (lambda x, bias: x + bias if len(bias) else x + 0, (X, torch.empty(0))),
    "a variance of ones": (lambda x, variance: x / variance.sqrt(), (X, torch.ones(16))),
    "the only index there is": (lambda x, w, at: x * w[at], (X, W[:1], torch.zeros(8, dtype=torch.int64))),
}


@pytest.mark.parametrize(("right", "call"), STILL_TUNE.values(), ids=STILL_TUNE)
def test_right_configs_are_not_lost(right, call):
    result = tune(contest(right, right), call)
    assert result.winner and not result.rejected


def test_offsets_that_count_up_are_not_shuffled():
    def totals(x, starts):
        return torch.cat([torch.zeros(1), x.cumsum(0)])[starts].diff()

    kernel = contest(lambda x, starts: sums(x, starts[1:]), totals)
    assert not tune(kernel, (X[0].mul(8).round(), torch.arange(17))).rejected


def test_indices_that_must_agree_with_others_are_not_shuffled():
    kernel = contest(lambda x, to, back: 2 * x[back], lambda x, to, back: 2 * x[to.argsort()])
    assert not tune(kernel, (X, torch.arange(8), torch.arange(8))).rejected


def test_a_config_may_decline_what_is_not_blank():
    def without_beta(x, beta):
        if beta:
            raise vt.NotApplicable("it has no beta")
        return x + 0

    result = tune(contest(lambda x, beta: x + beta * x, without_beta), (X, 0.0))
    assert (result.winner, result.entry.runs) == ({"way": "fast"}, 64)


def test_check_and_verify_do_not_pass_on_a_call_that_does_no_work():
    kernel = contest(lambda x, b: x @ b, lambda x, b: x @ b)
    idle, real = (torch.empty(8, 0), torch.empty(0, 8)), (X, W.T.contiguous())
    with pytest.raises(AssertionError, match="Nothing could be checked"):
        vt.check(kernel, [idle])
    assert all(report.passed for report in vt.check(kernel, [real, (X[:0], real[1])], quick=True))
    tune(kernel, real)
    assert [each.status for each in vt.verify(kernel, calls=[idle])] == ["unchecked"]


def test_a_vote_is_held_on_the_refilled_values_and_says_when_it_goes_against_the_default(caplog):
    def voted(*ways):
        kernel = contest(lambda x: 2 * x, lambda x: 3 * x, ways, reference=None, name="".join(ways))
        return tune(kernel, (ZEROS,))

    assert 'with random values in "x" the configs disagree' in voted("slow", "fast").notes[0]
    result = voted("slow", "slow too", "fast")
    assert result.winner["way"].startswith("slow") and "default" not in caplog.text
    result = voted("slow", "fast", "fast too")
    assert "The vote went against the default, way=slow" in result.entry.notes[0]
    assert result.entry.notes[0] in result.notes and result.entry.notes[0] in caplog.text


def test_a_vote_against_the_default_on_another_shape_is_told_too():
    declared = {"reference": None, "inputs": lambda rows: (torch.randn(rows),), "buckets": "pow2"}
    kernel = contest(
        lambda x: 2 * x, lambda x: x * (2 + (len(x) == 5)), ("slow", "fast", "fast too"), **declared
    )
    assert "against the default, way=slow, at rows=5" in " ".join(tune(kernel, {"rows": 8}).notes)


def test_a_vote_does_not_displace_a_winner_that_passed_a_reference():
    def declared(**checks):
        return contest(lambda x: 2 * x, lambda x: 3 * x, ("slow", "fast", "fast too"), **checks)

    entry = tune(declared(space={"way": ["slow"]}), (X,)).entry
    assert tune(kernel := declared(reference=None), (X,)).winner != entry.config
    assert kernel.lookup(X).entry == entry


def test_a_search_that_ended_under_weaker_checks_is_not_trusted(db, monkeypatch):
    kernel = contest(lambda x: 2 * x, lambda x: 3 * x, inputs=lambda rows: (torch.zeros(rows),))
    with monkeypatch.context() as earlier:
        earlier.setattr("veritune.tuner.jobs.expected.choose_fills", lambda *_: None)
        earlier.setattr("veritune.tuner.jobs.workload.Workload.judge", kernel.judge.digest)
        weak = tune(kernel, {"rows": 8}).entry
    entry = tune(kernel, {"rows": 8}).entry
    assert (weak.config, entry.config, db.live()) == ({"way": "fast"}, {"way": "slow"}, [entry])
    assert entry.judge != weak.judge


@pytest.mark.parametrize("checks", [{}, {"reference": None}], ids=["a reference", "a vote"])
def test_random_results_are_called_so(checks):
    def noisy(x):
        return x + torch.rand_like(x)

    note = tune(kernel := contest(noisy, noisy, **checks), (X,)).notes[0]
    assert "results are random" in note and "`compare`" in note
    with pytest.raises(AssertionError, match="results are random"):
        vt.check(kernel, [(X,)])
