"""Measures lookups, exports, imports and syncs as a database grows, on SQLite and on a redis-server.

    python scripts/bench_sharing.py [--entries 100000] [--no-million] [--stores sqlite redis]

Each command runs as a user's would, in a process of its own, whose start counts. Exit status 1 if a
target is missed.
"""

import argparse
import contextlib
import itertools
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import redis

import veritune as vt
from veritune.storage.bucket import Bucket, pow2_range
from veritune.storage.records import Entry, Origin, Scope

SMALL, LOOKUPS = 1000, 2000
# Noise, and the logarithm in sorting and in a B-tree.
LINEAR = 1.25
SCOPES = [
    Scope(
        kernel=f"kernel_{kernel}", code="c" * 32, device=f"GPU {device}", arch="sm_90", sm_count=132,
        compiler="triton 3.6.0", dtype=dtype, arguments={"a": dtype, "b": f"{dtype} order=1,0"},
    )
    for kernel, device, dtype in itertools.product(range(5), range(4), ["bfloat16", "float16"])
]  # fmt: skip


def workload(number):
    rest, scope = divmod(number, len(SCOPES))
    return SCOPES[scope], {"M": 64 << rest % 5, "N": 64 << rest // 5 % 5, "K": 16 + rest // 25}


def entry(number):
    """As large as a tuned matmul's: it lists the 16 shapes that it was checked on."""
    scope, shape = workload(number)
    bucket = Bucket.exact(shape) | {size: pow2_range(shape[size]) for size in "MN"}
    return Entry(
        scope=scope, bucket=bucket, shape=shape, time_us=10 + number / 7e3, default_us=25.5,
        config={"BLOCK_M": 128, "BLOCK_N": 32 << number % 3, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3},
        evidence="reference", judge="d" * 32, search="e" * 32, runs=64, reference_us=31.25,
        checked=[shape | {"M": shape["M"] - step} for step in range(16)],
        origin=Origin(tool="veritune", host="bench"),
    )  # fmt: skip


def fill(url, count):
    for start in range(0, count, 50_000):
        vt.Database(url).add(map(entry, range(start, min(start + 50_000, count))))


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: float

    def __str__(self):
        return f"{self.wall_s:6.1f} s, {self.cpu_s:6.1f} s of CPU, {self.peak_mb:5.0f} MB"


def run(*words):
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        sys.exit(f"{words} failed")
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def veritune(*words):
    return run("-m", "veritune", *words)


@contextlib.contextmanager
def redis_server(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--bind 127.0.0.1 --port {port} --appendonly yes --auto-aof-rewrite-percentage 0".split()
    command = ["redis-server", *options, "--client-query-buffer-limit", "8gb", "--save", "", "--dir", folder]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


def lookups_us(sizes):
    """The median of each database's lookups, taken in turns. Nothing is cached in the process."""
    for file in filter(os.path.isfile, sizes):  # Into the page cache, where the small one is anyway.
        subprocess.run(["cat", file], stdout=subprocess.DEVNULL, check=True)
    rng, databases = random.Random(0), {vt.Database(url): count for url, count in sizes.items()}
    times = {(how, database): [] for how in ("launch", "best") for database in databases}
    for _, (how, database) in itertools.product(range(LOOKUPS), times):
        scope, shape = workload(rng.randrange(databases[database]))
        began = time.perf_counter()
        if how == "launch":
            found = database.holding(scope, shape)
        else:
            found = database.best(scope.kernel, shape, scope.dtype, scope.device)
        times[how, database].append((time.perf_counter() - began) * 1e6)
        assert found
    return {how: [statistics.median(times[how, each]) for each in databases] for how in ("launch", "best")}


def traffic(server):
    stats = redis.Redis.from_url(server).info("stats")
    return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]


def report(name, text, is_met=None):
    print(f"{name:44}{text}{'' if is_met is None else '  met' if is_met else '  MISSED'}", flush=True)
    return is_met is not False


def measure(store, folder, server, counts):
    """Whether every target was met."""

    def url(count):
        return f"{server}?prefix=n{count}" if server else str(folder / f"imported-{count}.db")

    met, costs = [], {}
    fill(url(SMALL), SMALL)
    for count in counts:
        file = folder / f"{count}.json"
        costs["import", count] = veritune("import", file, "--db", url(count))
        costs["export", count] = veritune("export", again := folder / "again.json", "--db", url(count))
        assert subprocess.run(["cmp", "-s", file, again]).returncode == 0
        again.unlink()
        for verb in ("import", "export"):
            cost, is_first = costs[verb, count], count == counts[0]
            met.append(
                report(
                    f"{store}: {verb} {count:,}", cost, cost.wall_s < 10 * count / 1e5 if is_first else None
                )
            )
            if not is_first:
                base, limit = costs[verb, counts[0]], LINEAR * count / counts[0]
                cpu, memory = cost.cpu_s / base.cpu_s, cost.peak_mb / base.peak_mb
                met.append(
                    report(
                        "  against a tenth of that",
                        f"{cpu:.1f}x the CPU, {memory:.1f}x the memory",
                        max(cpu, memory) <= limit,
                    )
                )
    for how, (small, large) in lookups_us({url(SMALL): SMALL, url(counts[-1]): counts[-1]}).items():
        text = f"{small:.0f} us, {large:.0f} us: {large / small:.2f}x"
        met.append(report(f"{store}: {how} among {SMALL:,}, {counts[-1]:,}", text, large <= 3 * small))
    before = server and traffic(server)
    cost = veritune("sync", folder / f"{counts[0]}.db", url(counts[0]))
    report(f"{store}: sync {counts[0]:,} that agree", cost)
    if server:
        moved, size = traffic(server) - before, (folder / f"{counts[0]}.json").stat().st_size
        met.append(
            report("  over the network", f"{moved / 1e3:.0f} kB, of {size / 1e6:.0f} MB", moved < size / 100)
        )
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--entries", type=int, default=100_000, help="the first size; the second is ten times it"
    )
    parser.add_argument("--no-million", action="store_true", help="leave the second size out")
    parser.add_argument("--stores", nargs="+", choices=["sqlite", "redis"], default=["sqlite", "redis"])
    arguments = parser.parse_args()
    counts = [arguments.entries, 10 * arguments.entries][: 1 if arguments.no_million else 2]
    began, met = time.monotonic(), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for count in counts:
            # In a child: one that is forked later would count this process's memory as its own.
            source = folder / f"{count}.db"
            run("-c", f"import runpy; runpy.run_path({__file__!r})['fill']({str(source)!r}, {count})")
            veritune("export", folder / f"{count}.json", "--db", source)
        for store in arguments.stores:
            with redis_server(name) if store == "redis" else contextlib.nullcontext() as server:
                met.append(measure(store, folder, server, counts))
    print(f"This took {time.monotonic() - began:.0f} s.")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
