"""Code that the pinned kernels reach in another module. It is pinned too, so never edit it."""

import torch

GAIN = 1.5


def amplify(x):
    return x * GAIN


def matrix(rows, cols, dtype, device):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def rows_and_cols(x):
    return {"rows": x.shape[0], "cols": x.shape[1]}
