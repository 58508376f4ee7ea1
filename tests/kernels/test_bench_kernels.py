"""What scripts/bench_kernels.py does about a vendor's library. Its timer needs a GPU."""

import time

import bench_kernels
import pytest
import torch
from toys import matrix, row_sum, rows_and_cols

import veritune as vt


@pytest.mark.slow
def test_the_winner_without_the_library_is_the_fastest_right_one_of_the_rest(db):
    space = {"algorithm": ["slowest", "library", "wrong", "slow"]}

    @vt.tunable(space=space, shape=rows_and_cols, inputs=matrix, reference=row_sum)
    def kernel(x, *, config):
        time.sleep({"slowest": 0.004, "slow": 0.002}.get(config["algorithm"], 0))
        return x.sum(-1) + (config["algorithm"] == "wrong")

    arguments = (torch.randn(2, 8),)
    [result] = vt.tune(kernel, [arguments])
    assert bench_kernels.is_library(result.winner)
    assert bench_kernels.winner_without_library(kernel, arguments) == {"algorithm": "slow"}


def test_the_summary_says_where_the_library_won_and_gives_the_figures_without_it(capsys):
    own = {"workload": "own", "is_nearby": False, "pytorch": 8, "inductor": 4, "tuned": 2, "triton": 2}
    vendors = own | {"workload": "vendor's", "tuned": 8, "triton": 32, "without_library": {}}
    bench_kernels.summarise("matmul", [own, vendors])
    assert capsys.readouterr().out.splitlines() == [
        "matmul: the library won 1 of 2: vendor's",
        "matmul: geometric mean 2.00x, worst 1.00x (targets 1.05x and 0.95x)",
        "matmul: geometric mean 1.00x, worst 0.25x without the library",
        "matmul, beside Inductor: geometric mean 1.00x, worst 0.50x",
        "matmul, beside Inductor: geometric mean 0.50x, worst 0.12x without the library",
    ]
