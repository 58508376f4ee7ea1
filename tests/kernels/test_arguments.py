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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_forward_mode_gradient_is_refused_and_not_dropped(device, name):
    x = torch.ones(2, 2, 2, 2, device=device)
    with forward_ad.dual_level(), pytest.raises(vt.InputError, match="has a tangent"):
        getattr(kernels, name)(*CALLS[name](forward_ad.make_dual(x, x)))


@pytest.mark.filterwarnings("ignore::veritune.MissWarning")
@pytest.mark.parametrize("name", CALLS)
def test_vmap_is_refused_with_the_way_out(device, name):
    with pytest.raises(vt.InputError, match=f"{name} cannot run under vmap"):
        torch.vmap(lambda x: getattr(kernels, name)(*CALLS[name](x)))(
            torch.ones(3, 2, 2, 2, 2, device=device)
        )


@pytest.mark.parametrize("name", CALLS)
def test_an_incomplete_config_is_told_what_it_lacks(device, name):
    kernel, arguments = getattr(kernels, name), CALLS[name](torch.ones(2, 2, 2, 2, device=device))
    whole = kernel.lookup(*arguments).config
    words = {parameter: value for parameter, value in whole.items() if isinstance(value, str)}
    with pytest.raises(vt.InputError, match=f"{name}'s config lacks") as raised:
        kernel(*arguments, config=words)
    assert all(parameter in str(raised.value) for parameter in whole.keys() - words.keys())


def test_a_bad_axis_is_also_the_error_that_torch_raises(device):
    with pytest.raises(IndexError, match="topk got dim=2"):
        kernels.topk(torch.ones(2, 2, device=device), 1, dim=2)
