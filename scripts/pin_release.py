"""Records what a release stores and offers, in tests/release/COMMIT, for the tests to hold later code to.

    git worktree add ../release COMMIT && ../release/scripts/setup dev
    ../release/.venv/bin/python scripts/pin_release.py

Run it with the release's own Python, and with redis-server on the PATH. It needs no GPU, and makes only what
the folder lacks. Never edit the folder to get a test to pass: a failure means that a user's data or program
would break.
"""

import contextlib
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import releases
from programs import wait_for
from releases import canonical, command, environment, h, run
from servers import RedisServer

import veritune as vt


def main():
    target = releases.FOLDER / released_commit()
    target.mkdir(exist_ok=True)
    for name, pin in PARTS.items():
        if not (target / name).exists():
            with tempfile.TemporaryDirectory() as scratch:
                pin(target / name, Path(scratch))
            print(f"Wrote {target / name}.")


def pin_kernels(file, scratch):
    kernels = {}
    for module in ("torch_kernels", "triton_kernels"):
        (scratch / module).mkdir()
        kernels[module] = releases.describe_kernels(module, scratch / module)
    save(file, kernels | {"autotuned_kernels": releases.describe_autotuned_kernels(scratch)}, depth=4)


def pin_interface(file, scratch):
    save(file, releases.describe_interface(scratch), depth=3)


def pin_http(file, scratch):
    save(file, releases.describe_http(scratch), depth=3)


def pin_stores(file, scratch):
    """One set of records as a SQLite file, an export and a Redis dump. The dump also has the jobs."""
    target = file.parent
    with RedisServer(scratch) as server, without_own_paths(scratch) as site:
        env = environment(scratch, server.url, PYTHONPATH=site, VERITUNE_ON_MISS="default")
        store_tuned_records(env | {"TRITON_INTERPRET": None})
        run("-m", "veritune", "run", "--tune", "--", sys.executable, "autotuned_kernels.py", env=env)
        store_imported_records(scratch, env)
        store_jobs(scratch, server.url, env)
        dump = json.dumps(releases.dump_redis(server.client()))
        # The dead workers are then another machine's wherever the dump is loaded, so their leases count.
        dump = dump.replace(Path("/proc/sys/kernel/random/boot_id").read_text().strip(), "another-machine")
        save(target / "redis.json", json.loads(dump), depth=2)
        command("sync", server.url, file, env=env)
        command("export", target / "export.json", "--trials", env=env)


@contextlib.contextmanager
def without_own_paths(scratch):
    """Stored tracebacks name files, so the programs and the release run from a temporary folder."""
    programs, site = releases.PROGRAMS, scratch / "site"
    shutil.copytree(Path(vt.__file__).parent, site / "veritune")
    releases.PROGRAMS = shutil.copytree(programs, scratch / "programs")
    yield str(site)
    releases.PROGRAMS = programs


def store_tuned_records(env):
    def tune(name, *words, status=0, **variables):
        command("tune", f"stored_kernels:{name}", "n=16", *words, env=env | variables, status=status)

    tune("eventful", "--exhaustive", "--timeout", 3)
    tune("retuned")
    tune("retuned", "--retune")
    tune("voted", "--cache", "warm")
    tune("hopeless", status=1)
    tune("stale", KERNEL_VERSION="1")
    tune("renewed", KERNEL_VERSION="1")
    command("verify", "stored_kernels:renewed", env=env)
    tune("revoked")
    command("verify", "stored_kernels:revoked", env=env | {"BROKEN_WAY": "fast"}, status=1)
    miss("retuned", 100, env)
    miss("retuned", 100, env)


def miss(name, n, env):
    run("-c", f"import torch, stored_kernels; stored_kernels.{name}(torch.ones({n}))", env=env)


