"""A cached lookup is cheap, and never another call's."""

import multiprocessing
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from serving import ran, scaling, winner

import veritune as vt
from veritune.storage.bounded import Bounded
from veritune.storage.misses import summed
from veritune.storage.selection import Selection
from veritune.tuner.lookup.serving import flush_misses
from veritune.tuner.scope import devices

pytestmark = pytest.mark.filterwarnings("ignore::veritune.MissWarning")
X = torch.ones(16, 64)


def files_run_by(function):
    files = set()
    sys.setprofile(lambda frame, event, _: event == "call" and files.add(frame.f_code.co_filename))
    try:
        function()
    finally:
        sys.setprofile(None)
    return files - {__file__}


def test_after_the_first_call_neither_a_hit_nor_a_miss_leaves_the_hot_path(db):
    @vt.tunable(space={"BLOCK": [1, 2]}, shape=lambda x: {"rows": len(x)}, buckets="pow2")
    def step(x, rate, *, seed=0, config):
        return config["BLOCK"]

    db.add([winner(step, 2, X, 0.1)])
    assert (step(X, 0.1), step(X[:2], 0.1)) == (2, 1)
    files = files_run_by(lambda: (step(X, 0.2, seed=5), step(rate=0.3, x=X[:2])))
    assert {file.rpartition("/")[2] for file in files} == {"kernel.py", "<string>", "__init__.py"}

    files = files_run_by(lambda: step(X[:11], 0.1))  # A new size in a known bucket.
    assert [file for file in files if any(w in file for w in ("pydantic", "stores", "threading"))] == []


def test_values_that_are_equal_but_not_alike_do_not_share_a_key():
    @vt.tunable(space=lambda shape, _: {"is": [repr(shape["v"])]}, shape=lambda v: {"v": repr(v)})
    def echo(x, /, v=7, *rest, config, **more):
        return config["is"], rest, more

    values = [1, 1.0, True, "1", 0.0, -0.0, None, (1,), [1], (True,), {"a": 1}, {"a": 1.0}, torch.int8]
    for value in values * 2:
        assert echo(X, value) == (repr(repr(value)), (), {})
    assert echo(X, 7, 8, x=9) == ("'7'", (8,), {"x": 9})
    with pytest.raises(TypeError, match="missing"):
        echo()


def test_a_decline_for_one_number_does_not_stick_to_another():
    @vt.tunable(space={"n": [2, 1]}, shape=lambda x: {"rows": len(x)})
    def picky(x, most, *, config):
        if config["n"] > most:
            raise vt.NotApplicable
        return config["n"]

    assert [picky(X, most) for most in (2, 1, 2, 1, 1.5, 2.5)] == [2, 1, 2, 1, 1, 2]


def test_an_error_in_a_stored_winner_stays_visible(db):
    @vt.tunable(space={"BLOCK": [1, 0]})
    def dividing(x, *, config):
        return 1 / config["BLOCK"]

    db.add([winner(dividing, 0, X)])
    with pytest.raises(ZeroDivisionError):
        dividing(X)


def test_the_miss_policy_may_change_between_calls(monkeypatch):
    (kernel := scaling())(X)
    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    with pytest.raises(vt.MissError):
        kernel(X)


def test_a_cache_stays_bounded_and_keeps_most_of_a_cycle_that_is_too_long():
    cache, hits = Bounded(100), 0
    for key in list(range(110)) * 20:
        hits += key in cache or cache.put(key, 0)
    assert len(cache) <= 100 and hits > 1200


def test_endless_shapes_fill_neither_the_caches_nor_the_database(db):
    kernel = scaling()
    kernel._dispatcher.calls, kernel._dispatcher.planner.plans = Bounded(64), Bounded(64)
    for rows in range(513, 1025):
        kernel(torch.empty(rows, 1))
    flush_misses()
    misses = summed(db, Selection())
    assert max(len(kernel._dispatcher.calls), len(kernel._dispatcher.planner.plans)) <= 64
    assert (len(misses), sum(each.count for each in misses)) == (8, 512)


def test_each_kind_of_gpu_in_a_process_gets_its_own_winner(db, monkeypatch):
    names = ["NVIDIA H200", "NVIDIA H200 NVL", "NVIDIA GH200", "NVIDIA H20", "NVIDIA H200"]
    current = SimpleNamespace(index=0)

    def properties(device):
        sm_count = 60 if device.index == 4 else 132  # A slice of a GPU.
        return SimpleNamespace(
            name=names[device.index],
            major=9,
            minor=0,
            multi_processor_count=sm_count,
            shared_memory_per_block=1,
        )

    monkeypatch.setattr(devices, "_describe", devices._describe.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current.index)

    @vt.tunable(space={"BLOCK": [1, 2, 3]})
    def filled(device, *, config):
        return config["BLOCK"]

    db.add(winner(filled, 2 + index, torch.device("cuda", index)) for index in (0, 1))
    for current.index, expected in enumerate([2, 3, 1, 1, 1]):
        assert filled(torch.device("cuda", current.index)) == filled(torch.device("cuda")) == expected
    assert "other device (tuned on NVIDIA H200" in filled.lookup(torch.device("cuda", 3)).reason


@pytest.mark.slow
def test_first_calls_from_many_threads_agree_and_every_miss_is_counted(db):
    kernel, barrier, seen = scaling(), threading.Barrier(8), []
    db.add([winner(kernel, 3, X)])
    vt.refresh()

    def serve():
        barrier.wait()
        for turn in range(100):
            seen.append((ran(kernel, X), ran(kernel, X[:2])))
            if turn == 50:
                vt.refresh()

    threads = [threading.Thread(target=serve) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    flush_misses()
    assert seen == [(3, 1)] * 800
    assert [each.count for each in summed(db, Selection())] == [800]


def test_forked_ranks_pick_the_same_configs_and_count_only_their_own_misses(db):
    kernel, context = scaling(), multiprocessing.get_context("fork")
    db.add([winner(kernel, 3, X), winner(kernel, 2, X), winner(kernel, 4, X[:8])])
    picks = context.SimpleQueue()

    def rank():
        picks.put([ran(kernel, x) for x in (X, X[:8], X[:2], X[:2])])

    expected = [ran(kernel, X), 4, ran(kernel, X[:2]), 1]
    for child in (children := [context.Process(target=rank) for _ in range(2)]):
        child.start()
    for child in children:
        child.join()
    flush_misses()
    assert [child.exitcode for child in children] == [0, 0]
    assert [picks.get(), picks.get()] == [expected] * 2
    assert [(each.count, each.processes) for each in summed(db, Selection())] == [(5, 3)]
