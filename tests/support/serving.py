"""Kernels whose result tells which config ran, and winners that are stored without a job."""

from facts import entry
from toys import matrix, rows_and_cols

import veritune as vt
from veritune.storage.records import Scope

DECLARED = {"space": {"BLOCK": [1, 2, 3, 4]}, "shape": rows_and_cols, "inputs": matrix, "buckets": "pow2"}


def scaling(**declared):
    def scaled(x, *, config):
        return x * config["BLOCK"]

    return vt.tunable(**DECLARED | declared)(scaled)


def winner(kernel, config, /, *args, bucket=None, kwargs=None, **scope):
    """An entry for a call's bucket. `scope` has the fields that are to differ from the call's."""
    question = kernel.query(vt.Call(*args, **kwargs or {}))
    return entry(
        None,
        scope=Scope(**question.scope.model_dump() | scope),
        config=config if isinstance(config, dict) else {"BLOCK": config},
        shape=dict(question.shape),
        bucket=kernel.declaration.buckets.of(question.shape) | (bucket or {}),
    )


def ran(function, x):
    return int(function(x).flatten()[0])
