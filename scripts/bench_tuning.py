"""The cost of tuning the plain matmul, beside Helion's in the same run. Needs a GPU, and helion==1.2.0.

    python scripts/bench_tuning.py [--out FOLDER] [PART ...]

Each tuner runs in a new process with an empty compile cache and database. "process" runs from the start of
that process to the winner, imports and the start of every worker included; "call" is the part spent in the
call that tunes. Winners are then timed side by side with the best of all 1,692 configs, by an independent
timer. The part "checks" alone is quick and needs no Helion: it gives only the share of time spent checking.
"""

import argparse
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

PARTS = ("single", "ten", "helion", "helion-language")
Run = dict[str, Any]


def veritune_job(shapes: list[tuple[int, int, int]], seed: int, **options: Any) -> Run:
    import veritune as vt
    from baselines.plain import plain_matmul

    curve: list[tuple[float, float]] = []
    began = time.monotonic()

    def note(progress: Any) -> None:
        if progress.best:
            curve.append((time.monotonic() - began, progress.best.time_us))

    workloads = [dict(zip("MNK", shape, strict=True)) for shape in shapes]
    results = vt.tune(plain_matmul, workloads, dtype="bfloat16", seed=seed, progress=note, **options)
    return {
        "began": began,
        "seconds": time.monotonic() - began,
        "winners": [result.winner for result in results],
        "stages": [result.seconds for result in results],
        "trials": [len(result.trials) for result in results],
        "rejected": [trial.reason for result in results for trial in result.rejected],
        "notes": [note for result in results for note in result.notes],
        "curve": curve,
        "ranked": [
            [trial.config for trial in sorted(result.trials, key=lambda trial: trial.time_us or 1e9)[:12]]
            for result in results
        ],
    }


def child(part: str, seed: int) -> Run:
    if not part.startswith("helion"):
        import veritune

        veritune.prestart()
    if part.startswith("helion"):
        from baselines import helion_runs

        return helion_runs.on_the_plain_kernel() if part == "helion" else helion_runs.in_its_own_language()
    from baselines.plain import MATMUL_SHAPES

    if part == "every":
        return veritune_job(MATMUL_SHAPES[:1], seed, exhaustive=True)
    return veritune_job(MATMUL_SHAPES if part == "ten" else MATMUL_SHAPES[:1], seed)


def run(part: str, seed: int, folder: Path) -> Run:
    """One tuner, in a process and with caches of its own."""
    folder.mkdir()
    caches = {
        name: str(folder / name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VERITUNE_DB")
    }
    began, file = time.monotonic(), folder / "run.json"
    command = [sys.executable, __file__, "--child", part, str(seed), str(file)]
    subprocess.run(command, env=os.environ | caches, check=True)
    found: Run = json.loads(file.read_text()) | {"part": part}
    found["process"] = found["began"] + found["seconds"] - began  # The monotonic clock is the system's.
    stages = {
        name: round(sum(each.get(name, 0) for each in found["stages"]), 1) for name in found["stages"][0]
    }
    print(
        f"{part}: {found['seconds']:.1f} s, {found['trials']} trials, {stages} {found['notes']}", flush=True
    )
    return found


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
    parser.add_argument("--out", type=Path, help="a folder for the runs as JSON, which plot_tuning.py draws")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        part, seed, file = arguments.child
        Path(file).write_text(json.dumps(child(part, int(seed))))
        return

    parts = arguments.parts or PARTS
    with tempfile.TemporaryDirectory() as scratch:
        if parts == ["checks"]:
            for seed in range(3):
                print(checking_share(run("single", seed, Path(scratch, str(seed)))))
            return
        plan = [(part, seed) for part in parts for seed in range(3 if part == "single" else 1)] + [
            ("every", 0)
        ]
        runs = [run(part, seed, Path(scratch, f"{part}{seed}")) for part, seed in plan]
        os.environ["TRITON_CACHE_DIR"] = f"{scratch}/every0/TRITON_CACHE_DIR"
        report(runs)
    if arguments.out:
        (arguments.out / "tuning.json").write_text(json.dumps(runs))


def checking_share(found: Run) -> str:
    checks = sum(stages.get("trial_checks", 0) + stages.get("final_checks", 0) for stages in found["stages"])
    return (
        f"checks {checks / found['process']:.0%} of the process, {checks / found['seconds']:.0%} of the call"
    )


def report(runs: list[Run]) -> None:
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
        if each["part"] == "ten":
            pairs = zip(MATMUL_SHAPES, each["winners"], strict=True)
            each["shares"] = [shares(shape, [winner], None)[0][0] for shape, winner in pairs]
            each["share"] = statistics.mean(each["shares"])
            print("ten shapes:", " ".join(f"{share:.3f}" for share in each["shares"]))
        each["share"], each["best_us"] = each.get("share") or best / each["time_us"], best
        line = f"{each['part']:16} share of the best {each['share']:.3f}"
        for name, key in (("process", "process"), ("call", "seconds")):
            line += f"  {name} {each[key]:5.1f} s" + (
                f" ({each[key] / helion[key]:.2f} of Helion's)" if helion else ""
            )
        if each["part"] == "single":
            line += f"  {checking_share(each)}"
        print(line)
    print("targets: single in 0.25 of Helion's time at 0.98, with checks under 25%; ten in 45 s at 0.99")


if __name__ == "__main__":
    main()
