"""What scripts/pin_release.py records of a release, and how the tests compare the present code with it.

Each `describe_...` runs whichever veritune this Python has: the release for the script, and the working
tree for the tests. Records are read here from docs/format.md alone, with none of veritune's code.
"""

import base64
import contextlib
import hashlib
import json
import os
import platform
import shutil
import sqlite3
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import torch
from programs import ROOT, forked, wait_for
from servers import RedisServer, free_port

FOLDER = ROOT / "tests" / "release"
PROGRAMS = FOLDER / "programs"
RELEASES = sorted(path.parent for path in FOLDER.glob("*/kernels.json"))
INTERPRETER = "Triton interpreter"


def pinned(release, name):
    return json.loads((release / f"{name}.json").read_text())


def breaks(old, new, path=""):
    """What a program that relies on `old` would miss in `new`.

    Dicts and lists may gain items, in any order. A list of "demands", which a caller must meet, may only
    lose them.
    """
    if path.endswith("/demands"):
        return [f"{path} has gained {item!r}" for item in new if item not in old]
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}/{key} is gone" for key in old if key not in new]
        return gone + [
            each for key in old if key in new for each in breaks(old[key], new[key], f"{path}/{key}")
        ]
    if isinstance(old, list) and isinstance(new, list):
        return [f"{path} has lost {item!r}" for item in old if all(breaks(item, other) for other in new)]
    return [] if (type(old), old) == (type(new), new) else [f"{path} was {old!r}, and is {new!r}"]


# Running veritune


def environment(folder, db=None, **variables):
    """For the interpreter, which has the same name on every machine, with none of the user's settings."""
    unset = dict.fromkeys(name for name in os.environ if name.startswith("VERITUNE_"))
    folders = {f"XDG_{kind}_HOME": str(folder / kind.lower()) for kind in ("DATA", "CACHE", "STATE")}
    device = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return unset | folders | device | {"VERITUNE_DB": str(db or folder / "veritune.db")} | variables


def run(*words, env, status=0):
    """Runs Python beside the pinned programs, and gives what it printed."""
    done = forked(*words, env=env, cwd=PROGRAMS)
    assert done.returncode == status, done.stderr
    return done.stdout


def command(*words, env, status=0):
    return json.loads(run("-m", "veritune", *words, "--json", env=env, status=status))


