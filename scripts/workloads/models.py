"""Sizes of common models, in bfloat16, the most valuable first. Each group is one kernel's, and one job."""

from workloads import Workload, conv2d, matmul, qk_topk, reduce, topk

VOCABULARY = 128256


def _linears(tokens: int) -> list[Workload]:
    """The projections of a transformer 4096 wide. Their buckets hold any hidden size from 8193 to 16384."""
    return [matmul.linear(tokens, n, k) for n, k in ((4096, 4096), (14336, 4096), (4096, 14336))]


def _resnet(*stages: tuple[int, int], is_channels_last: bool) -> list[Workload]:
    """ResNet's 3 x 3 layers, by their channels and the side of their images."""
    return [
        conv2d.layer((32, c, side, side), (c, c, 3, 3), padding=1, is_channels_last=is_channels_last)
        for c, side in stages
    ]


def _sampling(*batches: int) -> list[Workload]:
    return [topk.workload(rows, VOCABULARY, 50, "bfloat16") for rows in batches]


def _routing(*routers: tuple[int, int, int]) -> list[Workload]:
    """By tokens, experts and k."""
    return [topk.workload(*router, "bfloat16") for router in routers]


def _attention(*sizes: tuple[int, int]) -> list[Workload]:
    """By length and k."""
    return [qk_topk.workload(length, length, 8, k) for length, k in sizes]


GROUPS: list[tuple[str, list[Workload]]] = [
    ("matmul", _linears(4096)),
    ("topk", [*_sampling(1, 32), *_routing((4096, 128, 8))]),
    ("reduce", [reduce.workload((4096, 4096), 1, op) for op in ("sum", "mean")]),
    ("conv2d", _resnet((64, 56), (128, 28), (256, 14), is_channels_last=True)),
    ("qk_topk", _attention((2048, 8), (2048, 16))),
    ("matmul", _linears(1)),
    ("reduce", [reduce.workload((rows, VOCABULARY), 1, "argmax") for rows in (1, 32)]),
    ("matmul", _linears(32)),
    ("topk", [*_sampling(64), *_routing((4096, 256, 8), (4096, 8, 2))]),
    ("conv2d", _resnet((64, 56), (128, 28), (256, 14), is_channels_last=False)),
    ("matmul", _linears(2048)),
    ("qk_topk", _attention((1024, 8), (1024, 16), (4096, 32))),
    ("reduce", [reduce.workload((4096, 4096), 0), reduce.workload((1024, VOCABULARY), 1, "logsumexp")]),
    ("conv2d", [*_resnet((512, 7), is_channels_last=True), *_resnet((512, 7), is_channels_last=False)]),
    *(("matmul", _linears(tokens)) for tokens in (64, 16, 128, 256, 512, 1024, 8192, 8)),
    ("topk", _sampling(8, 16, 128, 256)),
]
