"""A lift goes wherever a revocation does, and every reader heeds it."""

import pytest
from facts import SCOPE, best, entry, revocation, scope
from http_servers import InThread

import veritune as vt
from veritune.storage import partitions
from veritune.storage.records import Lift
from veritune.storage.selection import Selection
from veritune.storage.stores.local_copy import LocalCopy
from veritune.tuner.service.page.coverage import read_coverage

REVOKED = revocation(1)


def test_a_lift_ends_one_revocation_and_none_in_another_scope(new):
    db = new(
        "sqlite",
        entry(1),
        REVOKED,
        Lift(scope=scope(code="other"), config={"BLOCK": 1}, revocation=REVOKED.id),
    )
    assert best(db) is None and db.entries() == []
    db.add([Lift.of(REVOKED)])
    [coverage] = read_coverage(db, Selection())
    assert best(db) == 1 and len(db.entries()) == 1 and db.revocations(SCOPE) == coverage.revocations == []
    db.add([revocation(1, created="2026-02-02")])
    assert best(db) is None


def test_a_server_and_a_local_copy_learn_of_a_lift(new):
    with InThread(new("sqlite", entry(1), REVOKED)) as server:
        team, place = vt.Database(server.url_with()), partitions.place(SCOPE)
        copy = LocalCopy(team.store.server)
        copy.update(place, before := copy.fetch(team.store, place))
        assert server.get("/v1/best/k?n=300").status == 404
        team.sync(new("sqlite", Lift.of(REVOKED)))
        assert server.get("/v1/best/k?n=300").status == 200
    copy.update(place, before)
    assert best(vt.Database(copy.store)) == 1


def test_an_export_replaces_a_file_whose_revocation_was_lifted_but_not_one_with_a_later_revocation(new):
    db = new("sqlite", entry(1), REVOKED, Lift.of(REVOKED))
    db.export((file := new("json", entry(1), REVOKED)).store.name)
    assert best(file) == 1 and db.diff(new("sqlite", entry(1))) == []
    with pytest.raises(vt.InputError, match="would bring them back"):
        db.export(new("json", entry(1), revocation(1, created="2026-02-02")).store.name)
