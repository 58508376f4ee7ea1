"""From a model's config to the tables that it needs. None of this imports an engine."""

import json

import pytest
from programs import python, veritune, write

import veritune as vt

H100 = "NVIDIA H100 80GB HBM3"
ON_H100 = "device_name=NVIDIA_H100_80GB_HBM3"
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "mlp_only_layers": [],
}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 7168,
    "quantization_config": BLOCK_FP8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 14336, "hidden_size": 4096}


@pytest.fixture
def planned(tmp_path):
    def plan(config, **options):
        model = write(tmp_path / "model/config.json", json.dumps(config)).parent
        return vt.tables(model, **{"engine": "vllm", "device": H100, "dry_run": True} | options)

    return plan


def compressed(weights, activations=None):
    scheme = {"weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}}


def sizes(table, *names):
    return tuple(table.sizes.get(name) for name in names or ("E", "N", "K", "topk"))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (QWEN, (128, 384, 2048, 8)),
        (MIXTRAL, (8, 7168, 4096, 2)),
        ({"text_config": MIXTRAL, "hidden_size": 1, "vision_config": {"hidden_size": 2}}, (8, 7168, 4096, 2)),
        (
            {"thinker_config": {"text_config": QWEN}, "talker_config": {"text_config": MIXTRAL}},
            (128, 384, 2048, 8),
        ),
        (  # DBRX
            {
                "d_model": 6144,
                "ffn_config": {"moe_num_experts": 16, "moe_top_k": 4, "ffn_hidden_size": 10752},
            },
            (16, 5376, 6144, 4),
        ),
        (  # Hunyuan has a value for each layer.
            {
                "hidden_size": 4096,
                "num_experts": 64,
                "moe_topk": [8, 8],
                "moe_intermediate_size": [3072, 3072],
            },
            (64, 1536, 4096, 8),
        ),
        (  # Gemma 4
            {"text_config": QWEN | {"num_experts_per_tok": None, "top_k_experts": 4}},
            (128, 384, 2048, 4),
        ),
        (  # Mistral's params.json
            {"dim": 7168, "moe": {"num_experts": 128, "num_experts_per_tok": 4, "expert_hidden_dim": 4096}},
            (128, 2048, 7168, 4),
        ),
        (QWEN | {"moe_latent_size": 1024}, (128, 384, 1024, 8)),
        (QWEN | {"moe_hidden_size": 1024}, (128, 384, 1024, 8)),
    ],
)
def test_the_families_spell_their_sizes_in_many_ways(planned, config, expected):
    [table] = planned(config, tp=2)
    assert sizes(table) == expected
    assert table.file == f"E={expected[0]},N={expected[1]},{ON_H100}.json"


@pytest.mark.parametrize(
    ("tp", "ep", "expected"), [(1, 1, (128, 768)), (4, 4, (32, 768)), (4, 2, (64, 384)), (1, 8, (16, 768))]
)
def test_experts_are_cut_by_the_gpus_that_do_not_share_them_out(planned, tp, ep, expected):
    assert sizes(planned(QWEN, tp=tp, ep=ep)[0], "E", "N") == expected


def test_options_replace_the_models_values_or_stand_in_for_it(planned):
    given = {"experts": 16, "top_k": 2, "hidden_size": 512, "intermediate_size": 256, "dtype": "fp16"}
    [table] = planned(QWEN, **given)
    assert (sizes(table), table.dtype) == ((16, 256, 512, 2), "float16")
    assert vt.tables(engine="vllm", device=H100, dry_run=True, **given) == [table]
    assert planned(QWEN | {"mlp_hidden_act": "relu2"})[0].sizes["gated"] is False


