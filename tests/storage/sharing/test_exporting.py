import gzip
import json
import os

import pytest
from facts import entry, revocation, scope
from typer.testing import CliRunner

import veritune as vt
from veritune.storage.bucket import Bucket
from veritune.tuner.cli.app import app

TABLE = "E=8,N=64,device_name=NVIDIA_H200.json"
FILES = [
    ("out.json", None),
    ("out.json.gz", None),
    ("out.txt", None),
    ("out.csv", None),
    ("out.py", None),
    ("one.json", "vllm"),
    (f"tables/{TABLE}", "vllm"),
    (f"tables/configs/triton_3_6_0/{TABLE}", "sglang"),
]
OTHERS = [
    b'{"hidden_size": 4096}',
    b'{"0": {"a": "cat"}}',
    b"kernel,b\n1,2\n",
    b"\0\1\2",
    gzip.compress(b"notes"),
]


def row(block, **sizes):
    shape = {"M": 1, "E": 8, "N": 64} | sizes
    return entry(block, shape=shape, bucket=Bucket.exact(shape))


@pytest.mark.parametrize(("name", "format"), FILES)
def test_only_an_empty_file_or_one_of_the_same_kind_is_replaced_without_force(db, tmp_path, name, format):
    db.add([row("wide")])
    file, target = tmp_path / name, tmp_path / name.partition("/")[0]
    file.parent.mkdir(parents=True, exist_ok=True)
    for other in OTHERS:
        file.write_bytes(other)
        with pytest.raises(vt.InputError, match=r"would be lost.*--force"):
            db.export(target, format=format)
        assert file.read_bytes() == other
    db.export(target, format=format, force=True)
    whole = file.read_bytes()
    for replaceable in (b"", b"\n", whole, whole[:-5]):
        file.write_bytes(replaceable)
        db.export(target, format=format)
        assert file.read_bytes() == whole


def test_no_table_is_written_if_one_is_refused(db, tmp_path):
    db.add([row(1, E=4), row(2), row(3, E=16)])
    (tmp_path / TABLE).write_text("notes")
    with pytest.raises(vt.InputError, match="is not a table"):
        db.export(tmp_path, format="vllm")
    assert [path.name for path in tmp_path.glob("*.json")] == [TABLE]


def test_not_even_force_replaces_the_database_itself(new, tmp_path):
    exported, stored = new("json", row(1)), new("sqlite", row(1))
    os.link(exported.store.name, tmp_path / "hard.json")
    (tmp_path / "soft.csv").symlink_to(exported.store.name)
    targets = [(exported, name) for name in (exported.store.name, "hard.json", "soft.csv")]
    for db, name in [*targets, (stored, f"{stored.store.name}-wal")]:
        with pytest.raises(vt.InputError, match="the database itself"):
            db.export(tmp_path / name, force=True)


def test_check_writes_nothing_and_fails_until_the_module_is_exported_again(db, tmp_path):
    def export(*words):
        return CliRunner().invoke(app, ["export", str(file), *words], catch_exceptions=False)

    file = tmp_path / "winners.py"
    db.add([entry(1), entry(2, scope=scope(compiler="triton 3.5.0"))])
    only = ["--only", "compiler=triton 3.6.0"]
    assert export("--check", *only).exit_code == 1 and not file.exists()
    assert json.loads(export("--json", *only).stdout)["added"] == 1
    db.add([entry(1, time_us=9)])  # The same winner, timed again.
    assert export("--check", *only).exit_code == 0
    db.add([revocation(1), revocation(2, scope=scope(compiler="triton 3.5.0"))])
    assert [export(*words).exit_code for words in (["--check"], [], ["--check"])] == [1, 0, 0]
    assert "BLOCK" not in file.read_text()
    with pytest.raises(vt.InputError, match="nothing for misspelt"):
        export("--kernel", "misspelt")
