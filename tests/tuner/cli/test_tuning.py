import json
import os
import pty
import shlex
import subprocess
import sys

import pytest
import torch
from programs import python, veritune, write
from servers import RedisServer, free_port

import veritune as vt

KERNEL = """
    import os, time, torch, veritune as vt

    print("noise at import")

    @vt.tunable(
        space={"way": ["slow", "fast", "[bold]odd", "raises"]},
        shape=lambda x, op: {"n": len(x), "op": op},
        buckets="pow2",
        inputs=lambda n, dtype, device, op="neg": (torch.randn(n, dtype=dtype, device=device), op),
        reference=lambda x, op: getattr(x, op)(),
    )
    def negate(x, op, *, config):
        os.write(1, b"noise from a compiler\\n")
        if config["way"] == "raises":
            raise ValueError("no \\x1b[31mgood")
        time.sleep({"slow": 0.006, "fast": 0.002}.get(config["way"], 0))
        return -x + (config["way"] == "[bold]odd" and len(x) % 2)
"""
TUNE = ["tune", "my kernels/negate.py:negate", "--device", "cpu"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write(tmp_path / "my kernels/negate.py", KERNEL)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_tune_get_and_list_on_redis_with_json_alone_and_no_password(tmp_path):
    with RedisServer(tmp_path, password="hunter2") as server:
        db = ["--db", server.url]
        tuned = veritune(*TUNE, "n=16,64", "--dtype", "bf16", "--json", *db)
        got = veritune("get", "negate", "n=40", "--dtype", "torch.bfloat16", "--json", *db)
        plain = veritune("get", "negate", "n=40", "op=neg", *db)
        missed = veritune("get", "negate", "n=400", "--dtype", "bfloat16", *db)
        misspelt = veritune("get", "negate", "m=40", *db)
        listed, table = veritune("list", "--json", *db), veritune("list", "negate", *db)
        client = server.client()
        stored = repr([client.hgetall(key) for key in client.keys("veritune:records:*")])

    runs = [tuned, got, plain, missed, misspelt, listed, table]
    assert [run.returncode for run in runs] == [0, 0, 0, 1, 2, 0, 0], tuned.stderr
    assert "hunter2" not in stored + "".join(run.stdout + run.stderr for run in runs)
    results, entry = json.loads(tuned.stdout), json.loads(got.stdout)
    assert [(result["shape"]["n"], result["winner"]) for result in results] == [
        (16, {"way": "fast"}),
        (64, {"way": "fast"}),
    ]
    assert sorted(trial["status"] for trial in results[0]["trials"]) == ["failed", "ok", "ok", "wrong"]
    assert (entry["kernel"], entry["dtype"], entry["bucket"]) == (
        "negate",
        "bfloat16",
        {"n": [33, 64], "op": "neg"},
    )
    assert plain.stdout == "way=fast\n"
    assert json.loads(listed.stdout)[1] == entry
    assert "n=9-16 op=neg" in table.stdout


@pytest.mark.slow
def test_the_closing_table_counts_rejections_and_its_command_reproduces_one(tmp_path):
    done = veritune(*TUNE, "n=16", "--record", "times.csv")
    lines = done.stdout.splitlines()
    assert lines[2].split() == ["shape", "winner", "time", "vs", "default", "vs", "reference", "trials"]
    assert lines[3].startswith("n=16 op=neg  way=fast")
    assert lines[4].startswith("1 wrong: way=[bold]odd: output 0 differs in 9 of 9 elements at n=9")
    assert lines[6].startswith("1 failed: way=raises: ValueError: no ")
    assert "\x1b" not in done.stdout + done.stderr and "noise from" not in done.stdout + done.stderr
    assert "negate n=16 op=neg: 1/4 trials, best " in done.stderr
    [log] = (tmp_path / "state").rglob("*.log")
    assert str(log) in done.stdout and "noise from a compiler" in log.read_text()
    assert len((tmp_path / "times.csv").read_text().splitlines()) == 5

    again = veritune(*shlex.split(lines[5])[1:])
    assert again.returncode == 1
    assert lines[4].removeprefix("1 ") in again.stdout
    assert veritune("check", *TUNE[1:], "n=16", "--config", "way=fast").returncode == 0


@pytest.mark.slow
def test_the_command_of_a_rejection_keeps_the_bucket_rule_and_the_kind_of_a_size(tmp_path):
    source = KERNEL.replace("getattr(x, op)()", "-x").replace("len(x) % 2", "op == '8' and len(x) == 2")
    write(tmp_path / "tagged.py", source)
    done = veritune("tune", "tagged.py:negate", "n=64", 'op="8"', env={"VERITUNE_BUCKETS": "min2"})
    [line] = [line for line in done.stdout.splitlines() if "veritune check" in line and "odd" in line]
    rule, _, *words = shlex.split(line)
    assert "differs" in veritune(*words, env=dict([rule.split("=")])).stdout


def test_a_recording_is_not_written_over_the_database(tmp_path):
    done = veritune(*TUNE, "n=16", "--record", "mine", "--db", "mine")
    assert done.returncode == 2 and "mine is a database" in done.stderr


@pytest.mark.slow
def test_a_terminal_gets_one_live_line():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [sys.executable, "-m", "veritune", *TUNE, "n=16"], stdout=theirs, stderr=theirs, env=environment
    ) as job:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:
            while True:
                shown += terminal.read(4096)
    assert job.returncode == 0
    assert b"\x1b[2K" in shown and b" trials, " in shown and b"vs default" in shown


