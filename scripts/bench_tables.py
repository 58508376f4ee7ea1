"""`veritune tables` beside the engine's own script and its own tables. Needs a GPU and the engine.

    python scripts/bench_tables.py --engine vllm --models bf16,fp8 tune script rows loader
    python scripts/bench_tables.py --engine sglang --models fp8-next --batch-sizes 1,64,4096 check

The parts are:

    tune    runs the command from an empty compile cache, and writes the tables to --out
    script  estimates, from a sample of its configs, what the engine's script takes for the same batch sizes
    rows    times the rows in --out and the engine's present ones, with an independent timer
    loader  asks the engine's loader for the rows in --out
    check   runs --check on the model's shipped table, and on a sample of the others for this GPU
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

import veritune as vt
from baselines.timer import timed
from veritune.storage.formats.tables import Table, TableName
from veritune.tuner import compilers
from veritune.tuner.budget import Budget
from veritune.tuner.compilers.protocol import Trace
from veritune.tuner.engines.engine import engine_named
from veritune.tuner.engines.layers import REALISTIC, Layer
from veritune.tuner.engines.plan import BATCH_SIZES
from veritune.tuner.failures import Cause, Failure
from veritune.tuner.processes import forkserver, pickling
from veritune.tuner.processes.child import Surroundings
from veritune.tuner.processes.compile_pool import CompilePool, PackedBinary
from veritune.tuner.scope.devices import usable_cores

MODELS = {
    # Qwen3-30B-A3B on two GPUs. Both engines ship its table for an H100 and an H200.
    "bf16": "--experts 128 --top-k 8 --hidden-size 2048 --intermediate-size 768 --tp 2",
    # Qwen3-30B-A3B-FP8, whose table they ship for an H200, and Qwen3-Next-80B-A3B-FP8, for an H100.
    "fp8": "--experts 128 --top-k 8 --hidden-size 2048 --intermediate-size 768 --tp 2 --quant fp8 "
    "--block-shape 128,128",
    "fp8-next": "--experts 512 --top-k 10 --hidden-size 2048 --intermediate-size 512 --tp 2 --quant fp8 "
    "--block-shape 128,128",
    # OLMoE-1B-7B, for which neither ships one.
    "untabled": "--experts 64 --top-k 8 --hidden-size 2048 --intermediate-size 1024",
    # DeepSeek-V3's output projection on eight GPUs.
    "dense": "--quant fp8 --block-shape 128,128 --gemm 7168,2048",
}
SCRIPT_SPACE = {
    "BLOCK_SIZE_M": [16, 32, 64, 128, 256],
    "BLOCK_SIZE_N": [32, 64, 128, 256],
    "BLOCK_SIZE_K": [64, 128, 256],
    "GROUP_SIZE_M": [1, 16, 32, 64],
    "num_warps": [4, 8],
    "num_stages": [2, 3, 4, 5],
}
DEVICE, DTYPE = "cuda", torch.bfloat16
ROUTINGS = 5  # `rows` times each batch size on so many draws, none of which the tuning has seen.
LONGEST_COMPILE_S = 15.0  # `script` waits no longer for a binary, and charges no more.
# The command, with a line in a file for each request that it makes of a child process.
LOGGING_COMMAND = """
import logging, runpy, sys
handler, log = logging.FileHandler(sys.argv.pop(1), "w"), logging.getLogger("veritune")
handler.setFormatter(logging.Formatter("%(relativeCreated)d %(message)s"))
log.addHandler(handler)
log.setLevel(logging.DEBUG)
runpy.run_module("veritune", run_name="__main__")
"""


class Bench:
    """One model's parts. `cache` is Triton's: `tune` empties it, and `rows` finds its binaries there."""

    def __init__(self, options: argparse.Namespace, model: str, cache: Path) -> None:
        self.options, self.model, self.cache = options, model, cache
        self.engine, self.seconds = engine_named(options.engine), 0.0
        self.sizes = [int(size) for size in options.batch_sizes.split(",")]
        self.out = Path(options.out, f"{options.engine}-{model}")

    def command(self, *words: str, log: str = os.devnull) -> list[dict[str, Any]]:
        given = [*MODELS[self.model].split(), "--batch-sizes", self.options.batch_sizes, "--json", *words]
        command = [sys.executable, "-c", LOGGING_COMMAND, log, "tables", "--engine", self.engine.name, *given]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if not done.stdout:
            sys.exit(f"The command printed no tables, and exited with {done.returncode}.")
        return json.loads(done.stdout)

    @functools.cached_property
    def planned(self) -> list[dict[str, Any]]:
        return self.command("--dry-run", "--device", torch.cuda.get_device_name())

    def layer(self, tokens: int) -> Layer:
        layer = Layer(**self.planned[0]["sizes"], M=tokens)
        return replace(layer, routing=REALISTIC) if layer.E else layer

    @property
    def kernel(self) -> vt.Kernel:
        return self.engine.kernel(self.layer(1).kind)

    def inputs(self, tokens: int, draw: int = 0) -> tuple[Any, ...]:
        torch.manual_seed(12345 + ROUTINGS * tokens + draw)
        return self.kernel.declaration.inputs(DTYPE, torch.device(DEVICE), **self.layer(tokens).sizes)

    def is_right(self, inputs: tuple[Any, ...], row: Any) -> bool:
        declaration = self.kernel.declaration
        named = dict(zip(declaration.signature.names, inputs, strict=True))
        exact = declaration.signature.prepare(declaration.reference, named)()
        try:
            declaration.compare(self.kernel(*inputs, config=row), exact, inputs)
        except (AssertionError, triton.runtime.OutOfResources):
            return False
        return True

    @property
    def shipped(self) -> Path | None:
        name = self.engine.table_name(layer := self.layer(1), torch.cuda.get_device_name())
        return self.engine.find(name, self.engine.own_folder(layer.kind), triton.__version__)

    def present(self, tokens: int) -> Any:
        return self.kernel.declaration.default(self.layer(tokens).sizes)

    def ours(self, tokens: int) -> Any:
        paths = [
            next(p for p in self.out.rglob("*.json") if self.is_ours(p, t["file"])) for t in self.planned
        ]
        up, *down = (Table.load(path).rows[tokens] for path in paths)
        return self.engine.row(up, down[0] if down else None) if self.layer(tokens).E else up

    def is_ours(self, path: Path, name: str) -> bool:
        return path.name == name and path.parent.name in (
            self.out.name,
            f"triton_{triton.__version__}".replace(".", "_"),
        )

    def tune(self) -> None:
        for folder in (self.cache, self.out):
            shutil.rmtree(folder, ignore_errors=True)
        self.out.mkdir(parents=True)
        log, began = self.out.with_suffix(".log"), time.perf_counter()
        tables = self.command("--out", str(self.out), "--db", str(self.out / "trials.db"), log=str(log))
        self.seconds = time.perf_counter() - began
        binaries = len(list(self.cache.glob("*/*.cubin")))
        print(f"tune: {len(self.sizes)} batch sizes in {self.seconds:.1f} s, with {binaries} binaries")
        requests = collections.defaultdict(list)
        for name, seconds in re.findall(r"^\d+ (\w+): \w+ after ([\d.]+) s$", log.read_text(), re.MULTILINE):
            requests[name].append(float(seconds))
        costliest = sorted(requests.items(), key=lambda item: -sum(item[1]))[:10]
        print("  requests:", ", ".join(f"{len(each)} {name} {sum(each):.1f} s" for name, each in costliest))
        for table in tables:
            state = "written" if table["path"] else "NOT WRITTEN"
            print(f"  {table['file']}: {state}", *table["notes"], sep="\n    ")
            for row in (row for row in table["rows"] if row["reason"]):
                print(f"    M={row['tokens']}: {row['reason']}")

    def script(self) -> None:
        """The scripts compile one binary at a time, and launch each config many times on each batch size.

        A sample's binaries are compiled side by side here, each against its own clock, and one launch stands
        for the rest. The scripts' other costs, such as making weights for every config, are left out.
        """
        configs, launches = self.script_configs(), 250 if self.layer(1).E else 15
        sample = random.Random(0).sample(configs, self.options.sample)
        inputs = [self.inputs(tokens) for tokens in self.sizes]
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
            # Half of the cores, so that no compile is slowed by sharing one with another thread.
            pool = CompilePool(forkserver.current(), Surroundings(), max(usable_cores() // 2, 1))
            with contextlib.closing(pool):
                compiles = [
                    [pool.submit(binary, LONGEST_COMPILE_S, Budget()) for binary in self.binaries(inputs, c)]
                    for c in sample
                ]
                built = [[each.result() for each in own] for own in compiles]
            costs = []
            for config, outcomes in zip(sample, built, strict=True):
                compile_s = sum(map(compile_seconds, outcomes))
                is_built = not any(isinstance(outcome, Failure) for outcome in outcomes)
                launch_s = launches * self.launch_seconds(inputs, config) if is_built else 0.0
                costs.append(compile_s + launch_s)
                print(f"  {list(config.values())}: compiles {compile_s:.1f} s, launches {launch_s:.1f} s")
        total, error = (len(configs) * f(costs) for f in (statistics.fmean, statistics.stdev))
        ratio = f", {total / self.seconds:.0f} times the command's" if self.seconds else ""
        print(f"script: {len(configs)} configs in {total:.0f} +- {error / len(costs) ** 0.5:.0f} s{ratio}")

    def script_configs(self) -> list[dict[str, int]]:
        layer, rows = self.layer(1), itertools.product(*SCRIPT_SPACE.values())
        configs = [dict(zip(SCRIPT_SPACE, row, strict=True)) for row in rows]
        if not layer.block_n:
            return configs
        if self.engine.name == "vllm" and layer.E:
            n, k = layer.block_n, layer.block_k
            return [c for c in configs if c["BLOCK_SIZE_N"] % n == c["BLOCK_SIZE_K"] % k == 0]
        return [c for c in configs if layer.block_k % c["BLOCK_SIZE_K"] == 0]

    def binaries(self, inputs: list[tuple[Any, ...]], config: Any) -> list[PackedBinary]:
        with compilers.KNOWN["triton"].trace(trace := Trace()):
            for arguments in inputs:
                self.kernel(*arguments, config=config)
        pack = functools.partial(pickling.pack, jit_by_value=True)
        distinct = {binary.key: binary for binary in trace.missing}
        return [PackedBinary("triton", key, pack(b.function), pack(b.recipe)) for key, b in distinct.items()]

    def launch_seconds(self, inputs: list[tuple[Any, ...]], config: Any) -> float:
        """One launch on each batch size. The scripts go on to the next config if one does not fit."""
        total_us = 0.0
        for arguments in inputs:
            with contextlib.suppress(triton.runtime.OutOfResources):
                (call := functools.partial(self.kernel, *arguments, config=config))()
                total_us += timed(call, 1)
        return total_us / 1e6

    def rows(self) -> None:
        print(f"rows: against the engine's {'table' if self.shipped else 'default'}")
        print("  tokens  theirs_us  ours_us  gain")
        gains = []
        for tokens in self.sizes:
            draws = [self.inputs(tokens, draw) for draw in range(ROUTINGS)]
            rows, line = (self.present(tokens), self.ours(tokens)), f"  {tokens:6}"
            assert self.is_right(draws[0], rows[1]), f"Our row for {tokens} tokens is wrong."
            if not self.is_right(draws[0], rows[0]):
                print(line, "their row is wrong, or does not fit:", *rows[0].values())
                continue
            times = [[timed(functools.partial(self.kernel, *d, config=row)) for row in rows] for d in draws]
            theirs, ours = map(statistics.fmean, zip(*times, strict=True))
            gains.append(theirs / ours)
            print(f"{line} {theirs:10.1f} {ours:8.1f} {gains[-1]:5.3f}", *rows[1].values())
        if gains:
            print(f"  geometric mean {statistics.geometric_mean(gains):.3f}, worst {min(gains):.3f}")

    def loader(self) -> None:
        if not self.layer(1).E:
            print("loader: dense tables are read only from the engine's own folder")
            return
        with mock.patch.dict(os.environ, {self.engine.variable: str(self.out)}):
            same = sum(self.present(tokens) == self.ours(tokens) for tokens in self.sizes)
        print(f"loader: returns {same} of our {len(self.sizes)} rows")

    def check(self) -> None:
        model, rng, paths = torch.cuda.get_device_name(), random.Random(self.model), [self.shipped]
        for kind in ("moe", "gemm"):
            own = sorted(self.engine.own_folder(kind).rglob("*.json"))
            names = {path: TableName.parse(path) for path in own}
            # Small experts, so that their weights are quickly made.
            here = [p for p, n in names.items() if n and n.device == model and "_down" not in p.name]
            here = [p for p in here if names[p].sizes.get("E", 1) * names[p].sizes.get("N", 1) <= 1 << 17]
            paths += rng.sample(here, min(self.options.tables, len(here)))
        for path in filter(None, dict.fromkeys(paths)):
            with tempfile.TemporaryDirectory() as folder:
                shutil.copy(path, folder)
                began = time.perf_counter()
                try:
                    [table] = vt.tables(
                        engine=self.engine.name, check=True, out=folder, batch_sizes=self.sizes
                    )
                except vt.InputError as error:
                    print(f"check: {path.name}: {error}")
                    continue
            passed = sum(row.status == "ok" for row in table.rows)
            seconds = time.perf_counter() - began
            print(f"check: {path.name}: {passed} of {len(table.rows)} rows passed in {seconds:.0f} s")
            for row in (row for row in table.rows if row.reason):
                print(f"  M={row.tokens} {row.status}: {row.reason[:300]}")


def compile_seconds(outcome: float | Failure) -> float:
    if not isinstance(outcome, Failure):
        return outcome
    return LONGEST_COMPILE_S if outcome.cause is Cause.COMPILE_TIMEOUT else 0.0


def parse_options(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=["tune", "script", "rows", "loader", "check"])
    parser.add_argument("--engine", required=True)
    parser.add_argument("--models", default="bf16", help=f"Some of {','.join(MODELS)}.")
    parser.add_argument("--batch-sizes", default=",".join(map(str, BATCH_SIZES)))
    parser.add_argument(
        "--out",
        default=f"{tempfile.gettempdir()}/bench-tables",
        help="Gets a folder of tables and trials for each engine and model, and a log of its requests.",
    )
    parser.add_argument("--sample", type=int, default=10, help="Configs for `script`.")
    parser.add_argument("--tables", type=int, default=2, help="Tables of each kind for `check`.")
    return parser.parse_args(words)


def main(words: list[str]) -> None:
    """Each part is run for every model in turn, so that this process is off the GPU during each `tune`."""
    options = parse_options(words)
    if "tune" in options.parts:  # An engine's first import reads a cold disk, and may compile its Python.
        subprocess.run([sys.executable, "-c", f"import veritune.tuner.engines.{options.engine}"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        benches = [Bench(options, model, Path(folder, model)) for model in options.models.split(",")]
        for part, bench in itertools.product(options.parts, benches):
            print(f"== {options.engine} {bench.model} {part}")
            os.environ["TRITON_CACHE_DIR"], began = str(bench.cache), time.perf_counter()
            getattr(bench, part)()
            print(f"  ({time.perf_counter() - began:.0f} s)", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
