"""Misses among the other records."""

from facts import SCOPE, best, entry, scope

import veritune as vt
from veritune.storage.misses import summed
from veritune.storage.records import Miss
from veritune.storage.selection import Selection
from veritune.storage.sharing.pruning import Pruned


def miss(counter, count, n=300, **fields):
    return Miss(**{"scope": SCOPE} | fields, shape={"n": n}, counter=counter * 32, count=count)


def counts(db):
    return [(each.last.shape["n"], each.count, each.is_tuned) for each in summed(db, Selection())]


def test_counts_are_summed_over_machines_and_no_sync_counts_one_twice(db, tmp_path):
    other = vt.Database(tmp_path / "other.db")
    db.add([miss("a", 2), miss("b", 5, n=7)])
    db.sync(other)
    db.add([miss("a", 6)])
    other.add([miss("c", 1)])
    db.sync(other)
    db.sync(other)
    assert counts(db) == counts(other) == [(300, 7, False), (7, 5, False)]
    assert (db.entries(), db.indexes(), db.diff(vt.Database(tmp_path / "empty.db"))) == ([], [], [])


def test_a_miss_is_tuned_by_an_entry_of_its_scope_or_a_later_one_for_newer_code(db):
    db.add(
        [
            miss("a", 2),
            miss("b", 1, n=7, created="2026-02"),
            entry(1),
            entry(1, 5, 8, scope=scope(code="old")),
        ]
    )
    assert counts(db) == [(300, 2, True), (7, 1, False)]
    db.add([entry(1, 5, 8, "2026-03", scope=scope(code="new"))])
    assert counts(db) == [(300, 2, True), (7, 1, True)]


def test_an_export_has_no_misses(db, tmp_path):
    db.add([entry(1)])
    db.export(tmp_path / "before.json")
    db.add([miss("a", 2, n=7)])
    db.export(tmp_path / "after.json")
    assert (tmp_path / "before.json").read_bytes() == (tmp_path / "after.json").read_bytes()


def test_a_prune_keeps_only_the_last_counts_of_what_is_still_missed(db):
    db.add([entry(1), miss("a", 9), miss("b", 1, n=7), miss("b", 3, n=7), miss("c", 9, n=1, created="2001")])
    assert db.prune() == Pruned(misses=2)
    assert (counts(db), len(db.miss_records()), best(db)) == ([(7, 3, False)], 1, 1)
