"""What `veritune run` loads into every process of a program that imports Triton."""

import subprocess
import sys


def test_the_takeover_imports_nothing_slow():
    code = "import sys, veritune.tuner.autotune.takeover; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "triton", "numpy", "pydantic", "optuna"} & set(loaded)
