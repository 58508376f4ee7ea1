"""From the arguments that `tune` and `check` share to a job. Nothing here runs a kernel or needs a GPU."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veritune.storage.errors import InputError
from veritune.storage.values import dtype_name
from veritune.tuner.cli.arguments import parse_sizes, refuse_url

if TYPE_CHECKING:
    from veritune.tuner.jobs.plan import Task
    from veritune.tuner.jobs.request import Request

Address = Annotated[
    str | None,
    typer.Argument(
        metavar="KERNEL",
        help="A built-in name, package.module:name or file.py:name. With --job, the one kernel to run.",
        show_default=False,
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE", help="Shapes in CSV, JSON or JSON Lines. SIZES fill in what rows leave out."
    ),
]
Job = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Kernels, shapes and settings in TOML. Options replace its settings."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the workloads, and run nothing.")]


def read_request(
    address: str | None,
    sizes: Sequence[str] | None,
    shapes: Sequence[str] | None,
    job: str | None,
    **flags: Any,
) -> "Request":
    """Reads every file, and imports no torch. A flag that is None was not given."""
    from veritune.storage.formats.shapes import ShapesFile
    from veritune.tuner.jobs.options import Options
    from veritune.tuner.jobs.request import Part, Request, Sweep

    flags = {name: value for name, value in flags.items() if value is not None}
    Options(**{name: value for name, value in flags.items() if name != "db"})
    if dtypes := flags.pop("dtype", None):
        flags["dtype"] = [dtype_name(dtype) for dtype in dtypes.split(",")]
    for path in (job, *(shapes or ())):
        refuse_url(path, "a file")
    if job is not None:
        if sizes or shapes or "=" in (address or ""):
            raise InputError("A job file names its own shapes, so --job takes neither SIZES nor --shapes.")
        from veritune.tuner.jobs.job_file import read_job

        return read_job(job, flags, address)
    if address is None or ("=" in address and ":" not in address):
        raise InputError("Name a KERNEL, as in `reduce outer=1 n=4096 inner=64`, or give --job FILE.")
    if address.endswith(".toml"):
        raise InputError(f"{address} is not a kernel. For a job file, write --job {address}.")
    whole = {name: flags.pop(name) for name in ("db", "device", "seconds") if name in flags}
    files = [ShapesFile(path) for path in shapes or ()]
    return Request([Part(address, files, Sweep(None, _swept(sizes)), flags.pop("dtype", ()), flags)], **whole)


def _swept(words: Sequence[str] | None) -> dict[str, list[Any]]:
    """Each size's values. Their combinations wait until `plan` has counted them."""
    swept: dict[str, list[Any]] = {}
    for word in words or ():
        shapes = parse_sizes([word])
        [name] = shapes[0]
        if name in swept:
            raise InputError(f'The size "{name}" is given twice. Write {name}=8,16 to sweep.')
        swept[name] = [shape[name] for shape in shapes]
    return swept


def planned(request: "Request", job: str | None) -> list["Task"]:
    """Imports the kernels. A job file's `package.module:name` may lie beside it."""
    from veritune.tuner.cli.loading import load_kernel
    from veritune.tuner.jobs.plan import plan

    if job is not None:
        sys.path.append(str(Path(job).parent.resolve()))
    return plan(request, load_kernel)


Dtype = Annotated[str | None, typer.Option(help="Such as bfloat16 or bf16; commas sweep. [default: float32]")]


Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")]


Timeout = Annotated[float | None, typer.Option(help="Seconds for one compile or one run. [default: 60]")]


Seed = Annotated[int | None, typer.Option(help="For the search and the inputs. [default: 0]")]


Trials = Annotated[int | None, typer.Option(help="Configs per shape. [default: while more pay]")]


Cache = Annotated[
    str | None, typer.Option(help="Time with the GPU's L2 cache cold, or warm. [default: cold]")
]


Retune = Annotated[bool | None, typer.Option(help="Measure afresh, in place of going on from stored trials.")]


Exhaustive = Annotated[bool | None, typer.Option(help="Try every config.")]


Gpus = Annotated[str | None, typer.Option(help="Use several GPUs at once: all, or their numbers, as in 0,2.")]
