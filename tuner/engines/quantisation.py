"""Reads the quantisation that a model's config declares, in the format of each tool that quantises."""

from collections.abc import Mapping
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.wording import shown
from veritune.tuner.engines.layers import FP8, INT4_WEIGHTS, INT8, INT8_WEIGHTS

# The fields of a `Layer` that say how it is quantised.
Quantisation = dict[str, Any]


def declared_in(config: Mapping[str, Any]) -> Quantisation | None:
    """The quantisation that a config declares. None if the engines' Triton kernels do not run it."""
    match config.get("quantization_config") or None:
        case None | {"quant_algo": None}:  # ModelOpt may have quantised only the KV cache.
            return {}
        case _ if config.get("expert_dtype", "fp8") != "fp8":
            return None
        case {"quant_method": "fp8" | "blockwise_int8" as method, "weight_block_size": block} if block:
            return with_blocks({"quant": FP8 if method == "fp8" else INT8}, block)
        case {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK"} as declared:
            return with_blocks(
                {"quant": FP8}, [declared.get("block_size_out"), declared.get("block_size_in")]
            )
        case {"quant_method": "fp8"} | {"quant_algo": "FP8"} | {"qformat_weight": "fp8_e4m3"}:
            return {"quant": FP8}
        case {"quant_method": "fbgemm_fp8" | "w8a8_fp8" | "w8a8_int8" | "experts_int8" as method}:
            quant = {"w8a8_int8": INT8, "experts_int8": INT8_WEIGHTS}.get(method, FP8)
            return {"quant": quant, "per_channel_quant": True}
        case {"quant_method": "gptq" | "awq" | "auto-round" as method, "bits": 4 | 8 as bits} as declared:
            has_zeros = declared.get("zero_point", True) if method == "awq" else not declared.get("sym", True)
            return _weights_only(bits, declared.get("group_size", -1), has_zeros)
        case {"quant_method": "compressed-tensors"} as declared:
            # With no scheme, only the KV cache is quantised.
            return _compressed(scheme) if (scheme := _scheme_of_experts(declared)) else {}
    return None


def _scheme_of_experts(declared: Mapping[str, Any]) -> Mapping[str, Any]:
    groups = declared.get("config_groups")
    schemes = [each for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []
    of_experts = [scheme for scheme in schemes if "expert" in str(scheme.get("targets"))]
    return next(iter(of_experts or schemes), {})


def described(config: Mapping[str, Any]) -> str:
    """Names a quantisation. A method such as GPTQ has several formats, so it also says which."""
    declared = config["quantization_config"]
    if config.get("expert_dtype", "fp8") != "fp8" or not isinstance(declared, dict):
        return shown(config.get("expert_dtype") or declared)
    method = declared.get("quant_algo") or declared.get("quant_method") or declared.get("qformat_weight")
    name, scheme = shown(method) if method else "an unnamed method", _scheme_of_experts(declared)
    match declared, scheme.get("weights"), scheme.get("input_activations"):
        case {"bits": int(bits)}, _, _:
            return f"{name} in {bits} bits"
        case _, {"type": "int" | "float" as kind, "num_bits": int(bits)}, {"num_bits": int(token_bits)}:
            return f"{name} with {bits}-bit {kind} weights and {token_bits}-bit activations"
        case _, {"type": "int" | "float" as kind, "num_bits": int(bits)}, _:
            return f"{name} with {bits}-bit {kind} weights and 16-bit activations"
    return name


def _compressed(scheme: Mapping[str, Any]) -> Quantisation | None:
    weights: Any = scheme.get("weights")
    match weights, scheme.get("input_activations"):
        case {"type": "int", "num_bits": 4 | 8 as bits}, None:
            return _weights_only(bits, weights.get("group_size") or -1, not weights.get("symmetric", True))
        case {"type": "float" | "int" as kind, "num_bits": 8}, {"num_bits": 8}:
            found: Quantisation = {"quant": FP8 if kind == "float" else INT8}
            if weights.get("strategy") == "block":
                return with_blocks(found, weights.get("block_structure"))
            if weights.get("strategy") in ("tensor", "channel"):
                return found | {"per_channel_quant": weights["strategy"] == "channel"}
    return None


def _weights_only(bits: int, group: object, has_zeros: bool) -> Quantisation:
    found = {"quant": INT4_WEIGHTS if bits == 4 else INT8_WEIGHTS, "zero_points": bool(has_zeros)}
    return found | {"per_channel_quant": True} if group == -1 else with_blocks(found, [0, group])


def with_blocks(found: Quantisation, block: object) -> Quantisation:
    """The same quantisation, with a scale for each block."""
    match block:
        case [int(n), int(k)] if n >= 0 and k >= 16 and k.bit_count() == 1:
            return found | {"block_n": n, "block_k": k, "per_channel_quant": False}
    raise InputError(
        f"The block shape is {block!r:.60}. It must be two sizes such as 128,128, or 0,128 for groups."
    )
