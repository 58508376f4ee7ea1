"""Tuned here, exported, verified after an edit, and served elsewhere from the file alone."""

import os
import subprocess
import sys

import pytest
from programs import load

import veritune as vt

KERNEL = """
import torch, triton, triton.language as tl
import veritune as vt

@triton.jit
def doubling(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

@vt.tunable(
    space={"BLOCK": [128, 256]},
    shape=lambda x: {"n": len(x)},
    buckets="pow2",
    inputs=lambda n, dtype, device: (torch.randn(n, dtype=dtype, device=device),),
    reference=lambda x: x + x,
)
def double(x, *, config):
    out = torch.empty_like(x)
    doubling[(triton.cdiv(len(x), config["BLOCK"]),)](x, out, len(x), BLOCK=config["BLOCK"])
    return out
"""
# It imports torch while the test tunes, and waits for a line before it looks at anything.
SERVE = """
import sys, torch
input()
from shipped import double

x = torch.randn(200, device=sys.argv[1])
assert torch.equal(double(x), x + x)
print(double.lookup(x).entry.id)
"""


def tune_verify_export_and_serve(device, db, folder):
    environment = os.environ | {"VERITUNE_DB": str(folder / "tuned.json"), "VERITUNE_ON_MISS": "error"}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", SERVE, device]
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as server:
        [tuned] = vt.tune(load(folder / "shipped.py", KERNEL).double, [{"n": 256}], device=device)
        edited = load(folder / "shipped.py", KERNEL.replace("2 * tl.load", "(1 + 1) * tl.load")).double
        [found] = vt.verify(edited, device=device)
        assert (found.entry.id, found.stored.bucket) == (tuned.entry.id, {"n": (129, 256)})
        assert found.passed and found.stored.scope.code != tuned.entry.scope.code

        assert db.export(folder / "tuned.json").added == 2
        os.remove(db.store.name)
        printed, said = server.communicate("\n", timeout=300)
    assert (server.returncode, printed.strip()) == (0, found.stored.id), said


@pytest.mark.gpu
def test_a_database_tuned_on_the_gpu_is_verified_and_served_from_its_export(db, tmp_path):
    tune_verify_export_and_serve("cuda", db, tmp_path)


@pytest.mark.triton
def test_a_database_is_verified_and_served_from_its_export_under_each_triton(device, db, tmp_path):
    tune_verify_export_and_serve(device, db, tmp_path)
