"""Triton's real compiler with no GPU: a driver that only names its target."""

import json
import textwrap
from pathlib import Path
from types import SimpleNamespace

import triton
from programs import forked, write
from triton.backends.compiler import GPUTarget


def compile_for_hopper():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )


def run_compiling(folder, program):
    """Runs a script for Hopper with an empty cache. Gives the JSON that it printed and its standard error."""
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    start += "import compiling; compiling.compile_for_hopper()\n"
    environment = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": str(folder / "cache")}
    done = forked(write(folder / "program.py", start + textwrap.dedent(program)), env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr
