import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veritune import InputError
from veritune.storage.formats.shapes import MAX_BYTES, MAX_LINES, MAX_ROWS, DeclaredSizes, ShapesFile

SIZES = DeclaredSizes(
    "sum", ("rows", "cols", "op"), ("rows", "cols"), kinds={"rows": int, "cols": int, "op": str}
)
CLEAN = [({"rows": 4096, "cols": 64}, "bfloat16"), ({"rows": 8, "cols": 1024}, "float16")]
TEXT = "rows,cols,dtype\n4096,64,bf16\n8,1024,fp16\n"
OBJECTS = [{**shape, "dtype": dtype} for shape, dtype in CLEAN]
LINES = "".join(f"{json.dumps(each)}\n" for each in OBJECTS)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(contents, sizes=SIZES, filled=()):
        (tmp_path / "shapes").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return [(row.sizes, row.dtype) for row in ShapesFile("shapes").rows(sizes, filled)]

    return read


AS_SAVED = {
    "a BOM and CRLF": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR and no last line break": TEXT.replace("\n", "\r").rstrip(),
    "UTF-16 with tabs": TEXT.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no BOM": TEXT.encode("utf-16-be"),
    "Windows-1252": ("Größen\n" + TEXT).encode("cp1252"),
    "gzip": gzip.compress(TEXT.encode()),
    "sep": "sep=:\n" + TEXT.replace(",", ":"),
    "case, spaces and quotes": ' ROWS , "Cols" ,Data Type\n "4096" ,\xa064, TORCH.BFLOAT16\n8,="1024",Half\n',
    "a title and empty rows": '"Sweep of rows, cols";;\nrows cols\n;;\n' + TEXT.replace(",", ";") + ";;\n\n",
    "a title with an open quote": 'The 19" rack\n"draft\n' + TEXT,
    "a table off the corner": ",,,,\n,rows,cols,dtype,\n,4096,64,bf16,\n,8,1024,fp16,look here\n",
    "comments": '# rows,cols\nrows,cols,dtype\n# "a\n4096,64,bf16 # big, slow\n"# b, c",,\n8,1024,fp16\n// d',
    "NumPy": "# rows cols dtype\n4.096000e+03  6.4e1 bf16\n  8 1024.0\tfp16 \n",
    "Markdown": "| rows | cols | dtype |\n|---|:--:|--:|\n| 2^12 | 64 | bf16 |\n| 8 | 1_024 | fp16 |\n",
    "row numbers": "#,rows,cols,dtype\n#1,4096,64,bf16\n#2,8,1024,fp16\n",
    "decimal commas": "rows;cols;dtype\n4.096;64,0;bf16\n8,00;1.024,00;fp16\n",
    "thousands under commas": 'rows,cols,dtype\n"4,096",64,bf16\n8,"1,024",fp16\n',
    "thousands beside a point": "rows\tcols\tdtype\n4,096\t64.0\tbf16\n8\t1 024\tfp16\n",
    "notes": 'note,rows,cols,dtype,count\n"a,\n# b",4096,64,bf16,3\nsmall,,,,\n,8,1024,fp16\n',
    "repeats": "rows,cols,ROWS,dtype,n\n4096,64,4096.0,bf16,1\n8,1024,,fp16,2\n8,1024,,fp16,3\n",
    "joined files": "rows,cols,dtype\n4096,64,bf16\n\ufeffDtype,Cols,Rows\nfp16,1024,8\n",
    "other kernels": "kernel,rows,cols,dtype\nsum,4096,64,bf16\nmax,x,,\nSum,8,1024,fp16\n",
    "kernel as a label": "kernel,rows,cols,dtype\nup,4096,64,bf16\ndown,8,1024,fp16\n",
    "JSON": json.dumps(OBJECTS, indent=2).encode("utf-16"),
    "JSON Lines": "\ufeff# from the trace\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "objects over several lines": "".join(json.dumps(each, indent=1) for each in OBJECTS),
    "JSON of other types": '[{" Rows": 4096.0, "COLS": "64", "op": null, "dtype": "bf16", "x": [1]}, {},'
    '{"rows": 8, "cols": 1024, "dtype": "c10::Half"}]',
    "JSON as veritune prints it": json.dumps([{"kernel": "sum", "shape": s, "dtype": d} for s, d in CLEAN]),
    "a list under a key": json.dumps({"dtype": "bf16", "shapes": [CLEAN[0][0], OBJECTS[1]]}),
}


@pytest.mark.parametrize("contents", AS_SAVED.values(), ids=AS_SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, contents):
    found = read(contents)
    assert found == CLEAN and {type(size) for shape, _ in found for size in shape.values()} == {int}


