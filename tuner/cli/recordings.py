"""The files of `tune --record`: one for each workload, and none in place of a file of another kind."""

import glob
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from veritune.storage.errors import InputError
from veritune.tuner.cli.output import say

if TYPE_CHECKING:
    from veritune.tuner.jobs.plan import Task
    from veritune.tuner.jobs.results import Result


@dataclass(frozen=True)
class Recordings:
    """Writes trials for `replay` to `path`, or with several workloads to files that are named after it."""

    path: Path
    database: str
    force: bool

    def refuse_to_overwrite(self, plan: Callable[[], Sequence["Task"]]) -> None:
        """Raises before the job if one of its files could not be written. `plan` takes seconds."""
        path = self.path
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"--record cannot write {path}: name a file in a folder that exists.")
        self._refuse(path)
        beside = sorted(path.parent.glob(f"{glob.escape(path.stem)}_*{glob.escape(path.suffix)}"))
        asked = [workload.sizes for task in plan() for workload in task.workloads] if beside else []
        # A file is named for the shape, which only a child knows. It has the sizes asked for, and maybe more.
        wanted = [_words("x".join(map(str, sizes.values()))) for sizes in asked if len(asked) > 1]
        for file in beside:
            if any(sizes <= _words(file.name.removesuffix(path.suffix)) for sizes in wanted):
                self._refuse(file)

    def write(self, results: Sequence["Result"]) -> None:
        from veritune.storage.formats.recording import write_recording

        has_kernels = len({result.kernel for result in results}) > 1
        has_dtypes = len({result.dtype for result in results if result.dtype}) > 1
        for result in (result for result in results if result.trials):
            sizes = "x".join(map(str, result.shape.values()))
            parts = [self.path.stem, has_kernels and result.kernel, sizes, has_dtypes and result.dtype]
            name = "_".join(part for part in parts if part).replace("/", "-")
            file = self.path if len(results) == 1 else self.path.with_name(f"{name}{self.path.suffix}")
            self._refuse(file)
            write_recording(file, result.trials)
            say(f"Recorded {len(result.trials)} trials in {file}.")

    def _refuse(self, file: Path) -> None:
        from veritune.storage.formats import files, recording
        from veritune.storage.sharing.exporting import refuse_to_overwrite

        refuse_to_overwrite(file, self.database, "a recording", recording.starts_one, force=self.force)
        files.expect_replaceable(file)


def _words(name: str) -> set[str]:
    return set(re.split("[x_]", name))
