"""The engines' products as veritune kernels: their arguments, references, spaces and defaults.

What differs between the engines is behind `Launcher`.
"""

import contextlib
import functools
import hashlib
import importlib
import inspect
import logging
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import torch

import veritune as vt
from veritune.storage.values import Config, Shape
from veritune.tuner.engines import spaces
from veritune.tuner.engines.engine import Engine
from veritune.tuner.engines.layers import (
    FP8,
    INT4_WEIGHTS,
    INT8,
    INT8_WEIGHTS,
    REALISTIC,
    ROUTINGS,
    Layer,
    split,
)
from veritune.tuner.engines.operands import Operand, expect_product, random_tokens, random_weights
from veritune.tuner.engines.routing import BLOCKS, Routes, block_index

_SORTED_BLOCKS = BLOCKS[4:]
_Decorator = Callable[[Callable[..., Any]], vt.Kernel]


@dataclass(frozen=True)
class Experts:
    """The operands of the experts' two products.

    The second product's input is not made from the first's output, so each is checked on exact inputs, and
    the activation between them, which no config changes, is not timed.

    Attributes:
        tokens, hidden: The input of the first product, and of the second, which has a row for each pair.
        sorted_hidden: `hidden` in the order of the slots, for each block size, if the engine can read it so.
    """

    tokens: Operand
    up: Operand
    hidden: Operand
    down: Operand
    routes: Routes
    sorted_hidden: Operand | None

    def hidden_sorted_for(self, block: int, rows: int) -> Operand:
        every = self.sorted_hidden
        assert every is not None
        at, scales = block_index(block, _SORTED_BLOCKS), every.scales
        scales = scales[at, :rows] if scales is not None and scales.dim() == 3 else scales
        return replace(every, values=every.values[at, :rows], scales=scales)


class ExpertOutputs(NamedTuple):
    """Both products, with a row for each pair. If there are `slots`, `up` has a row for each of those."""

    up: torch.Tensor
    down: torch.Tensor
    slots: torch.Tensor | None = None


@dataclass(frozen=True)
class Launcher(ABC):
    """Launches an installed engine's Triton kernels, through its own Python.

    The engine's modules are held only by name. So a scope has the `kernels`, and not the thousands of
    settings and caches that the modules lead to, for which each finalist would import the engine anew.

    Attributes:
        moe_name, gemm_name: The modules that launch the experts' products and the dense one.
        kernels: Their Triton functions.
        version: The engine's name and version.
    """

    engine: ClassVar[Engine]
    lists_foreign: ClassVar[bool]  # See `Routes`.
    dense_stages: ClassVar[int]

    moe_name: str
    gemm_name: str
    kernels: tuple[object, ...]
    version: str

    @property
    def moe(self) -> Any:
        return engine_module(self.moe_name)

    @property
    def gemm(self) -> Any:
        return engine_module(self.gemm_name)

    @abstractmethod
    def slot_count(self, layer: Layer, block: int) -> int:
        """The length of the engine's list of sorted pairs. It sets the grid, and the binary."""

    @abstractmethod
    def can_sort(self, layer: Layer) -> bool:
        """Whether some row would have the first product's output, and so the second's input, sorted."""

    @abstractmethod
    def present_row(self, layer: Layer) -> Config:
        """What the engine launches the experts with today: a row of its tables, or its default."""

    @abstractmethod
    def launch_experts(
        self, like: torch.Tensor, operands: Experts, layer: Layer, row: Config
    ) -> ExpertOutputs:
        """Runs both products. The outputs have the dtype and the device of `like`."""

    @abstractmethod
    def dense_product(self, *arguments: Any) -> torch.Tensor:
        """The engine's function for a dense product, which looks its own config up."""

    def experts_space(self, layer: Layer, device: spaces.Gpu) -> spaces.Grids:
        """Configs for both products at once."""
        return spaces.tile_grids(layer, device)

    @abstractmethod
    def down_space(self, layer: Layer, device: spaces.Gpu, rows: int) -> spaces.Grids:
        """Configs for the second product alone, given the first's BLOCK_SIZE_M."""

    def dense_space(self, layer: Layer, device: spaces.Gpu) -> spaces.Grids:
        return spaces.tile_grids(layer, device)

    def present_dense_row(self, layer: Layer) -> Config:
        with self.asking(load := self.gemm.get_w8a8_block_fp8_configs):
            table = load(layer.N, layer.K, layer.block_n, layer.block_k)
        if table:
            return nearest_row(table, layer.M)
        # The engines write this default inside the function that launches, so it cannot be asked for.
        tile = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": layer.block_n, "BLOCK_SIZE_K": layer.block_k}
        return tile | {"GROUP_SIZE_M": 32, "num_warps": 4, "num_stages": self.dense_stages}

    def launch_dense(
        self, like: torch.Tensor, tokens: Operand, weights: Operand, layer: Layer, row: Config
    ) -> Any:
        questions = []

        def load(*sizes: int) -> dict[int, Config]:
            questions.append(sizes)
            return {layer.M: dict(row)}

        with mock.patch.object(self.gemm, "get_w8a8_block_fp8_configs", load):
            operands = tokens.values, weights.values, tokens.scales, weights.scales
            product = self.dense_product(*operands, layer.block_shape, like.dtype)
        if not questions:  # Its default has run, and the row would pass unchecked.
            raise vt.NotApplicable(f"{self.engine.title} reads no table with its present settings")
        return product

    @contextlib.contextmanager
    def asking(self, loader: Any) -> Iterator[None]:
        """For a question to one of the engine's loaders, which must not remember what is about to change."""
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)  # It would say at each batch size that it has no table.
        try:
            yield
        except Exception as error:
            raise vt.InputError(
                f"{self.engine.title} cannot load its present tables: {_cause(error)}."
            ) from error
        finally:
            logging.disable(level)
            loader.cache_clear()

    def flags(self, like: torch.Tensor, layer: Layer) -> dict[str, Any]:
        """The keywords that both engines' launchers take for a layer's formats."""
        return {
            "compute_type": getattr(self.moe.tl, str(like.dtype).removeprefix("torch.")),
            **{f"use_{quant}": layer.quant == quant for quant in (FP8, INT8, INT8_WEIGHTS, INT4_WEIGHTS)},
            "per_channel_quant": layer.per_channel_quant and layer.quantises_tokens,
            "block_shape": layer.block_shape,
        }


