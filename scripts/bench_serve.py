"""Measures `veritune serve` under lookups on loopback, on SQLite and on a redis-server.

    python scripts/bench_serve.py [--entries 10000] [--seconds 10] [--stores sqlite redis] [--no-most]

Every answer is checked. The baseline is a FastAPI route that returns a constant of an entry's size, on the
same uvicorn, and like a lookup skips FastAPI's parsing of parameters.

Exit status 1 unless 1,000 lookups, or reads of a launch, a second are held without an error, a write through
the server is seen at once, and one beside it within the stated time.
"""

import argparse
import contextlib
import http.client
import itertools
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import urlencode

import psutil
from bench_sharing import entry, fill, workload
from serve_load import offer, request

import veritune as vt
from veritune.storage import partitions
from veritune.storage.bucket import pow2_range
from veritune.tuner.service.api.lookups import FRESH_S

RATE, MISSES, TOKEN = 1000, 0.2, os.urandom(16).hex()
HELD_MS = 100  # A rate is held if the 99th percentile stays under this, with no error.
BARE = """
import sys
from fastapi import FastAPI, Request, Response
from veritune.tuner.service.api import routes, server

app = FastAPI()
app.router.route_class = routes.RawRoute

@app.get("/{path:path}")
async def bare(request: Request):
    return Response(b" " * 1400, media_type="application/json")

server.run(app, server.listen("127.0.0.1", int(sys.argv[1]), has_token=False))
"""


def path_of(scope, shape):
    return f"/v1/best/{scope.kernel}?{urlencode(shape | {'dtype': scope.dtype, 'device': scope.device})}"


def questions(count, *, is_skewed):
    """Any shape of an entry's bucket, or one that has none. Skewed, the n-th entry gets a share of 1/n."""
    chance = random.Random(1)
    numbers = chance.sample(range(count), count)
    weights = list(itertools.accumulate(1 / rank if is_skewed else 1 for rank in range(1, count + 1)))
    while True:
        [number] = chance.choices(numbers, cum_weights=weights)
        scope, tuned = workload(number)
        shape = tuned | {size: chance.randint(*pow2_range(tuned[size])) for size in "MN"}
        if chance.random() < MISSES:
            yield request(path_of(scope, shape | {"K": chance.randint(10**6, 10**7)})), 404, b"no entry"
        else:
            yield request(path_of(scope, shape)), 200, b'"time_us":%r' % (10 + number / 7e3)


def launch_reads(count):
    """One of the three reads that a process makes, uncached, on its first call in a bucket."""
    chance, filer = random.Random(2), partitions.Filer()
    rows = [filer.row(entry(chance.randrange(count))) for _ in range(1000)]
    return itertools.cycle(
        (request(f"/v1/store/rows?partition={r.partition}"), 200, r.partition.encode()) for r in rows
    )


@contextlib.contextmanager
def started(*words, **environment):
    """A server, whose last argument is its port. Gives that, and its process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*words, str(port)], env=os.environ | environment, **quiet) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield port, process
        finally:
            process.terminate()


def status_of(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


def cpu_seconds(process):
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


def queued_seconds(process):
    """How long its main thread has waited for a core. It shows a machine that is too busy to measure on."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[1]) / 1e9
    return 0.0


def measure(server, asked, rate, seconds, grace_s=5.0):
    port, process = server
    status_of(port, "/health")  # It waits for the server to start, or to finish an earlier load.
    before, waited, start = cpu_seconds(process), queued_seconds(process), time.monotonic()
    outcome = offer(port, asked, rate, seconds, grace_s)
    outcome.starved = (queued_seconds(process) - waited) / (time.monotonic() - start)
    outcome.cpu_us = (cpu_seconds(process) - before) / max(len(outcome.latencies), 1) * 1e6
    return outcome


def is_held(outcome):
    return not outcome.errors and outcome.ms(0.99) < HELD_MS


def most(server, asked):
    """The highest rate that is held for two seconds, to within a tenth."""
    low, high = 0, None
    while high is None or high - low > max(low / 10, 50):
        rate = 2 * max(low, RATE) if high is None else (low + high) / 2
        low, high = (rate, high) if is_held(measure(server, asked, rate, 2, HELD_MS / 500)) else (low, rate)
    return low


@contextlib.contextmanager
def tuning_meanwhile(url, numbers):
    """Another machine stores two entries a second, as a busy fleet would."""
    done, database = threading.Event(), vt.Database(url)

    def store():
        while not done.wait(0.5):
            database.add([entry(next(numbers))])

    (thread := threading.Thread(target=store)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def unseen_for(port, url, number):
    """How long after an entry is written to `url` a lookup began that still missed it."""
    path, last = path_of(*workload(number)), 0.0
    assert status_of(port, path) == 404
    vt.Database(url).add([entry(number)])
    written = time.monotonic()
    while (asked := time.monotonic() - written) < 10 and status_of(port, path) == 404:
        last = asked
        time.sleep(0.01)
    return last


def bench(name, url, options, bare_cpu_us, bare_most):
    fill(url, options.entries)
    numbers, is_met = itertools.count(options.entries), True
    command = sys.executable, "-m", "veritune", "serve", "--db", url, "--port"
    for is_skewed in (True, False):
        label = f"{name}, {'skewed' if is_skewed else 'even'}"
        asked = questions(options.entries, is_skewed=is_skewed)
        with started(*command, VERITUNE_TOKEN=TOKEN) as server, tuning_meanwhile(url, numbers):
            outcome = measure(server, asked, RATE, options.seconds)
            print(f"{label}: {outcome}, {outcome.cpu_us / bare_cpu_us:.1f}x the bare route's", flush=True)
            is_met &= is_held(outcome)
            if not is_skewed:
                through = unseen_for(server[0], f"http://:{TOKEN}@127.0.0.1:{server[0]}", next(numbers))
                beside = unseen_for(server[0], url, next(numbers))
                print(f"{name}: a write is unseen for {through:.2f} s through it, {beside:.2f} s beside it")
                is_met &= through == 0 and beside <= FRESH_S
                reads = measure(server, launch_reads(options.entries), RATE, min(options.seconds, 3))
                print(f"{name}, a launch's reads: {reads}", flush=True)
                is_met &= is_held(reads)
            if bare_most and not is_skewed:  # The harder of the two.
                rate = most(server, asked)
                print(f"{label}: holds {rate:,.0f}/s, {rate / bare_most:.2f} of the bare route's", flush=True)
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--entries", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--stores", nargs="+", choices=["sqlite", "redis"], default=["sqlite", "redis"])
    parser.add_argument("--no-most", action="store_true", help="leave out the search for the highest rate")
    options = parser.parse_args()
    with started(sys.executable, "-c", BARE) as server:
        asked = ((text, 200, b"") for text, *_ in questions(options.entries, is_skewed=True))
        bare = measure(server, asked, RATE, min(options.seconds, 5))
        bare_most = None if options.no_most else most(server, asked)
        print(
            f"bare route: {bare}" + (f"\nbare route: holds {bare_most:,.0f}/s" if bare_most else ""),
            flush=True,
        )
    met = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        if "sqlite" in options.stores:
            met.append(bench("SQLite", f"{folder}/bench.db", options, bare.cpu_us, bare_most))
        if "redis" in options.stores:
            durable = "--bind", "127.0.0.1", "--dir", folder, "--save", "", "--appendonly", "yes"
            with started("redis-server", *durable, "--port") as (port, _):
                met.append(bench("Redis", f"redis://127.0.0.1:{port}", options, bare.cpu_us, bare_most))
    print("Every target is met." if all(met) else "A target is missed.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
