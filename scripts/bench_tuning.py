"""The cost of tuning the plain matmul, beside its peers in the same run. Needs a GPU, and helion==1.6.1.

    python scripts/bench_tuning.py [--quick] [--out FOLDER] [PART ...]

Each part runs in a new process with an empty compile cache and database. "process" runs from the start of
that process to the winner, imports and the start of every child process included; "call" is the part spent in
the call that tunes, with no `prestart`. Winners are then timed side by side with the best of all 1,692
configs, by an independent timer.

    single           2048 cubed, with three seeds
    ten              ten shapes in one job
    verify           the entries of "ten", after a change of code
    helion           Helion's tuner on the same kernel
    helion-language  Helion's tuner on a matmul in its own language, to its end
    inductor         torch.compile's max-autotune on torch.matmul

--quick leaves out the search of every config, and with it the winners' shares of the best speed. The file in
--out is replaced after each step, so a run that is cut short keeps what it has measured.
"""

import argparse
import collections
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PARTS = ("single", "ten", "verify", "helion", "helion-language", "inductor")
Run = dict[str, Any]


def child(part: str, seed: int) -> Run:
    if part.startswith("helion"):
        from baselines import helion_runs

        return helion_runs.on_the_plain_kernel() if part == "helion" else helion_runs.in_its_own_language()
    if part == "inductor":
        from baselines import inductor_runs

        return inductor_runs.on_a_matmul()
    from baselines import veritune_runs
    from baselines.plain import MATMUL_SHAPES

    if part == "verify":
        return veritune_runs.verify()
    shapes = MATMUL_SHAPES if part == "ten" else MATMUL_SHAPES[:1]
    return veritune_runs.tune(shapes, seed, exhaustive=part == "every")


