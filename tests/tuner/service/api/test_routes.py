"""What the routes answer, to good input and to bad, and while the database is down."""

import asyncio
import gzip
import json
import random
import sqlite3
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from facts import best, entry, revocation, rows, scope, trial
from http_servers import InThread, miss_rows, wire
from prometheus_client.parser import text_string_to_metric_families
from servers import RedisServer

import veritune as vt
from veritune.storage import partitions
from veritune.storage.records import Replacement
from veritune.storage.stores.base import Row
from veritune.storage.values import digest
from veritune.tuner.service.api import batching, lookups, schemas

BEST = "/v1/best/k?n=300"


@pytest.fixture
def server(db):
    with InThread(db) as started:
        yield started


def block(server, path=BEST):
    return server.get(path).json.get("config", {}).get("BLOCK")


def test_a_lookup_gives_the_entry_that_get_gives(db, server):
    odd = {"shape": {"dtype": "x y", "on": True}, "bucket": {"dtype": "x y", "on": True}}
    db.add([won := entry(64), entry(8, scope=scope(kernel="a/b é"), **odd)])
    found = server.get(f"{BEST}&dtype=bf16&device=h200")
    assert found.json == won.to_json() | {"scopes": 1} and set(found.json) == set(schemas.Best.model_fields)
    assert block(server, "/v1/best/k?n=2^9") == 64
    assert block(server, "/v1/best/a%2Fb%20%C3%A9?shape.dtype=x+y&on=true") == 8
    assert server.request("HEAD", BEST)[::2] == (200, b"")
    for path in ("/v1/best/k?n=3", f"{BEST}&device=H20", f"{BEST}&dtype=fp32", "/v1/best/other?n=300"):
        assert server.get(path).status == 404 and "has no entry" in server.get(path).json["error"]
    assert server.get("/v1/best/k?m=3").json == {"error": 'k has no size "m". Its sizes are n.'}
    assert server.get("/v1/best/k").json == {"error": "k needs a value for n. Its sizes are n."}


def test_a_flag_chooses_its_scope_and_a_word_that_all_share_may_be_left_out(db, server):
    def summing(block, flag, op="sum"):
        sizes = {"shape": {"n": 300, "op": op}, "bucket": {"n": [257, 512], "op": op}}
        return entry(block, scope=scope(arguments={"largest": flag}), **sizes)

    db.add([summing(1, "true"), summing(2, "false")])
    assert [block(server, f"{BEST}&largest={flag}") for flag in ("True", "false", "7")] == [1, 2, None]
    assert server.get(BEST).json["scopes"] == 2
    vt.Database(server.url_with()).add([summing(3, "true", "max")])
    assert "needs a value for op" in server.get(BEST).json["error"] and block(server, f"{BEST}&op=max") == 3


