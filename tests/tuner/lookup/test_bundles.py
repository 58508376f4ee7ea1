import warnings
import zipfile

import pytest
import torch
from bundling import ship
from facts import revocation
from serving import ran, scaling, winner

import veritune as vt
from veritune.storage.stores.json_file import JsonStore

X = torch.ones(16, 64)


def wrong(kernel, block):
    stored = winner(kernel, block, X)
    return revocation(block, scope=stored.scope).model_copy(update={"shape": stored.shape})


@pytest.fixture
def kernel(tmp_path):
    kernel = scaling(bundled=tmp_path / "bundle.json")
    ship(tmp_path / "bundle.json", winner(kernel, 3, X))
    return kernel


def test_a_bundled_entry_is_a_hit_for_its_bucket_and_is_in_no_database(db, kernel, monkeypatch):
    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    with warnings.catch_warnings(action="error"):
        assert ran(kernel, X) == ran(kernel, X[:9]) == 3
    assert kernel.lookup_sizes({"rows": 10, "cols": 60}, device="cpu").source == "exact"
    with pytest.raises(vt.MissError):
        kernel(X[:8])
    assert db.entries() == [] and db.best("scaled", {"rows": 16, "cols": 64}) is None


def test_a_miss_says_how_its_arguments_differ_from_the_bundled_entrys(kernel):
    assert "its bundled entry is for other dtype (x is float16" in kernel.lookup(X.half()).reason
    assert "bundled" not in kernel.lookup(X[:2].half()).reason


def test_the_users_entry_wins_though_it_is_wider_and_slower(db, kernel):
    own = winner(kernel, 2, X, bucket={"rows": [1, 1000]})
    db.add([type(own)(**own.model_dump() | {"time_us": 1000})])
    assert ran(kernel, X) == 2


def test_the_users_vote_does_not_hide_a_bundled_entry_that_passed_a_reference(db, kernel):
    own = winner(kernel, 2, X, bucket={"rows": [1, 1000]})
    db.add([type(own)(**own.model_dump() | {"evidence": "consensus"})])
    assert (ran(kernel, X), ran(kernel, X[:2])) == (3, 2)


@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
def test_the_users_revocation_ends_a_bundled_entry(db, kernel):
    db.add([wrong(kernel, 3)])
    assert ran(kernel, X[:9]) == 1


@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
def test_a_default_that_the_bundle_knows_to_be_wrong_is_not_run(tmp_path):
    kernel = scaling(bundled=tmp_path / "bundle.json")
    ship(tmp_path / "bundle.json", wrong(kernel, 1))
    assert ran(kernel, X) == 2


def test_it_serves_while_the_users_database_cannot_be_read(kernel, tmp_path, monkeypatch):
    (tmp_path / "test.db").write_bytes(b"not a database" * 100)
    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    assert ran(kernel, X) == 3


@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
@pytest.mark.parametrize("fault", ["missing", "cut short", "edited", "a folder"])
def test_a_faulty_bundle_stops_neither_a_call_nor_the_users_entries(db, kernel, tmp_path, fault):
    file = tmp_path / "bundle.json"
    text = file.read_text()
    file.unlink()
    if fault == "a folder":
        file.mkdir()
    elif fault != "missing":
        file.write_text(text[:-200] if fault == "cut short" else text.replace('"BLOCK":3', '"BLOCK":4'))
    db.add([winner(kernel, 2, X[:4])])
    assert (ran(kernel, X), ran(kernel, X[:4])) == (1, 2)


def test_it_is_read_only_when_needed_and_once_until_a_refresh(db, kernel, monkeypatch):
    loads, load = [], JsonStore.load
    monkeypatch.setattr(JsonStore, "load", lambda store: loads.append(store) or load(store))
    db.add([winner(kernel, 2, X[:4])])
    assert (ran(kernel, X[:4]), len(loads)) == (2, 0)
    assert (ran(kernel, X), ran(kernel, X[:9]), len(loads)) == (3, 3, 1)
    vt.refresh()
    assert (ran(kernel, X), len(loads)) == (3, 2)


@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
def test_fallbacks_reach_into_the_bundle_only_if_the_author_opts_in(tmp_path):
    file = tmp_path / "bundle.json"
    plain, bold = scaling(bundled=file), scaling(bundled=file, fallback="borrowed")
    ship(file, winner(plain, 3, X, device="another"))
    assert (ran(plain, X), ran(bold, X)) == (1, 3)


def test_it_is_read_from_a_zipped_package(kernel, tmp_path):
    with zipfile.ZipFile(tmp_path / "package.zip", "w") as archive:
        archive.write(tmp_path / "bundle.json", "package/tuned.json")
    assert ran(scaling(bundled=zipfile.Path(tmp_path / "package.zip") / "package/tuned.json"), X) == 3


@pytest.mark.parametrize("location", ["tuned.db", "redis://:secret@127.0.0.1/tuned.json", 7])
def test_only_an_exported_file_can_be_a_bundle(location):
    with pytest.raises(vt.DeclarationError, match="`bundled` must be") as raised:
        scaling(bundled=location)
    assert "secret" not in str(raised.value)
