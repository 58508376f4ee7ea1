"""`with vt.tuning():`, with real child processes."""

import os
import threading

import pytest
import torch
import triton
import triton.language as tl
from facts import best, entry
from serving import winner
from triton.tools.tensor_descriptor import TensorDescriptor

import veritune as vt
from veritune.storage.bucket import Bucket
from veritune.tuner.autotune.job import TuneOutcome, _widen
from veritune.tuner.autotune.kernel import Launch, stored_config, unpruned_kernel

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]
N = 40


@triton.jit
def twice(values):
    return 2 * values


@triton.jit
def double(x, out, total, n, BLOCK: tl.constexpr, FAULT: tl.constexpr, DTYPE: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0.0).to(DTYPE)
    tl.store(out + at, twice(values), at < (n // 2 * 2 if FAULT == "odd" else n - (FAULT == "short")))
    if total is not None:
        tl.atomic_add(total, tl.sum(values))


def configs(*pairs):
    return [triton.Config({"BLOCK": block, "FAULT": fault, "DTYPE": tl.float32}) for block, fault in pairs]


def grid_for(x):
    unsendable = threading.Lock()
    return lambda meta: unsendable and (triton.cdiv(x.numel(), meta["BLOCK"]),)


def test_launches_that_write_nothing_put_the_tune_off(device):
    kernel, x = vt.autotune(configs((32, ""), (64, "")), [])(double), torch.rand(N, device=device)
    with vt.tuning() as results:
        kernel[(0,)](x, torch.empty_like(x), None, N)
        kernel[(1,)](x, torch.empty_like(x), None, 0)
        assert not results
        kernel[grid_for(x)](x, torch.empty_like(x), None, N)
    assert [bool(result.winner) for result in results] == [True]


def test_a_tune_from_another_thread_rejects_the_wrong_config_and_counts_as_one_launch(
    device, db, monkeypatch
):
    space = configs((64, "short"), (32, ""), (64, ""))
    kernel = vt.autotune(space, ["n"], restore_value=["total"])(double)
    x, total = torch.rand(N, device=device), torch.ones(1, device=device)
    out = 2 * x  # What the first config leaves unwritten is right already.
    with vt.tuning() as results:
        thread = threading.Thread(target=lambda: [kernel[grid_for(x)](x, out, total, N) for _ in range(2)])
        thread.start()
        thread.join()
    torch.testing.assert_close(total[0], 1 + 2 * x.sum())
    [result] = results
    [rejected] = result.rejected
    assert (rejected.config["FAULT"], rejected.config["DTYPE"]) == ("short", "fp32")
    assert 'argument "out" differs in 1 of 40' in rejected.reason
    stored = db.best("double", {"n": N}, "float32")
    assert (stored.evidence, stored.origin.is_autotuned) == ("consensus", True)

    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    restored = vt.autotune(space[::-1], ["n"])(double)
    restored[grid_for(x)](x, out.zero_(), total, N)
    assert restored.best_config == kernel.best_config != space[0]
    assert torch.equal(out, 2 * x)
    with pytest.raises(vt.MissError):
        restored[grid_for(x)](x.half(), out, total, N)
    with pytest.raises(vt.MissError, match="does not apply"):
        vt.autotune(configs((16, ""), (8, "")), ["n"])(double)[grid_for(x)](x, out, total, N)


def test_a_reference_and_inputs_check_a_voted_winner_again_and_across_its_bucket(device):
    def inputs(n, dtype, device):
        x = torch.rand(n, dtype=dtype, device=device)
        return vt.Call(x, torch.empty_like(x), None, n, grid=lambda meta: (triton.cdiv(n, meta["BLOCK"]),))

    space = configs((8, "odd"), (2, ""))
    kernel = vt.autotune(space, ["n"], reference=lambda x: 2 * x, buckets="pow2", inputs=inputs)(double)
    call = inputs(4, torch.float32, device)
    with vt.tuning() as results:
        vt.autotune(space, ["n"])(double)[call.kwargs["grid"]](*call.args)
    assert results[0].entry.evidence == "consensus"
    with vt.tuning() as results:
        kernel[call.kwargs["grid"]](*call.args)
    [result] = results
    assert (result.entry.evidence, result.entry.bucket) == ("reference", {"n": (3, 4)})
    assert (result.winner["FAULT"], result.entry.checked) == ("", [{"n": 4}, {"n": 3}])


@pytest.mark.parametrize(("fault", "trials"), [("", 1), ("short", 2)], ids=["right", "wrong by now"])
def test_a_stale_winner_is_adopted_with_no_search_unless_it_fails(device, db, fault, trials):
    space = configs((32, ""), (64, fault))
    kernel = vt.autotune(space, ["n"], reference=lambda x: 2 * x, buckets="pow2")(double)
    args = (x := torch.rand(N, device=device)), torch.empty_like(x), None, N
    stale = winner(
        unpruned_kernel(kernel),
        stored_config(space[1]),
        *args,
        kwargs={"grid": Launch(print)},
        compiler="triton 1.0",
    )
    db.add([stale])
    with vt.tuning() as results:
        kernel[grid_for(x)](*args)
    [result] = results
    assert (len(result.trials), result.winner["FAULT"], result.entry.bucket) == (trials, "", {"n": (33, 64)})
    assert any("triton 1.0 was checked here" in note for note in result.notes) == (not fault)
    assert stored_config(kernel.best_config) == result.winner and torch.equal(args[1], 2 * x)


@triton.jit
def copy_rows(source, target, rows, ROWS: tl.constexpr):
    at = tl.program_id(0) * ROWS
    target.store([at, 0], source.load([at, 0]))


def set_blocks(args):
    args["source"].block_shape = args["target"].block_shape = [args["ROWS"], 16]


def test_a_restored_config_keeps_its_hook_and_a_bucket_without_inputs_says_what_was_checked(device, tmp_path):
    def copied(rows):
        x, out = torch.rand(rows, 16, device=device), torch.empty(rows, 16, device=device)
        descriptors = (TensorDescriptor.from_tensor(tensor, [1, 4]) for tensor in (x, out))
        kernel[lambda meta: (triton.cdiv(rows, meta["ROWS"]),)](*descriptors, rows)
        return torch.equal(x, out)

    kernel = vt.autotune(
        [triton.Config({"ROWS": rows}, pre_hook=set_blocks) for rows in (8, 16)],
        ["rows"],
        pre_hook=lambda args: (tmp_path / f"before {args['ROWS']}").touch(),
        post_hook=lambda args, exception: (tmp_path / f"after {exception}").touch(),
        buckets="pow2",
    )(copy_rows)
    with vt.tuning() as results:
        assert all(copied(rows) for rows in (16, 9, 9, 12))
    [result] = results
    assert result.notes[0] == "The entry covers rows=9-16, but was checked at rows=16 alone."
    assert [note for note in result.entry.notes if "covers" in note] == result.notes[:1]
    assert {"before 8", "before 16", "after None"} <= {path.name for path in tmp_path.iterdir()}


def test_a_setting_that_only_a_configs_hook_reads_is_named(device, monkeypatch):
    def clear(arguments):
        arguments["out"].fill_(float(os.environ["START"]))

    monkeypatch.setenv("START", "1")
    space = [triton.Config(each.kwargs, pre_hook=clear) for each in configs((64, ""), (32, ""))]
    x = torch.rand(N, device=device)
    with vt.tuning() as results:
        vt.autotune(space, ["n"])(double)[grid_for(x)](x, torch.empty_like(x), None, N)
    assert (
        "A config's pre_hook reads $START. After a change there, pass --retune (retune=True)."
        in results[0].notes
    )


def test_with_nothing_verified_the_program_goes_on_with_one_warning(device, db, caplog):
    x, out = torch.rand(N, device=device), torch.empty(N, device=device)
    kernel = vt.autotune(configs((64, "short"), (64, "")), ["n"])(double)
    with vt.tuning() as results:
        for _ in range(2):
            kernel[(1,)](x, out, None, N)
            vt.refresh()
    assert torch.equal(out, 2 * x)
    assert [result.winner for result in results] == [None]
    assert caplog.text.count("No config of double could be verified at n=40") == 1
    assert db.best("double", {"n": N}, "float32") is None


def without_room(got, expected, args):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")


def test_a_kernel_whose_copies_do_not_fit_is_named_and_no_config_is_blamed(device, db, caplog):
    x, out = torch.rand(N, device=device), torch.empty(N, device=device)
    kernel = vt.autotune(configs((64, ""), (32, "")), ["n"], compare=without_room)(double)
    with vt.tuning() as results:
        kernel[grid_for(x)](x, out, None, N)
    assert torch.equal(out, 2 * x) and db.live() == db.all_revocations() == []
    assert "No config of double could be verified at n=40: the copies of its arguments" in caplog.text
    assert TuneOutcome(results[0]).is_safe_with_triton and TuneOutcome(results[0]).rejected == []


def test_a_block_with_a_database_of_its_own_stores_and_looks_there(device, db, tmp_path):
    x, out = torch.rand(N, device=device), torch.empty(N, device=device)
    kernel = vt.autotune(configs((64, "short"), (64, "")), ["n"], reference=lambda x: 2 * x)(double)
    with vt.tuning(db=tmp_path / "own.db"):
        kernel[grid_for(x)](x, out, None, N)
    assert torch.equal(out, 2 * x)
    assert (len(vt.Database(tmp_path / "own.db").live()), db.live()) == (1, [])
    kernel[grid_for(x)](x, out, None, N)
    assert kernel.best_config is kernel.configs[0]


@triton.jit
def scale_some(x, count, out, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, FACTOR * tl.load(x + at, at < tl.load(count), 0.0), at < 8)


def test_a_warm_up_launch_is_checked_on_random_data_or_put_off(device, db):
    space = [
        triton.Config({"BLOCK": block, "FACTOR": factor}) for block, factor in ((8, 3), (16, 2), (32, 2))
    ]
    kernel, x = vt.autotune(space, [])(scale_some), torch.zeros(8, device=device)
    with vt.tuning() as results:
        kernel[(1,)](x, torch.tensor([0], device=device), torch.empty_like(x))
        assert (results, db.live()) == ([], [])
        kernel[(1,)](x, torch.tensor([8], device=device), torch.empty_like(x))
    [result] = results
    assert [trial.config["FACTOR"] for trial in result.rejected] == [3]
    assert "went against the default" in result.notes[0]


def test_once_a_faulty_reference_is_fixed_the_next_run_finds_the_right_winner(device):
    def faulty(x, out):
        out[:-1] = 2 * x[:-1]

    x, winners = torch.rand(N, device=device), []
    for reference in (faulty, lambda x: 2 * x, lambda x: 2 * x):
        kernel = vt.autotune(configs((64, "short"), (32, "")), ["n"], reference=reference)(double)
        with vt.tuning() as results:
            kernel[grid_for(x)](x, out := torch.zeros_like(x), None, N)
        winners.append([result.winner["FAULT"] for result in results])
    assert winners == [["short"], [""], []] and torch.equal(out, 2 * x)


def test_a_vote_that_is_widened_to_its_bucket_replaces_no_entry_that_passed_a_reference(db):
    narrow = {"low": 300, "high": 300}
    checked, other, voted = entry(1, **narrow), *(entry(n, **narrow, evidence="consensus") for n in (2, 3))
    db.add([checked, other, voted])
    result = vt.Result(**voted.scope.headline(), shape=voted.shape, trials=[], notes=[])
    _widen(result, voted, Bucket({"n": (257, 512)}), db)
    assert (best(db, 300), best(db, 400), len(db.live("k"))) == (1, 3, 2)