def test_deepseek_has_the_dense_products_of_its_attention_and_its_first_layers(planned):
    tables = planned(DEEPSEEK, tp=8)
    block = f"{ON_H100},dtype=fp8_w8a8,block_shape=[128,128]"
    assert [table.file for table in tables[:3]] == [
        *(f"E=256,N=256,{block}.json", f"E=256,N=256,{block}_down.json", f"N=2112,K=7168,{block}.json")
    ]
    attention = [(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)]
    dense_and_shared = [(4608, 7168), (7168, 2304), (512, 7168), (7168, 256)]
    assert [sizes(t, "N", "K") for t in tables if t.kind == "gemm"] == attention + dense_and_shared


def test_sglang_runs_the_shared_expert_as_one_more_unless_it_is_told_not_to(planned):
    fused = planned(DEEPSEEK, engine="sglang", tp=8)
    assert sizes(fused[0]) == (257, 256, 7168, 9)
    assert (512, 7168) not in [sizes(table, "N", "K") for table in fused]
    assert planned(DEEPSEEK, engine="sglang", tp=8, fuse_shared_expert=False)[0].sizes["E"] == 256
    assert planned(DEEPSEEK, engine="sglang", tp=8, ep=8)[0].sizes["E"] == 32


@pytest.mark.parametrize(
    ("changes", "experts"),
    [
        ({"n_routed_experts": 384}, 384),
        ({"architectures": ["DeepseekV32ForCausalLM"]}, 256),
        ({"architectures": ["Glm4vMoeForConditionalGeneration"], "n_routed_experts": 128}, 129),
        ({"architectures": ["BailingMoeV3ForCausalLM"], "moe_shared_expert_intermediate_size": 4096}, 256),
        ({"quantization_config": compressed({"type": "int", "num_bits": 4, "group_size": 32})}, 256),
        ({"quantization_config": {}}, 257),
        ({"architectures": ["MiniCPM5ForCausalLM"], "n_routed_experts": 160}, 161),
        ({"architectures": ["Dots3NoteForCausalLM"]}, 257),
    ],
)
def test_sglang_fuses_the_shared_expert_of_some_models_only(planned, changes, experts):
    assert planned(DEEPSEEK | changes, engine="sglang", tp=8)[0].sizes["E"] == experts


def test_the_indexer_of_sparse_attention_is_not_cut(planned):
    tables = planned(DEEPSEEK | {"index_n_heads": 64, "index_head_dim": 128}, tp=8, only="gemm")
    assert (8192, 1536) in [sizes(table, "N", "K") for table in tables]


def test_a_dense_model_in_block_fp8_has_only_dense_tables(planned):
    config = {name: value for name, value in QWEN.items() if "expert" not in name and "moe" not in name}
    tables = planned(config | {"quantization_config": BLOCK_FP8}, tp=8)
    assert [sizes(table, "N", "K") for table in tables] == [
        (768, 2048),
        (2048, 512),
        (1536, 2048),
        (2048, 768),
    ]


@pytest.mark.parametrize(
    "spelling",
    [
        {"moe_layer_start_index": 1, "moe_num_shared_experts": 2},
        {"dense_intermediate_size": 6144, "shared_intermediate_size": 1536},
        {"mlp_layer_types": ["dense", "sparse"], "n_shared_experts": 2},
        {"moe_layer_freq": [0, 1, 1], "n_shared_experts": 2},
        {"expert_layer_period": 2, "n_shared_experts": 2},
        {"model_type": "llama4_text", "interleave_moe_layer_step": 2, "moe_intermediate_size": 1536},
    ],
)
def test_dense_layers_and_shared_experts_are_found_in_each_spelling(planned, spelling):
    tables = planned(QWEN | spelling | {"quantization_config": BLOCK_FP8}, tp=2, only="gemm")
    assert {(6144, 2048), (2048, 3072), (1536, 2048), (2048, 768)} < {sizes(t, "N", "K") for t in tables}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"mlp_layer_types": ["sparse"], "moe_layer_freq": 1}, [(2560, 2048), (2048, 2048)]),
        ({"head_dim": 192, "v_head_dim": 128}, [(3712, 2048), (2048, 2048)]),  # MiMo-V2
        (  # DeepSeek-V4
            {"head_dim": 512, "q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8, "index_n_heads": 32},
            [(1536, 2048), (8192, 1024), (2048, 4096), (4096, 1024)],
        ),
    ],
)
def test_attention_has_the_products_of_its_own_kind(planned, changes, expected):
    tables = planned(QWEN | changes | {"quantization_config": BLOCK_FP8}, tp=2, only="gemm")
    assert [sizes(table, "N", "K") for table in tables] == expected


