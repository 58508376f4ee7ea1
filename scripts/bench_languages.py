"""The cost of tuning TileLang and CUDA C++, beside each one's usual tuner in the same run. Needs a GPU.

    python scripts/bench_languages.py [--limit SECONDS] [PART ...]

Each part runs in a new process with empty caches, and is timed from its start to its winner. The winners are
then timed side by side by an independent timer. With no parts, it runs those below.

    tilelang, tilelang:autotune   A matmul of 288 configs, with veritune and with tilelang.autotune.
    cuda, cuda:STRATEGY           A convolution of 1,152 configs, with veritune and with a strategy of Kernel
                                  Tuner's (kernel_tuner==1.5.0), which stops after 100 trials or at --limit.

Kernel Tuner keeps one core busy, so its strategies run at the same time, one for every four cores. They take
turns to time a kernel. Every other part has the machine to itself.
"""

import argparse
import functools
import importlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

MODULES = {"tilelang": "baselines.tilelang_matmul", "cuda": "baselines.cuda_convolution"}
PEERS = {"tilelang": "tilelang.autotuner", "cuda": "kernel_tuner"}
TARGETS = {"tilelang": 2, "cuda": 4}
STRATEGIES = ("bayes_opt", "dual_annealing", "genetic_algorithm", "pso")
PARTS = ("tilelang", "tilelang:autotune", "cuda", *(f"cuda:{strategy}" for strategy in STRATEGIES))
CACHES = ("TILELANG_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "VERITUNE_DB")
Run = dict[str, Any]


def child(part: str, limit: float) -> Run:
    language, _, strategy = part.partition(":")
    if strategy:
        winner, remark = importlib.import_module(MODULES[language]).tune_with_peer(strategy, limit)
        return {"winner": winner, "remark": remark}
    import veritune as vt

    vt.prestart()
    module = importlib.import_module(MODULES[language])
    [result] = vt.tune(module.kernel, [{"size": module.SIZE}])
    stages = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in result.seconds.items())
    remarks = [f"{len(result.trials)} trials, {len(result.rejected)} rejected; {stages}", *result.notes]
    remarks += dict.fromkeys(f"{trial.status}: {trial.reason[:70]}" for trial in result.rejected)
    return {"winner": dict(result.winner), "remark": "\n    ".join(remarks[:8])}


def run(part: str, limit: float, scratch: Path) -> Run | None:
    """One part. If it fails, the others still count."""
    (folder := folder_of(part, scratch)).mkdir()
    began, file, log = time.monotonic(), folder / "run.json", folder / "log"
    command = [sys.executable, __file__, "--limit", str(limit), "--child", str(file), part]
    with log.open("w") as output:  # The peers print a line for each config.
        caches = {name: str(folder / name) for name in CACHES}
        subprocess.run(command, env=os.environ | caches, cwd=folder, stdout=output, stderr=output)
    if not file.exists():
        print(f"{part} failed, and is left out.", *log.read_text().splitlines()[-20:], sep="\n", flush=True)
        return None
    found: Run = json.loads(file.read_text())
    found["seconds"] = found["ended"] - began  # The monotonic clock is the system's.
    print(f"{part}: {found['seconds']:.1f} s, {found['winner']}\n    {found['remark']}", flush=True)
    return found


def folder_of(part: str, scratch: Path) -> Path:
    return scratch / part.replace(":", "-")  # A colon would split TileLang's list of caches.


def report(language: str, runs: dict[str, Run], scratch: Path) -> None:
    from baselines.timer import timed

    # TileLang reads from each of these, so its winners need no compile.
    folders = (str(folder_of(part, scratch) / "TILELANG_CACHE_DIR") for part in runs)
    os.environ["TILELANG_CACHE_DIR"] = os.pathsep.join(folders)
    module = importlib.import_module(MODULES[language])
    launch = functools.partial(module.kernel, *module.inputs(module.SIZE))
    launches = {part: functools.partial(launch, config=each["winner"]) for part, each in runs.items()}
    for each in launches.values():
        each()
    rounds = [{part: timed(each) for part, each in launches.items()} for _ in range(15)]
    us = {part: statistics.median(each[part] for each in rounds) for part in runs}
    print("; ".join(f"{part}'s winner takes {time_us:.1f} us" for part, time_us in us.items()))
    if language not in runs or not (peers := [part for part in runs if part != language]):
        return
    print(f"{language}: {us[language] / min(map(us.get, peers)):.3f} of the best peer's time (target: 1.02)")
    close = [part for part in peers if us[part] <= 1.02 * us[language]]
    peer = min(close or peers, key=lambda part: runs[part]["seconds"])
    ratio = runs[peer]["seconds"] / runs[language]["seconds"]
    remark = "" if close else ", though no peer's winner came within 2%"
    print(f"{language}: {ratio:.1f} times as fast as {peer}{remark} (target: {TARGETS[language]})")


def apart(function: Callable[..., object], *arguments: object) -> bool:
    """Calls it in another process, so that this one never holds the GPU. Returns whether it succeeded."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode == 0


def compare(language: str, parts: list[str], limit: float, scratch: Path) -> bool:
    """Runs one language's parts, and returns whether all of them gave a winner."""
    peers = [part for part in parts if part != language]
    # Otherwise the first part alone would pay for reading the packages from disk.
    modules = [MODULES[language], *([PEERS[language]] if peers else [])]
    if not apart(lambda: list(map(importlib.import_module, modules))):
        return False
    runs = {language: run(language, limit, scratch)} if language in parts else {}
    at_once = max(1, len(os.sched_getaffinity(0)) // 4) if language == "cuda" else 1
    with ThreadPoolExecutor(at_once) as threads:
        runs |= zip(peers, threads.map(lambda part: run(part, limit, scratch), peers), strict=True)
    ended = {part: each for part, each in runs.items() if each}
    return bool(ended) and apart(report, language, ended, scratch) and ended == runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--limit", type=float, default=120.0)
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    by_language: dict[str, list[str]] = {}
    for part in dict.fromkeys(options.parts):
        if (language := part.partition(":")[0]) not in MODULES:
            parser.error(f"there is no part {part}")
        by_language.setdefault(language, []).append(part)
    if options.child:
        found = child(options.parts[0], options.limit)
        options.child.write_text(json.dumps(found | {"ended": time.monotonic()}, default=int))
        return
    with tempfile.TemporaryDirectory() as scratch:
        succeeded = [compare(*each, options.limit, Path(scratch)) for each in by_language.items()]
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
