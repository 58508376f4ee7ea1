"""The names under which the built-in kernels are imported."""

import importlib
import pkgutil

import pytest
from programs import ROOT, forked

import veritune as vt
from veritune import kernels

pytestmark = pytest.mark.triton

UNPICKLE = """
import pickle

for module in (
    "convolution.conv2d", "products.matmul", "scores.qk_topk", "reduction.reduce", "selection.topk"
):
    name = module.partition(".")[2]
    kernel = pickle.loads(f"cveritune.kernels.{module}\\n{name}\\n.".encode())
    import veritune.kernels

    assert kernel is getattr(veritune.kernels, name)

import kernels  # As transformers does, when it is run from a checkout.
"""


def test_no_module_shadows_a_kernel():
    for module in pkgutil.walk_packages(kernels.__path__, "veritune.kernels."):
        importlib.import_module(module.name)
        assert module.name.removeprefix("veritune.kernels.") not in kernels.__all__
    assert all(isinstance(getattr(kernels, name), vt.Kernel) for name in kernels.__all__)


def test_a_kernel_that_the_first_release_pickled_still_loads():
    done = forked("-c", UNPICKLE, cwd=ROOT)
    assert done.returncode == 0, done.stderr
