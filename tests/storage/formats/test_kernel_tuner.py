import gzip
import json

import pytest

from veritune.storage.errors import InputError
from veritune.storage.formats.imported import Measurement
from veritune.storage.formats.recording import read_recording

CACHE = {
    "tune_params_keys": ["x"],
    "objective": "time",
    "cache": {
        "16": {"x": 16, "time": 1.5, "compile_time": 500.0, "GFLOP/s": 7},
        "32": {"x": 32, "time": "CompilationFailedConfig"},
        "64": {"x": 64, "time": "InvalidConfig"},
    },
}
EXPECTED = [
    Measurement({"x": 16}, "ok", 1500.0, 0.5),
    Measurement({"x": 32}, "failed"),
    Measurement({"x": 64}, "skipped"),
]


def result(x, invalidity="correct", **more):
    return {"configuration": {"x": x}, "times": {}, "invalidity": invalidity, "correctness": 1} | more


def timed(value, unit=""):
    return [{"name": "time", "value": value, "unit": unit}]


@pytest.fixture
def read(tmp_path):
    def read(contents, **limits):
        data = contents if isinstance(contents, bytes) else json.dumps(contents).encode()
        (path := tmp_path / "file.json").write_bytes(data)
        return read_recording(path, **limits)

    return read


def test_a_cache_is_read_in_microseconds_gzipped_or_not(read):
    assert read(CACHE) == read(gzip.compress(json.dumps(CACHE).encode())) == EXPECTED


@pytest.mark.parametrize("ending", [",", ",\n", ""])
def test_the_cache_of_an_interrupted_run_is_read(read, ending):
    assert read((json.dumps(CACHE)[:-2] + ending).encode()) == EXPECTED


def test_a_failure_is_seen_under_another_objective(read):
    cache = CACHE | {"objective": "GFLOP/s", "cache": {"1": {"x": 1, "GFLOP/s": "RuntimeFailedConfig"}}}
    assert read(cache) == [Measurement({"x": 1}, "failed")]


def test_t4_gives_what_the_same_cache_does(read):
    results = [
        result(16, measurements=timed(1.5), times={"compilation": 500.0}),
        result(32, "compile", measurements=timed("CompilationFailedConfig")),
        result(64, "constraints"),
        result(16, measurements=timed(1.6)),
    ]
    assert read({"metadata": {"timeunit": "miliseconds"}, "results": results}) == EXPECTED


def test_t4_times_are_in_the_unit_that_the_file_gives(read):
    results = [
        result(1, measurements=timed(2)),
        result(2, measurements=timed(2, "us")),
        result(3, times={"runtimes": [1, 3]}),
    ]
    rows = read({"metadata": {"timeunit": "seconds"}, "results": results})
    assert [row.time_us for row in rows] == [2e6, 2, 2e6]


def test_an_incorrect_t4_result_has_no_time(read):
    rows = read({"results": [result(1, measurements=timed(2), correctness=0)]})
    assert rows == [Measurement({"x": 1}, "wrong")]


BAD = {
    "line 1, column .* cut short": json.dumps(CACHE)[:-30].encode(),
    "damaged or cut short": gzip.compress(json.dumps(CACHE).encode())[:-12],
    "nested too deeply": b"[" * 100_000,
    "number that is too long": b'{"cache": ' + b"1" * 5000 + b"}",
    "is not a recording": {"1": {"BLOCK": 16}},
    "tune_params_keys must be": {"cache": {}},
    "entry '1' has no value for the parameter 'x'": CACHE | {"cache": {"1": {"time": 1}}},
    "entry '1' must be an object": CACHE | {"cache": {"1": 5}},
    "entry '1': time is nan": CACHE | {"cache": {"1": {"x": 1, "time": float("nan")}}},
    "result 1: 'x' is a list": {"results": [result([1])]},
    "result 2: invalidity is 'odd'": {"results": [result(1, "runtime"), result(2, "odd")]},
    "result 1 has neither": {"results": [result(1)]},
    "unit of time is 'days'": {"results": [result(1, measurements=timed(1, "days"))]},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_its_place_and_the_cause(read, message):
    with pytest.raises(InputError, match=f"file.json.*{message}"):
        read(BAD[message])


def test_a_small_archive_of_a_vast_file_is_refused(read):
    with pytest.raises(InputError, match="more than 1 MB"):
        read(gzip.compress(b" " * (2 << 20)), max_bytes=1 << 20)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*nowhere\.csv: No such file"):
        read_recording(tmp_path / "nowhere.csv")


UNFINISHED = """{"device_name": "", "kernel_name": "blur", "problem_size": [640, 480],
"tune_params_keys": ["block"], "objective": "time", "cache": {
"16": {"block": 16, "time": 2.5},
"32": {"block": 32, "time": 1.5},
"64": {"block": 64, "time": "RuntimeFailedConfig"},"""


def test_an_interrupted_kernel_tuner_cache_imports_and_so_does_the_rest_of_it_later(db, tmp_path):
    (file := tmp_path / "cache.json").write_text(UNFINISHED)
    assert db.import_(file, device="NVIDIA A100").trials == 3
    file.write_text(UNFINISHED + '"128": {"block": 128, "time": 0.5}}}')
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
    (file := tmp_path / "cache.json").write_text(UNFINISHED + failures)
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
