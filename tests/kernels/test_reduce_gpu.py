import pytest
import torch

import veritune as vt
from veritune.kernels import reduce

pytestmark = [pytest.mark.gpu, pytest.mark.triton, pytest.mark.filterwarnings("ignore::veritune.MissWarning")]


def config(strategy, **changes):
    blocks = {"BLOCK_OUT": 1, "BLOCK_N": 1024, "SPLIT": 256, "num_warps": 4, "num_stages": 1}
    return {"strategy": strategy, **blocks, **changes}


@pytest.mark.parametrize(
    ("dtype", "op", "inner"),
    [
        ("bfloat16", "argmax", 20),
        ("float32", "logsumexp", 1),
        ("bfloat16", "prod", 20),
        ("float16", "sum", 99),
    ],
)
def test_every_strategy_passes_the_checks(dtype, op, inner):
    strategies, declared = ["block", "atomic", "two_pass", "last_block"], reduce.declaration
    tiles = config(None, BLOCK_OUT=32, BLOCK_N=16, UNROLL=2, SPLIT=16, num_stages=3)
    narrowed = vt.tunable(
        space={name: [value] for name, value in tiles.items()} | {"strategy": strategies},
        buckets={"n": "pow2", "inner": "pow2"},
        **{name: getattr(declared, name) for name in ("shape", "inputs", "reference")},
    )(declared.function)
    [report] = vt.check(narrowed, [{"outer": 3, "n": 1000, "inner": inner, "op": op}], dtype=dtype)
    assert [trial.status for trial in report.trials] == ["ok"] * 4


@pytest.mark.parametrize("results", [1, 64])
def test_contended_swaps_lose_and_repeat_nothing(results):
    x = torch.zeros(results, 2**16, device="cuda")
    racing = config("atomic", BLOCK_OUT=results, BLOCK_N=16, SPLIT=128)
    for _ in range(20):
        torch.testing.assert_close(reduce(x, 1, "logsumexp", config=racing), x.logsumexp(1))


def test_offsets_and_indices_past_32_bits():
    x = torch.zeros(2**32 + 8, dtype=torch.bfloat16, device="cuda")
    x[0], x[2**31], x[-1] = 1, 2, 4
    assert reduce(x, 0, "argmax").item() == 2**32 + 7
    assert reduce(x[: 2**31 + 8], 0, "argmax", config=config("atomic")).item() == 2**31
    assert reduce(x.view(-1, 8), 0).tolist() == [3, 0, 0, 0, 0, 0, 0, 4]
    with pytest.raises(vt.NotApplicable, match="32 bits"):
        reduce(x, 0, "argmax", config=config("atomic"))


@pytest.mark.parametrize("strategy", ["two_pass", "last_block"])
def test_streams_and_graphs_that_run_together_give_the_same_bits(strategy):
    x, streams = torch.randn(3, 2**20, device="cuda"), [torch.cuda.Stream() for _ in range(3)]
    first, graph = reduce(x, 1, config=config(strategy)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=streams[0]):
        replayed = reduce(x, 1, config=config(strategy))
    results = []
    for _ in range(30):
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000)  # Lets the host get ahead, so that the launches overlap.
                results.append(reduce(x, 1, config=config(strategy)))
        graph.replay()
        results.append(replayed.clone())
    torch.cuda.synchronize()
    torch.testing.assert_close(first, x.sum(1), rtol=1e-5, atol=1e-2)
    assert all(torch.equal(result, first) for result in results)
