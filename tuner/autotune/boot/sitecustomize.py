"""Python runs this as it starts under `veritune run`, which puts this folder first on PYTHONPATH.

The program may start any Python, even one without veritune. So this uses the standard library alone, and
loads veritune only when Triton is imported.
"""

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _Finder:
    """Calls `_take_over` when Triton's autotuner has been imported, before any kernel is decorated."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "triton.runtime.autotuner":
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _Finder))
        specs = (each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_take_over(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:
                    _take_over(module)

            spec.loader.exec_module = execute_and_take_over
        return spec


def _take_over(module: "Any") -> None:
    try:
        from veritune.tuner.autotune import takeover
    except ImportError as error:
        message = f"veritune: {sys.executable} keeps Triton's own tuner: {error}. Install veritune there."
        print(message, file=sys.stderr)
    else:
        takeover.install(module)


def _run_next_sitecustomize() -> None:
    """Runs the user's own `sitecustomize`, if there is one."""
    # Take this folder off the path, or this file would be found again. Children still have it in PYTHONPATH.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.environ.get("VERITUNE_RUN"):
        sys.meta_path.insert(0, _Finder())
    _run_next_sitecustomize()
