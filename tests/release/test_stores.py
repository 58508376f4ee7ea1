"""What a release stored opens whole, has the same winners, and is still served."""

import json
import shutil
import sys

import pytest
from releases import (
    breaks,
    command,
    copy_here,
    describe_serving,
    environment,
    pinned,
    redis_of,
    run,
    sqlite_rows,
)

import veritune as vt


@pytest.fixture(params=["database.db", "export.json", "redis.json"])
def location(request, release, tmp_path):
    """A copy of each of the release's stores. All three hold the same records."""
    if request.param == "redis.json":
        with redis_of(release, tmp_path) as server:
            yield server.url
    else:
        yield str(shutil.copy(release / request.param, tmp_path))


def test_every_kind_of_record_is_pinned(release):
    records = [json.loads(body) for _, _, body in sqlite_rows(release / "database.db")]

    def values(field):
        return {record[field] for record in records if field in record}

    kinds = {
        "entry",
        "revocation",
        "replacement",
        "trial",
        "miss",
        "entry-index",
        "trial-index",
        "later-kind",
    }
    assert values("kind") >= kinds
    assert values("status") >= {"ok", "wrong", "failed", "crashed", "timeout", "skipped"}
    assert values("evidence") >= {"reference", "consensus", "imported"}
    assert any(record.get("replaces") for record in records)
    assert {record["judge"] is None for record in records if record["kind"] == "revocation"} == {True, False}


def test_a_store_has_the_same_winners(release, location):
    assert [entry.id for entry in vt.Database(location).entries()] == pinned(release, "answers")["winners"]


def test_a_store_is_exported_to_the_same_bytes(release, location, tmp_path):
    vt.Database(location).export(tmp_path / "again.json", trials=True)
    assert (tmp_path / "again.json").read_text() == (release / "export.json").read_text()


def test_a_store_is_copied_with_the_same_ids_and_partitions(release, location, tmp_path):
    vt.Database(tmp_path / "copy.db").sync(location, trials=True)
    assert sqlite_rows(tmp_path / "copy.db") == sqlite_rows(release / "database.db")


def test_misses_add_up_to_the_same(release, tmp_path):
    shutil.copy(release / "database.db", tmp_path / "veritune.db")
    old, new = pinned(release, "answers")["misses"], command("misses", "--all", env=environment(tmp_path))
    assert breaks(old, new) == []
    assert len(new) == len(old)


@pytest.mark.slow
def test_real_calls_are_served_the_same_entries(release, tmp_path):
    answers, served = pinned(release, "answers"), describe_serving(release, tmp_path)
    assert breaks({part: answers[part] for part in ("calls", "stale")}, served) == []
    assert {call["source"] for call in answers["calls"].values()} >= {"exact", "nearest", "default"}


@pytest.mark.triton
def test_autotuned_launches_are_served(release, tmp_path):
    copy_here(release, tmp_path / "veritune.db")
    env = environment(tmp_path, VERITUNE_ON_MISS="error")
    run("-m", "veritune", "run", "--", sys.executable, "autotuned_kernels.py", env=env)


@pytest.mark.slow
def test_a_finished_search_has_nothing_left_to_do(release, tmp_path):
    copy_here(release, database := tmp_path / "veritune.db")
    before, env = sqlite_rows(database), environment(tmp_path, TRITON_INTERPRET=None)
    [result] = command("tune", "stored_kernels:eventful", "n=16", "--exhaustive", "--timeout", 3, env=env)
    assert result["winner"] == {"way": "fast"}
    assert len({trial["status"] for trial in result["trials"]}) == 6
    assert sqlite_rows(database) == before