def store_imported_records(scratch, env):
    """Another tool's table, then one that lacks a row of it, and then what a later veritune might write."""
    table = scratch / "E=8,N=64,device_name=NVIDIA_H200.json"
    for sizes in ([1, 64], [1]):
        table.write_text(json.dumps({m: {"BLOCK_SIZE_M": 16 * m, "num_warps": 4} for m in sizes}))
        command("import", table, env=env)
    scope = {"kernel": "later", "code": "0" * 32, "device": releases.INTERPRETER, "arch": "interpreter"}
    scope |= {"sm_count": 0, "compiler": "triton 9.0.0", "dtype": None, "arguments": {}, "new": "é"}
    record = {"format": 1, "kind": "later-kind", "scope": scope, "values": [1, 1.0, True, 1.5e-05, 1e16]}
    row = {"id": h(record), "partition": f"later-kind/{h('later')}/{h(scope)}/a_b.c", "record": record}
    checksum = hashlib.sha256(f"{row['partition']} {row['id']}\n".encode()).hexdigest()
    export = {"format": 1, "kind": "veritune-database", "records": [row], "checksum": checksum}
    (scratch / "later.json").write_bytes(canonical(export))
    command("import", scratch / "later.json", env=env)


def store_jobs(scratch, url, env):
    """In each status: jobs by sizes, by real arguments and from a miss. Also one that is not veritune's."""
    worker = ["worker", "--lease", 4]
    run("submit_jobs.py", "done", "failed", env=env)
    miss("queued", 4, env)
    miss("hopeless", 4, env)
    run("-m", "rq.cli", "enqueue", "--url", url, "os.getcwd", env=env | {"RQ_KEY_PREFIX": "veritune:rq"})
    command(*worker, "--allow", "stored_kernels", "--misses", "--burst", env=env)
    run("submit_jobs.py", "cancelled", env=env)
    command("jobs", "cancel", "--all", env=env)
    run("submit_jobs.py", "running", env=env)
    miss("retuned", 64, env)
    with contextlib.ExitStack() as stack:
        workers = []
        # The third cannot run the jobs that are queued next, or it would set its miss aside for them.
        for n, name in ((16, "queued"), (32, "queued"), (64, "retuned")):
            words = [*worker, "--allow", f"stored_kernels:{name}", "--misses"]
            holding = releases.in_background(*words, env=env | {"HOLD_IN": str(scratch)})
            workers.append(stack.enter_context(holding))
            wait_for((scratch / f"holding-{n}").exists)
        run("submit_jobs.py", "queued", env=env)
        miss("queued", 512, env)
        command("submit", "stored_kernels:queued", "--misses", env=env)
        for each in workers:
            each.kill()


def pin_answers(file, scratch):
    """What the release reads from its own stores."""
    with releases.redis_of(file.parent, scratch) as server:
        env = environment(scratch, server.url)
        answers = {
            "winners": [entry["id"] for entry in command("list", env=env)],
            "misses": command("misses", "--all", env=env),
            "jobs": command("jobs", env=env),
        }
    save(file, answers | releases.describe_serving(file.parent, scratch), depth=2)


def pin_outputs(file, scratch):
    save(file, releases.describe_outputs(file.parent, scratch), depth=1)


PARTS = {
    "kernels.json": pin_kernels,
    "interface.json": pin_interface,
    "openapi.json": pin_http,
    "database.db": pin_stores,
    "answers.json": pin_answers,
    "outputs.json": pin_outputs,
}


def released_commit():
    def git(*words):
        return subprocess.check_output(["git", *words], cwd=Path(vt.__file__).parent, text=True).strip()

    if git("status", "--porcelain", "--untracked-files=no"):
        sys.exit(f"The checkout of {vt.__file__} has changes. Pin a release as it was committed.")
    return git("rev-parse", "--short=7", "HEAD")


def save(path, value, depth):
    path.write_text(spread(value, depth) + "\n")


def spread(value, depth, indent=""):
    """JSON with a line for each item down to `depth`, which is short and still reads well in a diff."""
    if not (depth and value and isinstance(value, dict | list)):
        return json.dumps(value)
    is_dict = isinstance(value, dict)
    items = [(f"{json.dumps(k)}: ", v) for k, v in value.items()] if is_dict else [("", v) for v in value]
    lines = ",\n".join(f"{indent} {key}{spread(part, depth - 1, indent + ' ')}" for key, part in items)
    return f"{{\n{lines}\n{indent}}}" if is_dict else f"[\n{lines}\n{indent}]"


if __name__ == "__main__":
    main()