@pytest.mark.parametrize(
    ("changes", "quant"),
    [
        ({"compression_config": compressed({"type": "int", "num_bits": 4, "group_size": 32})}, "int4_w4a16"),
        ({"quantization": {"qformat_weight": "fp8_e4m3"}}, "fp8_w8a8"),
        ({"quantization_config": {"quantization": {"quant_algo": "FP8"}}}, "fp8_w8a8"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}, "fp8_w8a8"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {}}}, None),
        ({"text_config": {"quantization_config": BLOCK_FP8}}, "fp8_w8a8"),
    ],
)
def test_the_quantisation_is_found_wherever_it_was_saved(planned, changes, quant):
    assert planned(QWEN | changes)[0].sizes.get("quant") == quant


def test_an_option_that_repeats_the_model_changes_nothing(planned):
    assert planned(DEEPSEEK, per_channel=False) == planned(DEEPSEEK)


def test_modelopt_declares_its_quantisation_beside_the_config(planned, tmp_path):
    def declaring(algorithm):
        write(
            tmp_path / "model/hf_quant_config.json", json.dumps({"quantization": {"quant_algo": algorithm}})
        )
        return planned(QWEN | {"quantization_config": None})[0].sizes.get("quant")

    assert (declaring("FP8"), declaring(None)) == ("fp8_w8a8", None)
    with pytest.raises(vt.InputError, match="its quantisation, 'NVFP4', is not"):
        declaring("NVFP4")


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({"quant_method": "fp8"}, {"quant": "fp8_w8a8"}),
        (BLOCK_FP8, {"quant": "fp8_w8a8", "block_n": 128, "block_k": 128}),
        (
            {
                "qformat_weight": "fp8_e4m3",
                "qscheme_weight": "BLOCK",
                "block_size_out": 64,
                "block_size_in": 128,
            },
            {"quant": "fp8_w8a8", "block_n": 64, "block_k": 128},
        ),
        ({"quant_method": "GPTQ", "bits": 8, "group_size": 64}, {"quant": "int8_w8a16", "block_k": 64}),
        (  # The engines halve a group that does not divide an expert.
            {"quant_method": "awq", "bits": 4, "group_size": 256},
            {"quant": "int4_w4a16", "block_k": 128, "zero_points": True},
        ),
        (
            compressed({"type": "int", "num_bits": 4, "group_size": 32}),
            {"quant": "int4_w4a16", "block_k": 32},
        ),
        (
            compressed({"type": "float", "num_bits": 8, "strategy": "channel"}, {"num_bits": 8}),
            {"quant": "fp8_w8a8", "per_channel_quant": True},
        ),
    ],
)
def test_the_quantisation_is_read(planned, declared, expected):
    table = planned({"text_config": QWEN, "quantization_config": declared}, tp=2)[0]
    assert table.sizes == {"E": 128, "N": 384, "K": 2048, "topk": 8, **expected}


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"n_embd": 768}, {}, "has no experts"),
        ([1], {}, "is no model's config"),
        (QWEN | {"num_experts": "many"}, {}, '"num_experts" .* must be a positive whole number'),
        (QWEN | {"num_experts_per_tok": None}, {}, "does not say its top k. Give --top-k"),
        (QWEN, {"tp": 5}, "is 768, which 5 GPUs do not divide"),
        (QWEN, {"tp": 0}, "--tp must be a positive"),
        (QWEN, {"tp": 3, "ep": 3}, "128 experts, which --ep 3 does not divide"),
        (QWEN, {"tp": 4, "ep": 3}, "one must divide the other"),
        (QWEN, {"top_k": 200}, "has only 128"),
        (QWEN | {"quantization_config": BLOCK_FP8}, {"tp": 4}, "blocks of 128, which do not divide .* 192"),
        (QWEN | {"quantization_config": {"quant_method": "mxfp4"}}, {}, "its quantisation, 'mxfp4', is not"),
        (QWEN | {"quantization_config": {"quant_method": "gptq", "bits": 3}}, {}, "'gptq' in 3 bits, is not"),
        (
            QWEN | {"quantization_config": compressed({"type": "float", "num_bits": 4}, {"num_bits": 4})},
            {},
            "with 4-bit float weights and 4-bit activations, is not",
        ),
        (QWEN | {"quantization_config": BLOCK_FP8 | {"weight_block_size": [128]}}, {}, "must be two sizes"),
        (DEEPSEEK | {"expert_dtype": "fp4"}, {}, "its quantisation, 'fp4', is not"),
        (QWEN, {"quant": "nf4"}, "--quant is one of"),
        (QWEN, {"block_shape": [128, 128]}, "need --quant"),
        (QWEN, {"quant": "int4", "block_shape": [128, 128]}, "such as 0,128"),
        (QWEN, {"dtype": "float32"}, "bfloat16 or float16"),
        (QWEN, {"batch_sizes": [0]}, "--batch-sizes takes positive"),
        (QWEN, {"only": "gemm"}, "has no gemm tables"),
        (QWEN, {"engine": "tgi"}, "--engine is vllm or sglang"),
        (QWEN, {"device": ""}, "--device is empty"),
        (QWEN, {"device": "../H100,"}, "can have no table for a GPU named"),
    ],
)
def test_what_cannot_be_tuned_is_refused_with_its_cause(planned, config, options, message):
    with pytest.raises(vt.InputError, match=message):
        planned(config, **options)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("quant", ["none", "fp8", "int4", "int8_w8a16"])
