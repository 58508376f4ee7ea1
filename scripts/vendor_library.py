"""The built-in kernels' `library` algorithm: how to search without it, and where it may be bundled."""

import math
from collections.abc import Mapping
from typing import Any

import veritune as vt
from veritune.storage import resolve
from veritune.storage.bucket import Bucket
from veritune.storage.records import Entry, Scope

# To replace a bundled winner, the library must be this much faster, since its speed varies with torch.
LEAST_GAIN = 1.025


def is_library(config: Mapping[str, Any]) -> bool:
    return config.get("algorithm") == "library"


def space_without_library(kernel: vt.Kernel, call: vt.Call) -> dict[str, Any]:
    """A `space` for `vt.tune`, with the other algorithms that this call allows."""
    query = kernel.query(call)
    algorithms = kernel.declaration.space_for(query.shape, query.device).axes["algorithm"]
    return {"algorithm": [name for name in algorithms if name != "library"]}


def bars_library(scope: Scope, bucket: Bucket) -> bool:
    """Whether the bucket has 16-bit products so small that matmul would give cuBLAS the unaligned ones."""
    from veritune.kernels.matmul_impl.library import _LARGE_SIDE, _LARGE_WORK

    if scope.kernel != "matmul" or scope.dtype == "float32":
        return False
    batch, *sides = (bucket[name][0] for name in ("batch", "M", "N", "K"))
    return min(sides) < _LARGE_SIDE or batch * math.prod(sides) < _LARGE_WORK


def only_ties_with(entry: Entry, earlier: Entry) -> bool:
    """Whether the library's entry would replace another algorithm's without being clearly faster."""
    subjects = [(resolve.winner_key(each), each.shape, each.judge) for each in (entry, earlier)]
    if subjects[0] != subjects[1] or not is_library(entry.config) or is_library(earlier.config):
        return False
    return LEAST_GAIN * (entry.time_us or math.inf) >= (earlier.time_us or math.inf)
