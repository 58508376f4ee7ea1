"""Serving real Triton kernels: in graphs of both kinds, after a warm-up, and when a winner has gone bad."""

import pytest
import torch
import triton
import triton.language as tl
from serving import ran, winner

import veritune as vt

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]


@triton.jit
def add_block(x, out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 1024)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + BLOCK, at < n)


def launch(x, out, block):
    add_block[(triton.cdiv(x.shape[0], block),)](x, out, x.shape[0], BLOCK=block)
    return out


def adding(x, *, config):
    return launch(x, torch.empty_like(x), config["BLOCK"])


def declare(function=adding, **declared):
    return vt.tunable(
        space={"BLOCK": [32, 64, 128]},
        shape=lambda x: {"n": x.shape[0]},
        buckets="pow2",
        inputs=lambda n, dtype, device: (torch.randn(n, dtype=dtype, device=device),),
        **declared,
    )(function)


@pytest.mark.gpu
def test_the_first_call_may_come_during_cuda_graph_capture(db):
    kernel, hit, miss = declare(), torch.zeros(250, device="cuda"), torch.zeros(10, device="cuda")
    db.add([winner(kernel, 64, hit)])
    vt.refresh()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = kernel(hit), kernel(miss)
    hit.fill_(1)
    graph.replay()
    assert [result.unique().tolist() for result in results] == [[65], [32]]


@pytest.mark.gpu
@pytest.mark.parametrize("reference", [None, torch.clone], ids=["traced", "one op"])
def test_inductor_runs_each_shapes_winner(db, reference):
    kernel, sizes = declare(reference=reference), [250, 130, 10, 20]
    db.add([winner(kernel, 64, torch.zeros(256, device="cuda"))])
    with torch._inductor.config.patch(compile_threads=1):
        function = torch.compile(lambda x: kernel(x), fullgraph=True, dynamic=True)
        assert [ran(function, torch.zeros(n, device="cuda")) for n in sizes] == [64, 64, 32, 32]
    torch.compiler.reset()


@pytest.mark.gpu
def test_after_a_warm_up_no_size_in_the_bucket_compiles(db, monkeypatch):
    kernel, compiled = declare(), []
    db.add([winner(kernel, 128, torch.zeros(64, device="cuda"), bucket={"n": [1, 64]})])
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **it: compiled.append(it))
    assert (vt.warmup(kernel), len(compiled)) == (1, 3)
    assert {ran(kernel, torch.zeros(n, device="cuda")) for n in range(1, 65)} == {128}
    assert len(compiled) == 3


@pytest.mark.parametrize("block", [1024, 48], ids=["assertion", "not a power of two"])
def test_a_winner_that_no_longer_compiles_gives_way_with_one_warning(db, device, block):
    kernel = declare()
    db.add([winner(kernel, block, torch.zeros(256, device=device))])
    with pytest.warns(vt.MissWarning, match=f"BLOCK={block} no longer compiles") as caught:
        assert {ran(kernel, torch.zeros(n, device=device)) for n in (250, 250, 130, 10)} == {32}
    assert len(caught) == 1
    with pytest.raises(triton.TritonError):
        declare(name="untuned", default={"BLOCK": block})(torch.zeros(250, device=device))


def test_an_update_in_place_is_never_applied_twice(db, device):
    def once(x, *, config):
        launch(x, x, config["BLOCK"])

    def in_two_steps(x, *, config):
        launch(launch(x, x, 32), x, config["BLOCK"])

    x, kernels = torch.zeros(250, device=device), [declare(f, mutates="x") for f in (once, in_two_steps)]
    db.add(winner(kernel, 1024, x) for kernel in kernels)
    kernels[0](x)
    assert x[0] == 32
    if device == "cuda":
        with pytest.raises(triton.CompilationError):
            kernels[1](x)
    kernels[1](x.zero_())
    assert x[0] == 64
