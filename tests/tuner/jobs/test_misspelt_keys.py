"""Config keys that the interpreter would drop without a word."""

import pytest
import triton
import triton.language as tl

import veritune as vt
from veritune.tuner.jobs.report import warn_of_misspelt_keys

pytestmark = pytest.mark.triton


@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1)


@pytest.mark.parametrize(
    ("key", "meant"), [("num_warp", "num_warps"), ("BLOK", "BLOCK"), ("num_warps", None), ("BLOCKS", None)]
)
def test_a_key_that_the_code_never_names_gets_a_warning(caplog, key, meant):
    @vt.tunable(space={"BLOCK": [16], key: [2, 4]})
    def launch(out, *, config):
        fill[(config.get("BLOCKS", 1),)](out, **config)

    warn_of_misspelt_keys(launch, [launch.declaration.space])
    expected = f'launch\'s space has "{key}", which its code never names. Did you mean "{meant}"?'
    assert caplog.messages == ([expected] if meant else [])
