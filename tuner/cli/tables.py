"""The command `tables`, which tunes and checks the tables of vLLM and SGLang."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from veritune.storage.errors import InputError
from veritune.storage.values import words
from veritune.storage.wording import counted, shown
from veritune.tuner.cli import arguments
from veritune.tuner.cli.output import (
    INTERRUPTED,
    gain,
    microseconds,
    print_json,
    print_table,
    print_text,
    progress_line,
    say,
    stdout_to_stderr,
)
from veritune.tuner.cli.worker import tune_on_gpus

if TYPE_CHECKING:
    from veritune.tuner.engines.results import EngineTable
    from veritune.tuner.jobs.results import Result
    from veritune.tuner.lookup.kernel import Kernel


def tables(
    model: Annotated[
        str | None, Argument(help="A config.json, a folder that has one, or an id on the Hugging Face Hub.")
    ] = None,
    engine: Annotated[str | None, Option(help="vllm or sglang. [default: the one that is installed]")] = None,
    out: Annotated[
        Path | None,
        Option(help="The folder to write to. With --check, the folder to check. [default: tables]"),
    ] = None,
    tp: Annotated[int, Option(help="The tensor-parallel size: how many GPUs share each layer.")] = 1,
    ep: Annotated[
        int, Option(help="The expert-parallel size: over how many of those GPUs the experts are spread.")
    ] = 1,
    batch_sizes: Annotated[
        str | None,
        Option(
            help="The batch sizes that get a row, as in 1,64,4096. [default: the 18 that the engines tune]"
        ),
    ] = None,
    max_batch_size: Annotated[
        int | None, Option(help="The largest batch size for which the last row is checked. [default: 16384]")
    ] = None,
    only: Annotated[
        str | None,
        Option(help="moe for only the tables of the experts, or gemm for only those of the dense layers."),
    ] = None,
    check: Annotated[
        bool,
        Option(
            "--check",
            help="Tune nothing. Check the tables in --out, or else those that ship with the engine.",
        ),
    ] = False,
    install: Annotated[
        bool,
        Option(
            "--install",
            help="Copy the dense tables into the engine's package, the only place where it looks for them.",
        ),
    ] = False,
    experts: Annotated[int | None, Option(help="The number of routed experts, on all GPUs together.")] = None,
    top_k: Annotated[int | None, Option(help="The number of routed experts that each token goes to.")] = None,
    hidden_size: Annotated[int | None, Option(help="The model's hidden size.")] = None,
    intermediate_size: Annotated[
        int | None, Option(help="The intermediate size of one expert, before --tp splits it.")
    ] = None,
    gated: Annotated[
        bool | None, Option(help="Whether the experts have a gated activation, such as SwiGLU.")
    ] = None,
    fuse_shared_expert: Annotated[
        bool | None,
        Option(
            help="Whether the shared expert runs as one more routed expert. [default: as the engine does]"
        ),
    ] = None,
    dtype: Annotated[str | None, Option(help="The dtype of the activations: bfloat16 or float16.")] = None,
    quant: Annotated[
        str | None,
        Option(help="The quantisation: none, fp8[_w8a8], int8[_w8a8], int8_w8a16 or int4[_w4a16]."),
    ] = None,
    block_shape: Annotated[
        str | None,
        Option(help="The block of weights that share a scale, as in 128,128. For groups, write 0,128."),
    ] = None,
    per_channel: Annotated[bool | None, Option(help="Whether each output channel has its own scale.")] = None,
    zero_points: Annotated[
        bool | None, Option(help="Whether each group of weights has its own zero point, as in AWQ.")
    ] = None,
    gemm: Annotated[
        list[str] | None,
        Option(
            metavar="N,K",
            help="The sizes of a dense layer on one GPU, instead of the model's. May be repeated.",
        ),
    ] = None,
    device: Annotated[
        str | None,
        Option(help='The GPU, as cuda:N. With --dry-run or --queue, a model such as "NVIDIA H200".'),
    ] = None,
    gpus: arguments.Gpus = None,
    queue: Annotated[
        bool, Option("--queue", help="Send the jobs to the database's workers, and wait for them.")
    ] = False,
    trials: arguments.Trials = None,
    seconds: Annotated[
        float | None,
        Option(help="A time limit for the search, in seconds. Every row is still checked in full."),
    ] = None,
    timeout: arguments.Timeout = None,
    seed: arguments.Seed = None,
    retune: arguments.Retune = None,
    db: arguments.Db = None,
    dry_run: arguments.DryRun = False,
    as_json: arguments.Json = False,
) -> None:
    """Tune a model's kernels for vLLM or SGLang, and write tables.

    A table is the JSON file in which the engine looks up a config for each batch size. The layers' sizes come
    from MODEL. Options such as --experts override them, or describe a model that has no config.json.

    Example: `veritune tables Qwen/Qwen3-30B-A3B --engine vllm --tp 2`
    """
    from veritune.tuner.engines.tables import tables as make_tables

    arguments.refuse_url(model, "a model")
    flags = arguments.given_flags(
        {"trials": trials, "seconds": seconds, "timeout": timeout, "seed": seed, "retune": retune}
    )
    if check and model and not out and Path(model).is_dir() and not Path(model, "config.json").exists():
        out, model = Path(model), None
    if not (check or dry_run):
        flags["db"] = arguments.readable_database(db)
    try:
        with stdout_to_stderr(), progress_line() as progress:
            found = make_tables(
                model, engine=engine, out=out, tp=tp, ep=ep,
                batch_sizes=_numbers(batch_sizes, "--batch-sizes"), max_batch_size=max_batch_size,
                only=only, check=check, dry_run=dry_run, install=install, queue=queue, device=device,
                experts=experts, top_k=top_k, hidden_size=hidden_size, intermediate_size=intermediate_size,
                gated=gated, fuse_shared_expert=fuse_shared_expert, dtype=dtype, quant=quant,
                block_shape=_numbers(block_shape, "--block-shape"), per_channel=per_channel,
                zero_points=zero_points, gemms=[_numbers(each, "--gemm") for each in gemm or ()],
                tune=None if gpus is None else _on_gpus(gpus, db), progress=progress, **flags,
            )  # fmt: skip
    except KeyboardInterrupt:
        say(
            "Interrupted." if check else "Interrupted. Run the same command to resume from the stored trials."
        )
        raise Exit(INTERRUPTED) from None
    if as_json:
        print_json([table.to_json() for table in found])
    elif dry_run:
        print_table(["kind", "sizes", "file"], [[t.kind, words(t.sizes), t.file] for t in found])
    else:
        _print_tables(found, is_check=check)
    for usage in dict.fromkeys(table.usage for table in found if table.usage):
        (say if as_json else print_text)(usage)
    raise Exit(int(not all(table.passed for table in found)))


def _numbers(text: str | None, flag: str) -> list[int] | None:
    if text is not None and not re.fullmatch(r"\[?\s*\d{1,9}([,x\s]+\d{1,9})*\s*]?", text):
        raise InputError(f"{flag} takes whole numbers with commas between them, not {shown(text)}.")
    return None if text is None else [int(number) for number in re.findall(r"\d+", text)]


def _on_gpus(gpus: str, db: str | None) -> "Callable[..., list[Result]]":
    """A function like `vt.tune` that does what `veritune tune --gpus` does."""
    from veritune.tuner.declare.buckets import override_text
    from veritune.tuner.jobs.job_file import JobSpec, KernelSpec, Sweep

    def tune(kernel: "Kernel", workloads: Sequence[dict[str, Any]], **given: Any) -> "list[Result]":
        options = {name: given[name] for name in ("trials", "timeout", "seed", "retune")}
        options["buckets"] = override_text(given["buckets"])
        shapes = [Sweep(None, {name: [size] for name, size in sizes.items()}) for sizes in workloads]
        part = KernelSpec(str(kernel.declaration.address), shapes, Sweep(None, {}), [given["dtype"]], options)
        return tune_on_gpus(
            gpus, JobSpec([part], db, given["device"], given["seconds"]), None, given["progress"]
        )

    return tune


def _print_tables(found: Sequence["EngineTable"], *, is_check: bool) -> None:
    for table in found:
        print_text(f"{table.path or table.file}  ({words(table.sizes)}, {table.dtype})")
        times = [] if is_check or table.is_down else ["before", "after", "vs before"]
        rows = []
        for row in table.rows:
            cells = [
                microseconds(row.before_us),
                microseconds(row.after_us),
                gain(row.before_us, row.after_us),
            ]
            config = words(row.config or {}).replace("_SIZE_", "_")
            rows.append(
                [str(row.tokens), "{}-{}".format(*row.covers), row.status, *cells[: len(times)], config]
            )
        if rows:
            print_table(["tokens", "checked for", "status", *times, "config"], rows)
        for row in (row for row in table.rows if row.reason and not table.is_down):
            print_text(f"At M={row.tokens}: {row.reason}")
        for note in table.notes:
            print_text(note)
        gains = [row.before_us / row.after_us for row in table.rows if row.before_us and row.after_us]
        if times and gains:
            print_text(f"{geometric_mean(gains):.2f}x as fast as before, as a geometric mean.")
        if not table.passed:
            bad = counted(sum(row.status != "ok" for row in table.rows), "row")
            print_text(f"{bad} did not pass{'' if is_check else ', so the table was not written'}.")
        print_text("")
