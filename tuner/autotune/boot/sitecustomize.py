"""Python runs this as it starts under `veritune run`, which puts this folder first on PYTHONPATH.

The program may start any Python, even one without veritune. So this uses the standard library alone, and
loads veritune only when torch or Triton is imported.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
# For each module, the function of veritune that is given it as soon as it has been imported.
_HOOKS = {"triton.runtime.autotuner": "takeover.install"}
_PROFILING_HOOKS = {
    "torch": "profiler.watch_gpu",
    "triton.knobs": "profiler.watch_loads",
    "triton.runtime.interpreter": "profiler.watch_interpreter",
}


class _Finder:
    """Calls a module's hook when it has been imported. For Triton, that is before any kernel is decorated."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name == "torch":
            _prestart()
        if name not in _HOOKS:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _Finder))
        specs = (each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:
                    _call_hook(module)

            spec.loader.exec_module = execute_and_hook
        return spec


def _prestart() -> None:
    """If the process is to tune or check, its fork server imports torch while it does."""
    try:
        from veritune.tuner.autotune import event_log
        from veritune.tuner.processes.forkserver import prestart
    except ImportError:
        return  # `_call_hook` says so, if the program uses Triton.
    if event_log.mode() in ("tune", "check"):
        prestart()


def _call_hook(module: "Any") -> None:
    home, function = _HOOKS[module.__name__].split(".")
    try:
        hook = getattr(importlib.import_module(f"veritune.tuner.autotune.{home}"), function)
    except ImportError as error:
        loss = "keeps Triton's own tuner" if home == "takeover" else "is not profiled"
        print(f"veritune: {sys.executable} {loss}: {error}. Install veritune there.", file=sys.stderr)
    else:
        hook(module)


def _run_next_sitecustomize() -> None:
    """Runs the user's own `sitecustomize`, if there is one."""
    # Take this folder off the path, or this file would be found again. Children still have it in PYTHONPATH.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if _instructions := os.environ.get("VERITUNE_RUN"):
        if json.loads(_instructions).get("mode") == "profile":
            _HOOKS.update(_PROFILING_HOOKS)
        sys.meta_path.insert(0, _Finder())
    _run_next_sitecustomize()
