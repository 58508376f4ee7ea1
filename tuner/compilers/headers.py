"""Finds the author's own C++ files, which neither a kernel's Python nor a compiler's cache key holds."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from veritune.storage.values import digest

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
_INCLUDED_FOLDER = re.compile(r'^([ \t]*#[ \t]*include[ \t]*["<])/[^">\n]*/', re.MULTILINE)
_END_OF_INCLUDE = re.compile(r'/([^">\n]+)[">]')  # What follows the folder in f'#include "{HERE}/tile.cuh"'.
_SOURCE_FILE = re.compile(r"[^\n]*\.(c|cc|cpp|cxx|cu|h|hh|hpp|cuh|inc|inl|ptx|cubin|fatbin)")
_HEADER_NAME = re.compile(r"""[^\s="'<\\]+\.(?:h|hh|hpp|cuh|inc|inl)\b""")
_FLAG = r"(?:-I|-isystem|-include|--include-path|--pre-include)[ =]?"
_FLAGS = re.compile(rf"(?:^| ){_FLAG}(.+?)(?= -|$)")
_ABSOLUTE_FLAG = re.compile(rf"(?:^|(?<= ))({_FLAG})/[^\n]*?(?= -|$)")
# A folder with one of these belongs to the system, to CUDA or to torch, whose versions stand for it.
_LANDMARKS = ("stdio.h", "cuda_runtime.h", "torch/extension.h")
_MOST_STEPS = 3  # As in HERE / "csrc" / "include" / "tiles.cuh".
_MOST_LEVELS_UP = 2  # From src/package to the checkout.


def paths_in(flags: Iterable[str]) -> list[Path]:
    """The folders and files that a compiler's flags name, as "-I include" does."""
    return [Path(path.strip("'\" ")).absolute() for path in _FLAGS.findall(" ".join(flags))]


def without_paths(text: str) -> str:
    """Flags or source as a fingerprint has them, without absolute paths: a checkout may be anywhere."""
    return (_ABSOLUTE_FLAG if text.startswith("-") else _INCLUDED_FOLDER).sub(r"\1", text)


def included(sources: Iterable[str], paths: Iterable[Path]) -> dict[Path, bytes]:
    """The files among `paths`, and all that they and `sources` include from the folders among `paths`."""
    paths = list(paths)
    folders = [each for each in paths if not any(os.path.exists(each / name) for name in _LANDMARKS)]
    found: dict[Path, bytes] = {}

    def candidates(text: str, *beside: Path) -> list[Path]:
        return [folder / name for name in _INCLUDE.findall(text) for folder in (*beside, *folders, Path("/"))]

    queue = paths + [path for text in sources for path in candidates(text)]
    for path in queue:  # The list grows as it is walked.
        if os.path.isfile(path) and (file := path.resolve()) not in found:
            found[file] = file.read_bytes()
            queue += candidates(found[file].decode(errors="replace"), file.parent)
    return found


def read_by(sources: Iterable[str], flags: Sequence[str], paths: Iterable[Path] = ()) -> dict[Path, bytes]:
    """The files that a compile reads. Flags name headers too, as -include a.h and -DTILE="a.h" do."""
    named = (f"#include <{name}>" for name in _HEADER_NAME.findall(" ".join(flags)))
    return included([*sources, *named], [*paths, *paths_in(flags)])


def named_by(strings: Collection[str], folders: Iterable[Path]) -> dict[Path, bytes]:
    """The files that code with these strings is likely to compile. `folders` hold that code.

    The code is not run, so paths are put together from the strings, starting in `folders` and their parents.
    """
    names = [each for each in strings if "\n" not in each and "\0" not in each and len(each) < 4096]
    flagged = [path for each in names if each.startswith("-") for path in paths_in([each])]
    steps = {re.sub(rf"^{_FLAG}", "", each).strip("/") for each in names} - {""}
    steps |= {found[1] for found in map(_END_OF_INCLUDE.match, strings) if found}
    reached = {*flagged, *(Path(each) for each in names if os.path.isabs(each) and each != "/")}
    reached |= {each for folder in folders for each in (folder, *folder.parents[:_MOST_LEVELS_UP])}
    new = reached
    for _ in range(_MOST_STEPS):
        joined = (path / step for path in new if os.path.isdir(path) for step in steps)
        new = {path.resolve() for path in joined if os.path.exists(path)} - reached
        reached = reached | new
    return included(strings, (p for p in reached if os.path.isdir(p) or _SOURCE_FILE.fullmatch(p.name)))


def digest_of(files: dict[Path, bytes]) -> str:
    """It is the same wherever the files are."""
    return digest(ascii(sorted((file.name, digest(data)) for file, data in files.items())).encode())


def cache_flags(files: dict[Path, bytes]) -> list[str]:
    """A flag that changes with the files. Without it, a compiler's cache would outlive an edit of them."""
    for file in files:
        sys.audit("veritune.header", file)  # A job makes a note of any that the fingerprint has missed.
    return [f"-DVERITUNE_HEADERS=h{digest_of(files)}"] if files else []
