"""`--job` and `--shapes`. Most run the command in this process, which has imported torch already."""

import json
import sys
from pathlib import Path

import pytest
from programs import python, write

import veritune as vt
from veritune.tuner.cli.app import app
from veritune.tuner.jobs import api
from veritune.tuner.jobs.results import Interrupted

KERNELS = """
    import torch, veritune as vt

    def inputs(n, dtype, device):
        if n == 13:
            raise vt.NotApplicable("unlucky")
        return (torch.randn(n, dtype=dtype, device=device),)

    usual = dict(space={"way": ["a"]}, shape=lambda x: {"n": len(x)}, inputs=inputs)

    @vt.tunable(**usual, reference=lambda x: -x)
    def negate(x, *, config):
        return -x

    @vt.tunable(**usual, reference=lambda x: 2 * x)
    def double(x, *, config):
        return x + x
"""
JOB = """
    db = "tuned.db"
    device = "cpu"

    [[kernels]]
    kernel = "job_kernels.py:negate"
    shapes = "shapes.csv"

    [[kernels]]
    kernel = "job_kernels.py:double"
    shapes = { n = 8 }
"""
NEGATE = "jobs/job_kernels.py:negate"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write(tmp_path / "jobs/job_kernels.py", KERNELS)
    write(tmp_path / "jobs/job.toml", JOB)
    write(tmp_path / "jobs/shapes.csv", "Traced\nN;dtype\n8,0;bf16\n8;\n8;torch.bfloat16\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("job_kernels", None)


@pytest.fixture
def run(capfd):
    def run(*words):
        status = app(list(words), standalone_mode=False)
        return status, capfd.readouterr().out

    return run


@pytest.fixture
def calls(monkeypatch):
    """What each kernel is tuned with. The second is interrupted."""
    calls = []

    def tune(kernel, **arguments):
        calls.append(arguments)
        results = [vt.Result(kernel=kernel.name, shape={}, dtype=None, device="", trials=[], notes=[])]
        if len(calls) == 2:
            raise Interrupted(results)
        return results

    monkeypatch.setattr(api, "tune", tune)
    return calls


@pytest.mark.slow
def test_a_job_tunes_each_kernel_and_dtype_into_the_database_beside_it(run):
    status, shown = run("tune", "--job", "jobs/job.toml", "--record", "times.csv")
    assert status == 0
    stored = [(each.kernel, each.dtype) for each in vt.Database("jobs/tuned.db").entries()]
    assert stored == [("double", "float32"), ("negate", "bfloat16"), ("negate", "float32")]
    assert "negate, bfloat16, float32, " in shown and "n=8 bfloat16  way=a" in shown
    assert "double, float32, " in shown and shown.count("Stored in") == 1
    assert len(list(Path().glob("times_*.csv"))) == 3


def test_check_takes_a_file_of_shapes_and_names_a_row_that_is_declined(run, caplog):
    write(Path("more.jsonl"), '{"n": 13}\n{"n": 4}\n')
    files = ["--shapes", "jobs/shapes.csv", "--shapes", "more.jsonl"]
    status, shown = run("check", NEGATE, *files, "--dtype", "fp16", "--device", "cpu", "--quick", "--json")
    checked = [(report["shape"]["n"], report["dtype"], report["passed"]) for report in json.loads(shown)]
    assert (status, checked) == (0, [(8, "bfloat16", True), (8, "float16", True), (4, "float16", True)])
    assert "more.jsonl, line 1: negate declines n=13: unlucky." in caplog.messages


def test_what_only_the_last_kernel_can_refuse_stops_the_job_before_anything_is_written(run):
    write(Path("jobs/job.toml"), JOB.replace("{ n = 8 }", '[{ n = 8 }, { n = 8, dtype = "int8" }]'))
    with pytest.raises(
        vt.InputError, match=r"job.toml: kernels\[1\].shapes\[1\]: double has no call for n=8"
    ):
        run("tune", "--job", "jobs/job.toml")
    assert not list(Path().rglob("*.db"))


def test_kernels_share_the_seconds_and_ctrl_c_keeps_the_results_so_far(run, calls):
    status, shown = run("tune", "--job", "jobs/job.toml", "--seconds", "30000", "--seed", "7", "--json")
    assert (status, [result["kernel"] for result in json.loads(shown)]) == (130, ["negate", "double"])
    assert [round(call["seconds"], -3) for call in calls] == [20000, 30000]  # The first used none of its own.
    assert [call["seed"] for call in calls] == [7, 7]


def test_a_dry_run_lists_a_sweep_of_dtypes_and_writes_nothing(run):
    status, shown = run("tune", NEGATE, "n=4,8", "--dtype", "bf16,fp16", "--dry-run", "--json")
    listed = [(each["shape"]["n"], each["dtype"]) for each in json.loads(shown)]
    assert (status, listed) == (0, [(4, "bfloat16"), (8, "bfloat16"), (4, "float16"), (8, "float16")])
    assert "jobs/shapes.csv, line 4" in run("tune", "--job", "jobs/job.toml", "--dry-run")[1]
    assert not list(Path().rglob("*.db"))


FUSSY = """
import torch, veritune as vt

def inputs(n, device, op="sum"):
    device = torch.device(device)
    assert n != 13, "no GPU can allocate its metadata"
    if n == 7:
        raise vt.NotApplicable("seven")
    if n == 64:
        assert device.type == "cuda"
    if n == 66:
        assert torch.cuda.is_available()
    if n == 68:
        assert torch.ones(1, device=device).item()
    if n == 70 and not torch.ones(1, device=device).is_cpu:
        raise ValueError("it is in the wrong place")
    return (torch.ones(n, device=device).view(-1, 2) * {"sum": 1}[op],)

@vt.tunable(space={"a": [1]}, shape=lambda x: {"n": x.numel()}, where=lambda c, s: s["n"] != 6, inputs=inputs)
def fussy(x, *, config):
    return x
"""


@pytest.mark.parametrize("command", ["tune", "check", "submit"])
def test_a_dry_run_refuses_the_rows_that_a_run_would(run, command):
    write(Path("fussy.py"), FUSSY)
    for row in ("4O96,", "Total,", "16.5,", "-2,", "13,", "9,", "6,", "8,max"):
        write(Path("rows.csv"), f"n,op\n8,sum\n{row}\n")
        with pytest.raises(vt.InputError, match=r"rows\.csv, line 3: fussy has no call"):
            run(command, "fussy.py:fussy", "--shapes", "rows.csv", "--dry-run")
    write(Path("job.toml"), '[[kernels]]\nkernel = "fussy.py:fussy"\nshapes = [{n = 8}, {n = "4O96"}]\n')
    with pytest.raises(vt.InputError, match=r"job\.toml.*4O96"):
        run(command, "--job", "job.toml", "--dry-run")
    with pytest.raises(vt.InputError, match="declines n=7"):
        run(command, "fussy.py:fussy", "n=7", "--dry-run")
    assert len(json.loads(run(command, "fussy.py:fussy", "n=8,64,66,68,70", "--dry-run", "--json")[1])) == 5


@pytest.mark.parametrize("words", [["fussy.py:fussy", "n=4O96"], ["matmul", "M=4O96", "N=8", "K=8"]])
def test_a_mistyped_number_is_named(run, words):
    write(Path("fussy.py"), FUSSY)
    with pytest.raises(vt.InputError, match=r'has no call for .*: [nM] is "4O96", which is not a number'):
        run("tune", *words, "--dry-run")


def test_a_dry_run_refuses_a_negative_size_though_inputs_asks_about_the_interpreter(run):
    with pytest.raises(vt.InputError, match=r"no call for M=-4 .* negative"):
        run("tune", "matmul", "M=-4", "N=8", "K=8", "--dry-run")


def test_a_recording_is_refused_before_tuning_if_it_would_replace_another_file(run):
    def record(*words):
        return run("tune", NEGATE, *words, "--record", "r.csv", "--dry-run")[0]

    for name in ("r_8.csv", "r_notes.csv"):
        write(Path(name), "a,b\n")
    write(Path("r.csv"), "way,status,time_us,compile_s\n")
    assert record("n=8") == record("n=4,16") == record("n=4,8", "--force") == 0
    with pytest.raises(vt.InputError, match=r"r_8\.csv is not a recording"):
        record("n=4,8")
    with pytest.raises(vt.InputError, match=r"r_notes\.csv is not a recording"):
        run("tune", NEGATE, "n=4", "--record", "r_notes.csv")
    assert not list(Path().rglob("*.db"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tune"], "Name a KERNEL"),
        (["tune", "n=8"], "Name a KERNEL"),
        (["tune", "jobs/job.toml"], "write --job jobs/job.toml"),
        (["tune", "--job", "jobs/job.toml", "n=8"], "takes neither SIZES nor --shapes"),
        (["tune", "--job", "jobs/shapes.csv"], "For a file of shapes, use --shapes"),
        (["tune", "--job", "jobs/job.toml", "--trials", "0"], "^trials must be a positive"),
        (["tune", "--job", "jobs/job.toml", "--device", "tpu9", "--dry-run"], '^There is no device "tpu9"'),
        (["tune", NEGATE, "n=8", "n=16"], "given twice"),
        (["tune", NEGATE, "n=4", "--shapes", "jobs/shapes.csv"], "every row has its own"),
        (["check", "--job", "jobs/job.toml", "--config", "way=a"], "--config is for one kernel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arguments_that_do_not_go_together_are_refused(run, words, message):
    with pytest.raises(vt.InputError, match=message):
        run(*words)


def test_a_damaged_file_is_refused_without_the_wait_for_torch():
    write(Path("jobs/shapes.csv"), '[{"n": 8}, {"n"')
    done = python("-X", "importtime", "-m", "veritune", "tune", "--job", "jobs/job.toml")
    *imports, error = done.stderr.splitlines()
    assert done.returncode == 2 and "jobs/shapes.csv, line 1, column 16 is not valid JSON" in error
    assert "torch" not in {line.rpartition("|")[2].strip() for line in imports}
