"""An exported file as a database, and files that must be refused."""

import gzip
import hashlib
import importlib.resources
import json
import sys
import zipfile

import pytest
from facts import best, entry, revocation, rows

import veritune as vt
from veritune.storage.formats import database_file, files


@pytest.fixture
def file(db, tmp_path):
    db.add([entry(1, time_us=5.25), entry(2), entry(3, 1, 8), revocation(1)])
    (tmp_path / "shipped").mkdir()
    db.export(path := tmp_path / "shipped/tuned.json")
    return path


def test_it_serves_from_a_read_only_folder_and_takes_no_writes(file):
    file.chmod(0o444)
    file.parent.chmod(0o555)
    db, before = vt.Database(file), file.parent.stat().st_mtime_ns
    assert (best(db), best(db, 5), best(db, 9)) == (2, 3, None)
    with pytest.raises(vt.DatabaseError, match="read-only"):
        db.add([])
    vt.Database(other := file.parents[1] / "other.db").add([entry(9, 9, 9)])
    with pytest.raises(vt.DatabaseError, match="read-only"):
        db.sync(other)
    assert file.parent.stat().st_mtime_ns == before and len(vt.Database(other).entries()) == 1
    file.parent.chmod(0o755)


def test_it_serves_from_inside_a_wheel(file, tmp_path, monkeypatch):
    with zipfile.ZipFile(
        wheel := tmp_path / "mine-1.0-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED
    ) as archive:
        archive.writestr("mine/__init__.py", "")
        archive.write(file, "mine/tuned.json")
    monkeypatch.syspath_prepend(wheel)
    package = importlib.resources.files("mine")
    del sys.modules["mine"]
    assert best(vt.Database(package / "tuned.json")) == best(vt.Database(f"{wheel}/mine/tuned.json")) == 2
    for absent in (package / "absent.json", f"{wheel}/mine/absent.json"):
        with pytest.raises(vt.DatabaseError, match="no such file"):
            best(vt.Database(absent))


def test_a_database_that_is_open_sees_a_new_export(db, file):
    assert best(served := vt.Database(file)) == 2
    db.add([revocation(2)])
    db.export(file)
    assert best(served) is None


SAVED = {
    "BOM and CRLF": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "indented and sorted": lambda data: json.dumps(json.loads(data), indent=2, sort_keys=True).encode(),
    "no last newline": bytes.rstrip,
    "gzip": gzip.compress,
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(db, file, tmp_path, how):
    file.write_bytes(SAVED[how](file.read_bytes()))
    (copy := vt.Database(tmp_path / "copy.db")).import_(file)
    assert rows(copy) == rows(vt.Database(file)) == rows(db)


def test_a_packed_export_is_stable_and_serves(db, file, tmp_path):
    db.export(packed := tmp_path / "a.json.gz")
    assert gzip.decompress(packed.read_bytes()) == file.read_bytes() and packed.read_bytes()[4:8] == bytes(4)
    assert best(vt.Database(packed)) == 2


def without_the_revocation(data):
    document = json.loads(data)
    return json.dumps(document | {"records": document["records"][:-1]}).encode()


SPOILT = {
    "a value": (lambda data: data.replace(b'"BLOCK":2', b'"BLOCK":4'), "does not match its id"),
    "a line": (lambda data: b"\n".join(data.splitlines()[:1] + data.splitlines()[2:]), "checksum"),
    "the revocation": (without_the_revocation, "checksum"),
    "a partition": (lambda data: data.replace(b'"revocation/', b'"revocation/0'), "checksum"),
    "the records": (lambda data: json.dumps(json.loads(data) | {"records": [{"id": 1}]}).encode(), "damaged"),
    "the end": (lambda data: data[: len(data) // 2], "cut short"),
    "the end of a gzip": (lambda data: gzip.compress(data)[:-30], "cut short"),
    "a second file": (lambda data: data + data, "not valid JSON"),
    "the version": (lambda data: data.replace(b'"format":1', b'"format":2', 1), "format version 2.*Upgrade"),
    "the version, indented": (
        lambda d: json.dumps(json.loads(d) | {"format": 7}, sort_keys=True).encode(),
        "version 7",
    ),
    "nesting": (lambda data: b"[" * 100_000, "nested too deeply"),
    "another program's": (lambda data: b'{"name": "mine"}', "is not a"),
    "nothing": (lambda data: b"", "empty|not valid JSON"),
}


@pytest.mark.parametrize("what", SPOILT)
def test_a_spoilt_file_is_refused_and_changes_nothing(file, tmp_path, what):
    spoil, message = SPOILT[what]
    file.write_bytes(spoilt := spoil(file.read_bytes()))
    with pytest.raises(vt.DatabaseError, match=rf"tuned\.json.*({message})"):
        best(vt.Database(file))
    with pytest.raises(vt.VerituneError, match=rf"tuned\.json.*({message})"):
        vt.Database(tmp_path / "new.db").import_(file)
    assert file.read_bytes() == spoilt and not (tmp_path / "new.db").exists()


@pytest.mark.slow
def test_files_past_the_limits_are_refused(db, file):
    for start, size in [(file.read_bytes(), database_file.MAX_BYTES), (b"{", files.MAX_BYTES)]:
        with file.open("wb") as sparse:
            sparse.write(start)
            sparse.truncate(size + 1)
        with pytest.raises(vt.VerituneError, match=f"more than {size >> 20} MB"):
            db.import_(file)
    file.write_bytes(gzip.compress(b" " * (1 << 20)) * 2000)
    with pytest.raises(vt.DatabaseError, match="more than 256 MB"):
        best(vt.Database(file))


def test_the_format_page_is_enough_to_check_a_file(file):
    def h(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[
            :32
        ]

    document = json.loads(file.read_text())
    listed = "".join(f"{item['partition']} {item['id']}\n" for item in document["records"])
    assert hashlib.sha256(listed.encode()).hexdigest() == document["checksum"]
    assert all(h(item["record"]) == item["id"] for item in document["records"])
    [item] = [item for item in document["records"] if item["record"].get("config") == {"BLOCK": 2}]
    assert (
        item["partition"]
        == f"entry/{h('k')}/{h(item['record']['scope'])}/{h([{'n': 'pow2'}, {'n': [257, 512]}])}"
    )
