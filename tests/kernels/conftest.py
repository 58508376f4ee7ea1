import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY = {"sm_80": 163 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}


@pytest.fixture(params=list(SHARED_MEMORY))
def target(request):
    return request.param


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """What the interpreter cannot show: that a call compiles for a GPU and fits it, and into what.

    Gives the call's binaries, as compile_kernels.py describes them, or None if the config declined.
    """
    errors, running = tmp_path_factory.mktemp("compiles") / "errors", []

    def start():
        with errors.open("w") as file:
            return subprocess.Popen(
                [sys.executable, Path(__file__).with_name("compile_kernels.py")],
                env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
            )

    def compile_call(kernel, sizes, dtype="bfloat16", config=None, target="sm_90"):
        running[:] = running or [start()]
        print(json.dumps([kernel, sizes, dtype, config, target]), file=running[0].stdin, flush=True)
        answer = running[0].stdout.readline()
        if not answer:
            running.pop().communicate()
            pytest.fail(errors.read_text()[-4000:])
        binaries = json.loads(answer)
        assert all(binary["shared"] <= SHARED_MEMORY[target] for binary in binaries or ())
        return binaries

    yield compile_call
    for process in running:
        process.communicate()
