"""The options that `tune`, `check` and `submit` share, and the job that they describe.

Nothing here runs a kernel or needs a GPU.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veritune.storage.errors import InputError
from veritune.storage.values import dtype_name
from veritune.tuner.cli.arguments import ADDRESS_HELP, parse_sweep, refuse_url
from veritune.tuner.cli.loading import load_kernel

if TYPE_CHECKING:
    from veritune.tuner.jobs.job_file import JobSpec
    from veritune.tuner.jobs.plan import Task

Address = Annotated[
    str | None,
    typer.Argument(
        metavar="KERNEL", help=f"{ADDRESS_HELP} With --job, the one kernel to run.", show_default=False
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
Dtype = Annotated[str | None, typer.Option(help="Such as bfloat16 or bf16; commas sweep. [default: float32]")]
Gpus = Annotated[str | None, typer.Option(help="Use several GPUs at once: all, or their numbers, as in 0,2.")]
Trials = Annotated[int | None, typer.Option(help="Configs per shape. [default: while more pay]")]
Timeout = Annotated[float | None, typer.Option(help="Seconds for one compile or one run. [default: 60]")]
Seed = Annotated[int | None, typer.Option(help="For the search and the inputs. [default: 0]")]
Cache = Annotated[
    str | None, typer.Option(help="Time with the GPU's L2 cache cold, or warm. [default: cold]")
]
Retune = Annotated[bool | None, typer.Option(help="Measure afresh, in place of going on from stored trials.")]
Exhaustive = Annotated[bool | None, typer.Option(help="Try every config.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the workloads, and run nothing.")]


def read_request(
    address: str | None,
    sizes: Sequence[str] | None,
    shapes: Sequence[str] | None,
    job: str | None,
    db: str | None = None,
    **flags: Any,
) -> "JobSpec":
    """Turns a command line into a job's request. Imports no torch, so that a mistake is reported at once."""
    from veritune.storage.formats.shapes import ShapesFile
    from veritune.tuner.jobs.job_file import JobSpec, KernelSpec, Sweep

    flags = given_flags(flags) | ({} if db is None else {"db": db})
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
    of_job = {name: flags.pop(name) for name in ("db", "device", "seconds") if name in flags}
    files = [ShapesFile(path) for path in shapes or ()]
    part = KernelSpec(address, files, Sweep(None, parse_sweep(sizes)), flags.pop("dtype", ()), flags)
    return JobSpec([part], **of_job)


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that the user gave, which are those that are not None, after checking them."""
    from veritune.tuner.jobs.options import Options

    given = {name: value for name, value in flags.items() if value is not None}
    Options(**given)
    return given


def planned(request: "JobSpec", job: str | None) -> list["Task"]:
    """Imports a request's kernels and lists their workloads. A job file may name modules in its folder."""
    from veritune.tuner.jobs.plan import plan

    if job is not None:
        sys.path.append(str(Path(job).parent.resolve()))
    return plan(request, load_kernel)