def test_a_folder_is_checked_at_the_sizes_that_its_tables_were_made_for(planned, tmp_path, engine, quant):
    table, *_ = planned(QWEN, engine=engine, quant=quant)
    folder = write(tmp_path / "tables" / table.file, "{}").parent
    options = {"engine": engine, "device": H100, "hidden_size": 2048, "top_k": 8}
    found, *_ = vt.tables(out=folder, check=True, dry_run=True, **options)
    assert (found.file, found.sizes) == (table.file, table.sizes)


def test_an_unsupported_quantisation_can_be_overruled(planned):
    [table] = planned(QWEN | {"quantization_config": {"quant_method": "mxfp4"}}, quant="none")
    assert "quant" not in table.sizes


@pytest.mark.slow
def test_the_command_lists_the_tables_of_a_model_on_the_hub_without_torch(tmp_path):
    repository = tmp_path / "hub/models--us--model"
    write(repository / "refs/main", commit := "a" * 40)
    write(repository / f"snapshots/{commit}/config.json", json.dumps(QWEN))
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    words = ["--engine", "sglang", "--tp", "2", "--dry-run", "--device", "NVIDIA H200", "--json"]
    done = python("-X", "importtime", "-m", "veritune", "tables", "us/model", *words, env=env)
    assert [(t["kind"], t["file"], t["sizes"]["K"]) for t in json.loads(done.stdout)] == [
        ("moe", "E=128,N=384,device_name=NVIDIA_H200.json", 2048),
        ("moe", "E=128,N=384,device_name=NVIDIA_H200_down.json", 2048),
    ]
    assert "| torch" not in done.stderr
    missing = veritune("tables", "us/other", *words, env=env)
    assert (missing.returncode, missing.stdout, missing.stderr.count("\n")) == (2, "", 1)
    assert "us/other is no file or folder" in missing.stderr
