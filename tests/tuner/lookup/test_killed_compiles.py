"""A compiler that is killed from outside costs a serving process one call, and not its winner."""

import subprocess

import pytest
import torch
import triton
import triton.language as tl
from serving import winner
from triton.runtime.errors import PTXASError

import veritune as vt

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]
SIGNALS = pytest.mark.parametrize(("signal", "is_tried_again"), [("KILL", True), ("SEGV", False)])

X = torch.ones(16, 64)


def assemble(signal, once):
    """Fails as Triton does when ptxas gets a signal, if the file `once` is still there."""
    if once.exists():
        once.unlink()
        try:
            subprocess.run(["sh", "-c", f"ulimit -c 0; kill -{signal} $$"], check=True)
        except subprocess.CalledProcessError:
            raise PTXASError("`ptxas` failed")  # noqa: B904


@SIGNALS
def test_a_winner_is_tried_again_unless_its_compiler_failed_by_itself(db, tmp_path, signal, is_tried_again):
    (once := tmp_path / "once").touch()

    @vt.tunable(space={"BLOCK": [1, 3]})
    def kernel(x, *, config):
        if config["BLOCK"] == 3:
            assemble(signal, once)
        return config["BLOCK"]

    db.add([winner(kernel, 3, X)])
    assert [kernel(X), kernel(X)] == [1, 3 if is_tried_again else 1]


@SIGNALS
def test_so_is_the_config_of_an_autotuned_launch(device, tmp_path, signal, is_tried_again):
    (once := tmp_path / "once").touch()
    first = triton.Config({"VALUE": 1}, pre_hook=lambda _: assemble(signal, once))

    @vt.autotune(configs=[first, triton.Config({"VALUE": 2})], key=[])
    @triton.jit
    def store(out, VALUE: tl.constexpr):
        tl.store(out, VALUE)

    def launch():
        store[(1,)](out := torch.zeros(1, device=device))
        return out.item()

    assert [launch(), launch()] == [2, 1 if is_tried_again else 2]
