"""No order of events, and no killed process, loses a record or brings an entry back."""

import subprocess
import sys

import pytest
from facts import entry, revocation, rows, scope
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from programs import ROOT, python
from servers import RedisServer

import veritune as vt
from veritune.storage import resolve
from veritune.storage.bucket import Bucket
from veritune.storage.records import Lift

SCOPES = [scope(), scope(code="later"), scope(device="NVIDIA H20"), scope(kernel="other")]
BUCKETS, SIZES = [(257, 512), (300, 300), (1, None)], [300, 400]
FILTERS = [{}, {"kernel": "k"}, {"device": "H20"}]

machine, some = st.integers(0, 2), st.sampled_from
EVENTS = st.one_of(
    st.tuples(st.just("tune"), machine, some(SCOPES), st.integers(1, 3), some(BUCKETS), st.integers(5, 9)),
    st.tuples(
        st.just("tune"), machine, some(SCOPES[:2]), st.integers(1, 3), some(BUCKETS[:1]), st.integers(5, 9)
    ),
    st.tuples(st.just("revoke"), machine, some(SCOPES), st.integers(1, 3), some(SIZES)),
    st.tuples(st.just("sync"), machine, machine, some(FILTERS)),
    st.tuples(st.just("export"), machine, some(FILTERS)),
    st.tuples(st.just("import"), machine, st.integers(0, 9)),
    st.tuples(st.just("prune"), machine, st.booleans()),
)


def served(db):
    return [[each.id for each in db.holding(where, {"n": n})] for where in SCOPES for n in SIZES]


@pytest.mark.slow
@settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(EVENTS, min_size=8, max_size=20), st.permutations(range(3)))
def test_any_history_ends_with_the_same_winners_and_revives_nothing(new, new_url, events, order):
    machines = [new("sqlite"), new("redis"), new("redis")]
    made, files, ended = [], [], [set(), set(), set()]
    for tick, (event, number, *details) in enumerate(events):
        db = machines[number]
        match event, details:
            case "tune", [where, block, (low, high), time_us]:
                bucket = {"n": [low, high]}
                outrun = [e.id for e in db.holding(where, {"n": 300}) if Bucket(bucket).encloses(e.bucket)]
                fields = {"scope": where, "shape": {"n": 300}, "time_us": time_us, "replaces": outrun}
                made.append(entry(block, low, high, f"2020-01-01T00:{tick:02}", **fields))
                db.add(made[-1:])
            case "revoke", [where, block, n]:
                made.append(revocation(block, n, scope=where))
                db.add(made[-1:])
            case "sync", [other, chosen]:
                db.sync(machines[other], **chosen)
            case "export", [chosen]:
                files.append(new_url("json"))
                db.export(files[-1], **chosen)
            case "import", [which] if files:
                db.import_(files[which % len(files)])
            case "prune", [stale]:
                db.prune(days=0, stale=stale)
        for each, known in zip(machines, ended, strict=True):
            live = {e.id for e in each.live()}
            assert not live & known
            known |= {row.id for row in each.store.scan("entry/")} - live
    for number in [*order, *order]:
        machines[number].sync(machines[(number + 1) % 3])
    assert served(machines[0]) == served(machines[1]) == served(machines[2])
    assert not {id for ids in served(machines[0]) for id in ids} & set().union(*ended)
    if not any(event == "prune" for event, *_ in events):
        entries, revocations = ([each for each in made if each.kind == k] for k in ("entry", "revocation"))
        assert [e.id for e in machines[0].live()] == [e.id for e in resolve.live(entries, revocations)]


STEPS = st.one_of(
    st.tuples(some(["revoke", "lift", "export", "prune"]), machine, st.integers(1, 2)),
    st.tuples(some(["sync", "import"]), machine, st.integers(0, 8)),
)


@pytest.mark.slow
@settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(STEPS, min_size=8, max_size=16), st.permutations(range(3)))
def test_in_any_order_a_lift_ends_just_the_revocations_that_it_has_seen(new, new_url, steps, order):
    entries = [entry(1, time_us=1), entry(2)]
    machines = [new(kind, *entries) for kind in ("sqlite", "redis", "redis")]
    files, made, lifted = [], {}, [set(), set(), set()]
    for tick, (step, number, which) in enumerate(steps):
        db = machines[number]
        match step:
            case "revoke":  # Always for the same reason.
                db.add([revoked := revocation(which, created=f"2020-01-01T00:{tick:02}")])
                made[revoked.id] = which
            case "lift":
                seen = db.revocations(scope(), [{"BLOCK": which}])
                db.add(map(Lift.of, seen))
                lifted[number] |= {each.id for each in seen}
            case "export":
                db.export(file := new_url("json"))
                files.append(file)
            case "prune":
                db.prune(days=0, stale=True)
            case "sync":
                db.sync(machines[which % 3])
            case "import" if files:
                db.import_(files[which % len(files)])
        assert not lifted[number] & {each.id for each in db.revocations(scope())}
    for number in [*order, *order]:
        machines[number].sync(machines[(number + 1) % 3])
    left = {block for id, block in made.items() if id not in set().union(*lifted)}
    for db in machines:
        assert {each.config["BLOCK"] for each in db.holding(scope(), {"n": 300})} == {1, 2} - left