def nearest_row(table: dict[int, Config], tokens: int) -> Config:
    return table[min(table, key=lambda key: abs(key - tokens))]


def scales_of(operand: Operand, layer: Layer) -> torch.Tensor | None:
    """An operand's scales as the engines hold them: flat, if a whole matrix has one."""
    is_flat = operand.scales is not None and not (layer.block_k or layer.per_channel_quant)
    return operand.scales.view(-1) if operand.scales is not None and is_flat else operand.scales


# Importing an engine.


def engine_module(name: str) -> Any:
    """For a launch. With `import_module`, each entry would ask for a `version`, which these kernels have."""
    return pkgutil.resolve_name(f"{name}:")


@contextlib.contextmanager
def importing(engine: Engine) -> Iterator[str]:
    """Yields the engine's name and version. Whatever goes wrong within is blamed on that version."""
    # On import the engines set variables, which would move Triton's cache and restart the fork server. With
    # no GPU, as where jobs are submitted, vLLM replaces `triton.jit` unless it is told that none is visible.
    environment = {} if torch.cuda.device_count() else {"CUDA_VISIBLE_DEVICES": ""}
    version = ""
    try:
        with mock.patch.dict("os.environ", environment):
            version = importlib.import_module(engine.name).__version__
            yield f"{engine.name} {version}"
    except Exception as error:
        raise engine.unusable(f"{version} cannot be used here ({_cause(error)})".lstrip()) from error


def _cause(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".:")


def expect_interface(module: ModuleType, **functions: str) -> None:
    """Raises unless each of a module's functions can be called with these keywords, and with no others."""
    for name, keywords in functions.items():
        try:
            inspect.signature(getattr(module, name)).bind(**dict.fromkeys(keywords.split()))
        except TypeError as error:
            raise TypeError(f"{name} has changed: {error}") from None


# The declarations.


def experts_kernel(launcher: Launcher) -> _Decorator:
    """Declares a function of (like, operands, layer, engine) as the kernel of the experts' two products.

    `like` and `engine` are there for the scope, which so shows the outputs' dtype and the engine's version.
    """

    def space(shape: Shape, device: spaces.Gpu) -> spaces.Grids:
        if (layer := _layer(shape)).row is None:
            return launcher.experts_space(layer, device)
        up, down = split(layer.given_row)
        block = up.get("BLOCK_SIZE_M")  # In a table that is being checked, it may be anything.
        grids = launcher.down_space(layer, device, block) if block in BLOCKS else []
        return grids or [{name: [value] for name, value in down.items()}]

    def default(shape: Shape) -> Config:
        layer = _layer(shape)
        return launcher.present_row(layer) if layer.row is None else split(layer.given_row)[1]

    def inputs(dtype: torch.dtype, device: torch.device, **sizes: Any) -> tuple[Any, ...]:
        layer = _layer({"routing": REALISTIC} | sizes)
        columns = layer.N * (2 if layer.gated else 1)
        up, down = _weights(layer, ((layer.E, columns, layer.K), (layer.E, layer.K, layer.N)), dtype, device)
        routes = Routes.random(layer, launcher.slot_count, launcher.lists_foreign, device)
        tokens = random_tokens(layer, layer.M, layer.K, dtype, device)
        hidden = random_tokens(layer, layer.pairs, layer.N, dtype, device)
        slots = routes.slots[-len(_SORTED_BLOCKS) :].clamp(max=layer.pairs - 1)
        operands = Experts(
            tokens, up, hidden, down, routes, hidden.rows(slots) if launcher.can_sort(layer) else None
        )
        return torch.randn(2, dtype=dtype, device=device), operands, layer, launcher.version

    return _tunable(launcher, launcher.moe)(
        space=space,
        default=default,
        buckets={"M": "pow2", "routing": ROUTINGS[-1:]},
        inputs=inputs,
        reference=_exact_experts,
        compare=_compare_experts,
    )


