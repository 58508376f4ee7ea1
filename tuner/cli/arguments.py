"""The options that several commands share, and how they are read. Nothing here imports torch."""

import itertools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.values import LITERALS, Value, dtype_name, power

if TYPE_CHECKING:
    from veritune.tuner.jobs.job_file import JobSpec

ADDRESS_HELP = "A built-in kernel's name, or your own as package.module:name or file.py:name."
Sizes = Annotated[
    list[str] | None,
    Argument(metavar="SIZES", help="The sizes, as in rows=64 cols=1024. Commas give several shapes: k=8,16."),
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")]
DEVICE_FILTER_HELP = 'Only this device: a model such as "NVIDIA H200", or cuda, or cpu.'
DeviceFilter = Annotated[str | None, Option(help=DEVICE_FILTER_HELP)]
Db = Annotated[
    str | None,
    Option(
        help="The database: a SQLite or JSON file, or a Redis or http URL. [default: VERITUNE_DB, or "
        "else a file in your data folder]"
    ),
]
QueueDb = Annotated[str | None, Option(help="The URL of the queue's database. [default: VERITUNE_DB]")]
Force = Annotated[bool, Option("--force", help="Overwrite the output file, even if it is of another kind.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]


# The options of a job, for `tune`, `check` and `submit`.
Address = Annotated[
    str | None, Argument(metavar="KERNEL", help=f"{ADDRESS_HELP} With --job, run only this kernel.")
]
Shapes = Annotated[
    list[str] | None,
    Option(
        metavar="FILE",
        help="Read shapes from a CSV, JSON or JSON Lines file. SIZES fill in what its rows leave out.",
    ),
]
Job = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Read kernels, shapes and settings from a TOML file. Options override its settings.",
    ),
]
Dtype = Annotated[
    str | None, Option(help="The dtype, such as bfloat16 or bf16. Commas give several. [default: float32]")
]
Gpus = Annotated[str | None, Option(help="Use several GPUs at once: all, or their numbers, as in 0,2.")]
Trials = Annotated[
    int | None,
    Option(help="How many configs to try for each shape. [default: until more are unlikely to help]"),
]
Seconds = Annotated[float | None, Option(help="A time limit for the whole job, in seconds.")]
Timeout = Annotated[
    float | None, Option(help="The seconds that one compile or one run may take. [default: 60]")
]
Seed = Annotated[int | None, Option(help="The random seed of the search and of the inputs. [default: 0]")]
Cache = Annotated[
    str | None,
    Option(help="cold flushes the GPU's L2 cache before each timed run, and warm does not. [default: cold]"),
]
Retune = Annotated[bool | None, Option(help="Ignore the stored trials, and measure again.")]
Exhaustive = Annotated[bool | None, Option(help="Try every config.")]
Space = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=VALUES",
        help="Try only these values of a parameter, as in num_warps=4,8. May be repeated.",
    ),
]
Misses = Annotated[
    bool,
    Option(
        "--misses",
        help="Take the shapes from the calls that found no entry: those of KERNEL, "
        "or else those of the built-in kernels.",
    ),
]
DryRun = Annotated[bool, Option("--dry-run", help="List what would be done, and run nothing.")]


def read_request(
    address: str | None,
    sizes: Sequence[str] | None,
    shapes: Sequence[str] | None,
    job: str | None,
    db: str | None = None,
    **flags: Any,
) -> "JobSpec":
    """Turns a command line into a job's request, without importing its kernels."""
    from veritune.storage.formats.shapes import ShapesFile
    from veritune.tuner.jobs.job_file import JobSpec, KernelSpec, Sweep, read_job

    flags = given_flags(flags) | ({} if db is None else {"db": db})
    if dtypes := flags.pop("dtype", None):
        flags["dtype"] = [dtype_name(dtype) for dtype in dtypes.split(",")]
    for path in (job, *(shapes or ())):
        refuse_url(path, "a file")
    if job is not None:
        if sizes or shapes or "=" in (address or ""):
            raise InputError("A job file names its own shapes, so --job takes neither SIZES nor --shapes.")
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
    from veritune.tuner.jobs.narrowing import parse_narrowing
    from veritune.tuner.jobs.options import Options

    given = {name: value for name, value in flags.items() if value is not None}
    if words := given.pop("space", None):
        given["space"] = parse_narrowing(_parse_space(words))
    Options(**given)
    return given


def readable_database(location: str | None) -> Database:
    """Opens a database and reads from it, so that a bad --db fails before torch takes seconds to import."""
    database = Database(location)
    database.store.read([])
    return database


def stored_name(word: str, records_of: Callable[[str], Sequence[object]]) -> str:
    """Turns `file.py:name` or `module:name` into `name`, unless the whole word is a stored kernel's name."""
    refuse_url(word, "a kernel")
    return word.rpartition(":")[2] if ":" in word and not records_of(word) else word


def refuse_url(word: str | None, what: str) -> None:
    """Refuses a database's URL in the place of `what`, without repeating it: it may hold a password."""
    if word and "://" in word:
        raise InputError(f"A URL is not {what}. Give a database with --db.")


def parse_sweep(words: Sequence[str] | None, noun: str = "size") -> dict[str, list[Value]]:
    """Returns the values of each size: `M=64 k=8,16` gives `{"M": [64], "k": [8, 16]}`."""
    sweep: dict[str, list[Value]] = {}
    for word in words or ():
        name, is_pair, text = (part.strip() for part in word.partition("="))
        values = [value.strip() for value in text.split(",")]
        refuse_url(word, f"a {noun}")
        if not (name and is_pair and all(values)):
            raise InputError(f'"{word}" is not a {noun}. Write name=value, or name=8,16 to sweep.')
        if name in sweep:
            raise InputError(f'The {noun} "{name}" is given twice. Write {name}=8,16 to sweep.')
        sweep[name] = [_parse_value(value) for value in dict.fromkeys(values)]
    return sweep


def parse_shapes(words: Sequence[str] | None) -> list[dict[str, Value]]:
    """Returns a shape for every combination of the values given."""
    sweep = parse_sweep(words)
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def parse_shape(words: Sequence[str] | None, command: str) -> dict[str, Value]:
    """Returns the one shape of a command that does not sweep."""
    shape, *others = parse_shapes(words)
    if others:
        raise InputError(f"{command} takes one value for each size.")
    return shape


def parse_config(text: str) -> dict[str, Any]:
    """Reads a config from JSON, or from name=value words."""
    if not text.lstrip().startswith("{"):
        return parse_shapes(text.replace(",", " ").split())[0]
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--config is not valid JSON: {error}.") from None


def _parse_space(options: Sequence[str]) -> dict[str, list[Value]]:
    """One --space may hold several words, as in "BLOCK=64 num_warps=4,8"."""
    return parse_sweep([word for text in options for word in re.split(r"\s+(?=\w+=)", text)], "parameter")


def _parse_value(text: str) -> Value:
    if len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1]
    if text.lower() in LITERALS:
        return LITERALS[text.lower()]
    if (raised := power(text)) is not None:
        return raised
    for number in (int, float):
        try:
            value = number(text)
        except ValueError:
            continue
        return value if math.isfinite(value) else text
    return text
