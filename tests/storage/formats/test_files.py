import gzip
import tracemalloc

import pytest
from facts import entry, scope

import veritune as vt
from veritune.storage.formats.files import read_text
from veritune.storage.formats.recording import read_recording
from veritune.storage.formats.shapes import ShapesFile

# Short, or full of punctuation: the texts that an encoding is most easily mistaken for another on.
TEXTS = [
    "x",
    "n\n1\n",
    '[{"n":1},{"n":22}]',
    "| n | k |\n|---|---|\n| 1 | 2 |\n",
    "rows;cols\r\n4\u00a0096;1,5\r\n",
    "~!@#$%^&*()_+\na\u00a0b\n",
    "Größen in µs\nrows,cols\n64,128\n",
    "# coding: latin-1 é €\nn\n1\n",
    "BLOCK,status,time_us\n" + "64,ok,1.5\n" * 2000 + "# é\n",
]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return read_text(tmp_path / "file", 1 << 20, "a test")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_text_is_read_as_it_was_saved(read, encoding):
    assert [read(text.encode(encoding)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_dropped_before_any_script(read, encoding):
    for text in ["形状の表\nn\n1\n", "Размеры\nn\n1\n", "🚀\nn\n1\n"]:
        assert read(f"\ufeff{text}".encode(encoding)) == read(text.encode()) == text


def test_a_byte_order_mark_is_dropped_from_a_file_with_a_line_in_another_encoding(read):
    assert read("n\n1\n".encode("utf-8-sig") + "# é\n".encode("cp1252")) == "n\n1\n# é\n"


@pytest.mark.parametrize("padding", range(3))
def test_a_long_export_is_recognised_wherever_its_start_is_cut(db, tmp_path, padding):
    db.add([entry(1, scope=scope(kernel="k" * padding + "形" * 6000))])
    assert db.export(tmp_path / "winners.csv") == db.export(tmp_path / "winners.csv")


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "cp1251"])
def test_a_title_in_another_code_page_leaves_the_rows_readable(read, encoding):
    title = "Размеры" if encoding == "cp1251" else "形状、表。"
    assert read(f"{title}\nrows,cols\n64,128\n".encode(encoding)).endswith("\nrows,cols\n64,128\n")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"\xff\xfe", "is empty"),
        (b"PK\x03\x04rest", "is a workbook"),
        (b"\x7fELF\x02\x01\x01" + bytes(range(256)), "is not text"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is not text"),
        (bytes(64), "is not text"),
        (b"rows,cols\n64,128\n\0\0\0", "is not text"),
        ("n\n1\n".encode("utf-16")[:-1], "is not text"),
        ("n\n1\n".encode("utf-16-le")[:-1], "is not text"),
        ("n\n1\n".encode("utf-32-le"), "is not text"),
        ("n\n1\n".encode("utf-32-be"), "is not text"),
    ],
)
def test_what_is_not_a_text_is_refused(read, data, cause):
    with pytest.raises(vt.InputError, match=cause):
        read(data)


@pytest.mark.slow
def test_a_gzip_that_unpacks_past_the_limit_is_refused_with_little_memory(db, tmp_path):
    (bomb := tmp_path / "bomb.json.gz").write_bytes(gzip.compress(bytes(16 << 20)) * 64)
    for reader in (db.import_, read_recording, ShapesFile, lambda path: vt.Database(path).entries()):
        tracemalloc.start()
        try:
            with pytest.raises(vt.VerituneError, match="which is the limit"):
                reader(bomb)
            assert tracemalloc.get_traced_memory()[1] < 32 << 20
        finally:
            tracemalloc.stop()
