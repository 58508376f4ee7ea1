"""Configs that use an input as workspace, with real child processes."""

import json
import sys

import pytest
import torch
import triton
import triton.language as tl
from programs import veritune, write

import veritune as vt

pytestmark = [pytest.mark.triton, pytest.mark.slow]
N = 64


@triton.jit
def add(x, work, out, n, BLOCK: tl.constexpr, WRITES: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n) + tl.load(work + at, at < n)
    if WRITES:
        tl.store(work + at, value, at < n)
    tl.store(out + at, value, at < n)


@triton.jit
def copy(source, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(source + tl.arange(0, N)))


def tuned(*writes, **options):
    """Those that write have larger blocks, and so are the fastest in the interpreter."""
    blocks = [N << n if each else 2 << n for n, each in enumerate(writes)]
    space = [triton.Config({"BLOCK": b, "WRITES": w}) for b, w in zip(blocks, writes, strict=True)]
    return vt.autotune(space, ["n"], **options)(add)


def layer(kernel, x, then=lambda work: None):
    work, out = 3 * x, torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(N, meta["BLOCK"]),)](x, work, out, N)
    torch.testing.assert_close(out, 4 * x)
    return then(work)


def writes(kernel):
    return kernel.best_config.kwargs["WRITES"]


def by_another_kernel(work):
    copy[(1,)](work, out := torch.empty_like(work), N)
    return out


def test_a_dead_input_is_workspace_only_for_callers_that_drop_it(device, db, caplog):
    kernel, x = tuned(True, False, True, False, restore_value=["work"]), torch.rand(N, device=device)

    class InBackward(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, seed):
            layer(kernel, x)
            return seed

    with vt.tuning() as results:
        InBackward.apply(x.clone().requires_grad_()).sum().backward()
    [result] = results
    assert (len(result.trials), result.rejected, caplog.messages) == (4, [], [])
    assert not db.all_revocations()
    if not result.winner["WRITES"]:  # On a GPU, they are all as fast.
        assert (device != "cpu", result.entry.scope.conditions) == (True, {})
        return
    assert result.entry.scope.conditions == {"argument work": "never read again"}

    ran = []
    for _ in range(4):
        layer(kernel, x)
        ran.append(writes(kernel))
        torch.testing.assert_close(layer(kernel, x, by_another_kernel), 3 * x)
        torch.testing.assert_close(layer(kernel, x, lambda work: work), 3 * x)
    assert ran == [False, True, True, True]

    outcomes = []
    for then in (len, len, torch.clone, torch.clone):  # Here the caller changes its mind.
        try:
            outcomes.append((layer(kernel, x, then) is not None, writes(kernel)))
        except vt.VerituneError:
            outcomes.append("refused")
    assert outcomes == [(True, False), (True, True), "refused", (True, False)]


@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
@pytest.mark.parametrize(
    ("space", "options", "then"),
    [
        ((True, False, True, False), {}, by_another_kernel),
        ((False, True, True), {}, torch.clone),
        ((True, True, False), {"reference": lambda x, work: x + work}, lambda work: work),
    ],
    ids=["a tie, read by a kernel", "a majority, read by torch", "a reference, read after the block"],
)
def test_configs_that_overwrite_a_live_input_are_rejected(device, db, space, options, then):
    kernel, x = tuned(*space, **options), torch.rand(N, device=device)
    with vt.tuning() as results:
        work = layer(kernel, x, then)
    torch.testing.assert_close(work, 3 * x)
    [result] = results
    assert [trial.config["WRITES"] for trial in result.rejected] == [True, True]
    assert 'changes argument "work"' in result.rejected[0].reason
    assert len(db.all_revocations()) == 2
    assert not any(entry.config["WRITES"] or entry.scope.conditions for entry in db.entries())


def test_a_config_that_skips_an_update_in_place_is_rejected(device):
    kernel, x = tuned(False, True, True, restore_value=["work"]), torch.rand(N, device=device)
    with vt.tuning() as results:
        torch.testing.assert_close(layer(kernel, x, torch.clone), 4 * x)
    assert [trial.config["WRITES"] for trial in results[0].rejected] == [False]


@pytest.mark.full
def test_with_no_program_an_input_is_live_unless_an_entry_says_otherwise(device):
    def inputs(device):
        x, work, out = (torch.rand(N, device=device) for _ in range(3))
        return vt.Call(x, work, out, N, grid=lambda meta: (triton.cdiv(N, meta["BLOCK"]),))

    space = [triton.Config({"BLOCK": b, "WRITES": b == N}) for b in (8, N)]
    kernel = vt.autotune(space, [], inputs=inputs, reference=lambda x, work: x + work)(add)
    with vt.tuning():
        layer(kernel, torch.rand(N, device=device))
    found = {bool(each.entry.scope.conditions): each for each in vt.verify(kernel)}
    assert {each.status for each in found.values()} == {"ok"}
    assert not found[False].config["WRITES"] and (device != "cpu" or found[True].config["WRITES"])
    [result] = vt.tune(kernel, [{}])
    assert [trial.config["WRITES"] for trial in result.rejected] == [True]
    with pytest.raises(AssertionError, match=r'(?s)1 of 2 configs rejected.*changes argument "work"'):
        vt.check(kernel, [{}], quick=True)


@pytest.mark.parametrize("mode", ["--tune", "--check"])
def test_a_program_of_one_step_has_no_false_rejection(tmp_path, device, mode):
    write(
        tmp_path / "step.py",
        f"""
        import torch, triton, triton.language as tl

        @triton.autotune([triton.Config({{"BLOCK": block}}) for block in (16, 32, 64)], key=[])
        @triton.jit
        def add(x, work, out, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            value = tl.load(x + at) + tl.load(work + at)
            if BLOCK == 64:
                tl.store(work + at, value)
            tl.store(out + at, value)

        x, work, out = (torch.rand(64, device="{device}") for _ in range(3))
        add[lambda meta: (64 // meta["BLOCK"],)](x, work, out)
        """,
    )
    done = veritune("run", mode, "--results", "r.json", "--", sys.executable, "step.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    [key] = json.loads((tmp_path / "r.json").read_text())
    assert (key["status"], key["rejected"]) == ("tuned" if mode == "--tune" else "passed", [])
