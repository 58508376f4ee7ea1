"""A running process picks up what is stored, and no call waits for that."""

import multiprocessing
import threading

import pytest
import torch
from programs import wait_for
from serving import ran, scaling, winner

import veritune as vt
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.records import Entry, Lift, Revocation
from veritune.tuner.lookup import plans, serving

pytestmark = pytest.mark.filterwarnings("ignore::veritune.MissWarning")
X = torch.ones(16, 64)


class Flaky:
    """A store that can be down."""

    def __init__(self, store):
        self.name, self.add, self._store, self.is_down = store.name, store.add, store, False

    def read(self, names):
        return self._answer(self._store.read(names))

    def scan(self, prefix=""):
        return self._answer(self._store.scan(prefix))

    def _answer(self, rows):
        if self.is_down:
            raise DatabaseError("It is down.")
        return rows


def refreshers():
    return [thread for thread in threading.enumerate() if thread.name == "veritune-refresh"]


def test_winners_revocations_and_lifts_are_ready_before_a_call_needs_them(db, monkeypatch):
    kernel = scaling()
    entry = winner(kernel, 3, X)
    revocation = Revocation(scope=entry.scope, config=entry.config, shape=entry.shape, reason="wrong")
    assert ran(kernel, X) == 1
    for rows, (record, block) in enumerate([(entry, 3), (revocation, 1), (Lift.of(revocation), 3)], 9):
        db.add([record])
        assert ran(kernel, X) != block
        serving.renew()
        with monkeypatch.context() as patched:
            patched.delattr(plans, "choices")
            assert ran(kernel, X) == block
            assert record is revocation or ran(kernel, X[:rows]) == block


def test_cached_launches_stay_and_misses_go_on_counting(db):
    kernel = scaling()
    kernel(X), kernel(X[:2])
    calls = kernel._dispatcher.calls
    serving.renew()
    assert kernel._dispatcher.calls is calls

    db.add([winner(kernel, 3, X)])
    serving.renew()
    assert kernel._dispatcher.calls.keys() == calls.keys()
    assert ran(kernel, X[:2]) == 1
    assert [plan.counter.count for plan in kernel._dispatcher.calls.values() if plan.is_miss] == [2]


def test_it_serves_through_an_outage_and_comes_back_even_from_one_before_the_first_call(db):
    kernel, store = scaling(), Flaky(db.store)
    db.add([winner(kernel, 3, X)])
    vt.use(vt.Database(store))
    for store.is_down, block in [(True, 1), (True, 1), (False, 3), (True, 3)]:
        kernel(X)
        assert (serving.renew() is not None, ran(kernel, X)) == (store.is_down, block)
    db.add([winner(kernel, 2, X[:2])])
    assert ran(kernel, X[:2]) == 1
    store.is_down = False
    serving.renew()
    assert (ran(kernel, X), ran(kernel, X[:2])) == (3, 2)


def test_a_new_entry_is_not_served_under_another_value_of_its_variable(db, monkeypatch):
    monkeypatch.setenv("TILE", "1")
    (kernel := scaling())(X)
    db.add([Entry(**dict(winner(kernel, 3, X)), assumes={"values": {"$TILE": '"1"'}})])
    serving.renew()
    assert ran(kernel, X) == 3
    monkeypatch.setenv("TILE", "2")
    assert ran(kernel, X) == 1


@pytest.mark.slow
def test_the_thread_is_off_by_default_and_runs_in_a_forked_child_too(db, monkeypatch):
    (kernel := scaling())(X)
    assert not refreshers()
    monkeypatch.setenv("VERITUNE_REFRESH", "0.02")
    vt.refresh()

    def picks_up(x, block):
        assert ran(kernel, x) == 1
        db.add([winner(kernel, block, x)])
        wait_for(lambda: ran(kernel, x) == block)

    picks_up(X, 3)
    child = multiprocessing.get_context("fork").Process(target=picks_up, args=(X[:2], 2))
    child.start()
    child.join(60)
    assert child.exitcode == 0

    vt.use(db, refresh=0)
    kernel(X)
    wait_for(lambda: not refreshers())
    monkeypatch.delenv("VERITUNE_REFRESH")
    vt.use(db, refresh=0.02)
    picks_up(X[:4], 4)


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), True, "soon"])
def test_a_bad_interval_is_refused(db, monkeypatch, seconds):
    with pytest.raises(InputError, match=r"refresh is .* Give a number of seconds"):
        vt.use(db, refresh=seconds)
    monkeypatch.setenv("VERITUNE_REFRESH", str(seconds))
    with pytest.raises(InputError, match=r"VERITUNE_REFRESH is .* Give a number of seconds"):
        scaling()(X)


@pytest.mark.slow
def test_a_traced_graph_is_compiled_again_only_when_its_entries_change(db):
    kernel, graphs = scaling(), []
    compiled = torch.compile(lambda x: kernel(x), backend=lambda graph, _: graphs.append(0) or graph)
    assert ran(compiled, X) == 1
    serving.renew()
    assert (ran(compiled, X), len(graphs)) == (1, 1)
    db.add([winner(kernel, 3, X)])
    serving.renew()
    assert (ran(compiled, X), len(graphs)) == (3, 2)
