"""A wrong config must not win. In each test it is the fastest."""

import ctypes
import os
import time

import pytest
import torch
from toys import contest, matrix, row_sum, rows_and_cols, trial_of, tune

import veritune as vt

STATE = {}


def half_written(x):
    out = torch.empty(len(x))
    out[: len(x) // 2] = x[: len(x) // 2].sum(-1)
    return out


def half_written_into_a_kept_buffer(x):
    out = STATE.setdefault(len(x), x.sum(-1))
    out[: len(x) // 2] = x[: len(x) // 2].sum(-1)
    return out


def scribbles(tensor, offset):
    ctypes.memset(tensor.data_ptr() + (offset if offset < 0 else tensor.nbytes + offset), 0, 4)
    return tensor


def reads_past_its_input(x):
    return x.sum(-1) + 0 * ctypes.c_float.from_address(x.data_ptr() + x.nbytes).value


def one_run_in_five(x):
    STATE["runs"] = STATE.get("runs", 0) + 1
    return x.sum(-1) + (STATE["runs"] % 5 == 0)


def wrong_if(condition):
    return lambda x: x.sum(-1) + bool(condition(*x.shape))


FAULTS = {
    "only in the last row": (
        lambda x: torch.cat([x[:-1].sum(-1), x[-1:, 1:].sum(-1)]),
        "in 1 of 16 elements",
    ),
    "half written": (half_written, "got nan"),
    "half written into a buffer that it keeps": (half_written_into_a_kept_buffer, "differs in 8 of 16"),
    "adds into what it never cleared": (lambda x: torch.empty(len(x)).add_(x.sum(-1)), "got nan"),
    "takes a maximum with what it never cleared": (
        lambda x: torch.fmax(torch.empty(len(x)), x.sum(-1)),
        "e+36",
    ),
    "changes its input": (lambda x: x.cumsum_(-1)[:, -1].clone(), 'changes argument "x"'),
    "writes past its output": (
        lambda x: scribbles(torch.zeros(len(x)), 0).add_(x.sum(-1)),
        "past the end of a tensor",
    ),
    "writes before its output": (lambda x: scribbles(x.sum(-1).clone(), -4), "before the start of a tensor"),
    "writes past its input": (lambda x: scribbles(x, 256).sum(-1), 'past the end of argument "x"'),
    "writes before its input": (lambda x: scribbles(x, -4).sum(-1), 'before the start of argument "x"'),
    "reads past its input": (reads_past_its_input, "got nan"),
    "the wrong shape": (lambda x: x.sum(-1, keepdim=True), "got (16, 1), expected (16,)"),
    "the wrong dtype": (lambda x: x.sum(-1).double(), "got float64, expected float32"),
    "one run in five": (one_run_in_five, "differs"),
    "keeps its first result by shape": (lambda x: STATE.setdefault(x.shape, x.sum(-1)).clone(), "differs"),
    "keeps results by address": (
        lambda x: STATE.setdefault((x.data_ptr(), x.shape), x.sum(-1)).clone(),
        "differs",
    ),
    "keeps its first input": (lambda x: STATE.setdefault(x.shape, x).sum(-1), "differs"),
    "at the low edge": (wrong_if(lambda rows, cols: cols == 33), "at rows=16 cols=33"),
    "at the high edge": (wrong_if(lambda rows, cols: cols == 64), "cols=64"),
    "at odd sizes": (wrong_if(lambda rows, cols: rows % 2), "at rows=9"),
    "where two sizes are odd at once": (wrong_if(lambda rows, cols: rows * cols % 2), "at rows=9 cols=33"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_config_is_rejected_that_is_wrong(fault):
    fast, evidence = FAULTS[fault]
    result = tune(contest(fast), {"rows": 16, "cols": 48})
    assert trial_of(result, "fast").status == "wrong"
    assert evidence in trial_of(result, "fast").reason
    assert result.winner == {"way": "slow"}
    assert result.entry.bucket == {"rows": (9, 16), "cols": (33, 64)}


@pytest.mark.slow
def test_a_second_output_is_checked():
    def both(x):
        return x.sum(-1), x.argmax(-1)

    result = tune(contest(lambda x: (x.sum(-1), x.argmin(-1)), both))
    assert trial_of(result, "fast").reason.startswith(
        "output 1 differs in 16 of 16 elements at rows=16 cols=64; worst"
    )


@pytest.mark.slow
def test_a_top_k_slot_left_empty_for_one_k_loses_that_k_alone():
    @vt.tunable(
        space={"way": ["slow", "fast"]},
        shape=lambda x, k: {"n": len(x), "k": k},
        inputs=lambda n, k, dtype, device: vt.Call(torch.randn(n), k=k),
        reference=lambda x, k: x.topk(k),
        compare=vt.compare_topk(),
    )
    def top(x, k, *, config):
        values, indices = x.topk(k, sorted=False)
        if config["way"] == "slow":
            time.sleep(0.002)
        elif k == 16:
            values[-1], indices[-1] = -torch.inf, -1
        return values, indices

    results = vt.tune(top, [{"n": 99, "k": 8}, {"n": 99, "k": 16}], device="cpu")
    assert [result.winner["way"] for result in results] == ["fast", "slow"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["half written", "never cleared", "outside its view"])
def test_a_declared_output_is_poisoned_and_guarded(fault):
    @vt.tunable(space={"way": ["slow", "fast"]}, outputs="out", reference=lambda x, out: out.copy_(x))
    def copy(x, out, *, config):
        if config["way"] == "slow":
            time.sleep(0.002)
            out.copy_(x)
        elif fault == "half written":
            out[:4] = x[:4]
        elif fault == "never cleared":
            out.sub_(x).add_(x)
        else:
            out.as_strided((16,), (1,)).copy_(x.repeat_interleave(2))

    x = torch.randn(8)
    result = tune(copy, (x, x.repeat_interleave(2).add_(torch.arange(16) % 2)[::2]))
    assert (trial_of(result, "fast").status, result.winner) == ("wrong", {"way": "slow"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "odd"),
    [(lambda x, out: torch.neg(x, out=out), 0), (lambda x, out: torch.neg(x, out=out), 4), (None, 4)],
    ids=["the default", "another", "no reference"],
)
def test_a_config_that_forgets_to_return_its_output_is_wrong(reference, odd):
    @vt.tunable(space={"n": range(5)}, outputs="out", reference=reference)
    def negate(x, out, *, config):
        torch.neg(x, out=out)
        if config["n"] != odd:
            time.sleep(0.002)
            return out
        return None

    [trial] = tune(negate, (torch.randn(8), torch.empty(8))).rejected
    assert (trial.config, trial.status) == ({"n": odd}, "wrong") and "returns None" in trial.reason


@pytest.mark.slow
def test_an_index_left_unwritten_is_caught_where_minus_one_is_right():
    result = tune(
        contest(lambda x: torch.empty(len(x), dtype=torch.int64), lambda x: torch.full((len(x),), -1))
    )
    assert trial_of(result, "fast").status == "wrong"


@pytest.mark.slow
def test_a_copy_with_no_mask_is_caught_though_it_copies_one_guard_band_to_another():
    def unmasked(x):
        out = torch.empty_like(x)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes + 64)
        return out

    assert "past the end" in trial_of(tune(contest(unmasked, torch.clone)), "fast").reason


@pytest.mark.slow
@pytest.mark.parametrize(
    "ignoring",
    [lambda x: x.as_strided(x.shape, x.stride(), 0), lambda x: x.as_strided(x.shape, (x.shape[1], 1))],
    ids=["offset", "strides"],
)
def test_a_view_is_tuned_as_the_view_it_is(ignoring):
    x = torch.randn(20, 100)[2:18, 3:67]
    kernel = contest(lambda x: ignoring(x).sum(-1))
    result = tune(kernel, (x,))
    assert (trial_of(result, "fast").status, result.winner) == ("wrong", {"way": "slow"})
    assert kernel.lookup(torch.randn(20, 100)[:11, 1:41]).source == "exact"


@pytest.mark.slow
def test_the_bucket_of_a_view_is_checked_on_views():
    result = tune(
        contest(lambda x: x.sum(-1) + (len(x) % 2 and not x.is_contiguous())), (torch.randn(64, 16).T,)
    )
    assert trial_of(result, "fast").status == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize("x", [torch.randn(9, 9), torch.randint(99, (9, 9))], ids=["floats", "ints"])
def test_a_kept_result_is_caught_where_nothing_can_make_inputs(x):
    result = tune(
        contest(lambda x: STATE.setdefault("first", x.argmax(-1)), lambda x: x.argmax(-1), inputs=None), (x,)
    )
    assert trial_of(result, "fast").status == "wrong"


@pytest.mark.slow
def test_a_wrong_default_loses_and_is_never_run_on_that_shape_again():
    kernel = contest(half_written, default={"way": "fast"})
    assert tune(kernel, trials=1).winner is None
    assert kernel.lookup(torch.ones(16, 64)).config == {"way": "slow"}
    result = tune(kernel)
    assert (result.winner, result.default_us) == ({"way": "slow"}, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fast", "reference"),
    [(lambda x: x[:1].mul(2).expand_as(x), lambda x: x * 2), (lambda x: x[0].clone(), lambda x: x.sum(0))],
    ids=["elementwise", "reduction"],
)
def test_size_1_tuned_first_gives_right_answers_at_size_2(fast, reference):
    kernel = contest(fast, reference, buckets="zero_nonzero")
    tune(kernel, {"rows": 1, "cols": 8})
    x = torch.randn(2, 8)
    assert kernel.lookup(x).source == "exact"
    assert torch.equal(kernel(x), reference(x))


@pytest.mark.slow
def test_size_1_is_checked_where_the_bucket_holds_it():
    result = tune(contest(lambda x: x.sum(-1).squeeze(), buckets=[64]))
    assert "wrong shape at rows=1 " in trial_of(result, "fast").reason


@pytest.mark.slow
def test_where_no_config_holds_the_entry_covers_the_tuned_shape_alone():
    odd = wrong_if(lambda rows, cols: cols % 2)
    kernel = contest(odd, slow=odd)
    result = tune(kernel)
    assert (result.winner, trial_of(result, "fast").status) == ({"way": "fast"}, "ok")
    assert "covers rows=16 cols=64 alone: no config is correct across the bucket" in result.notes[0]
    assert [kernel.lookup(torch.ones(16, cols)).source for cols in (64, 62)] == ["exact", "default"]


def test_a_shape_that_could_not_be_checked_is_not_covered():
    def reference(x):
        if x.shape[1] > 48:
            raise MemoryError("too wide")
        return x.sum(-1)

    result = tune(contest(row_sum, reference, slow=row_sum), {"rows": 16, "cols": 48})
    assert result.entry.bucket == {"rows": (9, 16), "cols": (33, 48)}
    assert "could not be checked" in result.notes[0] and "too wide" in result.notes[0]
    assert all(shape["cols"] <= 48 for shape in result.entry.checked)


@pytest.mark.slow
def test_a_revoked_config_stays_out_though_it_passes_today(tmp_path):
    faulty = tmp_path / "faulty"  # A variable of the environment would be a condition, with its own entries.
    kernel = contest(lambda x: x.sum(-1) + faulty.exists())
    assert tune(kernel).winner == {"way": "fast"}
    faulty.touch()
    assert tune(kernel, retune=True).winner == {"way": "slow"}
    faulty.unlink()
    result = tune(kernel, retune=True)
    assert kernel.lookup(torch.ones(16, 64)).config == result.winner == {"way": "slow"}
    assert "revoked" in trial_of(result, "fast").reason


@pytest.mark.slow
def test_a_mistaken_reference_bars_nothing_once_it_is_mended():
    assert tune(contest(row_sum, lambda x: x.mean(-1), slow=row_sum)).winner is None
    assert tune(contest(row_sum)).winner == {"way": "fast"}


def voters(*ways):
    @vt.tunable(space={"way": ways}, shape=rows_and_cols, inputs=matrix, buckets="pow2")
    def unreferenced(x, *, config):
        if config["way"].startswith("right"):
            time.sleep(0.002)
            return x.roll(len(config["way"]), -1).sum(-1)
        return x[:, : x.shape[1] // 2 * 2].sum(-1) if config["way"] == "even" else x[:, 1:].sum(-1)

    return unreferenced


@pytest.mark.slow
def test_with_no_reference_the_majority_decides_and_not_the_default():
    result = tune(voters("wrong", "even", "right", "right too"))
    assert [trial_of(result, way).status for way in ("wrong", "even")] == ["wrong", "wrong"]
    assert result.winner["way"].startswith("right")
    assert result.entry.evidence == "consensus"


@pytest.mark.parametrize("ways", [("wrong", "wrong too", "right", "right too"), ("right",)])
def test_with_no_reference_an_even_split_or_a_lone_config_gives_no_winner(ways, db):
    result = tune(voters(*ways))
    assert result.winner is None and db.entries() == []
    assert "there is no reference" in result.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["where", "declining"])
def test_a_config_for_multiples_of_its_block_is_checked_on_other_multiples(way):
    def blocks_in_pairs(x):
        if x.shape[1] % 96:
            raise vt.NotApplicable
        return x[:, : x.shape[1] // 192 * 192].sum(-1)

    where = (lambda config, shape: shape["cols"] % 96 == 0) if way == "where" else None
    result = tune(contest(blocks_in_pairs, where=where), {"rows": 1, "cols": 768})
    assert trial_of(result, "fast").status == "wrong"


def test_a_bucket_is_checked_with_the_ints_of_the_real_call():
    @vt.tunable(
        space={"a": [0]},
        shape=lambda x: {"n": len(x)},
        buckets="pow2",
        inputs=lambda n, dtype, device: (torch.randn(n), n, 0),
        reference=lambda x, shift: x.roll(shift),
    )
    def rolled(x, n, shift, *, config):
        assert n == len(x)
        return x.roll(shift * (n % 2 == 0))

    assert "output 0 differs" in tune(rolled, (torch.randn(100), 100, 1)).notes[0]


@pytest.mark.slow
def test_a_stored_winner_is_run_on_new_real_arguments():
    kernel = contest(lambda x: x.sum(-1).clamp(max=1000))
    assert tune(kernel).winner == {"way": "fast"}
    assert tune(kernel, (torch.full((16, 64), 99.0),)).winner == {"way": "slow"}


@pytest.mark.slow
def test_a_fault_in_one_run_of_five_on_other_shapes_alone_is_caught():
    result = tune(contest(lambda x: one_run_in_five(x) if x.shape[1] == 33 else x.sum(-1)))
    assert trial_of(result, "fast").status == "wrong"


@pytest.mark.slow
def test_a_config_must_cope_with_the_workspace_that_it_left():
    @vt.tunable(space={"way": ["slow", "fast"]}, scratch="work", reference=lambda x: x + 0)
    def staged(x, work, *, config):
        if config["way"] == "slow":
            time.sleep(0.002)
            work.zero_()
        return work.add_(x).clone()

    assert trial_of(tune(staged, (torch.randn(4), torch.zeros(4))), "fast").status == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["forgets an update", "returns the other"])
def test_written_arguments_and_the_result_are_both_checked(fault):
    def right(x, out, total):
        total += x
        return out.copy_(x)

    def compare(got, expected, args):
        torch.testing.assert_close(got, expected)

    @vt.tunable(space={"way": ["fast"]}, outputs="out", mutates="total", reference=right, compare=compare)
    def both(x, out, total, *, config):
        if fault == "forgets an update":
            return out.copy_(x)
        right(x, out, total)
        return total

    assert trial_of(tune(both, (torch.randn(4), torch.empty(4), torch.ones(4))), "fast").status == "wrong"


@pytest.mark.slow
def test_a_voter_that_crashes_on_another_shape_only_loses_its_vote():
    @vt.tunable(space={"n": range(4)}, shape=rows_and_cols, inputs=matrix, buckets="pow2")
    def unreferenced(x, *, config):
        if config["n"] == 3:
            time.sleep(0.002)
            if len(x) % 2:
                os.abort()
        return x.sum(-1)

    assert tune(unreferenced).entry.bucket == {"rows": (9, 16), "cols": (33, 64)}
