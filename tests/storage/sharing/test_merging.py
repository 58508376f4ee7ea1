"""Export, import, sync and diff."""

import json
from pathlib import Path

import pytest
from facts import best, entry, entry_for_tile, revocation, rows, scope, trial

import veritune as vt
from veritune.storage import partitions
from veritune.storage.sharing.merging import Counts
from veritune.storage.stores.base import Row
from veritune.storage.values import canonical, digest

KINDS = ["sqlite", "redis", "json"]
H20, OTHER = scope(device="NVIDIA H20"), scope(kernel="other")


def raw(record, partition=None, spell=canonical, **fields):
    """A row that this version could not have written."""
    body = spell(json.loads(record.body) | fields)
    return Row(partition or next(partitions.rows(record)).partition, digest(body), body)


@pytest.mark.parametrize("second", KINDS)
@pytest.mark.parametrize("first", KINDS)
def test_a_sync_leaves_both_with_everything_and_a_second_moves_nothing(new, first, second):
    a, b = (
        new(first, entry(1), entry(2, 1, 8)),
        new(second, entry(2, 1, 8), entry(3, time_us=15), revocation(1)),
    )
    assert a.sync(b, dry_run=True) == (
        Counts(added=1, already_had=1, revoked=1, revocations=1),
        Counts(added=1, already_had=1),
    )
    assert (best(a), [each.change for each in a.diff(b)]) == (1, ["changed", "added"])
    a.sync(b)
    assert rows(a) == rows(b) and (best(a), best(b, 5)) == (3, 2)
    assert a.diff(b) == [] and b.sync(a) == (Counts(already_had=3),) * 2


def test_an_export_is_the_same_bytes_whatever_the_store_and_the_order(new, tmp_path):
    records = [entry(1), entry(2, 1, 8), entry(3, scope=H20), revocation(4), trial(5)]
    new("sqlite", *records).export(tmp_path / "a.json")
    new("redis", *reversed(records)).export(tmp_path / "b.json")
    new("sqlite", *records, entry(6, 600, 700)).export(tmp_path / "more.json")
    a, b, more = ((tmp_path / f"{name}.json").read_text() for name in ("a", "b", "more"))
    assert a == b and len(json.loads(a)["records"]) == 3 + 1 + 3  # entries, the revocation, indexes
    assert (
        len({line.rstrip(",") for line in more.splitlines()} ^ {line.rstrip(",") for line in a.splitlines()})
        == 3
    )


def test_trials_go_into_a_file_only_when_asked(new, tmp_path):
    db = new("sqlite", entry(1), trial(1))
    assert [db.export(tmp_path / "a.json", trials=asked).trials for asked in (False, True)] == [0, 1]
    assert [db.sync(other)[1].trials for other in (tmp_path / "b.json", tmp_path / "b.db")] == [0, 1]
    assert vt.Database(tmp_path / "c.json").import_(db).trials == 0
    assert len(vt.Database(tmp_path / "a.json").trials(scope(), {"n": 300})) == 1


@pytest.mark.parametrize("source", KINDS)
def test_filters_choose_whole_scopes_with_their_revocations(new, source):
    only_revoked = scope(device="NVIDIA H20", code="old")
    db = new(
        source,
        entry(1),
        entry(2, scope=H20),
        entry(3, scope=OTHER),
        revocation(2, scope=H20),
        revocation(9, scope=only_revoked),
    )
    for chosen, added, revocations in [
        ({"kernel": "other"}, 1, 0),
        ({"device": "h200"}, 2, 0),
        ({"kernel": "k", "device": "NVIDIA H20"}, 1, 2),
        ({"device": "cpu"}, 0, 0),
    ]:
        assert new("sqlite").import_(db, **chosen) == Counts(added=added, revocations=revocations)
        assert db.export(new("sqlite").store.name, **chosen) == Counts(added=added, revocations=revocations)


def test_an_import_says_what_it_added_replaced_and_had_and_a_dry_run_writes_nothing(new, kind):
    old, kept = entry(1, time_us=1), entry(7, 1, 8)
    db, file = new(kind, old, kept), new("json", kept, entry(2, replaces=[old.id]), entry(3, 9, 16), trial(3))
    before, expected = rows(db), Counts(added=2, already_had=1, replaced=1, trials=1)
    assert db.import_(file.store.name, dry_run=True) == expected and rows(db) == before
    assert db.import_(file.store.name) == expected and best(db) == 2
    assert db.import_(file.store.name) == Counts(already_had=3)


