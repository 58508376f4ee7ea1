import pytest
import torch
from torch.autograd import forward_ad

import veritune as vt
from veritune import kernels

CALLS = {
    "qk_topk": lambda x: (x, x, 1),
    "topk": lambda x: (x, 1),
    "reduce": lambda x: (x, 1),
    "matmul": lambda x: (x, x),
    "conv2d": lambda x: (x, x),
}


@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_forward_mode_gradient_is_refused_and_not_dropped(device, name):
    x = torch.ones(2, 2, 2, 2, device=device)
    with forward_ad.dual_level(), pytest.raises(vt.InputError, match="has a tangent"):
        getattr(kernels, name)(*CALLS[name](forward_ad.make_dual(x, x)))
