import uuid

import pytest
from servers import RedisServer

import veritune as vt


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture
def new_url(request, tmp_path):
    """Names a new, empty database of a kind."""

    def name(kind):
        unique = uuid.uuid4().hex
        if kind == "redis":
            return f"{request.getfixturevalue('server').url}?prefix={unique}"
        return str(tmp_path / f"{unique}.{'db' if kind == 'sqlite' else 'json'}")

    return name


@pytest.fixture
def new(new_url):
    """Makes a database of a kind, with these records."""

    def make(kind, *records):
        source = vt.Database(new_url("sqlite" if kind == "json" else kind))
        source.add(records)
        if kind == "json":
            source.export(file := new_url(kind), trials=True)
            return vt.Database(file)
        return source

    return make


@pytest.fixture(params=["sqlite", "redis"])
def kind(request):
    return request.param
