"""The options that the commands on whole databases share."""

import re
from typing import Annotated, TypedDict

import typer

from veritune.storage.errors import InputError

# Lists, because of an option that is given twice the last would silently win.
Kernel = Annotated[list[str] | None, typer.Option(help="Only this kernel's records.")]
Device = Annotated[
    list[str] | None, typer.Option(help='Only a model\'s, such as "NVIDIA H200"; or cuda, or cpu.')
]
Side = Annotated[str, typer.Argument(help="A SQLite file, a Redis or http URL or an exported JSON file.")]


class _Filters(TypedDict):
    kernel: str | None
    device: str | None


def chosen(kernels: list[str] | None, devices: list[str] | None) -> _Filters:
    for option, given in (("--kernel", kernels), ("--device", devices)):
        if len(set(given or ())) > 1:
            raise InputError(f"{option} is given more than once. Run the command once for each.")
    kernel = (
        re.sub(r"^(?:[^:]*\.py|\w+(?:\.\w+)+):(?!:)", "", kernels[0]) if kernels else None
    )  # As `tune` names a kernel.
    return {"kernel": kernel, "device": devices[0] if devices else None}