WRITERS = """
import os, sys
import veritune as vt
from facts import entry, revocation

go, hold = os.pipe()
for writer in range(16):
    if os.fork() == 0:
        os.close(hold)
        os.read(go, 1)
        for n in range(writer * 5 + 1, writer * 5 + 6):
            records = [entry(n, n, n), entry(n), revocation(n)]
            if sys.argv[1].endswith(".json"):
                vt.Database(own := f"{sys.argv[1]}.{writer}.db").add(records)
            else:
                vt.Database(sys.argv[1]).add(records)
        if sys.argv[1].endswith(".json"):
            vt.Database(own).sync(sys.argv[1])
        os._exit(0)
os.close(hold)
sys.exit(any([os.wait()[1] for _ in range(16)]))
"""
ENDLESS = """
import itertools, sys
import veritune as vt
from facts import entry

db = vt.Database(sys.argv[1], timeout=1)
for batch in itertools.count(1):
    db.add([entry(batch, n, n) for n in range(100)])
    print(batch, flush=True)
"""
SUPPORT = ROOT / "tests/support"


@pytest.mark.slow
@pytest.mark.parametrize("store", ["sqlite", "redis", "json"])
def test_sixteen_processes_writing_at_once_lose_nothing(new_url, store):
    done = python("-c", WRITERS, url := new_url(store), cwd=SUPPORT)
    assert done.returncode == 0, done.stderr
    db = vt.Database(url)
    assert [each.config["BLOCK"] for each in db.entries()] == list(range(1, 81))
    assert len(rows(db)) == 3 * 80 + 2


def assert_whole_batches(url, acknowledged):
    blocks = [each.config["BLOCK"] for each in vt.Database(url).live()]
    assert sorted(blocks) == [batch for batch in range(1, max(blocks) + 1) for _ in range(100)]
    assert max(blocks) >= acknowledged


def start_writer(url):
    command = [sys.executable, "-c", ENDLESS, url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd=SUPPORT)


def test_a_writer_killed_in_a_sqlite_commit_leaves_whole_batches(new_url, tmp_path):
    with start_writer(url := new_url("sqlite")) as writer:
        writer.stdout.readline()
        while writer.poll() is None and not any(tmp_path.glob("*-journal")):
            pass
        writer.kill()
        assert_whole_batches(url, 1 + len(writer.stdout.readlines()))
    vt.Database(url).add([entry(0)])


def test_a_writer_killed_in_a_redis_transaction_leaves_none_of_it(new_url, server):
    killed = """
import os, socket, sys
import veritune as vt
from facts import entry

send = socket.socket.sendall
def send_until_the_end(connection, data):
    send(connection, data[: len(data) // 2] if b"EXEC" in data else data)
    if b"EXEC" in data:
        os.kill(os.getpid(), 9)
socket.socket.sendall = send_until_the_end
vt.Database(sys.argv[1]).add([entry(n, n, n) for n in range(500)])
"""
    assert python("-c", killed, url := new_url("redis"), cwd=SUPPORT).returncode == -9
    assert server.client().keys(f"{url.rpartition('=')[2]}:*") == []


def test_a_killed_redis_server_keeps_all_that_it_acknowledged(tmp_path):
    with RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as server:
        with start_writer(server.url) as writer:
            for _ in range(3):
                writer.stdout.readline()
            server.stop()
            writer.kill()
            acknowledged = 3 + len(writer.stdout.readlines())
        # As if it had died with the next transaction half on the disk.
        with next(tmp_path.rglob("*.incr.aof"), tmp_path / "appendonly.aof").open("ab") as log:
            log.write(b"*1\r\n$5\r\nMULTI\r\n*4\r\n$6\r\nHSETNX\r\n$40\r\nveritune:rec")
        server.start()
        assert_whole_batches(server.url, acknowledged)
