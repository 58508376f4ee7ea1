"""Declares matmul, a batched and broadcast matrix product, with its algorithms and its reference."""

import torch

import veritune as vt
from veritune.kernels import bundle
from veritune.kernels.common import arguments, precision
from veritune.kernels.common.arguments import Config
from veritune.kernels.matmul_impl import space
from veritune.kernels.matmul_impl.library import is_slow_on, library
from veritune.kernels.matmul_impl.operands import Problem, aligned, problem_of
from veritune.kernels.matmul_impl.persistent import persistent
from veritune.kernels.matmul_impl.pointers import plain, split_k

ALGORITHMS = {"plain": plain, "split_k": split_k, "persistent": persistent, "library": library}


def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if precision.allows_tf32(a) and not torch.is_autocast_enabled("cuda"):
        a, b = precision.as_tf32(a), precision.as_tf32(b)
    return torch.matmul(a, b)


def _result_dtype(a: torch.Tensor, b: torch.Tensor) -> torch.dtype:
    arguments.check_tensor("matmul", "a", a)
    arguments.check_tensor("matmul", "b", b)
    return precision.result_dtype("matmul", a=a, b=b)


def _shape(a: torch.Tensor, b: torch.Tensor) -> dict[str, int]:
    _result_dtype(a, b)
    return _sizes(problem_of(a, b))


def _sizes(problem: Problem) -> dict[str, int]:
    return {"batch": problem.batch, "M": problem.m, "N": problem.n, "K": problem.k}


def _inputs(
    M: int, N: int, K: int, dtype: torch.dtype, device: torch.device, batch: int = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    arguments.check_job("matmul", dtype, device)
    leading = () if batch == 1 else (batch,)
    a = torch.randn(*leading, M, K, dtype=dtype, device=device)
    return a, torch.randn(*leading, K, N, dtype=dtype, device=device)


@vt.tunable(
    space=space.configs,
    default=space.default,
    shape=_shape,
    buckets="pow2",
    inputs=_inputs,
    reference=reference,
    bundled=bundle.file_of("matmul"),
)
def matmul(a: torch.Tensor, b: torch.Tensor, *, config: Config) -> torch.Tensor:
    """Multiplies matrices, accumulating in float32.

    Args:
        a: A (..., M, K) or (K,) tensor of float16, bfloat16 or float32, with any strides.
        b: A (..., K, N) or (K,) tensor of the same dtype. The leading axes of the two are broadcast.

    Returns:
        What `torch.matmul(a, b)` does: a contiguous (..., M, N) tensor, less the axis that a vector lacks.
    """
    dtype = _result_dtype(a, b)
    a, b = precision.readable_as("matmul", "a", a, dtype), precision.readable_as("matmul", "b", b, dtype)
    problem = problem_of(a, b)
    algorithm = arguments.chosen("matmul", config, "algorithm", ALGORITHMS)
    if 0 in (problem.batch, problem.m, problem.n, problem.k):
        return a.new_zeros(problem.result_shape, dtype=dtype)
    if algorithm is library and is_slow_on(problem, a.dtype):  # It may have won at another size.
        config = space.default(_sizes(problem))
        algorithm = ALGORITHMS[config["algorithm"]]
    with arguments.on_device_of(a):
        if algorithm is not library:
            a, b, problem = aligned(a, b, problem, config.get("REPACK", False))
        return algorithm(a, b, problem, config).to(dtype)