BAD_ROWS = {
    "do not match its id": lambda: raw(entry(2))._replace(body=entry(3).body),
    "not filed where it belongs": lambda: raw(revocation(1), next(partitions.rows(revocation(2))).partition),
    "time_us": lambda: raw(entry(2), time_us="fast"),
    "config": lambda: raw(entry(2), spell=lambda v: json.dumps(v).encode(), config={"BLOCK": float("nan")}),
    "format version 2": lambda: raw(entry(2), format=2),
    "more than one line": lambda: raw(entry(2), spell=lambda value: json.dumps(value, indent=1).encode()),
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_one_bad_record_in_the_last_source_and_nothing_is_imported(new, kind, message):
    db, good, bad = new(kind, entry(1)), new("json", entry(4, 1, 8)), new("sqlite", entry(5, 9, 16))
    bad.store.add([BAD_ROWS[message]()])
    before = rows(db)
    with pytest.raises(vt.DatabaseError, match=f"{bad.store.name}.*{message}"):
        db.import_(good.store.name, bad.store.name)
    assert rows(db) == before


def test_a_later_clients_fields_kinds_and_spelling_survive_every_store(new):
    def spell(value):
        return canonical(value).replace(b"1e-07", b"1e-7")

    wish = raw(revocation(0), f"wish/{partitions.place(scope())}/0", kind="wish", count=3)
    later = {raw(entry(1), spell=spell, later=[1e-7, {"a": None}]), wish}
    db = new("sqlite")
    db.store.add(list(later))
    for kind in ("json", "redis", "json", "sqlite"):
        db.sync(db := new(kind))
    assert later <= set(rows(db)) and best(db) == 1


def test_a_sync_reads_only_the_records_that_differ(new, server):
    def traffic():
        stats = client.info("stats")
        return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]

    records = [entry(n, n, n, scope=scope(code=str(n % 10))) for n in range(1000)]
    a, b, client = new("sqlite", *records), new("redis", *records), server.client()
    size, before = sum(len(record.body) for record in records), traffic()
    assert a.sync(b) == (Counts(already_had=1000),) * 2
    assert traffic() - before < size / 50
    b.add([entry(1, scope=scope(code="3"))])
    before = traffic()
    assert a.sync(b)[0].added == 1
    assert traffic() - before < size / 5


def test_an_export_does_not_overwrite_what_must_not_be_lost(new, tmp_path):
    db, file = new("sqlite", entry(1)), Path(new("json", entry(1), revocation(1)).store.name)
    (newer := tmp_path / "newer.json").write_text(file.read_text().replace('"format":1', '"format":2', 1))
    for target, options, message in [
        (file, {}, "would bring them back"),
        (file, {"kernel": "misspelt"}, "nothing for misspelt"),
        (newer, {}, "format version 2"),
        (newer, {"format": "csv"}, "is an exported database"),
        (file, {"format": "vllm"}, "is an exported database"),
        (Path(db.store.name), {"format": "csv"}, "is a database"),
    ]:
        before = target.read_bytes()
        with pytest.raises(vt.VerituneError, match=message):
            db.export(target, **options)
        assert target.read_bytes() == before
    file.write_text("<<<<<<< HEAD\n")
    assert db.export(file).added == 1 and not list(tmp_path.glob(".*"))


def test_an_export_says_what_the_file_loses_and_when_it_cannot_serve(new, tmp_path, caplog):
    db, file = new("sqlite", entry(1)), new("json", entry(1), entry(2, 1, 8), revocation(3)).store.name
    db.export(file)
    db.export(file)
    db.export(tmp_path / "tuned.txt")
    [lost, misnamed] = caplog.messages
    assert "has lost 1 entry and 1 revocation" in lost and "must end in .json" in misnamed


def test_a_database_may_be_the_target_and_a_list_the_sources(new, kind):
    target = new(kind)
    assert new("sqlite", entry(1)).export(target).added == 1
    assert target.import_([new("json", entry(2)).store.name, new("sqlite", entry(3))]).added == 2


def test_a_name_that_cannot_be_a_file_is_an_error(db):
    for use, name in [(db.import_, ""), (db.import_, "x" * 300), (db.export, "x" * 300)]:
        with pytest.raises(vt.InputError, match=r"nothing to import|name too long"):
            use(name)


def test_a_misspelt_source_is_an_error_and_is_not_created(db, tmp_path):
    for name in ("absent.db", "absent.json"):
        for use in (db.import_, db.diff):
            with pytest.raises(vt.VerituneError, match=name):
                use(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_a_diff_tells_each_kind_of_change(new):
    a = new(
        "sqlite",
        entry(1, 1, 1),
        entry(1, 2, 2),
        entry(1, 3, 3),
        entry(1, 5, 5),
        entry(1, scope=OTHER),
        trial(1),
    )
    b = new("redis", entry(2, 1, 1), entry(1, 2, 2, time_us=9), entry(1, 4, 4), entry(1, 5, 5), revocation(8))
    assert [(each.to_json()["kind"], each.change) for each in a.diff(b, kernel="k")] == [
        *(("entry", change) for change in ("changed", "retimed", "removed", "added")),
        ("revocation", "added"),
    ]
    assert a.diff(b, device="H20") == []


@pytest.mark.parametrize("narrower", [{"voted": True}, {"assumes": {"values": {"MODE": "fast"}}}])
def test_a_diff_tells_a_revocation_from_one_that_ends_fewer_entries(new, narrower):
    ours = new("sqlite", revocation(1, **narrower))
    assert {each.change for each in ours.diff(new("sqlite", revocation(1)))} == {"added", "removed"}
    assert ours.diff(new("sqlite", revocation(1, created="2026-02-02", **narrower))) == []


def test_a_diff_compares_the_winners_of_each_assumed_value(new):
    small, large, other = entry_for_tile(1, "16", time_us=5), entry_for_tile(2, "32"), entry_for_tile(3, "32")
    ours = new("sqlite", small, large)
    assert [(each.a, each.b) for each in ours.diff(new("sqlite", small, other))] == [(large, other)]
    assert {(each.change, each.record.id) for each in ours.diff(new("sqlite", other))} == {
        ("removed", small.id),
        ("changed", large.id),
    }
