"""The winners that ship with the built-in kernels, and the script that makes them."""

import functools
import json
import math
import socket

import make_bundle
import pytest
import torch
from programs import forked, python
from serving import winner

import veritune as vt
from veritune import kernels
from veritune.storage.records import Origin
from workloads import Workload

LAUNCH = """
import json, torch, triton
from veritune.kernels import matmul

a, b = torch.randn(2, 2048, 2048, dtype=torch.bfloat16, device="cuda")
torch.testing.assert_close(matmul(a, b).float(), a.float() @ b.float(), atol=0.05, rtol=0.01)
found, gpu = matmul.lookup(a, b), torch.cuda.get_device_properties()
here = [gpu.name, gpu.multi_processor_count, f"triton {triton.__version__}"]
print(json.dumps([here, found.source, found.reason, found.entry and found.entry.id]))
"""
DIGESTS = """
import json, sys, triton

triton.__version__ = sys.argv[1]
from veritune import kernels

every = [getattr(kernels, name) for name in kernels.__all__]
print(json.dumps({kernel.name: [kernel.code.digest, kernel.judge.digest] for kernel in every}))
"""


def bundled(name):
    return vt.Database(getattr(kernels, name).declaration.bundled).entries()


@functools.cache
def digests_under(compiler):
    """A kernel's code may depend on Triton's version."""
    done = forked("-c", DIGESTS, compiler.removeprefix("triton "))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.triton
@pytest.mark.parametrize("name", kernels.__all__)
def test_the_bundle_is_for_the_kernels_present_code_and_judge(name):
    stored = {(entry.scope.compiler, entry.scope.code, entry.judge) for entry in bundled(name)}
    assert stored == {(compiler, *digests_under(compiler)[name]) for compiler, *_ in stored}, (
        f"{name}'s code or judge has changed. Run scripts/make_bundle.py on a GPU, and commit what it writes."
    )


@pytest.mark.triton
@pytest.mark.parametrize("name", kernels.__all__)
def test_no_code_outside_the_kernels_can_make_the_bundle_stale(name):
    modules = {function.__module__ for function in getattr(kernels, name).code.functions}
    assert {module.split(".")[1] for module in modules} == {"kernels"}


@pytest.mark.triton
@pytest.mark.parametrize("name", kernels.__all__)
def test_entries_of_a_built_in_kernel_are_one_projects_whichever_module_they_name(name):
    here = Origin(tool="test", host="", module=getattr(kernels, name).__module__)
    assert all(entry.origin.is_same_project(here) for entry in bundled(name))
    assert not Origin(tool="test", host="", module="my.ops").is_same_project(here)


def test_the_script_ships_no_host_or_path_and_nothing_atomic_stale_or_hurried(db, device, tmp_path):
    x, reduce = torch.ones(8, 64, device=device), kernels.reduce
    made_here = {"origin": Origin(tool="test", host=socket.gethostname()), "notes": [f"See {tmp_path}."]}

    def stored(strategy, rows, runs=64, **scope):
        entry = winner(reduce, {"strategy": strategy}, x[:rows], 1, **scope)
        return vt.Entry(**entry.model_dump() | made_here | {"runs": runs})

    good = stored("block", 8)
    db.add([good, stored("block", 1, code="older"), stored("atomic", 2), stored("block", 4, runs=9)])
    make_bundle.write(reduce, db, tmp_path)
    shipped = vt.Database(tmp_path / "reduce.json").entries()
    [entry] = [entry for entry in shipped if entry.origin.tool == "test"]
    assert (entry.scope.id, entry.bucket, entry.config) == (good.scope.id, good.bucket, good.config)
    assert (entry.origin.host, entry.notes) == ("bundled", [])


@pytest.mark.triton
@pytest.mark.parametrize(
    ("side", "dtype", "library_us", "shipped"),
    [
        (2048, torch.bfloat16, 90.0, "library"),
        (2048, torch.bfloat16, 99.0, "plain"),
        (1024, torch.bfloat16, 90.0, "plain"),
        (1024, torch.float32, 90.0, "library"),
    ],
)
def test_the_script_ships_the_library_only_for_a_clear_gain_in_a_bucket_that_suits_it(
    db, device, tmp_path, monkeypatch, side, dtype, library_us, shipped
):
    x = torch.empty(side, side, dtype=dtype, device=device)

    def timed(algorithm, time_us):
        entry = winner(kernels.matmul, {"algorithm": algorithm}, x, x)
        return vt.Entry(**entry.model_dump() | {"runs": 64, "time_us": time_us})

    monkeypatch.setattr(make_bundle, "bundled", lambda kernel: [timed("plain", 100.0)])
    db.add([timed("library", library_us)])
    make_bundle.write(kernels.matmul, db, tmp_path)
    [entry] = vt.Database(tmp_path / "matmul.json").entries()
    assert entry.config == {"algorithm": shipped}


@pytest.mark.triton
def test_the_script_searches_without_the_library_where_it_could_not_ship(db, device, tmp_path, monkeypatch):
    from veritune.tuner.scope import devices

    tried = {}

    def tune(kernel, calls, *, space, **_):
        tried.update({len(call.args[0]): space for call in calls})
        return []

    def square(side):
        return Workload("", lambda: [torch.empty(side, side, dtype=torch.float16, device=device)] * 2, None)

    monkeypatch.setattr(vt, "tune", tune)
    monkeypatch.setitem(vars(kernels.matmul.declaration), "bundled", None)  # The script points it elsewhere.
    here = devices.describe(devices.serving_device(None))
    maker = make_bundle.BundleMaker(kernels.matmul, db, tmp_path, here, math.inf)
    maker.cover([square(1024), square(2048)], adds=True)
    assert tried[2048] is None
    assert "plain" in tried[1024]["algorithm"] and "library" not in tried[1024]["algorithm"]


@pytest.mark.gpu
def test_a_fresh_process_with_no_database_launches_what_is_bundled_for_its_gpu():
    done = python("-c", LAUNCH)
    assert done.returncode == 0, done.stderr
    here, source, reason, id = json.loads(done.stdout)
    ours = [e.id for e in bundled("matmul") if [e.device, e.scope.sm_count, e.scope.compiler] == here]
    if ours:
        assert source == "exact" and id in ours and "bundled" in reason and "MissWarning" not in done.stderr
    else:
        assert source == "default" and "MissWarning" in done.stderr


@pytest.mark.parametrize("name", kernels.__all__)
def test_every_kernel_ships_with_checked_winners_for_a_gpu(name):
    entries = bundled(name)
    assert entries, f"{name}'s bundle is empty. Run scripts/make_bundle.py on a GPU."
    for entry in entries:
        assert (entry.kernel, entry.evidence, entry.origin.host) == (name, "reference", "bundled")
        assert entry.scope.sm_count and make_bundle.is_fit_to_ship(entry)
        assert getattr(kernels, name).declaration.applies(entry.config, entry.shape)


@pytest.mark.triton
def test_no_bundled_winner_sends_an_unaligned_16_bit_product_to_the_library():
    from veritune.kernels.matmul_impl import library

    shipped = [e for e in bundled("matmul") if e.config["algorithm"] == "library"]
    buckets = [entry.bucket for entry in shipped if entry.scope.dtype != "float32"]
    assert buckets
    for bucket in buckets:
        least = [bucket[name][0] for name in "MNK"]
        assert min(least) >= library._LARGE_SIDE, bucket
        assert math.prod(least) * bucket["batch"][0] >= library._LARGE_WORK, bucket
