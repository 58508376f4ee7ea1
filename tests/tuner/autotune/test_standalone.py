"""An autotuned kernel that declares `inputs`, in the jobs and commands of a declared kernel."""

import json

import pytest
import torch
from fleets import Fleet
from programs import load, veritune

import veritune as vt
from veritune.tuner.lookup.serving import flush_misses

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]

SOURCE = """
    import torch, triton, triton.language as tl, veritune as vt

    def inputs(n, dtype, device):
        if n > 100:
            raise vt.NotApplicable("it is too long")
        x = torch.rand(n, dtype=dtype, device=device)
        return vt.Call(x, torch.empty_like(x), n, grid=lambda meta: (triton.cdiv(n, meta["BLOCK"]),))

    def small_enough(configs, named_args, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= 4 * named_args["n"]]

    CONFIGS = [triton.Config({"BLOCK": b, "SKIP": skip}) for b, skip in [(4, 0), (8, 1), (8, 0), (512, 0)]]

    @triton.heuristics({"IS_HALF": lambda args: args["x"].dtype == torch.float16})
    @vt.autotune(
        CONFIGS, ["n"], {"early_config_prune": small_enough},
        reference=lambda x: 2 * x, inputs=inputs, buckets="pow2",
    )
    @triton.jit
    def double(x, out, n, IS_HALF: tl.constexpr, BLOCK: tl.constexpr, SKIP: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(x + at, at < n), at < n - SKIP)

    def launch(n, device):
        call = inputs(n, torch.float32, device)
        double[call.kwargs["grid"]](*call.args)
        return double.fn.best_config.kwargs
"""


# As in fla, the length is not in the key, and heuristics above the autotuner supply arguments.
ROWS = """
    import torch, triton, triton.language as tl, veritune as vt

    def inputs(T, D, dtype, device):
        x = torch.rand(T, D, dtype=dtype, device=device)
        return vt.Call(x, torch.empty_like(x), T, D, grid=(1,))

    @triton.heuristics({"BD": lambda args: triton.next_power_of_2(args["D"])})
    @vt.autotune(
        [triton.Config({"BT": rows}) for rows in (4, 8)], ["D"],
        reference=lambda x: x, inputs=inputs, buckets="pow2",
    )
    @triton.jit
    def copy(x, out, T, D, BD: tl.constexpr, BT: tl.constexpr):
        at = tl.arange(0, BT * BD)
        tl.store(out + at, tl.load(x + at, at < T * D), at < T * D)
"""


@pytest.fixture
def module(tmp_path):
    return load(tmp_path / "doubling.py", SOURCE)


@pytest.mark.slow
def test_configs_that_a_narrowed_job_left_out_still_count_as_new(module):
    [result] = vt.tune(module.double, {"n": [16]}, space={"BLOCK": [4, 512]})  # 512 is pruned at this size.
    assert [trial.config["BLOCK"] for trial in result.trials] == [4]
    assert len(result.entry.origin.configs) == 2


@pytest.mark.slow
def test_it_is_tuned_served_warmed_up_and_verified_after_an_edit(module, tmp_path, device, monkeypatch):
    result, declined = vt.tune(module.double, [{"n": 4}, {"n": 200}])
    assert (len(result.trials), result.entry.bucket) == (3, {"n": (3, 4)})
    assert [trial.config["SKIP"] for trial in result.rejected] == [1]
    assert f"Reproduce with: veritune check {module.__file__}:double n=4 " in result.rejected[0].reason
    assert declined.notes == ["double declines n=200: it is too long."]
    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    assert vt.warmup(module.double) == 1
    with vt.tuning() as results:
        assert module.launch(3, device).items() <= result.winner.items()
    assert results == []

    edited = load(tmp_path / "doubling.py", SOURCE.replace("2 * tl.load", "2.0 * tl.load"))
    with pytest.raises(vt.MissError):
        edited.launch(3, device)
    [renewed] = vt.verify(edited.double)
    assert renewed.passed and renewed.stored.origin.configs == result.entry.origin.configs
    assert edited.launch(3, device)["SKIP"] == 0
    assert vt.verify(edited.double, revoked=True) == []
    assert [each.status for each in vt.verify(module.double, revoked=True)] == ["revoked"]


@pytest.mark.slow
def test_inputs_may_take_a_size_that_is_not_in_the_key(tmp_path, device):
    rows = load(tmp_path / "rows.py", ROWS)
    [result] = vt.tune(rows.copy, [{"T": 2, "D": 4}])
    assert result.entry.checked == [{"D": 4}, {"D": 3}]
    [unchecked] = vt.verify(rows.copy)
    assert unchecked.reason == "copy needs a value for T, which is not in its key."
    assert vt.warmup(rows.copy) == 1

    call = rows.inputs(3, 4, torch.float16, device)
    state = torch.get_rng_state()
    with vt.tuning() as results:
        rows.copy[(1,)](*call.args)
    assert results[0].entry.checked == [{"D": 4}, {"D": 3}]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_check_takes_a_real_launch_and_names_the_wrong_config(module, device):
    call = module.inputs(4, None, device)
    with pytest.raises(AssertionError, match="1 of 3 configs rejected"):
        vt.check(module.double, [call], quick=True)


@pytest.mark.slow
def test_the_command_line_tunes_its_misses(module, device, db):
    module.launch(4, device)
    flush_misses()
    done = veritune("tune", f"{module.__file__}:double", "--misses", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)[0]["winner"] == db.best("double", {"n": 3}, "float32").config


@pytest.mark.slow
@pytest.mark.full
def test_a_miss_gives_inputs_the_size_that_is_not_in_its_key(tmp_path, device, db):
    rows = load(tmp_path / "rows.py", ROWS)
    rows.copy[(1,)](*rows.inputs(3, 4, torch.float32, device).args)
    flush_misses()
    done = veritune("tune", f"{rows.__file__}:copy", "--misses")
    assert done.returncode == 0, done.stderr
    assert db.best("copy", {"D": 4}, "float32") is not None


@pytest.mark.slow
def test_a_worker_tunes_what_is_submitted(module, device, tmp_path, monkeypatch):
    with Fleet(tmp_path, monkeypatch) as fleet:
        with pytest.raises(vt.InputError, match="Submit sizes"):
            vt.submit(module.double, [module.inputs(4, None, device)], db=fleet.database)
        submitted = vt.submit(module.double, [{"n": 2}], db=fleet.database)
        fleet.start("worker", "--burst", "--allow", module.__file__)
        [job] = submitted.wait(300)
        assert job.result.winner == fleet.database.best("double", {"n": 2}, "float32").config


@pytest.mark.parametrize(
    ("workload", "message"), [({"m": 4}, 'has no size "m"'), ((1, 2, 3), r"vt.Call\(..., grid=grid\)")]
)
def test_a_mistaken_workload_is_named(module, workload, message):
    with pytest.raises(vt.InputError, match=message):
        vt.tune(module.double, [workload])
