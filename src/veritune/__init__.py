"""Tune a GPU kernel once, check the winner, and use it on every machine of that kind."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Names load on first use: `veritune get` must not wait for torch, nor a serving process for Optuna.
_HOMES = {
    "storage.database": ["Database"],
    "storage.errors": ["DatabaseError", "InputError", "VerituneError"],
    "storage.records": ["Entry"],
    "tuner.autotune.adapter": ["autotune"],
    "tuner.autotune.tuning": ["tuning"],
    "tuner.checking.topk": ["compare_topk"],
    "tuner.declare.call": ["Call"],
    "tuner.declare.errors": ["DeclarationError", "NotApplicable"],
    "tuner.declare.space": ["pow2"],
    "tuner.engines.results": ["EngineTable"],
    "tuner.engines.tables": ["tables"],
    "tuner.jobs.api": ["check", "tune", "verify"],
    "tuner.jobs.results": ["Progress", "Result"],
    "tuner.jobs.warmup": ["warmup"],
    "tuner.lookup.choice": ["Lookup"],
    "tuner.lookup.dispatch": ["MissError", "MissWarning"],
    "tuner.lookup.gradients": ["GradientWarning"],
    "tuner.lookup.kernel": ["Kernel", "tunable"],
    "tuner.lookup.serving": ["refresh", "use"],
    "tuner.search.evaluator": ["Trial"],
    "tuner.service.submission": ["Submission", "submit"],
    "tuner.processes.forkserver": ["prestart"],
}
__all__ = [
    "Call", "Database", "DatabaseError", "DeclarationError", "EngineTable", "Entry", "GradientWarning",
    "InputError", "Kernel", "Lookup", "MissError", "MissWarning", "NotApplicable", "Progress", "Result",
    "Submission", "Trial", "VerituneError", "autotune", "check", "compare_topk", "pow2", "prestart",
    "refresh", "submit", "tables", "tunable", "tune", "tuning", "use", "verify", "warmup",
]  # fmt: skip

if TYPE_CHECKING:
    from veritune.storage.database import Database
    from veritune.storage.errors import DatabaseError, InputError, VerituneError
    from veritune.storage.records import Entry
    from veritune.tuner.autotune.adapter import autotune
    from veritune.tuner.autotune.tuning import tuning
    from veritune.tuner.checking.topk import compare_topk
    from veritune.tuner.declare.call import Call
    from veritune.tuner.declare.errors import DeclarationError, NotApplicable
    from veritune.tuner.declare.space import pow2
    from veritune.tuner.engines.results import EngineTable
    from veritune.tuner.engines.tables import tables
    from veritune.tuner.jobs.api import check, tune, verify
    from veritune.tuner.jobs.results import Progress, Result
    from veritune.tuner.jobs.warmup import warmup
    from veritune.tuner.lookup.choice import Lookup
    from veritune.tuner.lookup.dispatch import MissError, MissWarning
    from veritune.tuner.lookup.gradients import GradientWarning
    from veritune.tuner.lookup.kernel import Kernel, tunable
    from veritune.tuner.lookup.serving import refresh, use
    from veritune.tuner.processes.forkserver import prestart
    from veritune.tuner.search.evaluator import Trial
    from veritune.tuner.service.submission import Submission, submit
else:

    def __getattr__(name: str) -> Any:
        if name == "kernels":
            return importlib.import_module("veritune.kernels")
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"veritune.{home}"), name))
        raise AttributeError(f"module 'veritune' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "kernels"]