@contextlib.contextmanager
def in_background(*words, env, **options):
    variables = {name: value for name, value in (os.environ | env).items() if value is not None}
    process = subprocess.Popen(
        [sys.executable, "-m", "veritune", *map(str, words)], env=variables, cwd=PROGRAMS, **options
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


# Records


def h(value):
    return hashlib.sha256(canonical(value)).hexdigest()[:32]


def canonical(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def sqlite_rows(path):
    """Each record as (partition, id, bytes)."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return sorted(connection.execute("SELECT partition, id, body FROM records"))


def scope_here(scope):
    """The scope that a release would give the same call on this machine, with this torch and Triton."""
    if scope["arch"] == "imported":
        return scope
    if scope["device"] == INTERPRETER:
        import triton

        return scope | {"compiler": f"triton {triton.__version__}"}
    lines = (line.partition(":") for line in reversed(Path("/proc/cpuinfo").read_text().splitlines()))
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    model = cpu.get("model name") or f"Arm {cpu['CPU implementer']} {cpu['CPU part']}"
    compiler = f"torch {torch.__version__.partition('+')[0]}"
    return scope | {"device": model, "arch": platform.machine(), "compiler": compiler}


def copy_here(release, path):
    """Writes the database as the release would have on this machine. Gives each record's new id by its old.

    Only a scope's device and compiler change, and the ids that follow from them. On the machine that made
    the pin, nothing does.
    """
    rows = {id: (partition, json.loads(body)) for partition, id, body in sqlite_rows(release / "database.db")}

    def moved(id):
        partition, record = rows[id]
        record = record | {"scope": scope_here(record["scope"])}
        kind, kernel, _, *rest = partition.split("/")
        if kind == "entry":
            record["replaces"] = [moved(other)[1] for other in record["replaces"]]
        if kind == "replacement":
            record["entry"] = rest[0] = moved(record["entry"])[1]
        return "/".join([kind, kernel, h(record["scope"]), *rest]), h(record), canonical(record)

    with (
        contextlib.closing(sqlite3.connect(shutil.copy(release / "database.db", path))) as connection,
        connection,
    ):
        connection.execute("DELETE FROM records")
        connection.executemany("INSERT INTO records VALUES (?, ?, ?)", map(moved, rows))
    return {id: moved(id)[1] for id in rows}


# Redis


def dump_redis(client):
    """Every key as JSON, which any version of Redis can load. Bytes that are not text are in base64."""

    def text(raw):
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(raw).decode()}

    readers = {
        "string": lambda key: text(client.get(key)),
        "hash": lambda key: {name.decode(): text(raw) for name, raw in sorted(client.hgetall(key).items())},
        "list": lambda key: [text(raw) for raw in client.lrange(key, 0, -1)],
        "set": lambda key: [text(raw) for raw in sorted(client.smembers(key))],
        "zset": lambda key: {
            raw.decode(): score for raw, score in client.zrange(key, 0, -1, withscores=True)
        },
    }
    keys = {}
    for key in sorted(client.keys()):
        kind, ttl_ms = client.type(key).decode(), client.pttl(key)
        keys[key.decode()] = {kind: readers[kind](key)} | ({"ttl_ms": ttl_ms} if ttl_ms >= 0 else {})
    return {"time": time.time(), "keys": keys}


def load_redis(client, dump, age_s=0):
    """Loads a dump as if it had been made `age_s` ago, whatever the date. Every score but 0 is a time."""

    def raw(value):
        return base64.b64decode(value["base64"]) if isinstance(value, dict) else value

    shift = time.time() - age_s - dump["time"]
    writes = client.pipeline()
    for key, stored in dump["keys"].items():
        match stored:
            case {"string": value}:
                writes.set(key, raw(value))
            case {"hash": fields}:
                writes.hset(key, mapping={name: raw(value) for name, value in fields.items()})
            case {"list": items}:
                writes.rpush(key, *map(raw, items))
            case {"set": items}:
                writes.sadd(key, *map(raw, items))
            case {"zset": scores}:
                writes.zadd(key, {member: score and score + shift for member, score in scores.items()})
        if "ttl_ms" in stored:
            writes.pexpire(key, stored["ttl_ms"] - 1000 * age_s)  # A key that is overdue is deleted.
    writes.execute()


@contextlib.contextmanager
def redis_of(release, folder, age_s=60):
    """A server with the release's records and jobs. After a minute, the dead workers' leases have run out."""
    with RedisServer(folder) as server:
        load_redis(server.client(), pinned(release, "redis"), age_s)
        yield server


# Kernels


def describe_kernels(module, folder):
    """By kernel: its fingerprint and judge, a job's id, and each call's scope, shape and arguments."""
    interpret = None if module == "torch_kernels" else "1"
    env = environment(folder, TRITON_INTERPRET=interpret, VERITUNE_ON_MISS="error")
    with RedisServer(folder) as server:
        kernels = json.loads(run("describe_kernels.py", module, server.url, env=env))
    return _with_scopes(kernels, env, "miss", ("shape", "call"))


def describe_autotuned_kernels(folder):
    """The same from their entries. Their judges depend on what tuning finds each argument to be."""
    env = environment(folder)
    run("-m", "veritune", "run", "--tune", "--", sys.executable, "autotuned_kernels.py", env=env)
    kernels = {}
    for _, _, body in sqlite_rows(env["VERITUNE_DB"]):
        if (trial := json.loads(body))["kind"] == "trial":
            kernel = kernels.setdefault(trial["scope"]["kernel"], {"judge": trial["judge"], "configs": []})
            kernel["configs"] = sorted([*kernel["configs"], trial["config"]], key=canonical)
    return _with_scopes(kernels, env, "entry", ("shape", "bucket", "evidence", "judge", "search"))


def _with_scopes(kernels, env, kind, fields):
    for partition, _, body in sqlite_rows(env["VERITUNE_DB"]):
        if (record := json.loads(body))["kind"] == kind:
            kernel = kernels[record["scope"]["kernel"]]
            kernel["code"] = record["scope"]["code"]
            scopes = kernel.setdefault("scopes", {})
            scopes[partition.split("/")[2]] = {name: record[name] for name in ("scope", *fields)}
    return kernels


def describe_serving(release, folder):
    """What real calls are served from the release's database, and which entries are listed as stale."""
    pinned_ids = {new: old for old, new in copy_here(release, folder / "veritune.db").items()}
    env = environment(folder, TRITON_INTERPRET=None, VERITUNE_ON_MISS="default")
    calls = json.loads(run("stored_kernels.py", env=env))
    return {
        "calls": {name: call | {"entry": pinned_ids.get(call["entry"])} for name, call in calls.items()},
        "stale": {pinned_ids[entry["id"]]: entry["stale"] for entry in command("list", env=env)},
    }


# The interface


def describe_outputs(release, folder):
    """By command line: the fields that it prints with --json, each with the types that it had."""
    copy_here(release, folder / "veritune.db")
    paths = {
        "RECORDING": folder / "recording.csv",
        "EXPORT": folder / "export.json",
        "OTHER": folder / "other.db",
    }
    paths["DB"], outputs = folder / "veritune.db", {}

    def note(line, env, status=0):
        words = [paths.get(word, word) for word in line.split()]
        outputs[line] = fields_of(printed := command(*words, env=env, status=status))
        return printed

    env = environment(folder, TRITON_INTERPRET=None)
    note("get retuned n=12", env)
    note("list", env)
    note("misses --all", env)
    note("export EXPORT --kernel retuned", env)
    note("import EXPORT --db OTHER", env)
    note("diff DB OTHER", env, status=1)
    note("sync DB OTHER", env)
    note("prune --dry-run", env)
    note("explain stored_kernels:retuned n=12", env)
    note("tune stored_kernels:retuned n=3 --dry-run", env)
    note("tune stored_kernels:retuned --misses --dry-run", env)
    note("tune stored_kernels:retuned n=3 --exhaustive --record RECORDING", env)
    note("replay RECORDING", env)
    note("check stored_kernels:hopeless n=1", env, status=1)
    note("verify stored_kernels:stale", env)
    with RedisServer(folder) as server:
        env = environment(folder, server.url, TRITON_INTERPRET=None)
        note("submit stored_kernels:queued n=1 --dry-run", env)
        with in_background(
            "worker", "--allow", "stored_kernels", "--json", env=env, stdout=subprocess.PIPE
        ) as worker:
            note("submit stored_kernels:queued n=1 --wait", env)
            note("workers", env)
            worker.terminate()
            outputs["worker"] = fields_of(json.loads(worker.communicate()[0]))
        note("jobs", env)
    return outputs


def fields_of(printed):
    """Such as {"[].entry.id": ["string"]}. A field that was always null has no types."""
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}

    def walk(path, value):
        yield path, names.get(type(value))
        # Whether a job has progress, and a result any notes, depends on timing.
        if isinstance(value, dict) and not path.endswith(".progress"):
            for name, part in value.items():
                yield from walk(f"{path}.{name}", part)
        elif isinstance(value, list) and not path.endswith(".notes"):
            for part in value:
                yield from walk(f"{path}[]", part)

    fields = {}
    for path, name in walk("", printed):
        fields[path] = sorted({*fields.get(path, ()), name} - {None})
    return fields


def describe_interface(folder):
    return json.loads(run("describe_interface.py", env=environment(folder)))


def describe_http(folder):
    """The OpenAPI document, as `veritune serve` gives it."""
    port, found = free_port(), {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def has_answered():
        assert server.poll() is None
        with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}/openapi.json") as answer:
            found.update(json.load(answer))
        return found

    with in_background("serve", "--port", port, env=environment(folder)) as server:
        wait_for(has_answered)
    return found


_PROSE = ("description", "summary", "title", "examples")
_LIMITS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "pattern"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)


