"""Taking over every `triton.autotune` kernel of a process, for `veritune run`. Imports nothing slow."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from veritune.tuner.autotune import journal, triton_takeover


def install(module: ModuleType) -> None:
    """`module` is Triton's autotuner, which has just been imported."""
    triton_takeover.take_over(module, _adapt, _tunes_by_itself)


def _adapt(tuner: Any, own_run: Callable[..., Any]) -> Any:
    try:
        from veritune.tuner.autotune.adapter import Adapter
        from veritune.tuner.autotune.declaring import Extras
        from veritune.tuner.autotune.triton_autotuner import obstacle
    except ImportError as error:
        why: str | None = f"veritune cannot be loaded beside this Triton ({error})"
    else:
        if (why := obstacle(tuner.fn)) is None:
            return Adapter(tuner, Extras(), own_run)
    journal.note(tuner.base_fn.__name__, "left", str(why))
    return None


def _tunes_by_itself(tuner: Any) -> None:
    journal.note(tuner.base_fn.__name__, "left", f"its class, {type(tuner).__name__}, has a run of its own")
