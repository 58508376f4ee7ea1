"""The built-in kernels beside PyTorch, Inductor's max-autotune and the hardware's floor. Needs a GPU.

    python scripts/bench_kernels.py [OPTION ...] [KERNEL | KERNEL:0,2 ...]

Each workload is tuned with default settings into an empty database; no search reads the bundle. The peers,
the default and the winner are then timed in turns by an independent timer. Where the winner is the vendor's
library, the workload is tuned once more without it. The column `Triton` has the best time without it.

The floor is the time of an empty launch, plus the longer of moving the arguments and results once, and doing
the operations, at this GPU's measured rates.
"""

import argparse
import functools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import veritune as vt
from vendor_library import is_library, space_without_library
from veritune.storage.values import words

# Speed over PyTorch's: the geometric mean, and the worst workload.
TARGETS = {
    "qk_topk": (4, 2),
    "topk": (3, 1),
    "reduce": (1.5, 0.97),
    "matmul": (1.05, 0.95),
    "conv2d": (1.7, 0.9),
}
ROUNDS = 5
COLUMNS = ("pytorch", "inductor", "default", "tuned", "triton", "floor")


def in_turns(*launches: Callable[[], object]) -> list[float]:
    from baselines.timer import timed

    for launch in launches:
        launch()
    rounds = [[timed(launch, 9) for launch in launches] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


@functools.cache
def ceilings() -> tuple[float, float, float]:
    """The time of an empty launch; and the bytes, and the 16-bit operations, of one microsecond."""
    from workloads import randn

    tiny, large, square = randn(1), randn(2**29), randn(4096, 4096)
    empty, read, product = in_turns(tiny.neg_, large.sum, lambda: square @ square)
    rates = large.nbytes / (read - empty), 2 * 4096**3 / (product - empty)
    print(f"An empty launch {empty:.1f} us, {rates[0] / 1e6:.2f} TB/s, {rates[1] / 1e6:.0f} TFLOP/s.")
    return empty, *rates


def winner_without_library(kernel: vt.Kernel, arguments: tuple[Any, ...]) -> Any:
    """A search that is led by the library may stop early, so the other algorithms get one of their own."""
    space = space_without_library(kernel, vt.Call(*arguments))
    with tempfile.TemporaryDirectory() as folder:  # In the same database, the library would be its rival.
        [second] = vt.tune(kernel, [arguments], db=f"{folder}/without.db", space=space)
    return winner_of(second)


def winner_of(result: vt.Result) -> Any:
    if result.winner is None:
        raise SystemExit(f"{result.kernel} has no winner at {result.shape}: {result.notes}\n{result.error}")
    return result.winner


def measure(kernel: vt.Kernel, workload: Any, db: str, *, with_inductor: bool) -> dict[str, Any]:
    import torch

    from baselines.inductor_runs import max_autotuned

    object.__setattr__(kernel.declaration, "bundled", None)  # Or the search would start from its winner.
    arguments, began = workload.make(), time.monotonic()
    [result] = vt.tune(kernel, [arguments], db=db)
    found = {"kernel": kernel.name, "workload": workload.label, "seconds": time.monotonic() - began}
    launch = functools.partial(kernel, *arguments)
    launches = {
        "pytorch": functools.partial(workload.pytorch, *arguments),
        "default": functools.partial(launch, config=kernel.declaration.default(result.shape)),
        "tuned": functools.partial(launch, config=winner_of(result)),
    }
    if is_library(result.winner):
        found["without_library"] = dict(winner_without_library(kernel, arguments))
        launches["triton"] = functools.partial(launch, config=found["without_library"])
    if with_inductor:
        compiled = functools.partial(max_autotuned(workload.pytorch), *arguments)
        try:
            compiled()
            launches["inductor"] = compiled
        except RuntimeError as error:
            print(f"Inductor failed on {workload.label}, and is left out of its row: {error}")
    found |= zip(launches, in_turns(*launches.values()), strict=True)
    found.setdefault("triton", found["tuned"])
    results = launch(config=result.winner)
    tensors = [*arguments, *(results if isinstance(results, tuple) else [results])]
    moved = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))
    empty, byte_rate, operation_rate = ceilings()
    floor = empty + max(moved / byte_rate, workload.operations / operation_rate)
    return found | {"floor": floor, "is_nearby": workload.is_nearby, "result": result.to_json()}


