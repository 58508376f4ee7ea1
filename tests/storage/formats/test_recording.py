import csv
import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veritune.storage.errors import InputError
from veritune.storage.formats.imported import Measurement
from veritune.storage.formats.recording import read_recording, write_recording
from veritune.storage.values import key_of

HEADER = "BLOCK,mode,status,time_us,compile_s\n"
PLAIN = HEADER + "64,row,ok,1234.5,0.25\n128,col,failed,,0.5\n"
EXPECTED = [
    Measurement({"BLOCK": 64, "mode": "row"}, "ok", 1234.5, 0.25),
    Measurement({"BLOCK": 128, "mode": "col"}, "failed", None, 0.5),
]
SAVED_AS = {
    "UTF-16 with no BOM": PLAIN.encode("utf-16-le"),
    "plain": PLAIN.encode(),
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode()),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "tabs": PLAIN.replace(",", "\t").encode(),
    "spaces": PLAIN.replace(",", " , ").encode(),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ",").encode(),
    "thousands": PLAIN.replace("1234.5", '"1,234.5"').encode(),
    "empty rows": PLAIN.replace("\n", "\n\n,,,,\n").encode(),
    "empty column": PLAIN.replace("\n", ",\n").encode(),
    "remarks": PLAIN.replace("\n", ",remarks\n").encode(),
    "parameters last": b"status,time_us,compile_s,BLOCK,mode\nok,1234.5,0.25,64,row\nfailed,,0.5,128,col\n",
    "title": f"[H100] timings\n\n{PLAIN}".encode(),
    "capitals": PLAIN.replace("status,time_us", "Status,Time us").replace("ok", "OK").encode(),
    "joined twice": (PLAIN + PLAIN).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    (path := tmp_path / "r.csv").write_bytes(SAVED_AS[form])
    assert read_recording(path) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "holds no configs"),
        ("a,b\n1,2\n", "no header with the columns status and time_us"),
        (PLAIN + "256,row,ok,12", "line 4 has 4 cells.*cut short"),
        (PLAIN + "256,row,ok,12,5,0,5\n", "line 4 has 7 cells"),
        (PLAIN + "256,row,fine,12,1\n", "line 4: status is 'fine'"),
        (PLAIN + "256,row,ok,,1\n", "line 4: time_us is missing"),
        (PLAIN + "256,row,ok,-3,1\n", "line 4: time_us is -3"),
        (PLAIN + "256,row,ok,1e999,1\n", "line 4: time_us is inf"),
        (PLAIN + "256,row,ok,3,soon\n", "line 4: compile_s is 'soon'"),
        (PLAIN + ",,ok,3,1\n", "line 4 has no config"),
        (PLAIN + "64,row,ok,9,1\n", "line 4 has the config of line 2"),
        (PLAIN + "x" * 200_000 + ",row,ok,9,1\n", "line 4: field larger"),
        ("a,a,status,time_us\n1,2,ok,3\n", "line 1: two columns are named 'a'"),
        ("a;status;time_us\n1;ok;1,234\n", "line 2: the comma in '1,234' may mark"),
    ],
    ids=lambda text: text[-24:],
)
def test_a_bad_file_is_refused_with_its_line_and_the_cause(tmp_path, text, message):
    (path := tmp_path / "bad.csv").write_text(text)
    with pytest.raises(InputError, match=f"bad.csv.*{message}"):
        read_recording(path)


VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(),
    st.sampled_from(["16", "1.0", "None", "TRUE", " a", '"a"', "1,024", "nan", "status"]),
)
NAMES = st.text() | st.sampled_from(["a", "b", "status", "Time_us", "{", "a;status;time_us;"])


@pytest.mark.slow
@given(
    st.lists(st.dictionaries(NAMES, VALUES, min_size=1, max_size=3), min_size=1, max_size=4, unique_by=key_of)
)
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
def test_any_configs_come_back_with_their_types(tmp_path_factory, configs):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    write_recording(path, [Measurement(config, "ok", 1.234, None) for config in configs])
    assert [(key_of(row.config), row.time_us) for row in read_recording(path)] == [
        (key_of(config), 1.234) for config in configs
    ]


def test_plain_rows_are_written_plainly(tmp_path):
    write_recording(tmp_path / "r.csv", EXPECTED)
    assert (tmp_path / "r.csv").read_text() == PLAIN


def test_no_text_starts_a_formula(tmp_path):
    texts = ["=1+1", "+a", "-a", "@a", "\t=a"]
    write_recording(tmp_path / "r.csv", [Measurement({"=name": text}, "wrong") for text in texts])
    with (tmp_path / "r.csv").open() as file:
        assert {row[0][0] for row in csv.reader(file)} == {'"'}


def test_a_failed_write_names_the_file_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(InputError, match=r"Cannot write .*taken"):
        write_recording(tmp_path / "taken", EXPECTED)
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
