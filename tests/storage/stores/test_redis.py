"""Redis as teams run it."""

import re

import pytest
from facts import best, entry, revocation, rows, trial
from programs import ROOT
from servers import RedisServer, tls_server

import veritune as vt
from veritune.storage.stores.base import tally

# The users that the manual tells people to make, with the password s3cret and the prefix kernels.
MANUAL = (ROOT / "docs/team.md").read_text().replace("~veritune:", "~kernels:")
USERS = re.findall(r"^user (?!default)(.*)$", MANUAL, re.MULTILINE)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with tls_server(tmp_path_factory.mktemp("team")) as server:
        for user in [*USERS, "plain on >s3cret ~* +@read +select +ping"]:
            server.client().execute_command("ACL", "SETUSER", *re.sub(r">\S+", ">s3cret", user).split())
        yield server


def url(team, user, password="s3cret", database=0, prefix="kernels", **options):
    tls = {"ssl_ca_certs": team.certificate, "ssl_certfile": team.certificate, "ssl_keyfile": team.key}
    query = "&".join(f"{name}={value}" for name, value in (tls | options).items() if value)
    return f"rediss://{user}:{password}@127.0.0.1:{team.tls_port}/{database}?prefix={prefix}&{query}"


def test_a_tuner_writes_and_prunes_and_a_server_only_reads_all_over_tls(team, new, tmp_path):
    tuner, reader = (vt.Database(url(team, user, database=1)) for user in ("tuner", "viewer"))
    tuner.import_(new("sqlite", entry(1), trial(1, created="2020-01-01")))
    assert tuner.prune().trials == 1
    assert best(reader) == 1 and reader.export(tmp_path / "a.json").added == 1
    local = new("sqlite")
    assert reader.sync(local)[1].added == 1

    local.add([revocation(1)])
    tuner.add([entry(2, 1, 8)])
    with pytest.raises(vt.DatabaseError, match="read-only") as raised:
        local.sync(reader)
    assert "s3cret" not in str(raised.value) and (best(tuner), best(local, 5)) == (1, None)
    assert local.import_(reader).added == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"password": "s3cret-not"}, "cannot be opened.*user and the password"),
        ({"ssl_ca_certs": None}, "CERTIFICATE_VERIFY_FAILED.*ssl_ca_certs"),
        ({"ssl_certfile": None, "ssl_keyfile": None}, "cannot be reached"),
        ({"ssl_keyfile": "/absent", "ssl_password": "s3cret"}, "cannot be re"),
        ({"prefix": "theirs"}, r"not for the keys theirs:\*"),
        ({"prefix": "a*"}, "The prefix of"),
    ],
)
def test_a_refusal_says_why_and_shows_no_password(team, options, message):
    with pytest.raises(vt.VerituneError, match=message) as raised:
        vt.Database(url(team, "tuner", **options)).entries()
    assert "s3cret" not in str(raised.value)


def test_prefixes_keep_databases_apart_and_other_keys_alone(tmp_path):
    with RedisServer(tmp_path) as server:
        server.client().set("rq:queue", "theirs")
        plain, ours = vt.Database(server.url), vt.Database(f"{server.url}?prefix=team:a")
        plain.add([entry(1)])
        ours.add([entry(2)])
        assert (best(plain), best(ours)) == (1, 2)
        assert {key.partition(b":")[0] for key in server.client().scan_iter()} == {
            b"rq",
            b"team",
            b"veritune",
        }


def test_the_servers_tallies_are_the_clients_with_or_without_scripts(team, monkeypatch):
    monkeypatch.setattr("veritune.storage.stores.redis._TALLY_PAGE", 7)
    db = vt.Database(url(team, "tuner", database=2))
    db.add([*(entry(n, n % 20, n % 20) for n in range(60)), revocation(1), trial(1)])
    for store in (db.store, vt.Database(url(team, "plain", database=2)).store):
        for depth in (1, 3):
            assert store.tallies("", depth) == tally(rows(db), depth)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["maxmemory", "client-query-buffer-limit"])
def test_an_import_past_a_servers_limit_leaves_nothing(new, tmp_path, limit):
    source = new("sqlite", *(entry(n, n, n, notes=["x" * 6000 * (n or 500)]) for n in range(20)))
    with RedisServer(tmp_path) as server:
        (db := vt.Database(server.url)).add([entry(1)])
        before, client = rows(db), server.client()
        client.config_set(limit, client.info("memory")["used_memory"] + 500_000)
        with pytest.raises(vt.DatabaseError, match=limit):
            db.import_(source)
        client.config_set(limit, "1gb")
        assert rows(db) == before


def test_a_name_in_place_of_a_database_number_is_refused():
    with pytest.raises(vt.InputError, match="must end in a database's number"):
        vt.Database("redis://localhost:1/team")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("key_prefix=team", 'unknown option "key_prefix". Did you mean "prefix"?'),
        ("prefix=team&colour=red", 'unknown option "colour". The usual ones are prefix'),
        ("ssl_ca_certs=ca.pem", "is for TLS. Write rediss://."),
        ("socket_timeout=soon", '"socket_timeout" of .* has a value that it cannot take'),
    ],
)
def test_a_bad_option_of_a_url_is_named(tmp_path, query, message):
    with pytest.raises(vt.InputError, match=message) as refusal:
        vt.Database(f"unix://:hunter2@{tmp_path}/absent.sock?{query}")
    assert "hunter2" not in str(refusal.value)