def run(part: str, seed: int, scratch: Path) -> Run | None:
    """One part, in a process and with caches of its own. If it fails, the others still count."""
    (folder := scratch / f"{part}{seed}").mkdir()
    caches = {name: str(folder / name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    caches["VERITUNE_DB"] = str((scratch / "ten0" if part == "verify" else folder) / "bench.db")
    began, file = time.monotonic(), folder / "run.json"
    command = [sys.executable, __file__, "--child", part, str(seed), str(file)]
    if subprocess.run(command, env=os.environ | caches).returncode:
        print(f"{part} failed, and is left out.", flush=True)
        return None
    found: Run = json.loads(file.read_text()) | {"part": part}
    found["process"] = found["began"] + found["seconds"] - began  # The monotonic clock is the system's.
    print(f"{part}: process {found['process']:.1f} s, call {found['seconds']:.1f} s", *found["notes"])
    if "trials" in found:
        print(f"    configs {found['trials']}")
    if "time_us" in found:
        print(f"    its winner takes {found['time_us']:.1f} us")
    if "stages" in found:
        stages = collections.Counter[str]()
        for of_workload in found["stages"]:
            stages.update(of_workload)
        print("   ", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in stages.items()))
        if part == "single":
            checks = stages["trial_checks"] + stages["final_checks"]
            process, call = checks / found["process"], checks / found["seconds"]
            print(f"    checks: {process:.0%} of the process, {call:.0%} of the call; target: under 25%")
    sys.stdout.flush()
    return found


def report_verify(verified: Run, tuned: Run) -> None:
    entries, compile_s = len(verified["statuses"]), statistics.mean(tuned["compile_s"])
    seconds = verified["seconds"] / entries
    print(
        f"verify: {dict(collections.Counter(verified['statuses']))}. For each entry, {seconds:.2f} s and "
        f"{verified['compiles'] / entries:.1f} binaries: the time of {seconds / compile_s:.1f} compiles of "
        f"{compile_s:.2f} s (target: about 1), and {verified['seconds'] / tuned['seconds']:.0%} of tuning's."
    )


def shares(
    shape: tuple[int, int, int], winners: list[Any], candidates: list[Any] | None
) -> tuple[list[float], float]:
    """Each winner's share of the best config's speed, and the best time. With no candidates it tries all."""
    import torch

    from baselines.plain import plain_matmul
    from baselines.timer import timed

    M, N, K = shape
    a, b = (torch.randn(*sizes, dtype=torch.bfloat16, device="cuda") for sizes in ((M, K), (K, N)))

    def time_of(config: Any, launches: int) -> float:
        launch = functools.partial(plain_matmul, a, b, config=config)
        launch()
        return timed(launch, launches)

    if candidates is None:
        space = plain_matmul.declaration.space_for({}, None)
        candidates = sorted(space, key=lambda config: time_of(config, 1))[:40]
        candidates = sorted(candidates, key=lambda config: time_of(config, 9))[:10]
    configs = {json.dumps(dict(config), sort_keys=True): config for config in [*candidates, *winners]}
    rounds = [{key: time_of(config, 15) for key, config in configs.items()} for _ in range(9)]
    times = {key: statistics.median(each[key] for each in rounds) for key in configs}
    best = min(times.values())
    return [best / times[json.dumps(winner, sort_keys=True)] for winner in winners], best


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all unless told")
    parser.add_argument("--quick", action="store_true", help="do not look for the best config")
    parser.add_argument("--out", type=Path, help="a folder for the runs as JSON, which plot_tuning.py draws")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        part, seed, file = arguments.child
        Path(file).write_text(json.dumps(child(part, int(seed))))
        return

    parts = {*(arguments.parts or PARTS)}
    if unknown := parts - {*PARTS}:
        parser.error(f"there is no part {unknown.pop()}")
    parts |= {"ten"} if "verify" in parts else set()
    plan = [(part, seed) for part in PARTS if part in parts for seed in range(3 if part == "single" else 1)]
    plan += [] if arguments.quick else [("every", 0)]
    runs: list[Run] = []
    with tempfile.TemporaryDirectory() as scratch:
        for part, seed in plan:
            runs += filter(None, [run(part, seed, Path(scratch))])
            save(runs, arguments.out)
        by_part = {each["part"]: each for each in runs}
        if {"ten", "verify"} <= by_part.keys():
            report_verify(by_part["verify"], by_part["ten"])
        if "every" in by_part:
            os.environ["TRITON_CACHE_DIR"] = f"{scratch}/every0/TRITON_CACHE_DIR"
            report_one_shape([each for each in runs if each["part"] not in ("ten", "verify")])
            save(runs, arguments.out)
            if "ten" in by_part:
                report_ten_shapes(by_part["ten"])
                save(runs, arguments.out)
    sys.exit(len(runs) < len(plan))


def save(runs: list[Run], folder: Path | None) -> None:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tuning.json").write_text(json.dumps(runs))


def report_one_shape(runs: list[Run]) -> None:
    import torch

    from baselines.plain import MATMUL_SHAPES

    every = runs[-1]
    singles = [each for each in runs if each["part"] in ("single", "helion", "every")]
    found, best = shares(MATMUL_SHAPES[0], [each["winners"][0] for each in singles], every["ranked"][0])
    for each, share in zip(singles, found, strict=True):
        each["share"] = share
    helion = next((each for each in runs if each["part"] == "helion"), None)
    print(f"\n{torch.cuda.get_device_name()}; the best config at 2048 cubed takes {best:.1f} us")
    print(
        f"rejected among all {every['trials'][0]} configs: {len(every['rejected'])} {every['rejected'][:2]}"
    )
    for each in runs:
        each["share"], each["best_us"] = each.get("share") or best / each["time_us"], best
        line = f"{each['part']:16} share of the best {each['share']:.3f}"
        for name, key in (("process", "process"), ("call", "seconds")):
            line += f"  {name} {each[key]:5.1f} s"
            line += f" (Helion's is {helion[key] / each[key]:.1f}x that)" if helion else ""
        print(line, flush=True)
    print("targets, by call: single 6x faster than Helion, at 0.99; ten in twice the time of single")


def report_ten_shapes(ten: Run) -> None:
    from baselines.plain import MATMUL_SHAPES

    pairs = zip(MATMUL_SHAPES, ten["winners"], strict=True)
    ten["shares"] = [shares(shape, [winner], None)[0][0] for shape, winner in pairs]
    print("ten shapes' shares of the best:", *(f"{share:.3f}" for share in ten["shares"]))


if __name__ == "__main__":
    main()
