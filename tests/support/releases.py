"""What scripts/pin_release.py records of a release, and how the tests compare the present code with it.

Each `describe_...` runs whichever veritune this Python has: the release for the script, and the working
tree for the tests. Records are read here from docs/format.md alone, with none of veritune's code.
"""

import contextlib
import hashlib
import json
import os
import platform
import sqlite3
import subprocess
import sys
import urllib.request
from pathlib import Path

import torch
from programs import ROOT, python, wait_for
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
    done = python(*words, env=env, cwd=PROGRAMS)
    assert done.returncode == status, done.stderr
    return done.stdout


def command(*words, env, status=0):
    return json.loads(run("-m", "veritune", *words, "--json", env=env, status=status))


@contextlib.contextmanager
def in_background(*words, env):
    variables = {name: value for name, value in (os.environ | env).items() if value is not None}
    process = subprocess.Popen(
        [sys.executable, "-m", "veritune", *map(str, words)], env=variables, cwd=PROGRAMS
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
    if scope["device"] == INTERPRETER:
        import triton

        return scope | {"compiler": f"triton {triton.__version__}"}
    lines = (line.partition(":") for line in reversed(Path("/proc/cpuinfo").read_text().splitlines()))
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    model = cpu.get("model name") or f"Arm {cpu['CPU implementer']} {cpu['CPU part']}"
    compiler = f"torch {torch.__version__.partition('+')[0]}"
    return scope | {"device": model, "arch": platform.machine(), "compiler": compiler}


# Kernels


def describe_kernels(module, folder):
    """By kernel: its fingerprint and judge, the id of a job, and each call's scope, shape and arguments."""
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


# The interface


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
