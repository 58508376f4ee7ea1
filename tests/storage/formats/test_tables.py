import gzip
import json

import pytest
from facts import entry, scope
from hypothesis import given, settings
from hypothesis import strategies as st

import veritune as vt
from veritune.storage.bucket import Bucket
from veritune.storage.formats.tables import nearest_ranges

VLLM = "E=8,N=1792,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,64].json"
SGLANG = (
    "configs/triton_3_5_1/E=8,N=1792,device_name=NVIDIA_H20-3e,dtype=int8_w8a8,block_shape=[128, 64],"
    "per_channel_quant=True_down.json"
)


def table(*keys, warps=4):
    return {str(key): {"BLOCK_SIZE_N": 32, "BLOCK_SIZE_M": 16 * key, "num_warps": warps} for key in keys}


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=4) + "\n")
    return path


def written(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.json")}


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=6, unique=True))
def test_ranges_pick_what_the_nearest_key_does_for_every_m(keys):
    covered = nearest_ranges(keys)
    for m in [*range(50), 10**9]:
        distances = [abs(key - m) for key in keys]
        holding = [key for key, part in covered.items() if Bucket({"M": part}).holds({"M": m})]
        assert holding == [keys[distances.index(min(distances))]]


@pytest.mark.parametrize(
    ("tool", "name", "document"),
    [
        ("vllm", VLLM, {"triton_version": "3.5.0"} | table(1, 2, 16, 24)),
        ("vllm", "E=64,N=320,device_name=AMD_Instinct_MI300X.json", table(24, 1, 16)),
        ("vllm", "E=8,N=64,device_name=NVIDIA_A100-SXM4-80GB,dtype=float32.json", table(1)),
        ("vllm", "E=8,N=64,device_name=NVIDIA_H200_NVL.json", table(1)),
        ("sglang", SGLANG, table(4, 2)),
        ("sglang", "configs/triton_3_1_0/E=8,N=64,device_name=NVIDIA_H200_NVL_down.json", table(1)),
    ],
)
def test_a_table_goes_in_and_out_unchanged_and_is_not_served(db, tmp_path, tool, name, document):
    save(tmp_path / "in" / name, document)
    assert db.import_(tmp_path / "in").added == db.import_(tmp_path / "in" / name).already_had > 0
    db.export(tmp_path / "shared.json")
    vt.Database(tmp_path / "shared.json").export(tmp_path / "out", format=tool)
    assert written(tmp_path / "out") == written(tmp_path / "in")
    assert db.best("fused_moe", db.entries()[0].shape) is None


def test_a_changed_table_takes_the_place_of_the_earlier_one(db, tmp_path):
    for document, replaced in [(table(1, 8, 64), 0), (table(1, 8, 32), 2), (table(1, 8, 64), 2)]:
        assert db.import_(save(tmp_path / "in" / VLLM, document)).replaced == replaced
        db.export(tmp_path / "one.json", format="vllm")
        assert json.loads((tmp_path / "one.json").read_text()) == document
    with pytest.raises(vt.InputError, match="two versions of one table"):
        db.import_(tmp_path / "in", save(tmp_path / "other" / VLLM, table(1)))


def test_two_machines_versions_of_a_table_do_not_mix_after_a_sync(db, tmp_path):
    other, file = vt.Database(tmp_path / "other.db"), save(tmp_path / VLLM, table(1, 2, 8, 64))
    db.import_(file)
    other.import_(file)
    assert db.diff(other) == []
    (third := vt.Database(tmp_path / "third.db")).import_(save(file, later := table(1, 2, 16, warps=8)))
    db.sync(third)
    db.export(tmp_path / "one.json", format="vllm")
    assert json.loads((tmp_path / "one.json").read_text()) == later


def test_a_table_may_be_packed_or_renamed_and_none_is_left_out_in_silence(db, tmp_path, caplog):
    odd = save(tmp_path / "in" / "E=8,N=64,device_name=X,use_cuda=True.json", table(1))
    (tmp_path / "in" / f"{VLLM}.gz").write_bytes(gzip.compress(json.dumps(table(1, 2)).encode()))
    assert db.import_(tmp_path / "in").added == 2 and f"{odd} was left out" in caplog.text
    db.import_(odd, sizes={"E": 4, "N": 32}, device="NVIDIA L4", format="vLLM")
    db.export(tmp_path / "out", format="VLLM")
    assert set(written(tmp_path / "out")) == {VLLM, "E=4,N=32,device_name=NVIDIA_L4.json"}


def test_each_tool_gets_its_own_names_folders_and_version_key(db, tmp_path):
    shape = {"M": 16, "E": 8, "N": 64, "block_n": 128, "block_k": 128}
    nvl = scope(device="NVIDIA H200 NVL", dtype="float8_e4m3fn")
    db.add([entry(1, scope=nvl, shape=shape, bucket=Bucket.exact(shape)), entry(2)])
    for tool in ("vllm", "sglang"):
        db.export(tmp_path / "out", format=tool)
    name = "E=8,N=64,device_name=NVIDIA_H200{},dtype=fp8_w8a8,block_shape=[128,{}128].json".format
    assert {path: json.loads(text) for path, text in written(tmp_path / "out").items()} == {
        name("", ""): {"triton_version": "3.6.0", "16": {"BLOCK": 1}},
        f"configs/triton_3_6_0/{name('_NVL', ' ')}": {"16": {"BLOCK": 1}},
    }


def test_names_from_a_database_cannot_leave_the_folder(db, tmp_path):
    shape = {"M": 1, "E": 1, "N": 1}
    odd = scope(device="../../up", compiler="triton ../../..")
    db.add(
        [
            entry(1, scope=odd, shape=each, bucket=Bucket.exact(each))
            for each in (shape, shape | {"quant": "/../x"})
        ]
    )
    db.export(tmp_path / "a/b/out", format="sglang")
    assert [path.parents[2] for path in tmp_path.rglob("*.json")] == [tmp_path / "a/b/out"]


def test_a_device_chooses_among_a_folders_tables(db, tmp_path):
    save(tmp_path / "in" / VLLM, table(1, 2))
    save(tmp_path / "in" / SGLANG, table(1))
    save(tmp_path / "in/package.json", {"name": "unrelated"})
    assert db.import_(tmp_path / "in", device="H200", kernel="moe", sizes={"K": 4096}).added == 2
    assert {(each.kernel, each.shape["K"]) for each in db.entries()} == {("moe", 4096)}
