"""A good copy repairs a damaged record, in every store."""

import sqlite3
from contextlib import ExitStack
from pathlib import Path

import pytest
from facts import best, entry, revocation, rows, scope, trial
from http_servers import InThread

import veritune as vt
from veritune.storage import partitions
from veritune.storage.stores.base import Row
from veritune.storage.values import canonical, digest

RECORDS = [entry(1), entry(2, time_us=5), revocation(2), trial(1)]


def damage(db, kind):
    """Changes one byte of a record of this kind, behind the store's back."""
    store = db.store
    row = next(row for row in partitions.rows(*RECORDS) if row.partition.startswith(f"{kind}/"))
    bad = row.body.replace(b"H200", b"H300")
    if store.name.startswith("redis"):
        store._redis.hset(store._records + row.partition, row.id, bad)
    elif store.name.endswith(".json"):
        Path(store.name).write_bytes(Path(store.name).read_bytes().replace(row.body, bad))
    else:
        with sqlite3.connect(store.name) as file:
            file.execute("UPDATE records SET body = ? WHERE id = ?", (bad.decode(), row.id))


@pytest.fixture(params=["sqlite", "redis", "json", "http"])
def stored(request, new):
    """A database, and the one that really holds its records."""
    real = new(request.param.replace("http", "sqlite"), *RECORDS)
    with ExitStack() as stack:
        is_served = request.param == "http"
        yield vt.Database(stack.enter_context(InThread(real)).url_with()) if is_served else real, real


def test_importing_or_syncing_a_good_copy_repairs_each_kind_of_record(stored, new, caplog):
    (db, real), good = stored, new("sqlite", *RECORDS)
    whole = rows(good)
    for repair in (db.import_, db.sync, lambda _: good.sync(db)):
        for kind in ("entry", "revocation", "entry-index"):
            damage(real, kind)
            with pytest.raises(vt.DatabaseError, match="damaged"):
                best(db)
            caplog.clear()
            repair(good)
            assert best(db) == 1 and rows(db) == rows(good) == whole
            assert f"Repaired 1 record in {db.store.name}." in caplog.messages
    damage(real, "trial")
    db.sync(good, trials=True)
    assert rows(db) == whole


def test_a_repair_is_found_beside_new_records_on_both_sides_and_a_dry_run_makes_none(new, kind):
    db, good = new(kind, *RECORDS, entry(3)), new("json", *RECORDS, entry(4))
    damage(db, "entry")
    before = rows(db)
    assert db.import_(good, dry_run=True).added == 2 and rows(db) == before
    db.import_(good)
    assert sorted(each.config["BLOCK"] for each in db.live()) == [1, 3, 4]


def test_a_file_is_left_alone_unless_all_of_it_can_be_repaired(new):
    file = new("json", *RECORDS)
    damage(file, "entry")
    damage(file, "revocation")
    before = Path(file.store.name).read_bytes()
    for partial in (new("sqlite", entry(1)), new("sqlite")):
        with pytest.raises(vt.DatabaseError, match="does not match its id"):
            file.import_(partial)
    assert Path(file.store.name).read_bytes() == before


def test_a_later_kind_is_merged_however_deep_its_partition(new):
    def later(n):
        body = canonical({"format": 1, "kind": "later", "scope": scope().model_dump(), "n": n})
        return Row(f"later/{partitions.place(scope())}" + "/x" * n, digest(body), body)

    a, b = new("sqlite"), new("redis")
    a.store.add([later(1), later(13), later(14), later(30)])
    b.store.add([later(2), later(15)])
    a.sync(b)
    assert rows(a) == rows(b) and len(rows(a)) == 6
