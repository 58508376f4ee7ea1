from facts import entry, entry_for_tile, scope

from veritune.storage import resolve
from veritune.storage.bucket import Bucket
from veritune.storage.records import Revocation

OLD, EDITED = entry(1), scope(code="edited")


def newer(**fields):
    return entry(2, **{"scope": EDITED, "created": "2026-02-01"} | fields)


def test_an_entry_is_superseded_by_a_later_one_for_the_same_call_in_another_scope():
    assert resolve.supersedes(newer(), OLD) and not resolve.supersedes(OLD, newer())
    assert not resolve.supersedes(newer(), OLD, {"n": 1000})
    for other in [
        newer(scope=OLD.scope),
        newer(scope=scope(code="edited", dtype="float16")),
        newer(scope=scope(code="edited", arguments={"x": "transposed"})),
        newer(low=300),
        newer(evidence="imported"),
        newer(evidence="consensus"),
    ]:
        assert not resolve.supersedes(other, OLD)


def test_an_imported_entry_is_superseded_on_what_its_file_said():
    imported = entry(1, scope=scope(arch="imported", dtype=None), evidence="imported")
    assert resolve.supersedes(newer(bucket={"n": [1, 512], "k": [8, 8]}), imported)
    assert not resolve.supersedes(newer(bucket={"k": [8, 8]}), imported)


def test_a_stale_entry_is_retuned_by_a_current_one_of_its_own_bucket_and_project():
    ours, theirs = ({"module": f"{package}.kernels"} for package in ("ours", "theirs"))
    is_retuned = resolve.retuned_in([newer(created="2025-01-01", origin=ours)])
    assert is_retuned(entry(1, origin=ours))
    assert not is_retuned(entry(1, low=300, origin=ours)) and not is_retuned(entry(1, origin=theirs))


def test_a_new_entry_replaces_rivals_that_it_covers_with_evidence_as_good():
    voted, wider = entry(2, 300, 400, evidence="consensus"), entry(3, 1, None)
    bucket, rivals = Bucket({"n": (257, 512)}), [OLD, voted, wider]
    assert resolve.replaced_by(bucket, "reference", rivals) == sorted([OLD.id, voted.id])
    assert resolve.replaced_by(bucket, "consensus", rivals) == [voted.id]


def revocation_of(entry, **fields):
    return Revocation(scope=entry.scope, config=entry.config, shape=entry.shape, reason="", **fields)


def test_a_vote_revokes_no_entry_that_passed_a_reference():
    voted = entry(1, evidence="consensus")
    assert resolve.live([OLD, voted], [revocation_of(OLD, judge="j", voted=True)], lambda: "j") == [OLD]
    assert resolve.live([OLD, voted], [revocation_of(OLD, judge="j")], lambda: "j") == []


def test_a_revocation_holds_for_entries_of_its_judge_whatever_their_extra_checks():
    ours, other = entry(1, judge="j+values"), entry(1, judge="k+values")
    assert resolve.live([ours, other], [revocation_of(ours, judge="j")]) == [other]


def test_each_assumed_value_has_a_winner_unless_a_better_entry_assumes_none():
    small, slower, large = entry_for_tile(1, "16"), entry_for_tile(2, "16"), entry_for_tile(3, "32")
    assert resolve.winners([small, slower, large]) == [small, large]
    assert resolve.winners([entry(4), small, large]) == [entry(4)]
