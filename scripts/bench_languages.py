"""The cost of tuning TileLang and CUDA C++, beside each one's usual tuner in the same run. Needs a GPU.

    python scripts/bench_languages.py [--limit SECONDS] [PART ...]

Each part runs in a new process with empty caches, and is timed from its start to its winner. The winners are
then timed side by side by an independent timer. With no parts, it runs those below.

    tilelang, tilelang:autotune   A matmul of 288 configs, with veritune and with tilelang.autotune.
    cuda, cuda:STRATEGY           A convolution of 1,152 configs, with veritune and with a strategy of Kernel
                                  Tuner's (kernel_tuner==1.5.0), which stops after --limit seconds.
"""

import argparse
import functools
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MODULES = {"tilelang": "baselines.tilelang_matmul", "cuda": "baselines.cuda_convolution"}
TARGETS = {"tilelang": 2, "cuda": 4}
PARTS = ("tilelang", "tilelang:autotune", "cuda", "cuda:genetic_algorithm", "cuda:dual_annealing", "cuda:pso")
CACHES = ("TILELANG_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "VERITUNE_DB")
Run = dict[str, Any]


def child(part: str, limit: float) -> Run:
    language, _, strategy = part.partition(":")
    if strategy:
        return {"winner": importlib.import_module(MODULES[language]).tune_with_peer(strategy, limit)}
    import veritune as vt

    vt.prestart()
    module = importlib.import_module(MODULES[language])
    [result] = vt.tune(module.kernel, [{"size": module.SIZE}])
    stages = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in result.seconds.items())
    print(f"{part}: {len(result.trials)} trials, {len(result.rejected)} rejected; {stages}", *result.notes)
    return {"winner": dict(result.winner)}


def run(part: str, limit: float, folder: Path) -> Run | None:
    """One part. If it fails, the others still count."""
    folder.mkdir()
    began, file, log = time.monotonic(), folder / "run.json", folder / "log"
    command = [sys.executable, __file__, "--limit", str(limit), "--child", str(file), part]
    with log.open("w") as output:  # The peers print a line for each config.
        caches = {name: str(folder / name) for name in CACHES}
        subprocess.run(command, env=os.environ | caches, cwd=folder, stdout=output, stderr=output)
    lines = log.read_text().splitlines()
    if not file.exists():
        print(f"{part} failed, and is left out.", *lines[-20:], sep="\n", flush=True)
        return None
    found: Run = json.loads(file.read_text())
    found["seconds"] = found["ended"] - began  # The monotonic clock is the system's.
    print(*(line for line in lines if line.startswith(f"{part}: ")), sep="\n", end="\n" * (":" not in part))
    print(f"{part}: {found['seconds']:.1f} s, {found['winner']}", flush=True)
    return found


def report(language: str, runs: dict[str, Run]) -> None:
    from baselines.timer import timed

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--limit", type=float, default=120.0)
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part.partition(":")[0] not in MODULES]:
        parser.error(f"there is no part {unknown[0]}")
    if options.child:
        found = child(options.parts[0], options.limit)
        options.child.write_text(json.dumps(found | {"ended": time.monotonic()}, default=int))
        return
    with tempfile.TemporaryDirectory() as scratch:
        parts = list(dict.fromkeys(options.parts))
        runs = {part: run(part, options.limit, Path(scratch, str(at))) for at, part in enumerate(parts)}
        # TileLang reads from each of these, so its winners need no compile.
        folders = (f"{scratch}/{at}/TILELANG_CACHE_DIR" for at in range(len(parts)))
        os.environ["TILELANG_CACHE_DIR"] = os.pathsep.join(folders)
        for language in MODULES:
            if own := {part: each for part, each in runs.items() if each and part.startswith(language)}:
                report(language, own)


if __name__ == "__main__":
    main()
