"""vLLM's Triton kernels, launched as its `TritonExperts` launches them. Importing this imports vLLM."""

import importlib
from typing import Any
from unittest import mock

import torch

from veritune.storage.values import Config
from veritune.tuner.engines import spaces
from veritune.tuner.engines.engine import VLLM
from veritune.tuner.engines.layers import (
    FP8,
    INT4_WEIGHTS,
    INT8,
    INT8_WEIGHTS,
    Layer,
    joined,
    split,
    without_tma,
)
from veritune.tuner.engines.operands import Operand
from veritune.tuner.engines.products import (
    ExpertOutputs,
    Experts,
    Launcher,
    dense_kernel,
    expect_interface,
    experts_kernel,
    importing,
    nearest_row,
    scales_of,
)

_PRODUCT = (
    "A B C B_scale topk_weights sorted_token_ids expert_ids num_tokens_post_padded mul_routed_weight top_k"
)
_PRODUCT += " config compute_type use_int8_w8a16 use_int4_w4a16 block_shape"


class VllmLauncher(Launcher):
    """vLLM 0.36."""

    engine, lists_foreign, dense_stages = VLLM, False, 2

    def slot_count(self, layer: Layer, block: int) -> int:
        return layer.pairs + min(layer.pairs, layer.E * layer.ep) * (block - 1)

    def can_sort(self, layer: Layer) -> bool:
        return self.engine.reads_down_table(layer, "bfloat16", "H100")

    def present_row(self, layer: Layer) -> Config:
        packed = 2 if layer.quant == INT4_WEIGHTS else 1
        with self.asking(load := self.moe.get_moe_configs):
            up = self.moe.try_get_optimal_moe_config(
                w1_shape=(layer.E, 2 * layer.N, layer.K),
                w2_shape=(layer.E, layer.K, layer.N // packed),
                top_k=layer.topk,
                dtype=None if layer.quant == INT8 else layer.quant,
                M=layer.M,
                block_shape=layer.block_shape,
            )
            downs = self.can_sort(layer) and load(layer.E, layer.N, FP8, 128, 128, down_moe=True)
        down = nearest_row(downs, layer.M) if downs else {}
        return joined(up, down if down.get("USE_TMA") else None)

    def experts_space(self, layer: Layer, device: spaces.Gpu) -> spaces.Grids:
        grids = spaces.tile_grids(layer, device)
        return spaces.extended(grids, SPLIT_K=[1]) if layer.has_groups else grids  # That kernel requires it.

    def down_space(self, layer: Layer, device: spaces.Gpu, rows: int) -> spaces.Grids:
        # The activation then works on the padding too. It is not timed here, so the padding must be small.
        if layer.pairs < layer.E * rows:
            return []
        return spaces.extended(spaces.tile_grids(layer, device, [rows]), USE_TMA=[True])

    def launch_experts(
        self, like: torch.Tensor, operands: Experts, layer: Layer, row: Config
    ) -> ExpertOutputs:
        (up, down), routes, hidden = split(row), operands.routes, operands.hidden
        block = up["BLOCK_SIZE_M"]
        aligned = routes.sorted_for(block, self.slot_count(layer, block))
        # vLLM decides whether to sort at all: it does not when most experts are idle.
        with mock.patch.object(self.moe, "moe_align_block_size", lambda *_, **__: aligned):
            slots, owners, total = self.moe._prepare_expert_assignment(
                topk_ids=routes.ids,
                config=up,
                num_tokens=layer.M,
                top_k_num=layer.topk,
                global_num_experts=layer.E * layer.ep,
                expert_map=routes.owners if layer.ep > 1 else None,  # Only whether there is one matters.
                use_int8_w8a16=layer.quant == INT8_WEIGHTS,
                use_int4_w4a16=layer.quant == INT4_WEIGHTS,
                block_shape=layer.block_shape,
            )
        is_sorted = slots is not None and self._sorts(like, layer, block, down)

        def multiply(
            a: Operand, b: Operand, rows: tuple[int, int], is_up: bool, config: Config
        ) -> torch.Tensor:
            c, flags = like.new_empty(*rows, b.values.shape[1]), self.flags(like, layer)
            common: dict[str, Any] = {
                "A": a.values,
                "B": b.values,
                "C": c,
                "B_scale": scales_of(b, layer),
                "config": dict(config),
            }
            common |= {"sorted_token_ids": slots, "expert_ids": owners, "num_tokens_post_padded": total}
            common |= {"topk_weights": None if is_up else routes.weights, "mul_routed_weight": not is_up}
            common |= {"top_k": layer.topk if is_up else 1}
            if layer.has_groups:
                del flags["use_fp8_w8a8"], flags["use_int8_w8a8"], flags["per_channel_quant"]
                self.moe.invoke_fused_moe_wna16_triton_kernel(
                    **common, **flags, B_zp=b.zeros, num_input_tokens=layer.M
                )
            else:
                order = {"C_is_sorted" if is_up else "A_is_sorted": is_sorted}
                self.moe.invoke_fused_moe_triton_kernel(
                    **common, **flags, **order, A_scale=scales_of(a, layer)
                )
            return c

        pairs = layer.M, layer.topk
        first = multiply(operands.tokens, operands.up, (len(slots), 1) if is_sorted else pairs, True, up)
        if is_sorted:
            hidden = operands.hidden_sorted_for(block, len(slots))
            down = without_tma(down) | {"BLOCK_SIZE_M": block}
        second = multiply(hidden, operands.down, pairs, False, down if is_sorted else up)
        return ExpertOutputs(first, second, slots if is_sorted else None)

    def _sorts(self, like: torch.Tensor, layer: Layer, block: int, down: Config) -> bool:
        """Whether vLLM follows a row of its `_down` table. If not, both products have the first's config."""
        if not (down.get("USE_TMA") and self.can_sort(layer) and like.dtype == torch.bfloat16):
            return False
        fits = block % 16 == 0 and layer.K % down["BLOCK_SIZE_N"] == 0
        return fits and bool(self.moe.current_platform.is_device_capability(90))

    def dense_product(self, *arguments: Any) -> torch.Tensor:
        return self.gemm.w8a8_triton_block_scaled_mm(*arguments)  # type: ignore[no-any-return]


def _import_vllm() -> VllmLauncher:
    with importing(VLLM) as version:
        moe = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
        gemm = importlib.import_module("vllm.model_executor.layers.quantization.utils.fp8_utils")
        expect_interface(
            moe,
            invoke_fused_moe_triton_kernel=f"{_PRODUCT} A_scale use_fp8_w8a8 use_int8_w8a8 per_channel_quant "
            "A_is_sorted C_is_sorted",
            invoke_fused_moe_wna16_triton_kernel=f"{_PRODUCT} B_zp num_input_tokens",
            _prepare_expert_assignment="topk_ids config num_tokens top_k_num global_num_experts expert_map "
            "use_int8_w8a16 use_int4_w4a16 block_shape",
            try_get_optimal_moe_config="w1_shape w2_shape top_k dtype M block_shape",
            get_moe_configs="E N dtype block_n block_k down_moe",
        )
        expect_interface(
            gemm,
            w8a8_triton_block_scaled_mm="A B As Bs block_size output_dtype",
            get_w8a8_block_fp8_configs="N K block_n block_k",
        )
        kernels = moe.fused_moe_kernel, moe.fused_moe_kernel_gptq_awq, gemm._w8a8_triton_block_scaled_mm
        return VllmLauncher(moe.__name__, gemm.__name__, kernels, version)


LAUNCHER = _import_vllm()


@experts_kernel(LAUNCHER)
def vllm_moe(
    like: torch.Tensor, operands: Experts, layer: Layer, engine: str, *, config: Config
) -> ExpertOutputs:
    return LAUNCHER.launch_experts(like, operands, layer, layer.row_for(config))


@dense_kernel(LAUNCHER)
def vllm_gemm(
    like: torch.Tensor, tokens: Operand, weights: Operand, layer: Layer, engine: str, *, config: Config
) -> Any:
    return LAUNCHER.launch_dense(like, tokens, weights, layer, config)
