"""Records made by hand, for tests of what a database does with them."""

from veritune.storage.records import Entry, Origin, Revocation, Scope, StoredTrial


def scope(**fields):
    gpu = {"device": "NVIDIA H200", "arch": "sm_90", "sm_count": 132, "compiler": "triton 3.6.0"}
    return Scope(**{"kernel": "k", "code": "c", "dtype": "bfloat16", "arguments": {}} | gpu | fields)


SCOPE = scope()


def entry(block, low=257, high=512, created="2026-01-01", origin=None, **fields):
    usual = {"scope": SCOPE, "time_us": 10, "default_us": 20, "evidence": "reference", "shape": {"n": low}}
    usual |= {"bucket": {"n": [low, high]}, "config": {"BLOCK": block}}
    return Entry(**usual | fields, origin=Origin(tool="test", host="here", created=created, **origin or {}))


def entry_for_tile(block, tile, **fields):
    """One whose job saw the kernel read $TILE, which its scope leaves out."""
    return entry(block, assumes={"values": {"$TILE": tile, "Sizes.WARP": "32"}}, **fields)


def revocation(block, n=300, **fields):
    return Revocation(**{"scope": SCOPE} | fields, config={"BLOCK": block}, shape={"n": n}, reason="wrong")


def trial(block, n=300, **fields):
    usual = {"scope": SCOPE, "status": "ok", "time_us": 10, "judge": "j", "created": "2026-01-01"}
    return StoredTrial(**usual | fields, config={"BLOCK": block}, shape={"n": n})


def best(db, n=300, **fields):
    found = db.best("k", {"n": n}, **fields)
    return found and found.config["BLOCK"]


def rows(db):
    return sorted(db.store.scan())