def routes_of(document):
    """An OpenAPI document's operations as `breaks` compares them: what a request must meet is a demand."""

    def plain(node, is_request):
        if isinstance(node, list):
            return [plain(part, is_request) for part in node]
        if not isinstance(node, dict):
            return node
        node = {key: value for key, value in node.items() if key not in _PROSE}
        if reference := node.pop("$ref", None):
            return plain(document["components"]["schemas"][reference.rpartition("/")[2]] | node, is_request)
        properties = {f".{name}": part for name, part in node.pop("properties", {}).items()}
        demands = {}
        if is_request:
            required = node.pop("required", [])
            required = required if isinstance(required, list) else ["required"] * required
            limits = [f"{name} {node.pop(name)}" for name in _LIMITS if name in node]
            if isinstance(node.get("additionalProperties"), bool) and not node.pop("additionalProperties"):
                limits.append("no other fields")
            demands = {"demands": required + limits}
        return {key: plain(part, is_request) for key, part in (node | properties).items()} | demands

    def route(operation):
        parameters = {f"{p['name']} in {p['in']}": p for p in operation.get("parameters", [])}
        parameters |= {"body": operation["requestBody"]} if "requestBody" in operation else {}
        return {
            "id": operation["operationId"],
            "security": operation["security"],
            "demands": [name for name, parameter in parameters.items() if parameter.get("required")],
            "request": plain(parameters, is_request=True),
            "responses": plain(operation["responses"], is_request=False),
        }

    paths = document["paths"].items()
    return {
        f"{method.upper()} {path}": route(each)
        for path, by_method in paths
        for method, each in by_method.items()
    }
