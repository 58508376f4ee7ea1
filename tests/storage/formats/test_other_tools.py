"""Other tools' files, in and out."""

import csv
import gzip
import json

import pytest
from facts import entry, rows, scope
from hypothesis import given, settings
from hypothesis import strategies as st

import veritune as vt
from veritune.storage.bucket import Bucket
from veritune.storage.formats.moe_tables import nearest_ranges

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


@pytest.mark.triton
def test_what_tritons_autotuner_writes_is_read(db, tmp_path, monkeypatch):
    from types import SimpleNamespace

    import triton
    from triton.runtime import autotuner

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(autotuner, "triton_key", lambda: "key")
    monkeypatch.setattr(
        autotuner, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: None))
    )
    monkeypatch.setattr("triton.compiler.compiler.make_backend", lambda _: SimpleNamespace(hash=lambda: ""))

    def scale(x, M, N, BLOCK):
        pass

    configs = [triton.Config({"BLOCK": block}, num_warps=8) for block in (32, 64, 128)]
    tuner = triton.autotune(configs, key=["M", "N"])(triton.runtime.JITFunction(scale))
    tuner.configs_timings = dict(
        zip(configs, [[0.3, 0.1, 0.4], [0.2, 0.2, 0.2], [float("inf")] * 3], strict=True)
    )
    tuner.check_disk_cache((512, 64, "torch.int32", "torch.float16"), configs, lambda: None)

    assert db.import_(tmp_path / "cache", sizes=["M", "N"]).trials == 3
    [found] = db.entries()
    assert (found.kernel, found.dtype, found.shape, found.time_us) == (
        "scale",
        "float16",
        {"M": 512, "N": 64},
        200,
    )
    assert found.config == {"BLOCK": 64, "num_warps": 8, "num_ctas": 1, "num_stages": 3}


CACHE = """{"device_name": "", "kernel_name": "blur", "problem_size": [640, 480],
"tune_params_keys": ["block"], "objective": "time", "cache": {
"16": {"block": 16, "time": 2.5},
"32": {"block": 32, "time": 1.5},
"64": {"block": 64, "time": "RuntimeFailedConfig"},"""


def test_an_interrupted_kernel_tuner_cache_imports_and_so_does_the_rest_of_it_later(db, tmp_path):
    (file := tmp_path / "cache.json").write_text(CACHE)
    assert db.import_(file, device="NVIDIA A100").trials == 3
    file.write_text(CACHE + '"128": {"block": 128, "time": 0.5}}}')
    counts = db.import_(file, device="NVIDIA A100")
    [found] = db.entries()
    assert (counts.added, counts.replaced, counts.trials) == (1, 1, 1)
    assert (found.kernel, found.device, found.config, found.time_us) == (
        "blur",
        "NVIDIA A100",
        {"block": 128},
        500,
    )
    assert found.shape == {"size_0": 640, "size_1": 480}
    assert db.prune().trials == 0 and db.prune(days=0, imported=True).entries == 2 and db.entries() == []


def test_failures_are_read_as_kernel_tuner_1_5_writes_them(db, tmp_path):
    failures = '"8": {"block": 8, "__error__": "InvalidConfig"}, '
    failures += '"4": {"block": 4, "compile_time": 9.5, "__error__": "CompilationFailedConfig"},'
    (file := tmp_path / "cache.json").write_text(CACHE + failures)
    db.import_(file, format="kernel_tuner")
    [found] = db.entries()
    statuses = {trial.config["block"]: trial.status for trial in db.trials(found.scope, found.shape)}
    assert statuses == {4: "failed", 8: "skipped", 16: "ok", 32: "ok", 64: "failed"}


def test_t4_takes_what_it_lacks_from_the_user_and_its_wrong_configs_never_win(db, tmp_path):
    results = [
        {
            "configuration": {"block": block},
            "invalidity": "correct",
            "correctness": right,
            "times": {"runtimes": [ms]},
        }
        for block, right, ms in [(16, 1, 2), (32, 0, 1)]
    ]
    (file := tmp_path / "t4.json.gz").write_bytes(gzip.compress(json.dumps({"results": results}).encode()))
    db.import_(file, kernel="blur", dtype="fp16", sizes={"n": 64})
    [found] = db.entries()
    assert (found.kernel, found.dtype, found.shape, found.config) == (
        "blur",
        "float16",
        {"n": 64},
        {"block": 16},
    )


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("table.json", '{"1": {"a": 1}}', {}, "name must give its sizes"),
        (VLLM, '{"one": {"a": 1}}', {}, "not a number of tokens"),
        (VLLM, '{"1": {"a": [1]}}', {}, "key 1: 'a' is a list"),
        (VLLM, '{"triton_version": "3.5.0"}', {}, "no configs"),
        (VLLM, '{"1": {"a": 1}', {}, "cut short"),
        (VLLM, '{"1": {"a": 1}}', {"format": "t4"}, "in the format vllm, not t4"),
        (VLLM, "{}", {"format": "yaml"}, 'no format "yaml"'),
        ("f.autotune.json", '{"key": [1], "configs_timings": [[1, 2]]}', {}, "config 1 must be a pair"),
        ("f.autotune.json", '{"key": [1], "configs_timings": []}', {}, "no config that ran"),
        ("cache.json", CACHE, {"sizes": ["n"]}, "has 2 sizes"),
        ("cache.json", CACHE.replace("blur", "\\ud800"), {}, "is not text"),
        ("winners.csv", "kernel,time\nk,1\n", {}, "CSV file cannot be imported"),
    ],
)
def test_a_bad_file_is_named_and_nothing_of_the_others_is_imported(
    db, tmp_path, name, text, options, message
):
    (tmp_path / name).write_text(text)
    good = [] if options else [save(tmp_path / SGLANG, table(1))]
    with pytest.raises(vt.InputError, match=message):
        db.import_(*good, tmp_path / name, **options)
    assert rows(db) == []


def test_no_csv_cell_can_become_a_formula(db, tmp_path):
    config = {"=a": "+1+1", "b": " @SUM(A1)", "c": "x;=1", "d": "\t=1", "e": "one\n-two", "shift": -1}
    db.add([entry(1, scope=scope(kernel='=HYPERLINK("x")', device='Größe, "2"'), config=config)])
    db.export(tmp_path / "winners.csv")
    with (tmp_path / "winners.csv").open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert (row.pop("config.shift"), row["time_us"], row["device"]) == ("-1", "10.0", 'Größe, "2"')
    assert row["kernel"] == '\'=HYPERLINK("x")'
    parts = [part for cell in [*row, *row.values()] for line in cell.splitlines() for part in line.split(";")]
    assert not [part for part in parts if part.strip().startswith(("=", "+", "-", "@"))]