def report(row: dict[str, Any]) -> None:
    result = row["result"]
    times = " ".join(f"{row.get(name, math.nan):8.1f}" for name in COLUMNS)
    ratios = f"{row['pytorch'] / row['tuned']:7.2f}x {row['tuned'] / row['floor']:7.2f}x"
    print(f"{'~' * row['is_nearby'] + row['workload']:42} {times} {ratios}")
    print(f"    {words(result['winner'])}; {len(result['trials'])} trials in {row['seconds']:.1f} s")
    if config := row.get("without_library"):
        print(f"    without the library {row['pytorch'] / row['triton']:.2f}x: {words(config)}")
    rejected = [trial for trial in result["trials"] if trial["status"] not in ("ok", "skipped")]
    if rejected or result["notes"]:
        print(f"    {len(rejected)} rejected {str(rejected[:1])[:500]} {result['notes']}")


def summarise(name: str, rows: list[dict[str, Any]]) -> None:
    def compare(title: str, rows: list[dict[str, Any]], peer: str, targets: str = "") -> None:
        for column, which in [("tuned", targets), *[("triton", " without the library")] * bool(won)]:
            if speeds := [row[peer] / row[column] for row in rows if peer in row]:
                mean = statistics.geometric_mean(speeds)
                print(f"{name}{title}: geometric mean {mean:.2f}x, worst {min(speeds):.2f}x{which}")

    if won := [row["workload"] for row in rows if "without_library" in row]:
        print(f"{name}: the library won {len(won)} of {len(rows)}: {'; '.join(won)}")
    targets = " (targets {}x and {}x)".format(*TARGETS[name])
    compare("", [row for row in rows if not row["is_nearby"]], "pytorch", targets)
    compare(", nearby (~)", [row for row in rows if row["is_nearby"]], "pytorch")
    compare(", beside Inductor", rows, "inductor")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kernels", nargs="*", help=f"any of {', '.join(TARGETS)}; all unless told")
    parser.add_argument("--nearby", action="store_true", help="also the workloads outside the targets")
    parser.add_argument(
        "--no-inductor", action="store_true", help="leave out the peer that is slow to compile"
    )
    parser.add_argument("--out", type=Path, help="a folder for kernels.jsonl, with every trial")
    parser.add_argument("--db", type=Path, help="a new file to keep the database in, for make_bundle.py")
    arguments = parser.parse_args()
    if arguments.db and arguments.db.exists():
        parser.error(f"{arguments.db} exists, and the benchmark tunes from nothing. Name a new file.")
    for folder in filter(None, [arguments.out, arguments.db and arguments.db.parent]):
        folder.mkdir(parents=True, exist_ok=True)
    vt.prestart()
    import torch

    from veritune import kernels
    from workloads import choose

    try:  # Now, and not after minutes of the kernels before it.
        chosen = [(*choose(text), ":" in text) for text in arguments.kernels or TARGETS]
    except ValueError as error:
        parser.error(str(error))
    print(f"{torch.cuda.get_device_name()}; times in us.")
    ceilings()
    for name, listed, is_numbered in chosen:
        workloads = [each for each in listed if is_numbered or arguments.nearby or not each.is_nearby]
        print(f"\n{name:42}  PyTorch Inductor  default    tuned   Triton    floor    speed of floor")
        rows = []
        with tempfile.TemporaryDirectory() as folder:
            kernel, db = getattr(kernels, name), str(arguments.db or f"{folder}/bench.db")
            for workload in workloads:
                rows.append(measure(kernel, workload, db, with_inductor=not arguments.no_inductor))
                report(rows[-1])
                if arguments.out:
                    with (arguments.out / "kernels.jsonl").open("a") as file:
                        print(json.dumps(rows[-1]), file=file)
        summarise(name, rows)


if __name__ == "__main__":
    main()
