"""The whole command, on the engines' own kernels in Triton's interpreter."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from facts import entry
from layers import DENSE, TILE
from programs import veritune
from servers import RedisServer

import veritune as vt
from veritune.storage.formats.tables import Table
from veritune.tuner.cli.arguments import parse_shapes
from veritune.tuner.engines.engine import Engine

pytestmark = pytest.mark.slow
SIZES = [
    "--experts",
    "2",
    "--top-k",
    "1",
    "--hidden-size",
    "32",
    "--intermediate-size",
    "16",
    "--dtype",
    "fp16",
]
BLOCKS = ["--quant", "fp8", "--block-shape", "16,16", "--gemm", "16,32"]


@pytest.fixture
def env(with_engine):
    return with_engine | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def tables(engine, env, tmp_path):
    def run(*words, status=0):
        done = veritune("tables", "--engine", engine.name, *words, env=env, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in words else done.stdout

    return run


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_rows_are_checked_in_full_even_when_time_is_short(tables, tmp_path, db):
    printed = tables(*SIZES, "--batch-sizes", "2", "--seconds", "0.1")
    [path] = (tmp_path / "tables").iterdir()
    assert path.name == "E=2,N=16,device_name=Triton_interpreter.json"
    assert f"VLLM_TUNED_CONFIG_FOLDER={path.parent}" in printed
    assert "vs before" in printed and "`version`" not in printed
    table, [entry] = Table.load(path), [entry for entry in db.entries() if entry.bucket["M"] == (1, 4)]
    assert table.rows == {2: entry.config}
    assert table.triton_version == entry.scope.compiler.split()[1]
    checked = {(shape["M"], shape["routing"]) for shape in entry.checked}
    assert checked >= {(1, 1), (2, 1), (3, 1), (4, 1), (2, 2), (2, 3), (2, 4), (1, 4), (4, 4)}


@pytest.mark.full
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_workers_tune_both_rounds_of_sglangs_experts(tables, env, tmp_path):
    with RedisServer(tmp_path) as server:
        words = ["worker", "--allow", "veritune.tuner.engines.sglang", "--db", server.url]
        worker = subprocess.Popen([sys.executable, "-m", "veritune", *words], env=os.environ | env)
        try:
            up, down = tables(
                *SIZES, "--batch-sizes", "1", "--trials", "2", "--queue", "--db", server.url, "--json"
            )
        finally:
            worker.terminate()
            worker.wait()
    assert down["file"] == up["file"].replace(".json", "_down.json")
    first, second = (Table.load(tmp_path / table["path"]).rows[1] for table in (up, down))
    assert (first, second) == (up["rows"][0]["config"], down["rows"][0]["config"])
    assert first["BLOCK_SIZE_M"] == second["BLOCK_SIZE_M"]
    assert up["rows"][0]["before_us"] > 0
    assert len(list(tmp_path.glob("tables/configs/triton_*/*.json"))) > 400


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_dense_tables_are_tuned_by_executors_and_a_spoilt_row_is_found(tables, env, tmp_path):
    [table] = tables(
        *BLOCKS, "--dtype", "fp16", "--batch-sizes", "1", "--trials", "1", "--gpus", "cpu", "--json"
    )
    assert "--install" in table["usage"]
    path = tmp_path / table["path"]
    assert list(json.loads(path.read_text())) == ["1"]
    Table(Table.load(path).rows | {2: TILE, 4: TILE | {"BLOCK_SIZE_N": 24}}).save(path)
    [table] = tables("--check", "tables", "--dtype", "fp16", "--json", status=1)
    assert [(row["covers"], row["status"]) for row in table["rows"]] == [
        *(([1, 1], "ok"), ([2, 3], "wrong"), ([4, 8], "failed"))
    ]
    why, command = table["rows"][1]["reason"].split("Reproduce with: ")
    assert "the product differs" in why
    again = veritune(*shlex.split(command)[2:], env=env)
    assert again.returncode == 1 and "the product differs" in again.stdout, again.stdout + again.stderr


@pytest.mark.full
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_two_tables_are_checked_together_wherever_either_changes_rows(tables, tmp_path):
    name = "tables/configs/triton_3_1_0/E=2,N=16,device_name=Triton_interpreter"
    Table({1: TILE}).save(tmp_path / f"{name}.json")
    Table({1: TILE | {"USE_TMA": True}, 3: TILE | {"BLOCK_SIZE_K": 24}}).save(tmp_path / f"{name}_down.json")
    _, down = tables(*SIZES, "--check", "--out", "tables", "--json", status=1)
    assert [(row["tokens"], row["status"]) for row in down["rows"]] == [(1, "ok"), (3, "failed")]


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_table_is_not_written_unless_every_row_has_passed(engine, tmp_path, monkeypatch):
    def no_winners(kernel, workloads, **_):
        fields = {"kernel": "k", "dtype": None, "device": "cpu", "trials": [], "notes": ["None passed."]}
        return [vt.Result(shape=shape, **fields) for shape in workloads]

    monkeypatch.setattr(Engine, "kernel", lambda self, kind: None)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    sizes = {"experts": 2, "top_k": 1, "hidden_size": 32, "intermediate_size": 16}
    [table] = vt.tables(engine="vllm", out=tmp_path / "out", batch_sizes=[1], tune=no_winners, **sizes)
    assert (table.passed, table.path, table.rows[0].reason) == (False, None, "None passed.")
    assert table.file == "E=2,N=16,device_name=Triton_interpreter.json"
    assert list((tmp_path / "out").iterdir()) == []


def test_a_row_comes_back_from_the_command_line_that_reproduces_its_failure():
    row = TILE | {"down_USE_TMA": True}
    [shape] = parse_shapes([f'row="{DENSE.starting_from(row).row}"'])
    assert replace(DENSE, **shape).given_row == row


def test_a_missing_engine_and_a_row_that_names_code_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "E=2,N=16,device_name=Triton_interpreter.json"
    Table({1: TILE | {"ir_override": "x.ptx"}}).save(path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(Engine, "package", None)
    with pytest.raises(vt.InputError, match=r"vLLM is not installed. .* known to work with vllm 0.36"):
        vt.tables(engine="vllm", check=True, out=tmp_path)
    monkeypatch.setattr(Engine, "package", tmp_path)
    with pytest.raises(vt.InputError, match=r"'ir_override' is 'x.ptx'. It must be a number"):
        vt.tables(engine="vllm", check=True, out=tmp_path)
    Table({1: TILE | {"down_num_warps": 4}}).save(path)
    with pytest.raises(vt.InputError, match="key 1: the engines have no parameter that starts with down_"):
        vt.tables(engine="vllm", check=True, out=tmp_path)


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_row_is_timed_beside_the_engines_choice_even_if_time_ran_out_before_that(engine, tmp_path):
    def tune(kernel, workloads, *, seconds, **_):
        [shape] = workloads
        bucket = shape | {"M": [1, 2**20], "routing": [1, 9]}
        made = entry(16, shape=shape, bucket=bucket, config=TILE, default_us=None if seconds else 30.0)
        return [SimpleNamespace(entry=made, notes=[], trials=[])]

    sizes = {"experts": 2, "top_k": 1, "hidden_size": 32, "intermediate_size": 16}
    [table] = vt.tables(engine="vllm", batch_sizes=[2], seconds=5, out=tmp_path, tune=tune, **sizes)
    assert [row.before_us for row in table.rows] == [30.0] and table.notes == []
