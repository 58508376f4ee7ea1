"""Plain PyTorch kernels, one for each kind of code that a fingerprint reads.

Releases have pinned their fingerprints, so add kernels and calls, and never edit one.
"""

import enum
import functools
import math
import os
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import helpers
import torch
from helpers import matrix, rows_and_cols

import veritune as vt

SPACE = {"chunk": [8, 16]}
SIZED = {"space": SPACE, "shape": rows_and_cols, "inputs": matrix}


@vt.tunable(space=SPACE)
def bare(x, *, config):
    return -x


@vt.tunable(
    space={"chunk": vt.pow2(8, 32), "wide": [False, True]},
    where=lambda config, shape: config["chunk"] <= 4 * shape["cols"],
    default={"chunk": 8, "wide": False},
    shape=rows_and_cols,
    buckets={"rows": "pow2", "cols": [16, 256]},
    inputs=matrix,
    reference=lambda x: x.sum(-1),
)
def chunked_sum(x, *, config):
    """A docstring is no part of a fingerprint."""
    if x.shape[-1] == 0:
        raise vt.NotApplicable(f"{tuple(x.shape)!r:>12} has no columns")
    return sum(part.sum(-1) for part in x.split(config["chunk"], -1))


def roughly(got, expected, args):
    torch.testing.assert_close(got, expected, rtol=1e-2, atol=1e-3)


@vt.tunable(
    space=lambda shape, device: [{"chunk": [shape["rows"]]}, {"chunk": [1]}],
    default=lambda shape: {"chunk": 1},
    shape=rows_and_cols,
    buckets="min2",
    inputs=lambda rows, cols, dtype, device: vt.Call(x=matrix(rows, cols, dtype, device)[0]),
    reference=lambda x: x @ x.T,
    compare=roughly,
    precision="tf32",
    name="gram_matrix",
    version=("2026", 3),
)
def gram(x, *, config):
    return torch.cat([part @ x.T for part in x.split(config["chunk"])])


@vt.tunable(**SIZED, reference=lambda x: x.topk(2), compare=vt.compare_topk(), version=2)
def top_two(x, *, config):
    values, indices = x.sort(descending=True)
    return values[..., :2], indices[..., :2]


def magnitudes(x):
    return x.abs()


@vt.tunable(
    **SIZED,
    reference=lambda x: x.abs().topk(2, 0, largest=False),
    compare=vt.compare_topk(scores=magnitudes, dim=lambda x: 0, largest=False, ordered=True),
)
def nearest_zero(x, *, config):
    return magnitudes(x).topk(2, 0, largest=False)


def elementwise(name, op, scale):
    @vt.tunable(**SIZED, name=name, reference=lambda x: op(x) * scale)
    def kernel(x, *, config):
        return scale * op(x)

    return kernel


closure_of_sin, closure_of_cos = elementwise("sine", torch.sin, 2), elementwise("cosine", torch.cos, 0.5)


class Rounding(enum.Enum):
    UP = 1
    DOWN = "down"


