import pytest
import torch

import veritune as vt
from veritune.tuner.processes.transfer import PackedArguments

pytestmark = pytest.mark.gpu


@vt.tunable(space={"how": ["add", "twice", "spoil"]}, reference=lambda x, view: 2 * x[1:])
def double(x, view, *, config):
    if config["how"] == "spoil":
        return view.mul_(2).clone()
    assert view.data_ptr() == x.data_ptr() + 4
    return view + view if config["how"] == "add" else 2 * view


def tune_on_real_arguments():
    x = torch.randn(1 << 22, device="cuda")
    before, allocated = x.cpu(), torch.cuda.memory_allocated()
    [result] = vt.tune(double, [(x, x[1:])], exhaustive=True)
    assert result.winner and [trial.config for trial in result.rejected] == [{"how": "spoil"}]
    assert torch.equal(x.cpu(), before)
    assert torch.cuda.memory_allocated() == allocated


def test_tensors_reach_each_new_runner_without_leaving_the_gpu(monkeypatch):
    assert PackedArguments({"x": torch.ones(8, device="cuda")}).is_shared
    monkeypatch.delattr(PackedArguments, "move_to_host")
    tune_on_real_arguments()


def test_memory_that_the_runner_cannot_map_goes_through_the_host(monkeypatch):
    share = PackedArguments._share

    def share_a_dead_handle(self, storages):
        share(self, storages)
        device, handle, *rest = self._handle
        self._handle = device, handle[:2] + bytes(len(handle) - 2), *rest

    monkeypatch.setattr(PackedArguments, "_share", share_a_dead_handle)
    tune_on_real_arguments()
