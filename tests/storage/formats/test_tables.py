import gzip
import json

import pytest
from facts import entry, scope
from hypothesis import given, settings
from hypothesis import strategies as st

import veritune as vt
from veritune.storage.bucket import Bucket
from veritune.storage.formats.tables import nearest_ranges
from veritune.storage.records import Revocation

VLLM = "E=8,N=1792,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,64].json"
SGLANG = (
    "configs/triton_3_5_1/E=8,N=1792,device_name=NVIDIA_H20-3e,dtype=int8_w8a8,block_shape=[128, 64],"
    "per_channel_quant=True_down.json"
)
DENSE = "N=576,K=7168,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8"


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
        ("vllm", VLLM.replace(".json", "_down.json"), {"512": {"USE_TMA": False}} | table(1024)),
        ("vllm", "E=8,N=64,device_name=AMD_X,dtype=int4_w4a16,backend=flydsl.json", {"1": {"tile_m": 16}}),
        ("vllm", "E=8,N=64,device_name=Intel(R)_X.json", {"1": {"grf_mode": "256"}}),
        ("vllm", "E=8,N=64,device_name=X,dtype=nvfp4.json", {"1": {"fc2": {"a": 1}, "fc1": {"a": 2}}}),
        ("vllm", f"{DENSE},block_shape=[128,128].json", table(1, 2)),
        ("vllm", "headdim=64,dstate=128,device_name=X,cache_dtype=float32.json", table(1)),
        ("sglang", f"{DENSE},block_shape=[128, 128].json", table(1, 2)),
        ("sglang", f"{DENSE}_channelwise.json", {"1": None} | table(2)),
        ("sglang", "configs/triton_3_4_0/E=8,N=64,device_name=,dtype=int4_w4a16.json", table(1)),
        ("sglang", "csgmv_configs/triton_3_5_1/lora_shrink,K=64,R=8,S=1,device=X.json", table(1)),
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


def winner(block, m=16, sizes=None, created="2026-01-01", **fields):
    shape = {"M": m, "E": 8, "N": 64, **(sizes or {})}
    return entry(block, scope=scope(**fields), shape=shape, bucket=Bucket.exact(shape), created=created)


@pytest.mark.parametrize(("indent", "end"), [(4, ""), (2, "\n")])
def test_a_table_keeps_its_indent_and_its_last_byte(db, tmp_path, indent, end):
    (tmp_path / VLLM).write_text(text := json.dumps(table(1, 2), indent=indent) + end)
    db.import_(tmp_path / VLLM)
    assert db.import_(save(tmp_path / "usual" / VLLM, table(1, 2))).added == 0
    db.export(tmp_path / "out", format="vllm")
    assert written(tmp_path / "out") == {VLLM: text}


def test_numbers_that_a_spreadsheet_wrote_are_ints_or_refused(db, tmp_path):
    db.import_(save(tmp_path / VLLM, {"1": {"BLOCK_SIZE_M": 16.0, "num_warps": " 4", "USE_TMA": "false"}}))
    assert json.dumps(db.entries()[0].config) == '{"BLOCK_SIZE_M": 16, "USE_TMA": false, "num_warps": 4}'
    for value in (16.5, "1G", True):
        with pytest.raises(vt.InputError, match="must be a whole number"):
            db.import_(save(tmp_path / VLLM, {"1": {"BLOCK_SIZE_M": value}}))


@pytest.mark.parametrize(
    ("other", "name", "value"),
    [
        ({"sizes": {"K": 2048}}, "K", 4096),
        ({"dtype": "float16"}, "dtype", "bf16"),
        ({"arguments": {"w": "bfloat16 order=1,0"}}, "w", "bfloat16"),
        ({"arguments": {"w": "uint8"}}, "w", "bfloat16"),
        ({"arguments": {"w": "bfloat16", "bias": "bfloat16"}}, "bias", ""),
        ({"device": "NVIDIA H200 NVL"}, "device", "NVIDIA H200"),
    ],
)
def test_winners_that_one_name_cannot_tell_apart_are_refused_until_one_is_chosen(
    db, tmp_path, other, name, value
):
    usual = {"sizes": {"K": 4096}, "arguments": {"w": "bfloat16"}}
    db.add([winner(1, **usual), winner(2, m=32, **usual | other)])
    with pytest.raises(vt.InputError, match=rf"differ in {name} \(.*--only"):
        db.export(tmp_path / "out", format="vllm")
    assert not (tmp_path / "out").exists()
    assert db.export(tmp_path / "out", format="vllm", only={name: value}).added == 1
    assert ['"BLOCK": 1' in text for text in written(tmp_path / "out").values()] == [True]


def test_imports_of_one_name_for_other_sizes_do_not_merge(db, tmp_path):
    for k, document in [(1024, table(1)), (2048, table(2))]:
        db.import_(save(tmp_path / VLLM, document), sizes={"K": k})
    with pytest.raises(vt.InputError, match=r"K \(1024 or 2048\)"):
        db.export(tmp_path / "out", format="vllm")
    with pytest.raises(vt.InputError, match=r"No entry has K=512\. They have 1024 or 2048"):
        db.export(tmp_path / "out", format="vllm", only={"K": 512})


def test_quantised_weights_and_dense_products_get_tables_of_their_own(db, tmp_path):
    db.add([winner(1, arguments={"w": dtype}) for dtype in ("bfloat16", "float8_e4m3fn", "int8")])
    plain, fp8 = {"M": 1, "N": 2, "K": 3}, scope(kernel="gemm", dtype="float8_e4m3fn")
    for shape in (plain, plain | {"block_n": 128, "block_k": 128}):
        db.add([entry(1, scope=fp8, shape=shape, bucket=Bucket.exact(shape))])
    db.export(tmp_path / "out", format="vllm")
    tables = written(tmp_path / "out")
    dense = tables.pop("N=2,K=3,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json")
    assert json.loads(dense) == {"1": {"BLOCK": 1}}  # Its loader fails on a version.
    assert {name.partition("H200")[2] for name in tables} == {
        ".json",
        ",dtype=fp8_w8a8.json",
        ",dtype=int8_w8a16.json",
    }


def test_no_row_is_dropped_in_silence(db, tmp_path, caplog):
    name = "E=8,N=64,device_name=NVIDIA_H200.json"
    db.import_(save(tmp_path / "configs/triton_3_1_0" / name, table(4)), kernel="k")
    db.import_(save(tmp_path / "out" / name, table(1, 2, 8)), kernel="k")
    [wrong] = [row for row in db.entries() if row.shape["M"] == 8]
    db.add([Revocation(scope=wrong.scope, config=wrong.config, shape=wrong.shape, reason="wrong")])
    db.add([winner(1), winner(2, code="edited", created="2026-02-02"), entry(3)])
    db.export(tmp_path / "out", format="vllm")
    rows = json.loads(written(tmp_path / "out")[name])
    assert rows == {"triton_version": "3.6.0", **table(1, 2), "16": {"BLOCK": 2}}
    for words in ("fits 1 entry of k", "sglang triton 3.1.0", "found wrong", "M = 16", "its rows for M = 8"):
        assert words in caplog.text
