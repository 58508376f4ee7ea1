import pytest
import redis
from facts import SCOPE, best, entry, revocation, rows, scope, trial
from programs import load
from servers import RedisServer

import veritune as vt
from veritune.storage.records import Lift, now
from veritune.storage.sharing.pruning import Pruned
from veritune.tuner.lookup.staleness import Staleness
from veritune.tuner.scope.lineage import lineage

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


@pytest.mark.parametrize("stale", [False, True])
def test_a_vote_is_no_successor_of_an_entry_that_passed_a_reference(db, stale):
    db.add(
        [entry(1, created="2020-01-01"), entry(2, scope=LATER, created="2020-02-02", evidence="consensus")]
    )
    assert db.prune(stale=stale) == Pruned()


def test_a_revoked_entry_stays_until_it_is_old_so_that_a_lift_can_bring_it_back(db):
    db.add([entry(1, created=now()), revoked := revocation(1), entry(2, scope=LATER, created="2020-02-02")])
    assert db.prune() == db.prune(stale=True) == Pruned()
    assert db.prune(days=0, dry_run=True) == Pruned(scopes=1, entries=1)
    db.add([Lift.of(revoked)])
    assert best(db) == 1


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


def test_other_code_for_another_release_of_the_compiler_is_no_newer_version():
    made = [("A", "for 2", "toy 2.0"), ("B", "for 1", "toy 1.0"), ("C", "for 2", "toy 2.0")]
    entries = [
        entry(n, scope=scope(device=device, code=code, compiler=compiler), created=f"2020-0{n}-01")
        for n, (device, code, compiler) in enumerate(made, 1)
    ]
    for some in (entries[:2], entries):
        assert not any(map(Staleness(some).reason, some))
    edited = entry(4, scope=scope(device="A", code="edited", compiler="toy 2.0"), created="2020-04-01")
    reasons = list(map(Staleness([*entries, edited]).reason, entries))
    assert reasons == ["newer code was tuned", None, "newer code was tuned"]


NAMESAKES = """
import torch, veritune as vt
tunable = vt.tunable(space={"a": [1]}, name="k")

def by_closure(factor):
    def helper(x):
        return x * factor + 0
    return tunable(wrapping(helper))

def wrapping(op):
    def k(x, *, config):
        return op(x) + 0
    return k

def by_default(factor):
    def k(x, factor=factor, *, config):
        return x * factor + 0
    return tunable(k)

def by_branch(is_negative):
    if is_negative:
        def k(x, *, config):
            return -x + 0
    else:
        def k(x, *, config):
            return x + 0
    return tunable(k)

kernels = [make(n) for make in (by_closure, by_default, by_branch) for n in (0, 1)]
kernels += [tunable(wrapping(op)) for op in (torch.sin, torch.cos)]
for n in (2, 3):
    @tunable
    def looped(x, n=n, *, config):
        return x * n + 0
    kernels.append(looped)

@tunable
def k(x, *, config):
    return x * 7 + 0
kernels.append(k)
"""


def entries_of(path, source, month):
    """An entry for each kernel of a file, with the code and the origin that tuning gives it."""
    path.parent.mkdir(exist_ok=True)
    made = []
    for day, kernel in enumerate(load(path, source).kernels, 10):
        origin = {"module": path.stem, **lineage(kernel.declaration.function, None, kernel.snapshot)}
        made.append(entry(1, scope=scope(code=kernel.code.digest), created=f"{month}-{day}", origin=origin))
    return made


@pytest.mark.parametrize("stale", [False, True])
def test_namesakes_stay_and_only_what_an_edit_superseded_goes(db, tmp_path, stale):
    first = entries_of(tmp_path / "a/ops.py", NAMESAKES, "2020-01")
    elsewhere = entries_of(tmp_path / "b/ops.py", NAMESAKES.replace("+ 0", "+ 1"), "2020-02")
    db.add([*first, *elsewhere])
    assert len({each.scope.id for each in first}) == 11 and db.prune(stale=stale) == Pruned()
    edited = entries_of(tmp_path / "a/ops.py", "\n\n" + NAMESAKES.replace("+ 0", "- 0.0"), "2020-03")[::2]
    db.add(edited)
    db.prune(stale=stale)
    assert {each.id for each in db.entries()} == {each.id for each in (*first[1::2], *elsewhere, *edited)}


@pytest.mark.parametrize(
    ("origin", "goes", "goes_as_stale"),
    [
        ({"module": "ops"}, False, True),
        ({"module": "other"}, False, False),
        ({"module": "ops.py", "definition": "d"}, True, True),
        ({"module": "ops", "definition": "d", "variant": "v"}, False, False),
    ],
)
def test_an_early_entry_goes_only_if_the_other_code_is_known_to_be_an_edit(db, origin, goes, goes_as_stale):
    db.add([entry(1, created="2020-01-01", origin={"module": "ops"})])
    db.add([entry(2, scope=scope(code="new"), created="2020-02-02", origin=origin)])
    assert [db.prune(stale=stale, dry_run=True).entries for stale in (False, True)] == [goes, goes_as_stale]


def test_a_full_redis_can_be_pruned(new, tmp_path):
    old = entry(1, created="2020-01-01")
    stay = [entry(3, scope=LATER, created="2020-02-02"), trial(9, created=now())]
    records = [old, entry(2, created="2020-01-02", replaces=[old.id]), *stay]
    records += [trial(1, n, created="2020-01-01") for n in (8, 300)]
    (expected := new("sqlite", *records)).prune()
    (tmp_path / "full").mkdir()
    with RedisServer(tmp_path / "full") as server:
        (db := vt.Database(server.url)).add(records)
        redis.Redis.from_url(server.url).config_set("maxmemory", 1)
        with pytest.raises(vt.DatabaseError, match="veritune prune"):
            db.add([entry(4)])
        assert db.prune() == Pruned(scopes=1, entries=2, trials=2)
        assert rows(db) == rows(expected)
