"""topk's algorithms. Each writes the best of every row, in order; there are rows, and k is at least 1."""

from collections.abc import Callable

import veritune as vt
from veritune.kernels.arguments import Config
from veritune.kernels.selection.rows import Results, Rows
from veritune.kernels.selection.sampling import narrow
from veritune.kernels.selection.segments import MAX_SEGMENT, select_by_segments, sort_rows


def _by_groups(source: Rows, results: Results, largest: bool, config: Config) -> None:
    k, groups, members = results.width, config["GROUPS"], config["MEMBERS"]
    if k > groups or groups * members > MAX_SEGMENT:
        raise vt.NotApplicable(
            f"For k={k}, GROUPS must be at least that, and GROUPS * MEMBERS at most {MAX_SEGMENT}."
        )
    blocks = {"block_rows": config["BLOCK_ROWS"], "warps": config["num_warps"]}
    select_by_segments(source, results, largest, groups=groups, members=members, **blocks)


def _by_sample(source: Rows, results: Results, largest: bool, config: Config) -> None:
    candidates = narrow(source, results.width, largest, config["SAMPLES"], config["BLOCK"])
    _by_sorting(candidates, results, largest, config)


def _by_sorting(source: Rows, results: Results, largest: bool, config: Config) -> None:
    sort_rows(source, results, largest, config["RUN"], config["num_warps"])


ALGORITHMS: dict[str, Callable[[Rows, Results, bool, Config], None]] = {
    "groups": _by_groups,
    "sample": _by_sample,
    "sort": _by_sorting,
}