def dense_kernel(launcher: Launcher) -> _Decorator:
    """Declares a function of (like, tokens, weights, layer, engine) as the kernel of a block-fp8 product."""

    def space(shape: Shape, device: spaces.Gpu) -> spaces.Grids:
        return launcher.dense_space(_layer(shape), device)

    def default(shape: Shape) -> Config:
        layer = _layer(shape)
        return launcher.present_dense_row(layer) if layer.row is None else layer.given_row

    def inputs(dtype: torch.dtype, device: torch.device, **sizes: Any) -> tuple[Any, ...]:
        layer = Layer(**sizes)
        [weights] = _weights(layer, ((layer.N, layer.K),), dtype, device)
        tokens = random_tokens(layer, layer.M, layer.K, dtype, device)
        return torch.randn(2, dtype=dtype, device=device), tokens, weights, layer, launcher.version

    def reference(tokens: Operand, weights: Operand) -> torch.Tensor:
        return tokens.exact() @ weights.exact().T

    def compare(got: torch.Tensor, exact: torch.Tensor, arguments: tuple[Any, ...]) -> None:
        *_, layer, _ = arguments
        expect_product("the product", got, exact, layer, layer.K)

    return _tunable(launcher, launcher.gemm)(
        space=space,
        default=default,
        buckets={"M": "pow2"},
        inputs=inputs,
        reference=reference,
        compare=compare,
    )


def _tunable(launcher: Launcher, module: ModuleType) -> Callable[..., _Decorator]:
    """`vt.tunable`, with the arguments that all of an engine's kernels share."""
    source = hashlib.sha256(inspect.getsource(module).encode()).hexdigest()
    return functools.partial(
        vt.tunable, shape=lambda layer: layer.sizes, unscoped="layer", version=f"{launcher.version} {source}"
    )


def _layer(shape: Any) -> Layer:
    return Layer(**shape)


def _weights(
    layer: Layer, sizes: tuple[tuple[int, ...], ...], dtype: torch.dtype, device: torch.device
) -> list[Operand]:
    return _kept_weights(replace(layer, M=0, routing=0, row=None), sizes, dtype, device)


@functools.lru_cache(maxsize=1)
def _kept_weights(
    layer: Layer, sizes: tuple[tuple[int, ...], ...], dtype: torch.dtype, device: torch.device
) -> list[Operand]:
    """Every batch size has the same weights. Making them must not change what is drawn for the tokens."""
    with torch.random.fork_rng([device] if torch.device(device).type == "cuda" else []):
        torch.manual_seed(0)
        return [random_weights(layer, each, dtype, device) for each in sizes]


def _exact_experts(operands: Experts, layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    """Both products in float32, one expert at a time. The pairs of other GPUs' experts get zeros."""
    experts, order = operands.routes.ids.flatten().sort()
    counts = (experts + 1).bincount(minlength=layer.E + 1).tolist()

    def product(inputs: torch.Tensor, weights: Operand) -> torch.Tensor:
        outputs = inputs.new_zeros(layer.pairs, weights.values.shape[1])
        parts = inputs.split(counts)[1:], weights.exact_matrices(), outputs.split(counts)[1:]
        for rows, matrix, out in zip(*parts, strict=True):
            if len(rows):
                torch.mm(rows, matrix.T, out=out)
        return outputs[order.argsort()]

    up = product(operands.tokens.exact()[order // layer.topk], operands.up)
    down = product(operands.hidden.exact()[order], operands.down)
    return up, down.mul_(operands.routes.weights.view(-1, 1))


def _compare_experts(got: ExpertOutputs, exact: tuple[torch.Tensor, ...], arguments: tuple[Any, ...]) -> None:
    _, operands, layer, _ = arguments
    up, down, slots = got
    up, is_local = up.flatten(0, -2), operands.routes.ids.flatten() >= 0
    if slots is not None:
        rows = torch.arange(len(slots), device=slots.device)
        up = up[rows.new_zeros(layer.pairs + 1).scatter_(0, slots.long(), rows)[:-1]]
    expect_product("the first product", up, exact[0], layer, layer.K, is_local)
    written = None if operands.routes.lists_foreign else is_local
    expect_product("the second product", down.flatten(0, -2), exact[1], layer, layer.N, written)
