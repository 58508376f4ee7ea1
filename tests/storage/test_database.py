import json

import pytest
from facts import SCOPE, best, entry, revocation
from hypothesis import given, settings
from hypothesis import strategies as st

import veritune as vt
from veritune.storage import partitions, resolve
from veritune.storage.records import Entry, Revocation
from veritune.storage.values import canonical, digest


def test_an_entry_is_found_only_inside_its_bucket(db):
    db.add([entry(1), entry(2, 1000, None), entry(3, 7, 7)])
    assert [best(db, n) for n in (256, 257, 512, 513, 1000, 10**12, 7, 8)] == [
        None,
        1,
        1,
        None,
        2,
        2,
        3,
        None,
    ]
    assert (
        db.best("k", {"n": 300, "m": 1}) is db.best("k", {"n": "300"}) is db.best("other", {"n": 300}) is None
    )


def test_the_choice_goes_by_evidence_then_width_then_gain(db):
    db.add([entry(0, 300, 300, evidence="imported")])
    assert best(db) is None
    for block, better in enumerate(
        [
            entry(1, 300, 300, evidence="consensus"),
            entry(2, 1, None),
            entry(3),
            entry(4, time_us=30, default_us=90),
        ],
        1,
    ):
        db.add([better])
        assert best(db) == block


def test_a_replaced_entry_gives_way_whatever_its_time(db):
    old = entry(1, time_us=1)
    db.add([entry(2, replaces=[old.id]), old])
    assert best(db) == 2
    assert [each.config for each in db.entries()] == [{"BLOCK": 2}]


def test_a_revocation_ends_past_and_future_entries_of_its_bucket_alone(db):
    db.add([entry(1), entry(1, 513, 1024), entry(2, time_us=15), revocation(1, 511)])
    db.add([entry(1, time_us=5)])
    assert (best(db), best(db, 600)) == (2, 1)


def test_a_revocation_by_a_check_that_nothing_passed_holds_against_that_check_alone(db):
    db.add([entry(1, judge="sound"), revocation(1, 300, judge="doubtful")])
    assert len(db.holding(SCOPE, {"n": 300}, lambda: "sound")) == 1
    assert db.holding(SCOPE, {"n": 300}, lambda: "doubtful") == []


def test_several_scopes_give_the_newest_and_say_so(db, caplog):
    newer = SCOPE.model_dump() | {"device": "NVIDIA H20"}
    db.add([entry(1), entry(2, scope=newer, created="2026-02-02")])
    assert [best(db, device=name) for name in ("NVIDIA H200", "h20", "H200 NVL", "cpu")] == [1, 2, None, None]
    assert not caplog.messages
    assert (best(db, dtype="bf16"), best(db, dtype="float16")) == (2, None)
    assert "2 scopes" in caplog.text


def test_fields_from_a_newer_client_survive(db):
    body = canonical(json.loads(entry(1).body) | {"later": [1e-7, {"a": None}], "time_us": 10})
    db.add([Entry.parse(digest(body), body)])
    [stored] = db.store.scan("entry/")
    assert (stored.id, stored.body) == (digest(body), body)
    assert best(db) == 1


@pytest.mark.parametrize(
    ("body", "is_hashed", "message"),
    [(b"{}", False, "damaged"), (b"[1", True, "not valid"), (b'{"format":2}', True, "format version 2")],
)
def test_a_bad_record_is_an_error_and_not_passed_over(db, body, is_hashed, message):
    db.add([entry(1)])
    [row] = partitions.rows(revocation(1, 300))
    db.store.add([row._replace(id=digest(body) if is_hashed else row.id, body=body)])
    with pytest.raises(vt.DatabaseError, match=message):
        best(db)


class InMemory:
    name = "memory"

    def __init__(self):
        self.rows = {}

    def add(self, rows):
        self.rows |= {row[:2]: row for row in rows}

    def read(self, names):
        return [row for row in self.rows.values() if row.partition in names]

    def scan(self, prefix=""):
        return (row for row in self.rows.values() if row.partition.startswith(prefix))


sizes = st.integers(0, 20)
parts = st.tuples(sizes, st.none() | st.integers(0, 8)).map(
    lambda p: [p[0], p[1] and p[0] + p[1]] if p[1] != 0 else [p[0], p[0]]
)
buckets = st.fixed_dictionaries({"n": parts, "m": parts})
shapes = st.fixed_dictionaries({"n": sizes, "m": sizes})


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(buckets, max_size=8), st.lists(shapes, max_size=3), shapes, st.randoms())
def test_partitions_and_the_order_of_writes_never_change_the_answer(some_buckets, wrong_at, shape, rng):
    entries = [entry(n % 2, bucket=bucket) for n, bucket in enumerate(some_buckets)]
    revocations = [Revocation(scope=SCOPE, config={"BLOCK": 0}, shape=at, reason="") for at in wrong_at]
    db = vt.Database(InMemory())
    for record in rng.sample(records := entries + revocations, len(records)):
        db.add([record])
    expected = [each.id for each in resolve.live(entries, revocations) if each.bucket.holds(shape)]
    assert [each.id for each in db.holding(SCOPE, shape)] == list(dict.fromkeys(expected))
