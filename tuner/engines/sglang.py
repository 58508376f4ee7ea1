"""SGLang's Triton kernels, launched as its `fused_experts_impl` does. Importing this imports SGLang."""

import importlib
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from veritune.storage.values import Config
from veritune.tuner.engines import spaces
from veritune.tuner.engines.engine import SGLANG
from veritune.tuner.engines.layers import FP8, INT4_WEIGHTS, Layer, joined, split, without_tma
from veritune.tuner.engines.operands import Operand
from veritune.tuner.engines.products import (
    ExpertOutputs,
    Experts,
    Launcher,
    dense_kernel,
    engine_module,
    expect_interface,
    experts_kernel,
    importing,
    scales_of,
)

# SGLang's launcher quantises the tokens itself, with these. Ours are quantised already.
_QUANTISERS = (
    "scaled_fp8_quant",
    "per_token_quant_int8",
    "per_token_group_quant_int8",
    "sglang_per_token_group_quant_int8",
)
_LOADER = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config"
_SPLIT_UP_TO = 128  # Tokens. More fill the GPU without a split of K.


class SglangLauncher(Launcher):
    """SGLang 1.0."""

    engine, lists_foreign, dense_stages = SGLANG, True, 3

    @property
    def loader(self) -> Any:
        return engine_module(_LOADER)

    def slot_count(self, layer: Layer, block: int) -> int:
        return (rows := _sorted_rows(layer, block)) + -rows % 4

    def can_sort(self, layer: Layer) -> bool:
        return not layer.has_groups

    def present_row(self, layer: Layer) -> Config:
        # The loader reads one setting of a running server, and there is none here.
        settings = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
        with (
            self.asking(self.loader.get_moe_configs),
            mock.patch.object(self.loader, "get_exec", lambda: settings),
        ):
            up, (down, _) = self.loader.try_get_optimal_moe_config(
                w1_shape=(layer.E, 2 * layer.N, layer.K),
                w2_shape=(layer.E, layer.K, layer.N // (2 if layer.quant == INT4_WEIGHTS else 1)),
                top_k=layer.topk,
                dtype=layer.quant,
                M=layer.M,
                block_shape=layer.block_shape,
                per_channel_quant=layer.per_channel_quant and layer.quantises_tokens,
                return_down_config=True,
            )
        return joined(up, down)

    def down_space(self, layer: Layer, device: spaces.Gpu, rows: int) -> spaces.Grids:
        grids = spaces.tile_grids(layer, device, [rows])
        has_tma = spaces.has_tma(device) and (layer.quant is None or (layer.quant == FP8 and layer.block_n))
        return [*grids, *spaces.extended(grids, USE_TMA=[True])] if has_tma and rows >= 16 else grids

    def dense_space(self, layer: Layer, device: spaces.Gpu) -> spaces.Grids:
        grids = spaces.tile_grids(layer, device)
        if device.arch != "sm_90" or layer.M > _SPLIT_UP_TO:
            return grids
        return [*grids, *spaces.extended(grids, SWAP_AB=[True], SPLIT_K=[1, 2, 4, 8, 16])]

    def launch_experts(
        self, like: torch.Tensor, operands: Experts, layer: Layer, row: Config
    ) -> ExpertOutputs:
        (up, down), routes, hidden = split(row), operands.routes, operands.hidden
        block, is_sorted = up["BLOCK_SIZE_M"], bool(down.get("USE_TMA")) and self.can_sort(layer)
        slots, owners, total = routes.sorted_for(block, self.slot_count(layer, block))

        def multiply(
            a: Operand, b: Operand, rows: tuple[int, ...], config: Config, **options: Any
        ) -> torch.Tensor:
            c, scales = like.new_empty(*rows, b.values.shape[1]), scales_of(a, layer)
            quantisers: dict[str, Any] = dict.fromkeys(_QUANTISERS, lambda *_, **__: (a.values, scales))
            # Its cache of descriptors would keep every guarded copy of the weights alive.
            with mock.patch.multiple(self.moe, **quantisers, _B_DESC_CACHE=OrderedDict()):
                self.moe.invoke_fused_moe_kernel(
                    A=a.values,
                    B=b.values,
                    bias=None,
                    C=c,
                    A_scale=scales,
                    B_scale=scales_of(b, layer),
                    B_zp=b.zeros,
                    topk_weights=routes.weights,
                    topk_ids=routes.ids,
                    sorted_token_ids=slots,
                    expert_ids=owners,
                    num_tokens_post_padded=total,
                    config=without_tma(config) | {"BLOCK_SIZE_M": block},
                    filter_expert=layer.ep > 1,
                    **self.flags(like, layer),
                    **options,
                )
            return c

        rows = _sorted_rows(layer, block) if is_sorted else layer.pairs
        options: dict[str, Any] = {"c_sorted": is_sorted, "b_use_tma": bool(up.get("USE_TMA"))}
        first = multiply(
            operands.tokens, operands.up, (rows,), up, mul_routed_weight=False, top_k=layer.topk, **options
        )
        hidden = operands.hidden_sorted_for(block, rows) if is_sorted else hidden
        options = {"a_use_tma": is_sorted, "b_use_tma": is_sorted, "router_topk": layer.topk}
        second = multiply(
            hidden, operands.down, (layer.M, layer.topk), down, mul_routed_weight=True, top_k=1, **options
        )
        return ExpertOutputs(first, second, slots if is_sorted else None)

    def dense_product(self, *arguments: Any) -> torch.Tensor:
        return self.gemm.w8a8_block_fp8_matmul_triton(*arguments)  # type: ignore[no-any-return]


def _sorted_rows(layer: Layer, block: int) -> int:
    """The most rows that padding can make. SGLang counts the experts of other GPUs as one more."""
    return layer.pairs + min(layer.pairs, layer.E + 1) * (block - 1)


def _import_sglang() -> SglangLauncher:
    with importing(SGLANG) as version:
        moe = importlib.import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels")
        gemm = importlib.import_module("sglang.kernels.ops.gemm.fp8_kernel")
        loader = importlib.import_module(_LOADER)
        expect_interface(
            moe,
            invoke_fused_moe_kernel="A B bias C A_scale B_scale B_zp topk_weights topk_ids sorted_token_ids "
            "expert_ids num_tokens_post_padded mul_routed_weight top_k config compute_type use_fp8_w8a8 "
            "use_int8_w8a8 use_int8_w8a16 use_int4_w4a16 per_channel_quant block_shape a_use_tma b_use_tma "
            "c_sorted filter_expert router_topk",
        )
        expect_interface(
            gemm,
            w8a8_block_fp8_matmul_triton="A B As Bs block_size output_dtype",
            get_w8a8_block_fp8_configs="N K block_n block_k",
        )
        expect_interface(
            loader,
            try_get_optimal_moe_config="w1_shape w2_shape top_k dtype M block_shape per_channel_quant "
            "return_down_config",
            get_exec="",
        )
        for name in (*_QUANTISERS, "_B_DESC_CACHE"):
            getattr(moe, name)
        kernels = moe.fused_moe_kernel, moe.fused_moe_kernel_gptq_awq, gemm._w8a8_block_fp8_matmul
        return SglangLauncher(moe.__name__, gemm.__name__, kernels, version)


LAUNCHER = _import_sglang()


@experts_kernel(LAUNCHER)
def sglang_moe(
    like: torch.Tensor, operands: Experts, layer: Layer, engine: str, *, config: Config
) -> ExpertOutputs:
    return LAUNCHER.launch_experts(like, operands, layer, layer.row_for(config))


@dense_kernel(LAUNCHER)
def sglang_gemm(
    like: torch.Tensor, tokens: Operand, weights: Operand, layer: Layer, engine: str, *, config: Config
) -> Any:
    return LAUNCHER.launch_dense(like, tokens, weights, layer, config)
