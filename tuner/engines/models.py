"""Works out the layers that one GPU runs, from a model's config and the user's options.

Families spell the same sizes differently. Each size has a list of spellings here, the most specific first,
so a new family that keeps to the usual ones needs no change.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from veritune.storage.bucket import is_size
from veritune.storage.errors import InputError, located
from veritune.storage.values import dtype_name
from veritune.storage.wording import listing, shown
from veritune.tuner.engines.config_file import read_config
from veritune.tuner.engines.layers import FP8, INT4_WEIGHTS, INT8, QUANTS, Layer
from veritune.tuner.engines.quantisation import Quantisation, declared_in, described, with_blocks

_SPELLINGS = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "top_k": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
        *("moe_top_k", "moe_topk", "moe_k"),
    ),
    "hidden_size": ("moe_latent_size", "moe_hidden_size", "hidden_size", "d_model", "dim"),
    "intermediate_size": (
        *("moe_intermediate_size", "expert_hidden_dim", "expert_intermediate_size", "expert_ffn_hidden_size"),
        *("ffn_hidden_size", "intermediate_size"),
    ),
}
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
_SHARED_SIZE = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"),
    "share_expert_dim",
)
_DENSE_SIZE = (
    *("dense_intermediate_size", "first_dense_intermediate_size", "intermediate_size_mlp"),
    *("intermediate_size", "hidden_dim", "ffn_hidden_size"),
)
# Any of these says that some layers of a mixture-of-experts model have no experts.
_DENSE_LAYERS = (
    *("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "mlp_only_layers"),
    *("dense_intermediate_size", "expert_ffn_hidden_size"),
)
# Each is a number n, if every nth layer has experts, or a list that says so of each layer.
_SPARSE_LAYERS = (
    *("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", "moe_layer_freq"),
    "mlp_layer_types",
)
_ALIASES = {"fp8": FP8, "int8": INT8, "int4": INT4_WEIGHTS}
_SMALLEST_GROUP = 32


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How a model is spread over GPUs, and values in place of its own. `vt.tables` describes them."""

    tp: int = 1
    ep: int = 1
    experts: int | None = None
    top_k: int | None = None
    hidden_size: int | None = None
    intermediate_size: int | None = None
    gated: bool | None = None
    fuse_shared_expert: bool | None = None
    dtype: object = None
    quant: str | None = None
    block_shape: Sequence[int] | None = None
    per_channel: bool | None = None
    zero_points: bool | None = None
    gemms: Sequence[Sequence[int]] | None = None

    def __post_init__(self) -> None:
        for name in ("tp", "ep", *_SPELLINGS):
            if (value := getattr(self, name)) is not None:
                _expect_size(value, _flag(name))
        if self.tp % self.ep and self.ep % self.tp:
            raise InputError(f"--ep {self.ep} and --tp {self.tp} do not fit: one must divide the other.")
        for sizes in self.gemms or ():
            if len(sizes) != 2 or not all(is_size(size) and size > 0 for size in sizes):
                raise InputError(f"--gemm takes two positive whole numbers, N and K, not {list(sizes)}.")


