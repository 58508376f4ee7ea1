import re

import pytest
import torch
from programs import ROOT, write

from veritune import kernels
from veritune.tuner.cli.loading import load_kernel
from veritune.tuner.jobs.job_file import read_job
from veritune.tuner.jobs.plan import plan

pytestmark = pytest.mark.triton


def built(path):
    """Each workload's kernel, once its own `inputs` has made the sizes asked for, in no memory."""
    for task in plan(read_job(path), load_kernel):
        declaration = task.kernel.declaration
        for workload in task.workloads:
            dtype = getattr(torch, workload.dtype)
            arguments = declaration.make_arguments(workload.sizes, dtype, torch.device("meta"))
            assert workload.sizes.items() <= declaration.shape_of(arguments).items()
            yield task.kernel.name


@pytest.mark.parametrize("name", kernels.__all__)
def test_each_built_in_kernel_has_an_example_job_that_it_accepts(name, caplog):
    assert set(built(ROOT / "scripts/jobs" / f"{name}.toml")) == {name}
    assert caplog.messages == []


def test_the_manuals_job_and_file_of_shapes_are_accepted(tmp_path):
    page = (ROOT / "docs/jobs.md").read_text()
    job, shapes, *_ = re.findall(r"```(?:toml|text)\n(.*?)```", page, re.S)
    write(tmp_path / "layers.csv", shapes)
    path = write(tmp_path / "job.toml", job + '[[kernels]]\nkernel = "matmul"\nshapes = "layers.csv"\n')
    assert list(built(path)) == ["qk_topk"] * 5 + ["reduce"] * 4 + ["matmul"] * 2
