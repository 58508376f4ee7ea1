import importlib
import importlib.util
import os
import sys

import fetch_engines
import pytest
from programs import ROOT

from veritune.tuner.engines.engine import engine_named

_INSTALLED = {name for name in fetch_engines.RELEASES if importlib.util.find_spec(name)}


@pytest.fixture(params=fetch_engines.RELEASES)
def engine(request, monkeypatch):
    """An engine that this process and its children can import: the installed one, or else the light one."""
    name = request.param
    if name not in _INSTALLED:
        folder = fetch_engines.fetch(name)
        monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    found = engine_named(name)
    monkeypatch.delenv(found.variable, raising=False)
    return found


@pytest.fixture
def with_engine(engine):
    """The environment of a program that imports the light engine."""
    folders = [fetch_engines.fetch(engine.name), ROOT / "tests/support", os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}


@pytest.fixture
def launcher(engine):
    return importlib.import_module(f"veritune.tuner.engines.{engine.name}").LAUNCHER