REFUSED = [
    ("rows;cols\n8;8\n4.096;8\n", "line 3: rows is '4.096', which may mean 4096 or 4.096"),
    ("rows\tcols\n8\t1,024\n", "line 2: cols is '1,024', which may mean"),
    ("rows;cols\n8.0;8,0\n4.000;8\n", "line 3: rows is '4.000', which may mean 4000 or 4."),
    ('[{"rows": "4,096", "cols": 8}]', "row 1: rows is '4,096', which may mean"),
    ("rows,cols\n16,384,512\n", "line 2 has 3 cells under 2 columns. Does a number hold a comma"),
    ("rows,cols,\n16,384,512\n", "line 2 has 3 cells under 2 columns"),
    ("rows,cols,note\n4,096,512\n", "line 2: cols is '096', like the end of 4,096"),
    ("rows,cols\n1.05E+06,8\n", "line 2: rows is '1.05E+06', which a spreadsheet may have rounded"),
    ("title\n\nrows,cols\n64.5,8\n", "line 4: rows is '64.5'. It must be a whole number"),
    ("rows,cols\n4k,8\n", "line 2: rows is '4k'"),
    ("rows,cols\ntrue,8\n", "line 2: rows is 'true'"),
    ("rows,cols\n1e400,8\n", "line 2: rows is not a finite number"),
    ('{"rows": NaN, "cols": 8}', "line 1: rows is not a finite number"),
    ("rows,cols\n#REF!,8\n", "line 2: rows is '#REF!', a spreadsheet's error"),
    ("rows,cols\n8,#N/A\n", "line 2: cols is '#N/A'"),
    ("rows,cols,dtype\n8,8,bf61\n", 'line 2: There is no dtype "bf61"'),
    ("rows,cols,Rows\n8,8,8\n8,8,16\n", "line 3: rows is given twice, as 8 and as 16"),
    ('{"rows": 8, "cols": 8}\n{"rows": 8, "rows": 9}', "line 2: rows is given twice"),
    ('{"rows": [8, 16], "cols": [8, 16]}', "line 1: rows is a list"),
    ("[[8, 8]]", "row 1 is a list. A shape is an object"),
    ("rows and cols\nrows,col\n8,8\n", "line 2: sum needs a column for cols"),
    ("8,8\n", "has no header"),
    ("rows,cols\n", "holds no shapes"),
    ("[]", "holds no shapes"),
    (" \n", "is empty"),
    ("rows,cols\n8,8\n16", "line 3 has 1 cells under 2 columns. Is the file cut short?"),
    ("rows,cols,count\n8,8,1\n16,40", "line 3 has 2 cells under 3 columns. Is the file cut short?"),
    ('rows,cols\n8,8\n8,"40', "line 3 cannot be read"),
    ('rows,cols,note\n8,8,"a\n16,16,"b"\n', "line 2 cannot be read"),
    (LINES[:-9], "line 2, column 36 is not valid JSON"),
    (json.dumps(OBJECTS)[:-1], "Is the file cut short?"),
    (gzip.compress(TEXT.encode())[:-9], "damaged or cut short"),
    (TEXT.encode("utf-16")[:-1], "damaged or cut short"),
    ("[" * 100_000, "nested too deeply"),
    ('{"rows": ' + "9" * 5000 + "}", "a number that is too long"),
    (b"PK\x03\x04\x14\0", "Save the sheet as CSV"),
    ("rows,cols\n" + "".join(f"{n},1\n" for n in range(MAX_ROWS + 1)), "more than 10000 different rows"),
    (TEXT + "\n" * MAX_LINES, "more than 250000 lines"),
    ("[" + "{}," * MAX_LINES + "{}]", "lines or objects"),
]


@pytest.mark.parametrize(("contents", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_what_is_ambiguous_or_damaged_is_refused_with_its_row_and_cause(read, contents, message):
    with pytest.raises(InputError, match=r"^shapes") as refusal:
        read(contents)
    assert message in str(refusal.value)


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 1)], ids=["plain", "gzip"])
def test_a_file_past_the_limit_is_refused(read, pack):
    with pytest.raises(InputError, match="more than 16 MB, which is the limit for a file of shapes"):
        read(pack(TEXT.encode().ljust(MAX_BYTES + 1)))


def test_letter_case_counts_only_where_it_tells_sizes_apart(read):
    both = DeclaredSizes("both", ("K", "k", "Dk", "dK", "n"), ("K", "k"))
    assert read("k,K,N\n1,2,3\n", both) == [({"k": 1, "K": 2, "n": 3}, None)]
    with pytest.raises(InputError, match="line 1: both needs a column for k"):
        read("K,K\n1,2\n", both)
    with pytest.raises(InputError, match="line 1: 'DK' fits both's sizes Dk and dK alike"):
        read("k,K,DK\n1,2,3\n", both)


def test_a_value_takes_the_type_that_its_size_declares(read):
    sizes = DeclaredSizes(
        "f", ("p", "flag", "mode", "pad", "kernel"), kinds={"p": float, "flag": bool, "mode": str}
    )
    rows = read("p;flag;mode;pad;kernel\n1;1;none;same;3\n0,125;FALSE;8;None;5.0\n", sizes)
    assert [repr(list(shape.values())) for shape, _ in rows] == [
        "[1.0, True, 'none', 'same', 3]",
        "[0.125, False, '8', None, 5]",
    ]


def test_a_size_that_is_filled_in_needs_no_column(read):
    assert read("rows\n8\n16\n", filled=["cols"]) == [({"rows": 8}, None), ({"rows": 16}, None)]


def test_every_column_is_a_size_where_the_kernel_names_none(read):
    assert read("Shapes\na;b;dtype\n1;2;bf16\n", DeclaredSizes("f", None)) == [({"a": 1, "b": 2}, "bfloat16")]


def test_ignored_columns_are_named_so_that_a_misspelt_one_is_seen(read, caplog):
    read("rows,cols,count,opp\n8,8,3,max\n")
    assert caplog.messages == [
        """shapes: ignoring 'count' and 'opp': sum has no such size. Did you mean "op"?"""
    ]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 2**40), st.integers(0, 2**40)), min_size=1, max_size=4, unique=True),
    st.text(' ,;\t|"#\nab', max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_no_note_changes_the_shapes_beside_it(tmp_path_factory, shapes, note, delimiter, quoting, encoding):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "notes.csv"
    rows = [("rows", "note", "cols"), *((rows, note, cols) for rows, cols in shapes)]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    path.write_bytes(text.getvalue().encode(encoding))
    assert [tuple(row.sizes.values()) for row in ShapesFile(path).rows(SIZES)] == shapes
