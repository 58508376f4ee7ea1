"""The contract of every store, through a server."""

import inspect
import runpy

import pytest
from http_servers import InThread
from programs import ROOT

from veritune.storage.stores.urls import open_store

CONTRACT = {
    name: test
    for name, test in runpy.run_path(str(ROOT / "tests/storage/stores/test_contract.py")).items()
    if name.startswith("test_") and "store" in inspect.signature(test).parameters
}


@pytest.mark.parametrize("name", CONTRACT)
def test_a_server_keeps_the_contract(name, db, monkeypatch):
    monkeypatch.setattr(
        "veritune.tuner.service.api.writer.checked", list
    )  # The contract's rows are any bytes, and not records.
    with InThread(db) as server:
        # One test reaches behind the store, to change the version of its file.
        url = db.store.name if "newer_format" in name else server.url_with()
        given = {"url": url, "store": open_store(server.url_with(), timeout=30)}
        CONTRACT[name](**{each: given[each] for each in inspect.signature(CONTRACT[name]).parameters})
