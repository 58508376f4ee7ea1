"""A compiler that is killed from outside costs a serving process one call, and not its winner."""

import subprocess

import pytest
import torch
from serving import winner

import veritune as vt

X = torch.ones(16, 64)


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
@pytest.mark.parametrize(("signal", "later"), [("KILL", 3), ("SEGV", 1)])
def test_only_a_compiler_that_fails_by_itself_keeps_a_winner_from_later_calls(db, tmp_path, signal, later):
    from triton.runtime.errors import PTXASError

    (once := tmp_path / "once").touch()

    @vt.tunable(space={"BLOCK": [1, 3]})
    def kernel(x, *, config):
        if config["BLOCK"] == 3 and once.exists():
            once.unlink()
            try:
                subprocess.run(["sh", "-c", f"ulimit -c 0; kill -{signal} $$"], check=True)
            except subprocess.CalledProcessError:
                raise PTXASError("`ptxas` failed")  # noqa: B904 (as Triton raises it)
        return config["BLOCK"]

    db.add([winner(kernel, 3, X)])
    assert [kernel(X), kernel(X)] == [1, later]