@pytest.mark.slow
def test_no_winner_is_exit_status_1_with_the_first_traceback():
    done = veritune(*TUNE, "n=16", "op=nothing")
    assert done.returncode == 1 and "Traceback" in done.stderr and "no attribute 'nothing'" in done.stderr


@pytest.mark.slow
def test_with_no_winner_the_first_rejection_is_shown_once(tmp_path):
    write(tmp_path / "my kernels/negate.py", KERNEL.replace("return -x +", "return x +"))
    done = veritune(*TUNE, "n=16", "--trials", "1")
    assert done.returncode == 1 and "has no winner" in done.stderr and "No config passed." in done.stdout
    assert (done.stdout + done.stderr).count("differs in") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tune", "qk_top", "k=8"], 'Did you mean "qk_topk"?'),
        (["tune", "absent.py:f", "n=8"], "There is no file"),
        (["tune", "my kernels/negate.py:neg", "n=8"], 'no kernel "neg". Its kernels are negate'),
        ([*TUNE, "m=8"], 'negate has no size "m". Its sizes are n and op.'),
        ([*TUNE, "n:8"], '"n:8" is not a size'),
        ([*TUNE, "n=8", "--dtype", "bflaot16"], 'Did you mean "bfloat16"?'),
        ([*TUNE, "n=8", "--db", f"redis://127.0.0.1:{free_port()}"], "cannot be reached"),
        ([*TUNE, "n=8", "--db", "no/such/folder.db"], "its folder does not exist"),
        ([*TUNE, "n=8", "--trials", "few"], "--trials"),
        (["list", "redis://:hunter2@127.0.0.1"], "A URL is not a kernel"),
        (["list", "negate", "redis://:hunter2@127.0.0.1"], "redis://:***@127.0.0.1"),
        (["list", "--db", "redis://me:hunter2"], "redis://me:*** is not a Redis URL"),
        (["list", "--db", "redis//:hunter2@127.0.0.1"], '"***@127.0.0.1" is not a database'),
        (["list", "--db", "~nobody_x/a.db"], "its folder does not exist"),
        (["tune", "reduce", "outer=1", "n=8", "inner=1", "--device", "cpu"], "TRITON_INTERPRET=1"),
        (["get", "negate", "n=8,16"], "one value for each size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_one_line_and_exit_status_2(words, message):
    done = veritune(*words)
    [line] = done.stderr.replace("noise at import\n", "").splitlines()
    assert (done.returncode, done.stdout) == (2, "") and message in line


def test_get_imports_neither_torch_nor_optuna():
    done = python("-X", "importtime", "-m", "veritune", "get", "negate", "n=8")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1 and not imported & {"torch", "optuna", "triton", "numpy", "redis"}


@pytest.mark.slow
def test_get_needs_no_size_that_tune_needed_none_for():
    @vt.tunable(
        space={"way": [1]},
        shape=lambda x: {"batch": x.shape[0], "n": x.shape[1]},
        inputs=lambda device, n=0, batch=1, folder="mine": (torch.randn(batch, n or batch, device=device),),
        reference=torch.neg,
        name="batched",
    )
    def batched(x, *, config):
        return -x

    results = vt.tune(batched, [{"n": 8}, {"n": 8, "batch": 4}], device="cpu")
    assert [result.entry.origin.defaults for result in results] == [{"batch": 1}, {}]
    found = [veritune("get", "batched", "n=8", *more, "--json") for more in ([], ["batch=4"])]
    assert [json.loads(each.stdout)["shape"] for each in found] == [{"batch": b, "n": 8} for b in (1, 4)]
    assert "batched needs a value for n." in veritune("get", "batched", "batch=4").stderr
