"""What one GPU multiplies in a model's layer, and the rows of configs that the engines launch it with."""

import json
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any
from urllib.parse import parse_qsl, urlencode

from veritune.storage.values import Config, Value

FP8, INT8, INT8_WEIGHTS, INT4_WEIGHTS = QUANTS = "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16"
REALISTIC, EVEN, SKEWED, CONCENTRATED = ROUTINGS = 1, 2, 3, 4
_DOWN = "down_"


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The sizes of the experts' two products, or of a dense product if `E` is 0. They are a kernel's shape.

    Attributes:
        M: Tokens in a batch.
        E: Experts on this GPU, the `shared` one included.
        N, K: An expert's intermediate size on this GPU and the hidden size; or a dense weight's sizes.
        topk: Experts that a token goes to, the `shared` one included.
        gated: The first product makes a gate too, and so has 2N columns.
        ep: GPUs that share out the experts. Tokens also go to the experts of the others.
        shared: 1 if the engine runs the shared expert as one more of these, which every token goes to.
        quant: One of `QUANTS`, as the engines call them. None for 16-bit weights.
        block_n, block_k: Weights with one scale. With `block_n` 0, each row has groups of `block_k`.
        per_channel_quant: Each row of the weights has a scale, and so does each quantised token.
        zero_points: Each group of weights has its own zero.
        routing: One of `ROUTINGS`. It is a size so that a winner is checked on them all, as on every M.
        row: A row to start from, as `starting_from` spells it. Configs are then for the second product alone.
    """

    M: int = 0
    E: int = 0
    N: int
    K: int
    topk: int = 0
    gated: bool = True
    ep: int = 1
    shared: int = 0
    quant: str | None = None
    block_n: int = 0
    block_k: int = 0
    per_channel_quant: bool = False
    zero_points: bool = False
    routing: int = 0
    row: str | None = None

    @property
    def sizes(self) -> dict[str, Value]:
        """The fields that do not have their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {f.name: value for f, value in values if f.default is MISSING or value != f.default}

    @property
    def kind(self) -> str:
        return "moe" if self.E else "gemm"

    @property
    def pairs(self) -> int:
        """The pairs of a token and an expert in a batch. Each is a row of both products."""
        return self.M * self.topk

    @property
    def routed_experts(self) -> int:
        """The experts among which the router chooses, on all GPUs."""
        return (self.E - self.shared) * self.ep

    @property
    def quantises_tokens(self) -> bool:
        return self.quant in (FP8, INT8)

    @property
    def has_groups(self) -> bool:
        """Whether the weights are scaled in groups, as by GPTQ and AWQ. That has its own kernel."""
        return bool(self.block_k and not self.block_n)

    @property
    def block_shape(self) -> list[int] | None:
        return [self.block_n, self.block_k] if self.block_k else None

    @property
    def given_row(self) -> dict[str, Any]:
        return {name: json.loads(text) for name, text in parse_qsl(self.row or "")}

    def starting_from(self, row: Config) -> "Layer":
        """The row is spelt without commas, at which the command that reproduces a failure would cut it."""
        return replace(self, row=urlencode({name: json.dumps(row[name]) for name in sorted(row)}))

    def row_for(self, config: Config) -> Config:
        """The whole row that a config stands for."""
        if self.row is None or not self.E:
            return config
        return joined(split(self.given_row)[0], config)


def split(row: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """A row's configs for the first product and for the second, which may share the first's."""
    up = {name: value for name, value in row.items() if not name.startswith(_DOWN)}
    down = {name.removeprefix(_DOWN): value for name, value in row.items() if name not in up}
    return up, down or without_tma(up)


def joined(up: Config, down: Config | None) -> dict[str, Any]:
    """The inverse of `split`."""
    if not down or down == without_tma(up):
        return dict(up)
    return {**up, **{_DOWN + name: value for name, value in down.items()}}


def without_tma(config: Config) -> dict[str, Any]:
    """USE_TMA is an order to the engine, and means something else for each product."""
    return {name: value for name, value in config.items() if name != "USE_TMA"}
