"""`veritune tables` beside the engine's own script and its own tables. Needs a GPU and the engine.

    python scripts/bench_tables.py --engine vllm --model bf16 tune script rows loader
    python scripts/bench_tables.py --engine sglang check

The parts are:

    tune    runs the command from an empty compile cache, and writes the tables to --out
    script  estimates, from a sample of its configs, what the engine's script takes for the same batch sizes
    rows    times the rows in --out and the engine's present ones, with an independent timer
    loader  asks the engine's loader for the rows in --out
    check   runs --check on a sample of the tables that the engine ships for this GPU
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import random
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
from veritune.tuner.engines.engine import engine_named
from veritune.tuner.engines.layers import REALISTIC, Layer
from veritune.tuner.engines.plan import BATCH_SIZES

MODELS = {
    # Qwen3-30B-A3B and Qwen3-Next-80B-A3B-FP8 on two GPUs. Both engines ship their tables for an H100.
    "bf16": "--experts 128 --top-k 8 --hidden-size 2048 --intermediate-size 768 --tp 2",
    "fp8": "--experts 512 --top-k 10 --hidden-size 2048 --intermediate-size 512 --tp 2 --quant fp8 "
    "--block-shape 128,128",
    # OLMoE-1B-7B, for which neither does.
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


class Bench:
    """`cache` is Triton's, for this run alone. `tune` empties it, and `rows` finds its binaries there."""

    def __init__(self, options: argparse.Namespace, cache: Path) -> None:
        self.options, self.cache = options, cache
        self.engine, self.seconds = engine_named(options.engine), None
        self.sizes = [int(size) for size in options.batch_sizes.split(",")]
        self.out = Path(options.out or f"{tempfile.gettempdir()}/tables-{options.engine}-{options.model}")

    def command(self, *words: str) -> list[dict[str, Any]]:
        given = [*MODELS[self.options.model].split(), "--batch-sizes", self.options.batch_sizes, *words]
        command = [sys.executable, "-m", "veritune", "tables", "--engine", self.engine.name, "--json", *given]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        return json.loads(done.stdout)

    @functools.cached_property
    def planned(self) -> list[dict[str, Any]]:
        return self.command("--dry-run", "--device", torch.cuda.get_device_name())

    def layer(self, tokens: int) -> Layer:
        layer = Layer(**self.planned[0]["sizes"], M=tokens)
        return replace(layer, routing=REALISTIC) if layer.E else layer

    def launch(self, tokens: int) -> Any:
        """A function of a row, on inputs that the tuning has not seen."""
        kernel = self.engine.kernel(self.layer(tokens).kind)
        torch.manual_seed(12345 + tokens)
        made = kernel.declaration.inputs(torch.bfloat16, torch.device("cuda"), **self.layer(tokens).sizes)
        return lambda row: kernel(*made, config=row)

    def present(self, tokens: int) -> Any:
        return self.engine.kernel(self.layer(tokens).kind).declaration.default(self.layer(tokens).sizes)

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
        shutil.rmtree(self.cache, ignore_errors=True)
        with tempfile.TemporaryDirectory() as work:
            began = time.perf_counter()
            db = self.options.db or f"{work}/bench.db"
            tables = self.command("--out", str(self.out), "--db", db)
            self.seconds = time.perf_counter() - began
        binaries = len(list(self.cache.glob("*/*.cubin")))
        print(f"tune: {len(self.sizes)} batch sizes in {self.seconds:.1f} s, with {binaries} binaries")
        for table in tables:
            print(
                f"  {table['file']}: {'written' if table['path'] else 'NOT WRITTEN'}",
                *table["notes"],
                sep="\n    ",
            )
            for row in (row for row in table["rows"] if row["reason"]):
                print(f"    M={row['tokens']}: {row['reason']}")

    def script(self) -> None:
        """The scripts compile one config at a time. vLLM's then replays a graph of 10 launches 25 times."""
        configs = [
            dict(zip(SCRIPT_SPACE, row, strict=True)) for row in itertools.product(*SCRIPT_SPACE.values())
        ]
        if block := self.layer(1).block_k:
            configs = [config for config in configs if config["BLOCK_SIZE_K"] == block]
        launches, costs = [self.launch(tokens) for tokens in self.sizes], []
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
            launches[-1](self.present(self.sizes[-1]))  # What is paid only once is not charged to a config.
            for config in random.Random(0).sample(configs, self.options.sample):
                began = time.perf_counter()
                for launch in launches:
                    with contextlib.suppress(triton.runtime.OutOfResources):
                        self.replay(functools.partial(launch, config))
                costs.append(time.perf_counter() - began)
                print(f"  {costs[-1]:.1f} s for {list(config.values())}")
        total, error = (len(configs) * f(costs) for f in (statistics.fmean, statistics.stdev))
        ratio = f", {total / self.seconds:.0f} times the command's" if self.seconds else ""
        print(f"script: {len(configs)} configs in {total:.0f} +- {error / len(costs) ** 0.5:.0f} s{ratio}")

    def replay(self, launch: Any) -> None:
        launch()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(10):
                launch()
        for _ in range(25 if self.layer(1).E else 1):  # The scripts for dense products launch far fewer.
            graph.replay()
        torch.cuda.synchronize()

    def rows(self) -> None:
        layer = self.layer(1)
        name = self.engine.table_name(layer, torch.cuda.get_device_name())
        is_shipped = self.engine.find(name, self.engine.own_folder(layer.kind), triton.__version__)
        print(f"rows: against the engine's {'table' if is_shipped else 'default'}")
        print("  tokens  theirs_us  ours_us  gain")
        gains = []
        for tokens in self.sizes:
            calls = [
                functools.partial(self.launch(tokens), row)
                for row in (self.present(tokens), self.ours(tokens))
            ]
            for call in calls:
                call()
            theirs, ours = map(
                statistics.median, zip(*([timed(f) for f in calls] for _ in range(3)), strict=True)
            )
            gains.append(theirs / ours)
            print(f"  {tokens:6} {theirs:10.1f} {ours:8.1f} {gains[-1]:5.3f}")
        print(f"  geometric mean {statistics.geometric_mean(gains):.3f}, worst {min(gains):.3f}")

    def loader(self) -> None:
        if not self.layer(1).E:
            print("loader: dense tables are read only from the engine's own folder")
            return
        with mock.patch.dict(os.environ, {self.engine.variable: str(self.out)}):
            same = sum(self.present(tokens) == self.ours(tokens) for tokens in self.sizes)
        print(f"loader: returns {same} of our {len(self.sizes)} rows")

    def check(self) -> None:
        model, rng = torch.cuda.get_device_name(), random.Random(0)
        for kind in ("moe", "gemm"):
            own = sorted(self.engine.own_folder(kind).rglob("*.json"))
            names = {path: TableName.parse(path) for path in own}
            # Small experts, so that their weights are quickly made.
            here = [p for p, n in names.items() if n and n.device == model and "_down" not in p.name]
            here = [p for p in here if names[p].sizes.get("E", 1) * names[p].sizes.get("N", 1) <= 1 << 17]
            for path in rng.sample(here, min(self.options.tables, len(here))):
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


def parse_options(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=["tune", "script", "rows", "loader", "check"])
    parser.add_argument("--engine", required=True)
    parser.add_argument("--model", choices=MODELS, default="bf16")
    parser.add_argument("--batch-sizes", default=",".join(map(str, BATCH_SIZES)))
    parser.add_argument("--out", help="The folder of tables. Left out: one in the temporary folder.")
    parser.add_argument("--db", help="A new database in which to keep the trials.")
    parser.add_argument("--sample", type=int, default=6, help="Configs for `script`.")
    parser.add_argument("--tables", type=int, default=2, help="Tables of each kind for `check`.")
    return parser.parse_args(words)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = f"{folder}/cache"
        bench = Bench(parse_options(sys.argv[1:]), Path(folder, "cache"))
        for part in bench.options.parts:
            getattr(bench, part)()