class ModelConfig:
    """A model's config, with the user's options on top of it. With no `source` there are only those."""

    def __init__(self, source: str | os.PathLike[str] | None, options: ModelOptions) -> None:
        self._options, self._name = options, "The model" if source is None else os.fspath(source)
        self._config = {} if source is None else read_config(self._name)
        with located(None if source is None else self._name):
            self._quantisation = _quantisation(self._config, options)
            self.dtype = _dtype(self._config, options)

    @property
    def architecture(self) -> str:
        names = self._config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def experts(self) -> int:
        return self._size("experts")

    @property
    def has_one_shared_expert(self) -> bool:
        """Whether it has a single shared expert, which is as large as the others."""
        return self._shared_size == self._size("intermediate_size")

    @property
    def is_compressed_int4(self) -> bool:
        """Whether it is int4 from compressed-tensors. Such checkpoints keep the shared expert in 16 bits."""
        declared = self._config.get("quantization_config")
        is_compressed = isinstance(declared, dict) and declared.get("quant_method") == "compressed-tensors"
        return is_compressed and self._quantisation.get("quant") == INT4_WEIGHTS

    def layers(self, fuses_shared_expert: bool) -> list[Layer]:
        """Those that have tables: the experts, and the dense products if they are in block fp8."""
        has_experts = self._options.experts or (self._find(*_SPELLINGS["experts"]) or 0) > 1
        layers = [self._experts(fuses_shared_expert)] if has_experts else []
        quantisation = self._quantisation
        if quantisation.get("quant") == FP8 and quantisation.get("block_n"):
            sizes = self._options.gemms or [*self._attention(), *self._feed_forward(layers)]
            layers += [Layer(N=n, K=k, **quantisation) for n, k in dict.fromkeys(map(tuple, sizes))]
        elif self._options.gemms:
            raise InputError("--gemm needs block fp8, as in --quant fp8 --block-shape 128,128.")
        if not layers and not self._config:
            raise InputError(f"Name a model, or give {listing(map(_flag, _SPELLINGS))}.")
        if not layers:
            raise InputError(
                f"{self._name} has no experts and no block-fp8 products, so no table applies to it. "
                "If it does have experts, give --experts."
            )
        return layers

    def _experts(self, fuses_shared_expert: bool) -> Layer:
        options, quantisation = self._options, dict(self._quantisation)
        experts, top_k, hidden, intermediate = map(self._size, _SPELLINGS)
        if top_k > experts:
            raise InputError(f"{self._name} sends a token to {top_k} experts, but has only {experts}.")
        if experts % options.ep:
            raise InputError(f"{self._name} has {experts} experts, which --ep {options.ep} does not divide.")
        if fuses_shared_expert and options.ep > 1:
            raise InputError("The shared expert cannot be fused with the others when --ep shares them out.")
        # The GPUs of --tp that share out the experts do not also cut each of them.
        n = self._shard(intermediate, "intermediate size", max(options.tp // options.ep, 1))
        if not quantisation.get("block_n") and (group := quantisation.get("block_k")):
            while group > _SMALLEST_GROUP and (n % group or hidden % group):
                group //= 2  # The engines do the same, and repeat the scales.
            quantisation["block_k"] = group
        for block in filter(None, map(quantisation.get, ("block_n", "block_k"))):
            if n % block or hidden % block:
                raise InputError(
                    f"{self._name} is quantised in blocks of {block}, which do not divide an expert of {n} "
                    f"by {hidden} on each GPU. Lower --tp, or share the experts out with --ep."
                )
        if quantisation.get("quant") == INT4_WEIGHTS and "block_k" not in quantisation:
            raise InputError(
                "The engines' Triton kernels take int4 only in groups, as in --block-shape 0,128."
            )
        gated = self._config.get("mlp_hidden_act") != "relu2" if options.gated is None else options.gated
        shared = int(fuses_shared_expert)
        sizes: dict[str, Any] = {
            "E": experts // options.ep + shared,
            "N": n,
            "K": hidden,
            "topk": top_k + shared,
        }
        return Layer(**sizes, gated=gated, ep=options.ep, shared=shared, **quantisation)

    def _attention(self) -> Iterator[tuple[int, int]]:
        """The N and K of attention's projections, merged as the engines merge them."""
        find, tp = self._find, self._options.tp
        if not ((hidden := self._dense_hidden) and (all_heads := find("num_attention_heads", "n_heads"))):
            return
        heads = self._shard(all_heads, "number of attention heads", tp)
        if latent := find("kv_lora_rank"):
            plain, rope, value = (find(f"{part}_head_dim") or 0 for part in ("qk_nope", "qk_rope", "v"))
            query_latent = find("q_lora_rank")
            yield (query_latent or 0) + latent + rope, hidden
            yield heads * (plain + rope), query_latent or hidden
            yield heads * (plain + value), latent
            yield hidden, heads * value
            yield from self._indexer()
            return
        size = find("head_dim") or hidden // all_heads
        if (query_latent := find("q_lora_rank")) and (output_latent := find("o_lora_rank")):
            # One head of keys is also the values. The output's first half is no plain product.
            yield query_latent + size, hidden
            yield heads * size, query_latent
            yield hidden, (find("o_groups") or 1) * output_latent // tp
            yield from self._indexer()
            return
        value = find("v_head_dim") or size
        key_heads = max((find("num_key_value_heads", "n_kv_heads") or all_heads) // tp, 1)
        linear_keys, linear_values = (
            (find(f"linear_num_{part}_heads") or 0) * (find(f"linear_{part}_head_dim") or 0) // tp
            for part in ("key", "value")
        )
        has_gate = self._config.get("attn_output_gate", bool(linear_values))
        yield heads * (2 if has_gate else 1) * size + key_heads * (size + value), hidden
        yield hidden, heads * value
        if linear_values:  # Gated delta-rule layers alternate with attention.
            yield 2 * (linear_keys + linear_values), hidden
            yield hidden, linear_values

    def _indexer(self) -> Iterator[tuple[int, int]]:
        """Each GPU has the whole indexer of sparse attention."""
        if (query_latent := self._find("q_lora_rank")) and (heads := self._find("index_n_heads")):
            yield heads * (self._find("index_head_dim") or 128), query_latent

    def _feed_forward(self, experts: Sequence[Layer]) -> Iterator[tuple[int, int]]:
        """The N and K of the layers that have no experts, and of a shared expert that runs by itself."""
        config, hidden = self._config, self._dense_hidden
        skips_layers = any(_skips_layers(config.get(name)) for name in _SPARSE_LAYERS)
        has_dense_layers = not experts or skips_layers or any(map(config.get, _DENSE_LAYERS))
        dense = self._find(*_DENSE_SIZE) if has_dense_layers else None
        shared = self._shared_size if experts and not experts[0].shared else None
        for size in filter(None, (dense, shared)) if hidden else ():
            n = self._shard(size, "intermediate size", self._options.tp)
            yield from ((2 * n, hidden), (hidden, n))

    @property
    def _dense_hidden(self) -> int:
        return self._options.hidden_size or self._find("hidden_size", "d_model", "dim") or 0

    @property
    def _shared_size(self) -> int:
        is_implied = str(self._config.get("model_type")).startswith("llama4")  # Its config does not say so.
        count = self._find(*_SHARED_COUNT) or int(is_implied)
        return self._find(*_SHARED_SIZE) or count * self._size("intermediate_size")

    def _size(self, name: str) -> int:
        if size := getattr(self._options, name) or self._find(*_SPELLINGS[name]):
            return int(size)
        raise InputError(f"{self._name} does not say its {name.replace('_', ' ')}. Give {_flag(name)}.")

    def _find(self, *spellings: str) -> int | None:
        for name in spellings:
            value = self._config.get(name)
            if isinstance(value, list) and value:  # There is one for each layer, or for each modality.
                value = value[0]
            if value not in (None, 0):
                return _expect_size(value, f'"{name}" of {self._name}')
        return None

    def _shard(self, size: int, what: str, gpus: int) -> int:
        if size % gpus:
            raise InputError(
                f"The {what} of {self._name} is {size}, which {gpus} GPUs do not divide. Change --tp."
            )
        return size // gpus


def _skips_layers(pattern: object) -> bool:
    if isinstance(pattern, list):
        return any(kind in (0, "dense") for kind in pattern)
    return isinstance(pattern, int) and pattern > 1


def _dtype(config: Mapping[str, Any], options: ModelOptions) -> str:
    if options.dtype is None:  # The engines serve a float32 checkpoint in 16 bits.
        return "float16" if config.get("dtype", config.get("torch_dtype")) == "float16" else "bfloat16"
    if (dtype := dtype_name(options.dtype)) not in ("bfloat16", "float16"):
        raise InputError(f"--dtype is bfloat16 or float16, not {dtype}. For 8 or 4 bits, give --quant.")
    return dtype


def _quantisation(config: Mapping[str, Any], options: ModelOptions) -> Quantisation:
    quant = _ALIASES.get(options.quant or "", options.quant)
    if quant not in (None, "none", *QUANTS):
        raise InputError(f"--quant is one of {listing(['none', *QUANTS])}, not {shown(quant)}.")
    found = declared_in(config)
    if quant is not None and quant != (found or {}).get("quant"):
        usual: Quantisation = (
            {"block_k": 128} if quant == INT4_WEIGHTS else {"per_channel_quant": quant != FP8}
        )
        found = {} if quant == "none" else {"quant": quant, **usual}
    if found is None:
        raise InputError(
            f"its quantisation, {described(config)}, is not one that the engines' "
            f"Triton kernels run. They run {listing(QUANTS)}. To tune for one of those, give --quant."
        )
    if options.block_shape is not None:
        found = with_blocks(found, options.block_shape)
    elif options.per_channel not in (None, found.get("per_channel_quant", False)):
        found = {"quant": found.get("quant"), "per_channel_quant": options.per_channel}
    found |= {} if options.zero_points is None else {"zero_points": options.zero_points}
    layer = Layer(N=1, K=1, **found)
    if layer.quant is None and layer != Layer(N=1, K=1):
        raise InputError("--block-shape, --per-channel and --zero-points need --quant.")
    if layer.block_k and layer.has_groups == layer.quantises_tokens:
        example = "128,128" if layer.quantises_tokens else "0,128"
        raise InputError(f"{layer.quant} takes a block shape such as {example}, not {layer.block_shape}.")
    if layer.quant not in (None, FP8) and not (layer.block_k or layer.per_channel_quant):
        raise InputError(
            f"The engines' Triton kernels do not run {layer.quant} with one scale for an expert."
        )
    if layer.zero_points and not layer.has_groups:
        raise InputError("The engines' Triton kernels take zero points only for groups of weights.")
    return {name: value for name, value in found.items() if value}


def _expect_size(value: Any, what: str) -> int:
    if not (is_size(value) and 0 < value < 10**9):
        raise InputError(f"{what} must be a positive whole number, not {shown(value)}.")
    return int(value)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
