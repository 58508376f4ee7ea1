"""What the page costs on a large database, to write, to load in Chromium, and to a server's lookups.

python scripts/bench_page.py [--entries 40000] [--trials 300000] [--keep FOLDER] [--against OTHER/src]
"""

import argparse
import contextlib
import http.client
import itertools
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from playwright.sync_api import Browser, sync_playwright

from veritune.storage.bucket import pow2_range
from veritune.storage.database import Database
from veritune.storage.records import Entry, Fact, Miss, Origin, Scope, StoredTrial

COMMAND = [sys.executable, "-m", "veritune"]
AXES = {"BM": (16, 32, 64, 128), "BN": (16, 32, 64, 128), "warps": (2, 4, 8), "stages": (2, 3, 4)}
CONFIGS = [dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values())]
TRIALS_A_SEARCH = 100


def records(entries: int, trials: int) -> Iterator[Fact]:
    """Ten kernels on four devices, with a miss for every tenth entry and a tenth of the trials rejected."""
    rng, origin = random.Random(0), Origin(tool="bench", host="here")
    usual = {
        "code": "c",
        "arch": "sm_90",
        "sm_count": 132,
        "compiler": "",
        "dtype": "bfloat16",
        "arguments": {},
    }
    scopes = [Scope(kernel=f"kernel{k}", device=f"GPU {d}", **usual) for k in range(10) for d in range(4)]
    places = itertools.product(range(1, 60), range(1, 15), range(1, 15), scopes)
    for index, (k, n, m, scope) in enumerate(itertools.islice(places, entries)):
        shape = {"M": 2**m, "N": 2**n, "K": 2**k}
        bucket = {name: pow2_range(size) for name, size in shape.items()}
        won = {"config": rng.choice(CONFIGS), "time_us": 10, "default_us": rng.uniform(10, 20)}
        yield Entry(scope=scope, shape=shape, bucket=bucket, evidence="reference", origin=origin, **won)
        if rng.random() < 0.1:
            yield Miss(scope=scope, shape=shape | {"M": 2**14 + index + 1}, counter="0" * 32, count=index + 1)
        for config in rng.sample(CONFIGS, TRIALS_A_SEARCH) if index < trials // TRIALS_A_SEARCH else ():
            passed = {"status": "ok", "time_us": 10 + rng.random() + 640 / config["BM"]}
            outcome = passed if rng.random() < 0.9 else {"status": "failed", "reason": "out of shared memory"}
            yield StoredTrial(scope=scope, shape=shape, config=config, judge="j", **outcome)


def processor_seconds(*words: object) -> float:
    before = os.times()
    subprocess.run([*COMMAND, *map(str, words)], check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def fetch(connection: http.client.HTTPConnection, path: str) -> float:
    started = time.perf_counter()
    connection.request("GET", path)
    response = connection.getresponse()
    assert (response.read(), response.status)[1] == 200
    return time.perf_counter() - started


def lookups(port: int, goes_on: Callable[[], bool]) -> list[float]:
    """The percentiles of a lookup's time, in milliseconds."""
    connection, times = http.client.HTTPConnection("127.0.0.1", port), []
    while goes_on():
        times.append(1e3 * fetch(connection, "/v1/best/kernel0?M=2&N=2&K=2&device=GPU+0"))
        time.sleep(0.002)
    return statistics.quantiles(times, n=100)


@contextlib.contextmanager
def serving(db: Path, source: Path | None = None) -> Iterator[int]:
    """Yields the port of a server, which runs this veritune or the one in the folder `source`."""
    command = [*COMMAND, "serve", "--db", db, "--port", "0"]
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as server:
        try:
            yield int(re.findall(rb":(\d+)", server.stderr.readline())[-1])
        finally:
            server.terminate()


def times_of_children() -> dict[int, float]:
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found[process.pid] = sum(process.cpu_times()[:2])
    return found


def spent_since(before: dict[int, float]) -> float:
    return sum(seconds - before.get(pid, 0) for pid, seconds in times_of_children().items())


def first_load(browser: Browser, db: Path, source: Path | None, *, is_settled: bool) -> tuple[float, float]:
    """The seconds until the page is painted, and the processor time of the server and the browser."""
    with serving(db, source) as port, browser.new_page() as tab:
        tab.goto(f"http://127.0.0.1:{port}/health")  # A new tab starts a process.
        while is_settled:
            before = times_of_children()
            time.sleep(5)
            if spent_since(before) < 0.05:
                break
        before, started = times_of_children(), time.perf_counter()
        tab.goto(f"http://127.0.0.1:{port}/", timeout=600_000)
        tab.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        taken = time.perf_counter() - started, spent_since(before)
        assert tab.locator("#totals").is_visible()
    return taken


def loads(db: Path, other: Path | None) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        browser.new_page().set_content("<b>The first text of all loads the fonts.</b>")
        for when, is_settled in (("from an idle server", True), ("as the server starts", False)):
            clock, processors = first_load(browser, db, None, is_settled=is_settled)
            print(f"the first load, {when}: {clock:.2f} s, {processors:.2f} s of processor time")
            if other:
                theirs = first_load(browser, db, other, is_settled=is_settled)
                ratios = f"{theirs[0] / clock:.1f} and {theirs[1] / processors:.1f} times as long"
                print(f"  {other}: {theirs[0]:.2f} s and {theirs[1]:.2f} s, {ratios}")


def serve(db: Path) -> None:
    with serving(db) as port:
        fetch(http.client.HTTPConnection("127.0.0.1", port), "/")  # It is drawn as the server starts.
        deadline = time.monotonic() + 5
        idle = lookups(port, lambda: time.monotonic() < deadline)
        connection = http.client.HTTPConnection("127.0.0.1", port)
        reader = threading.Thread(target=fetch, args=(connection, "/?device=cuda"))
        reader.start()
        busy = lookups(port, reader.is_alive)
    for name, index in (("median", 49), ("99th percentile", 98)):
        figures = f"{idle[index]:.2f} ms idle, {busy[index]:.2f} ms while the page is drawn"
        print(f"a lookup's {name}: {figures}, {busy[index] / idle[index]:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=40_000)
    parser.add_argument("--trials", type=int, default=300_000)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the database, which is used again, and the page"
    )
    parser.add_argument(
        "--against", type=Path, help="the src folder of another veritune, to load its page too"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        db, page = ((options.keep or Path(scratch)) / name for name in ("bench.db", "bench.html"))
        if not db.exists():
            made = records(options.entries, options.trials)
            while batch := list(itertools.islice(made, 20_000)):
                Database(db).add(batch)
        listed, reported = (processor_seconds(*w, "--db", db) for w in (["list", "--json"], ["report", page]))
        print(f"list --json: {listed:.1f} s of processor time")
        print(f"report: {reported:.1f} s, {reported / listed:.2f}x; {page.stat().st_size / 1e6:.1f} MB")
        loads(db, options.against)
        serve(db)


if __name__ == "__main__":
    main()
