"""Jobs that a release queued are listed as it listed them, and still run."""

import json

import pytest
from releases import breaks, command, environment, pinned, redis_of, run

import veritune as vt

STATUSES = ("running", "queued", "done", "failed", "cancelled")


def by_id(jobs):
    return {job["id"]: job for job in jobs}


@pytest.mark.slow
def test_jobs_are_listed_as_the_release_listed_them(release, tmp_path):
    old = by_id(pinned(release, "answers")["jobs"])
    assert {job["status"] for job in old.values()} == set(STATUSES)
    with redis_of(release, tmp_path) as server:
        new = by_id(command("jobs", env=environment(tmp_path, server.url)))
    assert breaks(old, new) == []
    assert list(new) == list(old)


@pytest.mark.slow
def test_the_same_work_is_the_same_job(release, tmp_path):
    old = by_id(pinned(release, "answers")["jobs"])
    with redis_of(release, tmp_path) as server:
        env = environment(tmp_path, server.url)
        again = json.loads(run("submit_jobs.py", *STATUSES, env=env))
        again += command("submit", "stored_kernels:queued", "--misses", env=env)
        assert by_id(command("jobs", env=env)).keys() == old.keys()
    for job in again:
        was = old[job["id"]]
        if was["status"] in ("failed", "cancelled"):
            assert job["status"] == "queued"
        else:
            assert (job["status"], job["created"]) == (was["status"], was["created"])


@pytest.mark.slow
def test_a_worker_finishes_the_queued_jobs_and_those_of_dead_workers(release, tmp_path):
    old = by_id(pinned(release, "answers")["jobs"])
    # The dead workers' leases have a few seconds left.
    with redis_of(release, tmp_path, age_s=0) as server:
        env = environment(tmp_path, server.url)
        ended = by_id(command("worker", "--allow", "stored_kernels", "--burst", env=env))
        new = by_id(command("jobs", env=env))
        entries = {entry.id for entry in vt.Database(server.url).entries()}
    assert new.keys() == old.keys()
    for id, was in old.items():
        job = new[id]
        if was["device"] == "H200":
            assert job["status"] == "queued"
        elif was["status"] in ("queued", "running"):
            assert (job["status"], job["attempts"]) == ("done", was["attempts"] + 1), job
            assert (job["origin"], job["dtype"], job["shape"]) == (was["origin"], was["dtype"], was["shape"])
            assert job["result"]["winner"] == {"way": "fast"}
            assert job["result"]["entry"] in entries
            assert id in ended
        else:
            assert breaks(was, job) == []
