import pytest
from facts import rows

import veritune as vt

VLLM = "E=8,N=1792,device_name=NVIDIA_H200.json"
CACHE = """{"kernel_name": "blur", "problem_size": [640, 480], "tune_params_keys": ["block"], "cache": {
"16": {"block": 16, "time": 2.5}}}"""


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
        ("results0.csv", "Validator,PT_VERSION,2.5.0\n", {}, "TunableOp, which are not supported"),
        ("untuned.csv", "GemmTunableOp_Half_TN,tn_8_8_8\n", {}, "TunableOp, which are not supported"),
    ],
)
def test_a_bad_file_is_named_and_nothing_of_the_others_is_imported(
    db, tmp_path, name, text, options, message
):
    (tmp_path / name).write_text(text)
    (table := tmp_path / "E=4,N=64,device_name=NVIDIA_H20.json").write_text('{"1": {"BLOCK_SIZE_M": 16}}')
    good = [] if options else [table]
    with pytest.raises(vt.InputError, match=message):
        db.import_(*good, tmp_path / name, **options)
    assert rows(db) == []


def test_a_broken_file_in_a_folder_is_named_and_skipped_unless_all_are(db, tmp_path, caplog):
    (folder := tmp_path / "cache").mkdir()
    (folder / "cut.autotune.json").write_text('{"key": [8], "configs_ti')
    (folder / f"{VLLM}.gz").write_bytes(b"\x1f\x8b no gzip")
    with pytest.raises(vt.InputError, match="damaged"):
        db.import_(folder)
    caplog.clear()
    (folder / VLLM).write_text('{"1": {"BLOCK_SIZE_M": 16}}')
    assert db.import_(folder).added == 1
    assert [message.endswith("The file was skipped.") for message in caplog.messages] == [True, True]
    assert "cut.autotune.json" in caplog.text and f"{VLLM}.gz" in caplog.text