def test_lookups_agree_with_the_database_as_it_grows(db):
    chance, stored, cached = random.Random(0), [], lookups.Lookups(db.store)
    scopes = [scope(), scope(device="NVIDIA H100"), scope(code="new"), scope(dtype="float16")]
    questions = [(n, *rest) for n in (1, 5, 7, 12, 99) for rest in [(None, None), ("bfloat16", "H200")]]

    async def ask_all():
        return await asyncio.gather(*(cached.winners("k", {"n": n}, *rest) for n, *rest in questions))

    for _ in range(8):
        for _ in range(5):
            low, high = chance.choice([(5, 8), (7, 7), (9, 16), (2, None), (5, 12)])
            fields = {"scope": chance.choice(scopes), "time_us": chance.randint(1, 9)}
            fields |= {"replaces": [each.id for each in chance.sample(stored, len(stored) // 9)]}
            stored.append(
                entry(chance.randint(1, 6), low, high, f"2026-01-0{chance.randint(1, 9)}", **fields)
            )
        ended, wrong = chance.choice(stored), revocation(chance.randint(1, 6), 7, scope=chance.choice(scopes))
        db.add([*stored, Replacement(scope=ended.scope, entry=ended.id), wrong])
        cached.forget()
        expected = [db.best("k", {"n": n}, *rest) for n, *rest in questions]
        assert [found[0] if found else None for found in asyncio.run(ask_all())] == expected and any(expected)


def test_a_write_through_the_server_is_seen_at_once_and_any_other_within_a_second(db, server, monkeypatch):
    clock = types.SimpleNamespace(now=100.0)

    def monotonic():
        clock.now += 1e-6
        return clock.now

    monkeypatch.setattr(lookups, "time", types.SimpleNamespace(monotonic=monotonic))
    assert block(server) is None
    vt.Database(server.url_with()).add([entry(64), entry(32, time_us=15)])
    assert block(server) == 64
    db.add([revocation(64)])
    assert block(server) == 64
    clock.now += 1
    assert block(server) == 32


def test_a_damaged_revocation_fails_only_the_lookups_that_it_could_change(db, server):
    db.add([entry(64), revocation(64), entry(32, 513, 1024)])
    with closing(sqlite3.connect(db.store.name)) as file, file:
        file.execute("UPDATE records SET body = 'x' WHERE partition LIKE 'revocation/%'")
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(server.get, [BEST, "/v1/best/k?n=600"] * 4))
    assert [each.status for each in answers] == [503, 200] * 4 and "damaged" in answers[0].json["error"]


def test_rows_are_read_by_partition_each_once_and_within_a_limit(db, server):
    db.add([entry(64), trial(64)])
    for stored in rows(db):
        twice = f"partition={stored.partition}&partition={stored.partition.replace('/', '%2F')}&other=1"
        assert server.get(f"/v1/store/rows?{twice}").json["rows"] == [list(wire([stored])["rows"][0])]
    refused = server.get("/v1/store/rows?" + "&".join(f"partition={n}" for n in range(1001)))
    assert refused.status == 400 and "1,000 partitions" in refused.json["error"]


def test_entries_and_misses_are_listed_and_chosen(db, server):
    db.add([entry(64), entry(32, 513, 1024), entry(8, scope=scope(kernel="j", device="NVIDIA H100"))])
    db.store.add([*miss_rows(300), *miss_rows(9)])

    def blocks(query):
        return [each["config"]["BLOCK"] for each in server.get(f"/v1/entries?{query}").json]

    assert [*map(blocks, ["", "kernel=k", "device=H100", "limit=1&offset=1"])] == [
        [8, 64, 32],
        [64, 32],
        [8],
        [64],
    ]
    [missed] = server.get("/v1/misses").json
    assert missed["shape"] == {"n": 9} and set(missed) == set(schemas.Missed.model_fields)
    assert len(server.get("/v1/misses?all=true").json) == 2


def test_export_and_import_are_the_commands_files(db, server, tmp_path):
    other = vt.Database(tmp_path / "other.db")
    other.add([entry(64), revocation(8), trial(4)])
    other.export(file := tmp_path / "other.json", trials=True)
    assert server.post("/v1/import?dry_run=true", file.read_bytes()).json["added"] == 1 and rows(db) == []
    counts = server.post("/v1/import", gzip.compress(file.read_bytes())).json
    assert (counts["added"], counts["revocations"], counts["trials"], block(server)) == (1, 1, 1, 64)
    assert server.post("/v1/import", json.loads(file.read_text())).json["already_had"] == 1
    assert server.get("/v1/export?trials=true").body == file.read_bytes()
    assert server.get("/v1/export?kernel=other").json["records"] == []


def test_an_exported_file_is_served_and_never_written(db, tmp_path):
    db.add([entry(64)])
    db.export(file := tmp_path / "tuned.json")
    before = file.read_bytes()
    with InThread(vt.Database(file)) as server:
        assert block(server) == 64 and server.post("/v1/import", before).status == 403
        assert vt.Database(tmp_path / "copy.db").import_(server.url).added == 1
        with pytest.raises(vt.DatabaseError, match="exported file, which is read-only"):
            vt.Database(server.url_with()).add([entry(32)])
    assert file.read_bytes() == before


def test_one_bad_record_refuses_the_whole_write(db, server):
    good, index = partitions.rows(entry(64))

    def edited(old, new, row=good):
        body = row.body.replace(old, new)
        return Row(row.partition, digest(body), body)

    for bad, cause in [
        (good._replace(id="0" * 32), "do not match its id"),
        (good._replace(partition=good.partition + "0"), "not filed where it belongs"),
        (good._replace(partition="../x"), "not filed where it belongs"),
        (edited(b'"format":1', b'"format":2'), "format version 2"),
        (edited(b'"time_us":10.0', b'"time_us":NaN'), "not valid"),
        (edited(b"{", b"{\n"), "more than one line"),
        (edited(good.body, b"[" * 9999), "not valid"),
    ]:
        refusal = server.post("/v1/store/rows", wire([*partitions.rows(entry(32)), bad]))
        assert refusal.status == 400 and cause in refusal.json["error"]
    assert rows(db) == []
    assert server.post("/v1/store/rows", wire([good, edited(b"pow2", b"nonsense", index)])).status == 200
    assert best(db) == 64 and rows(db) == sorted([good, index])


@pytest.mark.slow
def test_bad_input_is_never_a_servers_error(db, server):
    db.add([entry(64)])
    texts = [
        "",
        "%00",
        "%ff",
        "%ed%a0%80",
        "-1",
        "9" * 5000,
        "1e999",
        "nan",
        "%22%5Cud800%22",
        "a://b",
        "%C2%B2",
    ]
    reads = [
        "best/k?n=",
        "best/k?n=1&n=",
        "best/k?n=1&dtype=",
        "best/k?n=1&device=",
        "best/",
        "best/k?",
        "jobs/",
    ]
    reads += ["entries?kernel=", "entries?offset=", "misses?limit=", "export?device=", "jobs?status="]
    reads += [f"store/{each}=" for each in ("rows?partition", "scan?prefix", "first?start", "tallies?depth")]
    answers = [server.get(f"/v1/{path}{text}") for path in reads for text in texts]
    assert {each.status for each in answers} == {200, 400, 404}
    head = b'{"format":1,"kind":"veritune-database","records":'
    bodies = [
        b"",
        b"\xff",
        b"null",
        b"[" * 99999,
        b"9" * 9999,
        b'"/etc/passwd"',
        b'{"\\ud800":1}',
        head + b"[1]}",
    ]
    bodies += [
        b'{"rows":[["\\ud800","",""]]}',
        b'{"rows":[["miss/","","\\u1234"]]}',
        b'[{"kernel":NaN}]',
        head,
    ]
    writes = ["store/rows", "misses", "import", "jobs"]
    refusals = [server.post(f"/v1/{path}", body) for path in writes for body in bodies]
    assert {each.status for each in refusals} == {400}
    assert all(each.json["error"] for each in answers + refusals if each.status != 200)


def test_an_outage_is_a_503_and_the_server_recovers(tmp_path, monkeypatch):
    monkeypatch.setattr(lookups, "FRESH_S", 0)
    with (
        RedisServer(tmp_path, password="hunter2") as redis,
        InThread(vt.Database(redis.url, timeout=2)) as server,
    ):
        vt.Database(redis.url).add([entry(64)])
        assert block(server) == 64 and server.get("/health").json == {"status": "ok", "database": "up"}
        redis.stop()
        for path in (BEST, "/health", "/v1/entries", "/v1/jobs", "/v1/export", "/v1/store/scan"):
            down = server.get(path)
            assert (
                down.status == 503
                and "cannot be reached" in down.json["error"]
                and b"hunter2" not in down.body
            )
        assert server.post("/v1/store/rows", wire([])).status == 503
        assert server.get("/health", Host="stranger.example").json["error"] == "The database is down."
        assert b"veritune_database_up 0.0" in server.get("/metrics").body
        redis.start()
        assert block(server) == 64 and server.get("/health").status == server.get("/v1/jobs").status == 200


def test_a_locked_file_is_not_waited_for_long(db, server, monkeypatch):
    db.add([entry(64)])
    with closing(sqlite3.connect(db.store.name)) as other, monkeypatch.context() as patch:
        patch.setattr(batching, "WAIT_S", 0.05)
        other.execute("BEGIN EXCLUSIVE")
        assert server.get(BEST).status == server.get("/health").status == 503
    assert block(server) == 64


def test_metrics_count_and_take_no_label_from_a_request(db, server):
    db.add([entry(64)])
    for n in range(5):
        for method, path in [("GET", BEST), ("GET", f"/v1/best/odd{n}"), ("GET", f"/odd{n}"), ("PATCH", "/")]:
            server.request(method, path)
    text = server.get("/metrics").body.decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["veritune_lookups_total", "hit"] == values["veritune_lookups_total", "miss"] == 5
    assert values["veritune_http_requests_total", "GET", "/v1/best/{kernel}", "404"] == 5
    assert "odd" not in text and "PATCH" not in text


def test_the_description_is_whole_and_no_page_loads_a_cdn(server):
    text = server.get("/openapi.json").body.decode()
    description = json.loads(text)
    named = {rest.partition('"')[0] for rest in text.split("#/components/schemas/")[1:]}
    assert (
        named == set(description["components"]["schemas"]) and "32 MB" in description["info"]["description"]
    )
    for operation in (each for path in description["paths"].values() for each in path.values()):
        assert all(media["schema"] for media in operation["responses"]["200"]["content"].values())
    assert server.get("/docs").status == server.get("/redoc").status == 404


def test_a_batch_reads_entries_first_and_lifts_before_revocations():
    asked = []
    store = types.SimpleNamespace(read=lambda names: asked.extend(names) or [])
    names = [f"{kind}/{n}" for kind in ("entry", "lift", "revocation") for n in range(9)]
    batching.read_partitions(store, set(names))
    assert asked == names
