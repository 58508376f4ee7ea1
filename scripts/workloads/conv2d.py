"""conv2d against F.conv2d."""

from typing import Any

import torch
from torch.nn.functional import conv2d

from workloads import Workload, randn


def layer(
    x: tuple[int, int, int, int],
    weight: tuple[int, int, int, int],
    stride: int = 1,
    padding: int = 0,
    is_channels_last: bool = False,
    is_nearby: bool = True,
) -> Workload:
    (n, c, h, w), (k, channels, r, s) = x, weight
    layout = torch.channels_last if is_channels_last else torch.contiguous_format

    def make() -> tuple[Any, ...]:
        tensors = (randn(*sizes).contiguous(memory_format=layout) for sizes in (x, weight))
        return (*tensors, None, stride, padding, 1, c // channels)

    pixels = n * ((h + 2 * padding - r) // stride + 1) * ((w + 2 * padding - s) // stride + 1)
    label = " by ".join("x".join(map(str, sizes)) for sizes in (x, weight))
    label += f" s{stride}" * (stride > 1) + f" p{padding}" * (padding > 0) + " nhwc" * is_channels_last
    return Workload(label, make, conv2d, 2 * pixels * k * channels * r * s, is_nearby)


WORKLOADS = [
    layer((32, 64, 56, 56), (64, 64, 3, 3), is_nearby=False),
    layer((32, 128, 56, 56), (128, 1, 3, 3), is_nearby=False),
    layer((32, 64, 56, 56), (64, 64, 3, 3), padding=1, is_channels_last=True),
    layer((32, 128, 56, 56), (128, 1, 3, 3), padding=1, is_channels_last=True),
    layer((24, 96, 45, 45), (96, 96, 3, 3), padding=1),
    layer((24, 96, 57, 57), (96, 1, 5, 5), padding=2),
    layer((32, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    layer((32, 256, 56, 56), (64, 256, 1, 1)),
    layer((32, 256, 14, 14), (256, 256, 3, 3), padding=1),
]
