import pytest
from facts import SCOPE, best, entry, revocation, rows, scope, trial

import veritune as vt
from veritune.storage.records import now
from veritune.storage.sharing.pruning import Pruned
from veritune.tuner.lookup.staleness import Staleness

LATER = scope(compiler="triton 3.10.0")


def test_old_trials_and_superseded_scopes_go_and_revocations_stay(new, kind):
    stay = [entry(2, scope=LATER, created="2020-02-02"), revocation(3), trial(4, 8, created=now())]
    db = new(kind, entry(1, created="2020-01-01"), trial(1, created="2020-01-01"), *stay)
    before = rows(db)
    assert db.prune(dry_run=True) == Pruned(scopes=1, entries=1, trials=1) and rows(db) == before
    assert db.prune(kernel="other") == db.prune(device="H20") == Pruned()
    assert db.prune() == Pruned(scopes=1, entries=1, trials=1)
    assert rows(db) == rows(new("sqlite", *stay))


@pytest.mark.parametrize(
    ("heir", "goes_as_stale"),
    [
        (entry(2, scope=LATER, created=now()), False),
        (entry(2, scope=scope(compiler="triton 3.5.0"), created="2020-02-02"), False),
        (entry(2, scope=scope(code="new", device="NVIDIA H20"), created="2020-02-02"), False),
        (entry(2, scope=scope(arguments={"x": "unaligned"}), created="2020-02-02"), False),
        (entry(2, 1, 8, scope=LATER, created="2020-02-02"), True),
    ],
    ids=["too recent", "older compiler", "other device", "other layout", "other bucket"],
)
def test_a_scope_that_may_be_in_use_stays(db, heir, goes_as_stale):
    db.add([entry(1, created="2020-01-01"), heir])
    assert db.prune() == Pruned()
    assert db.prune(stale=True).entries == goes_as_stale


def test_an_old_copy_does_not_bring_back_what_a_pruned_entry_replaced(new, kind):
    old = entry(1, created="2020-01-01")
    db = new(
        kind,
        old,
        entry(2, created="2020-01-02", replaces=[old.id]),
        entry(3, scope=LATER, created="2020-02-02"),
    )
    db.prune()
    db.sync(copy := new("sqlite", old))
    assert db.holding(SCOPE, {"n": 300}) == copy.holding(SCOPE, {"n": 300}) == []
    assert [each.config for each in copy.entries()] == [{"BLOCK": 3}]


def test_what_a_job_stores_during_a_prune_is_still_found(new, kind, monkeypatch):
    db = new(kind, entry(1, created="2020-01-01"), entry(2, scope=LATER, created="2020-02-02"))
    exchange = db.store.exchange
    monkeypatch.setattr(
        db.store, "exchange", lambda *change: (db.add([entry(5, created=now())]), exchange(*change))
    )
    db.prune()
    assert best(db) == 5


def test_a_file_cannot_be_pruned_nor_can_days_be_negative(new):
    with pytest.raises(vt.DatabaseError, match="cannot be pruned"):
        new("json", entry(1)).prune()
    with pytest.raises(vt.InputError, match="days"):
        new("sqlite").prune(days=-1)


@pytest.mark.parametrize(
    ("module", "dropped"), [("theirs.ops", 0), ("app.py", 0), ("mine.other", 0), ("mine.ops", 1), (None, 1)]
)
def test_a_kernel_of_the_same_name_in_another_package_or_module_is_no_successor(db, module, dropped):
    old = entry(1, scope=scope(compiler=""), created="2020-01-01", origin={"module": "mine.ops"})
    db.add(
        [old, entry(2, scope=scope(code="new", compiler=""), created="2020-02-02", origin={"module": module})]
    )
    assert (Staleness(db.entries()).reason(old) is not None) == dropped
    assert db.prune(stale=True).entries == dropped


def test_a_namesake_in_another_module_does_not_hide_that_an_entry_is_stale():
    made = [("old", "mine.ops"), ("new", "mine.ops"), ("other", "mine.other")]
    entries = [
        entry(n, scope=scope(code=code, compiler=""), created=f"2020-0{n}-01", origin={"module": module})
        for n, (code, module) in enumerate(made, 1)
    ]
    assert list(map(Staleness(entries).reason, entries)) == ["newer code was tuned", None, None]
