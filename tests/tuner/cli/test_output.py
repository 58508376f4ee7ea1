"""Long lists, and a standard output that cannot be written."""

import json
import os
import subprocess
import sys

import pytest
from facts import entry, scope

import veritune as vt
from veritune.storage.stores.memory import MemoryStore
from veritune.tuner.cli import entries, output


@pytest.mark.parametrize("values", [[], [{}], [{"a": [1, {"b": None}], "c": []}, 2.5, 'é😀\x7f\x9b\x1b"\n']])
def test_a_streamed_list_is_printed_as_a_whole_one_is(values, capsys):
    output.print_json_list(iter(values))
    assert capsys.readouterr().out == json.dumps(values, indent=2) + "\n"


def test_a_table_in_a_pipe_is_aligned_and_has_a_line_for_each_row(capsys):
    rows = [["漢字", "1.0 us", "redis://:pw@host"], ["a\nb\x1b", "123.0 us", "[bold]"]]
    output.print_table(["kernel", "time", "note"], rows)
    assert capsys.readouterr().out.splitlines() == [
        "kernel      time  note             ",
        "漢字      1.0 us  redis://:***@host",
        "a b?    123.0 us  [bold]           ",
    ]


@pytest.mark.parametrize("as_json", [False, True])
def test_list_prints_one_kernel_before_it_reads_the_next(as_json, capsys, monkeypatch):
    class Watched(MemoryStore):
        def scan(self, prefix=""):
            if prefix.startswith("entry/"):
                printed.append(capsys.readouterr().out)
            return super().scan(prefix)

    monkeypatch.setattr(output, "_MEASURED_ROWS", 2)
    printed, store = [], Watched("a store")
    scopes = [scope(kernel=name, compiler="nvcc 1") for name in ("second", "first")]
    vt.Database(store).add(entry(1, n, n, scope=each) for each in scopes for n in (20, 3))
    entries.list_entries(db=store, as_json=as_json)
    printed.append(capsys.readouterr().out)
    assert [("first" in text, "second" in text) for text in printed] == [(0, 0), (1, 0), (0, 1)]
    if as_json:
        listed = [
            each.to_json() | {"stale": False, "stale_reason": None} for each in vt.Database(store).entries()
        ]
        assert "".join(printed) == json.dumps(listed, indent=2) + "\n"


@pytest.mark.parametrize(
    ("name", "hint"), [("matmull", 'Did you mean "matmul"?'), ("x", "for matmul and topk.")]
)
def test_list_names_the_kernels_that_there_are(name, hint, capsys):
    store = MemoryStore("a store")
    vt.Database(store).add(entry(1, 2, 2, scope=scope(kernel=each)) for each in ("matmul", "topk"))
    entries.list_entries(name, db=store)
    assert hint in capsys.readouterr().err


@pytest.mark.slow
def test_a_full_or_closed_standard_output_gives_no_traceback(tmp_path):
    def run(*words, **streams):
        command = [sys.executable, "-m", "veritune", *words]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True, **streams)
        return done.returncode, done.stderr

    vt.Database(db := tmp_path / "db").add(entry(1, n, n, scope=scope(compiler="nvcc 1")) for n in range(200))
    said = "error: Standard output cannot be written: {}.\n".format
    with open("/dev/full", "w") as full:
        assert subprocess.call([sys.executable, "-m", "veritune", "--version"], stdout=full, stderr=full) == 2
        assert run("list", "--json", "--db", db, stdout=full) == (2, said("No space left on device"))
        assert (
            run("--help", stdout=full)
            == run("--version", stdout=full)
            == (2, said("No space left on device"))
        )
    assert run("list", "--db", db, preexec_fn=lambda: os.close(1)) == (2, said("Bad file descriptor"))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as unread:
        assert run("list", "--db", db, stdout=unread) == (141, "")