class Limits(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Clamp:
    limits: Limits
    rounding: Rounding = Rounding.UP

    def __call__(self, x):
        x = x.clamp(*self.limits)
        return x.ceil() if self.rounding is Rounding.UP else x.floor()


class Shifted(torch.nn.Module):
    OFFSET = 3

    class Options:
        sign = -1

    @property
    def offset(self):
        return self.OFFSET * self.Options.sign

    @staticmethod
    def add(x, y):
        return x + y

    def forward(self, x):
        return self.add(x, self.offset)


CLAMP, SHIFTED = Clamp(Limits(-1.0, 1e16)), Shifted()


@vt.tunable(**SIZED, reference=CLAMP)
def with_classes(x, *, config):
    return CLAMP(SHIFTED(x) + Shifted.OFFSET)


class Layer:
    FACTOR = 2

    @vt.tunable(space=SPACE)
    def method(self, x, *, config):
        return x * self.FACTOR


CONSTANTS = {"a": (1, 2.0, True, None), "b": [b"\xff", "é", range(3)], "c": {Fraction(1, 3), torch.bfloat16}}
SQUARES = {}
for size in (8, 16):
    SQUARES[size] = size**2
STEPS = []


def step(function):
    STEPS.append(function)
    return function


@step
def halve(x):
    return x / 2


@vt.tunable(**SIZED)
def with_tables(x, *, config):
    for each in STEPS:
        x = each(x)
    return x * SQUARES[config["chunk"]] + len(CONSTANTS)


ONES = {}
LAUNCHES = 0


@functools.lru_cache(maxsize=8)
def weights(count):
    return torch.arange(count)


@vt.tunable(**SIZED)
def with_caches(x, *, config):
    global LAUNCHES
    LAUNCHES += 1
    if x.shape not in ONES:
        ONES[x.shape] = torch.ones(x.shape)
    return x * weights(x.shape[-1]) + ONES[x.shape]


def power(x, exponent=2, *, bias=0.0):
    return x**exponent + bias


CUBE = functools.partial(power, exponent=3)


@vt.tunable(
    space=SPACE,
    shape=rows_and_cols,
    inputs=functools.partial(matrix),
    reference=functools.partial(power, exponent=3, bias=0.0),
)
def with_partials(x, *, config):
    return CUBE(x)


@functools.singledispatch
def doubled(value):
    return value * 2


@doubled.register
def _(value: list):
    return [doubled(part) for part in value]


@torch.no_grad()
def detached(x):
    return x + math.pi


@vt.tunable(**SIZED)
def with_helpers(x, *, config):
    from helpers import GAIN

    match config["chunk"]:
        case 8 | 16 as chunk if half := chunk // 2:
            return helpers.amplify(doubled(detached(x))) / GAIN + half
        case _:
            return bare(x)


RANK = int(os.environ.get("RANK", "0"))
PROCESS = os.getpid()
LOG = os.path.abspath("kernel.log")


@vt.tunable(**SIZED)
def with_constants_of_the_process(x, *, config):
    if RANK < 0:
        print(PROCESS, LOG)
    return x + 1


@vt.tunable(
    space=SPACE,
    shape=lambda x: {"n": x.numel()},
    reference=lambda x, total: (x, total + x.sum()),
    outputs="out",
    mutates=["total"],
    scratch=("work",),
    unscoped="label",
)
def in_place(x, out, total, work, label="", *, config):
    out.copy_(work.copy_(x))
    total += x.sum()


@vt.tunable(space=SPACE, shape=lambda x: {"n": x.numel()})
def with_any_arguments(x, *more, config, **options):
    return x


@dataclass
class Batch:
    tokens: torch.Tensor
    is_causal: bool


X = torch.zeros(4, 8)
# Each kernel with its calls, which between them have every kind of argument that a scope describes.
CALLS = {
    bare: [
        vt.Call(X),
        vt.Call(X.bfloat16().T),
        vt.Call(X.half().flatten()[1:]),
        vt.Call(X.long()[:, ::2]),
        vt.Call(X[:1].expand(4, 8)),
        vt.Call(torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)),
    ],
    Layer.method: [vt.Call(Layer(), X)],
    in_place: [vt.Call(X, X.clone(), torch.zeros(()), X.clone(), label="left out")],
    with_any_arguments: [
        vt.Call(X.int(), X.double(), None, True, "é", 3, -math.inf),
        vt.Call(X, rounding=Rounding.DOWN, to=torch.float16, act=torch.relu, helper=halve, on=X.device),
        vt.Call(X, batch=Batch(X.bool(), False), pairs=[(X, None)], named={"a": X.T}, limits=Limits(0, 1)),
    ],
} | {
    kernel: [vt.Call(X)]
    for kernel in [
        *(chunked_sum, gram, top_two, nearest_zero, closure_of_sin, closure_of_cos, with_classes),
        *(with_tables, with_caches, with_partials, with_helpers, with_constants_of_the_process),
    ]
}
SIZES = {kernel: {"rows": 4, "cols": 8} for kernel in (chunked_sum, gram, top_two, with_partials)}
