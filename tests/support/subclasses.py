"""Tensor subclasses of the kinds that engines and quantisation libraries pass to kernels."""

import torch
from torch.utils._pytree import tree_map_only


class Opaque(torch.Tensor):
    """Values times a scale. It has no memory of its own, and does not tell torch what it holds."""

    def __new__(cls, values, scale):
        return torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=torch.float32, device=values.device
        )

    def __init__(self, values, scale):
        self.codes, self.scale = values, scale

    def dense(self):
        return (self.codes.dense() if isinstance(self.codes, Opaque) else self.codes) * self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(Opaque, Opaque.dense, args), **(kwargs or {}))


class Quantised(Opaque):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, sizes, strides):
        return Quantised(inner["codes"], inner["scale"])


class Weight(torch.nn.Parameter):
    """It has memory of its own, and attributes."""


def quantised(size, kind=Quantised):
    return kind(torch.randint(-99, 99, (size,), dtype=torch.int8), torch.rand(size))
