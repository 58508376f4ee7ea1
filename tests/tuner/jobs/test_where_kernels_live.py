"""Triton kernels from wherever people write them. They run in the interpreter where there is no GPU."""

import functools
import importlib
import textwrap
import threading

import pytest
import torch
from programs import forked, load, write
from toys import tune

import veritune as vt

pytestmark = pytest.mark.triton

DEVICE_CODE = """
import torch, triton, triton.language as tl, veritune as vt

device = "cuda" if torch.cuda.is_available() else "cpu"
FACTOR = tl.constexpr(3)

@triton.jit
def times(v):
    return v * FACTOR

@triton.jit
def scale_kernel(x, y, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, times(tl.load(x + at, at < n)), at < n)
"""
KERNEL = """
@vt.tunable(space={"BLOCK": [16, 64]}, reference=lambda x: x * 3)
def scale(x, *, config):
    y = torch.empty_like(x)
    scale_kernel[(1,)](x, y, len(x), **config)
    return y
"""
TUNE = """
x = torch.randn(40, device=device)
[result] = vt.tune(scale, [(x,)])
print(result.winner, [trial.status for trial in result.trials], scale.lookup(x).source)
"""
EXPECTED = "{'BLOCK': 64} ['wrong', 'ok'] exact\n"


def test_a_script_with_no_main_guard_runs_once(tmp_path):
    done = forked(write(tmp_path / "script.py", DEVICE_CODE + KERNEL + TUNE))
    assert done.stdout == EXPECTED, done.stderr


def test_a_closure_in_a_module_that_tunes_as_it_is_imported(tmp_path):
    top, mark, launched = DEVICE_CODE.rpartition("@triton.jit")
    closure = f"{top}def make():\n{textwrap.indent(mark + launched + KERNEL + TUNE, '    ')}\nmake()"
    write(tmp_path / "tunes_on_import.py", closure)
    done = forked("-c", "import tunes_on_import", cwd=tmp_path)
    assert done.stdout == EXPECTED, done.stderr


def test_the_cells_of_a_real_notebook():
    from jupyter_client.manager import start_new_kernel  # Not on machines that run only the GPU tests.

    manager, client = start_new_kernel(startup_timeout=120)
    printed = []

    def collect(message):
        printed.append(
            message["content"].get("text", "") if message["content"].get("name") == "stdout" else ""
        )

    try:
        for cell in (DEVICE_CODE, KERNEL, TUNE):
            reply = client.execute_interactive(cell, timeout=180, output_hook=collect)["content"]
            assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "".join(printed) == EXPECTED


def test_a_module_that_was_loaded_by_its_path_and_then_edited(tmp_path, device):
    module = load(tmp_path / "by_path.py", DEVICE_CODE + KERNEL)
    write(tmp_path / "by_path.py", (DEVICE_CODE + KERNEL).replace("v * FACTOR", "v + FACTOR"))
    assert tune(module.scale, (torch.randn(40, device=device),), device=device).winner == {"BLOCK": 64}


def test_a_file_that_is_edited_during_a_job_does_not_reach_a_new_child(tmp_path, monkeypatch):
    source = """
        import os, pathlib, veritune as vt

        @vt.tunable(space={"way": ["edits", "wrong", "right"]}, reference=lambda x: 2 * x)
        def edited(x, *, config):
            if config["way"] == "edits":
                file = pathlib.Path(__file__)
                file.write_text(file.read_text().replace("else " + "3", "else 2.0"))
                os._exit(1)
            return x * (2 if config["way"] == "right" else 3)
    """
    write(tmp_path / "edited_meanwhile.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    result = tune(importlib.import_module("edited_meanwhile").edited, (torch.randn(4),))
    assert {t.config["way"]: t.status for t in result.trials} == {
        "edits": "crashed",
        "wrong": "wrong",
        "right": "ok",
    }


def test_a_cached_helper_that_cannot_be_imported_travels_with_its_kernel():
    @functools.lru_cache(8)
    def power(n):
        return 2 * power(n - 1) if n else 1

    @vt.tunable(space={"n": [2, 3]}, reference=lambda x: 8 * x)
    def times(x, *, config):
        return x * power(config["n"])

    assert tune(times, (torch.randn(2),)).winner == {"n": 3}


def test_what_cannot_be_sent_to_a_child_process_is_named():
    signs = (sign for sign in [-1])

    @vt.tunable(space={"a": [1]}, reference=torch.neg)
    def drawn(x, *, config):
        return x * next(signs)

    with pytest.raises(vt.InputError, match=r"drawn cannot be sent to a child process.*generator"):
        tune(drawn, (torch.ones(2),))


def test_a_closure_may_use_locks_and_the_special_modules_of_torch():
    lock, local = threading.Lock(), threading.local()

    @vt.tunable(space={"a": [1]}, reference=lambda x: torch.ops.aten.neg(x))
    def locked(x, *, config):
        with lock:
            local.flags = torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32
            return -x

    assert tune(locked, (torch.randn(2),)).winner == {"a": 1}
