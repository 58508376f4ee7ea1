"""From a config of topk to its launches."""

from collections.abc import Mapping
from typing import Any

import veritune as vt
from veritune.kernels.selection.rows import Results, Rows
from veritune.kernels.selection.sampling import narrow
from veritune.kernels.selection.segments import MAX_SEGMENT, select_by_segments, sort_rows

ALGORITHMS = ("groups", "sample", "sort")


def select(source: Rows, results: Results, largest: bool, config: Mapping[str, Any]) -> None:
    """Writes the best of each row, in order. There is at least one row, and k is at least 1."""
    k, warps = results.width, config["num_warps"]
    if config["algorithm"] == "groups":
        groups, members = config["GROUPS"], config["MEMBERS"]
        if k > groups or groups * members > MAX_SEGMENT:
            raise vt.NotApplicable(
                f"For k={k}, GROUPS must be at least that, and GROUPS * MEMBERS at most {MAX_SEGMENT}."
            )
        select_by_segments(
            source,
            results,
            largest,
            groups=groups,
            members=members,
            block_rows=config["BLOCK_ROWS"],
            warps=warps,
        )
        return
    if config["algorithm"] == "sample":
        source = narrow(source, k, largest, config["SAMPLES"], config["BLOCK"])
    sort_rows(source, results, largest, config["RUN"], warps)
