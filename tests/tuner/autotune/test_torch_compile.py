"""What torch.compile is shown of an autotuned kernel. Nothing is compiled or launched."""

from types import SimpleNamespace

import torch
import triton
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

from veritune.tuner.autotune.autotuner import Autotuned


def source(x, n, BLOCK: triton.language.constexpr):
    pass


def test_a_graph_holds_the_winner_alone_and_only_for_its_bucket(monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    configs, shown = [triton.Config({"BLOCK": block}) for block in (16, 32)], []

    def winner(args, kwargs):
        assert (args[0].shape, args[0].stride()) == ((kwargs["n"],), (2,))
        return (configs[1], {"n": (65, 128)}) if kwargs["n"] <= 128 else None

    def backend(graph, _):
        [index] = [node.kwargs["kernel_idx"] for node in graph.graph.nodes if "kernel_idx" in node.kwargs]
        shown.append(kernel_side_table.get_kernel(index).configs)
        return lambda *_: ()

    kernel = Autotuned(
        lambda _: SimpleNamespace(winner=winner), triton.JITFunction(source), configs, ["n"], [], []
    )
    compiled = torch.compile(
        lambda x: kernel[(1,)](x, n=len(x)), fullgraph=True, dynamic=True, backend=backend
    )
    for n in (100, 128, 129):
        compiled(torch.zeros(2 * n)[::2])
    assert shown == [configs[1:], configs]
