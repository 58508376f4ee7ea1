"""A background refresh reaches autotuned kernels, and leaves alone the launches that it does not change."""

import pytest
import torch
import triton
import triton.language as tl
from facts import entry

import veritune as vt
from veritune.storage.records import Revocation
from veritune.tuner.autotune.kernel import stored_config
from veritune.tuner.lookup import serving

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]


@triton.jit
def store_block(out, n, BLOCK: tl.constexpr):
    tl.store(out, BLOCK)


def test_only_the_launch_whose_winner_has_changed_is_chosen_again(device, db):
    kernel = vt.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], ["n"])(store_block)
    adapter, out = kernel.veritune_adapter(), torch.zeros(1, device=device)

    def block(n):
        kernel[(1,)](out, n)
        return out.item()

    assert (block(5), block(9)) == (16, 16)
    found = {"scope": adapter._describe((out, 5), {}).scope, "shape": {"n": 5}}
    found["config"] = stored_config(kernel.configs[1])
    for record, expected in [
        (entry(None, bucket={"n": (5, 5)}, **found), 32),
        (Revocation(reason="wrong", **found), 16),
    ]:
        db.add([record])
        serving.renew()
        assert len(adapter._launches) == 1
        assert (block(5), block(9)) == (expected, 16)
