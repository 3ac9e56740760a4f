"""The configs of the full-size models, spelled as published, without the keys that only training reads."""

_BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_POWER_OF_TWO_FP8 = _BLOCK_FP8 | {"scale_fmt": "ue8m0"}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*.self_attn*"]}
_INT4_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_INT4 = {  # as Kimi K2.5 has it
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4_WEIGHTS}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
}
_YARN = {
    "type": "yarn",
    "factor": 40,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
}
_COMMON = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "eos_token_id": 1,
}
_MLA = _COMMON | {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_V2 = _MLA | {
    "model_type": "deepseek_v2",
    "architectures": ["DeepseekV2ForCausalLM"],
    "vocab_size": 102400,
    "eos_token_id": 100001,
    "max_position_embeddings": 163840,
    "num_hidden_layers": 60,
    "hidden_size": 5120,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "moe_layer_freq": 1,
    "n_routed_experts": 160,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 8,
    "topk_group": 3,
    "topk_method": "group_limited_greedy",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "routed_scaling_factor": 16.0,
    "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
_V3 = _MLA | {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "quantization_config": _BLOCK_FP8,
}
_V4_FLASH = _COMMON | {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "vocab_size": 129280,
    "max_position_embeddings": 1048576,
    "num_hidden_layers": 43,
    "num_nextn_predict_layers": 1,
    "num_hash_layers": 3,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "compress_rope_theta": 160000,
    "rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 65536},
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "expert_dtype": "fp4",
    "quantization_config": _POWER_OF_TWO_FP8,
}
_SARVAM = {
    "vocab_size": 262144,
    "max_position_embeddings": 131072,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "first_k_dense_replace": 1,
    "num_experts": 128,
    "num_shared_experts": 1,
    "moe_router_enable_expert_bias": True,
    "routed_scaling_factor": 2.5,
    "use_qk_norm": True,
    "torch_dtype": "float32",
}
_M3_SPARSE_LAYERS = [0] * 3 + [1] * 57

PUBLISHED = {
    "granite-1b": {
        "model_type": "granitemoe",
        "architectures": ["GraniteMoeForCausalLM"],
        "vocab_size": 49155,
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 1500000.0,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.015625,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        "eos_token_id": 0,
    },
    "deepseek-v2": _V2,
    "deepseek-v2-lite": _V2
    | {
        "num_hidden_layers": 27,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "greedy",
        "routed_scaling_factor": 1.0,
    },
    "deepseek-v3": _V3,  # R1 has the same config
    "deepseek-v3.2": _V3
    | {
        "model_type": "deepseek_v32",
        "architectures": ["DeepseekV32ForCausalLM"],
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
        "quantization_config": _POWER_OF_TWO_FP8,
    },
    "deepseek-v4-flash": _V4_FLASH,
    "deepseek-v4-pro": _V4_FLASH
    | {
        "num_hidden_layers": 61,
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "o_groups": 16,
        "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
        "index_topk": 1024,
        "moe_intermediate_size": 3072,
        "n_routed_experts": 384,
        "routed_scaling_factor": 2.5,
    },
    "sarvam-105b": _MLA
    | _SARVAM
    | {
        "model_type": "sarvam_mla",
        "architectures": ["SarvamMLAForCausalLM"],
        "num_hidden_layers": 32,
        "head_dim": 576,
        "q_head_dim": 192,
        "intermediate_size": 16384,
        "moe_intermediate_size": 2048,
        "num_experts_per_tok": 8,
        "rope_scaling": _MLA["rope_scaling"] | {"type": "deepseek_yarn"},
    },
    "sarvam-30b": _COMMON
    | _SARVAM
    | {
        "model_type": "sarvam_moe",
        "architectures": ["SarvamMoEForCausalLM"],
        "num_hidden_layers": 19,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "intermediate_size": 8192,
        "moe_intermediate_size": 1024,
        "moe_shared_expert_intermediate_size": 1024,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "score_function": "sigmoid",
        "use_bias": False,
        "use_qkv_bias": False,
        "rope_theta": 8000000,
        "rope_scaling": None,
    },
    "minimax-m3": {
        "model_type": "minimax_m3_vl",
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "torch_dtype": "bfloat16",
        "text_config": _COMMON
        | {
            "architectures": ["MiniMaxM3SparseForCausalLM"],
            "vocab_size": 200064,
            "eos_token_id": 200020,
            "max_position_embeddings": 524288,
            "num_hidden_layers": 60,
            "num_mtp_modules": 7,
            "hidden_size": 6144,
            "num_attention_heads": 64,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "rotary_dim": 64,
            "partial_rotary_factor": 0.5,
            "rope_theta": 5000000,
            "use_gemma_norm": True,
            "use_qk_norm": True,
            "qk_norm_type": "per_head",
            "attention_output_gate": False,
            "hidden_act": "swigluoai",
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
            "intermediate_size": 3072,
            "shared_intermediate_size": 3072,
            "dense_intermediate_size": 12288,
            "moe_layer_freq": _M3_SPARSE_LAYERS,
            "num_local_experts": 128,
            "n_shared_experts": 1,
            "num_experts_per_tok": 4,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "routed_scaling_factor": 2.0,
            "sparse_attention_config": {
                "use_sparse_attention": True,
                "sparse_attention_freq": _M3_SPARSE_LAYERS,
                "sparse_disable_index_value": _M3_SPARSE_LAYERS,
                "sparse_num_index_heads": 4,
                "sparse_index_dim": 128,
                "sparse_block_size": 128,
                "sparse_topk_blocks": 16,
                "sparse_init_block": 0,
                "sparse_local_block": 1,
                "sparse_score_type": "max",
            },
        },
    },
}

# In another number format.
VARIANTS = {
    "minimax-m3-mxfp8": PUBLISHED["minimax-m3"]
    | {
        "quantization_config": {
            "quant_method": "mxfp8",
            "weight_block_size": [1, 32],
            "ignored_layers": ["lm_head"],
        }
    },
    "sarvam-105b-fp8": PUBLISHED["sarvam-105b"] | {"quantization_config": _V3["quantization_config"]},
    "sarvam-30b-fp8": PUBLISHED["sarvam-30b"] | {"quantization_config": _V3["quantization_config"]},
    "deepseek-v3-nvfp4": _V3 | {"quantization_config": _NVFP4},
    "deepseek-v3-int4": _V3 | {"quantization_config": _INT4},
}


def _gqa(model_type, layers, hidden, heads, kv_heads, width, vocab, **more):
    return _COMMON | {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "intermediate_size": width,
        "vocab_size": vocab,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000.0,
        **more,
    }


_ONE_GROUP = _V3 | {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}
_GLM = _ONE_GROUP | {"vocab_size": 154880, "rope_scaling": None, "qk_nope_head_dim": 192, "v_head_dim": 256}
# The published widths of the families that recombine the layers of those above.
RELATIVE_SHAPES = {
    "llama-8b": _gqa("llama", 32, 4096, 32, 8, 14336, 128256),
    "qwen2.5-32b": _gqa("qwen2", 64, 5120, 40, 8, 27648, 152064),
    "qwen3-8b": _gqa("qwen3", 36, 4096, 32, 8, 12288, 151936),
    "qwen3-30b-fp8": _gqa("qwen3_moe", 48, 2048, 32, 4, 6144, 151936, architectures=["Qwen3MoeForCausalLM"])
    | {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    | {"quantization_config": _BLOCK_FP8},
    "mixtral-8x7b": _gqa(
        "mixtral", 32, 4096, 32, 8, 14336, 32000, num_local_experts=8, num_experts_per_tok=2
    ),
    "minimax-m2": _gqa(
        "minimax_m2", 62, 3072, 48, 8, 1536, 200064, num_local_experts=256, num_experts_per_tok=8
    )
    | {"rotary_dim": 64, "quantization_config": _BLOCK_FP8},
    "glm-4.7": _gqa("glm4_moe", 92, 5120, 96, 8, 12288, 151552, attention_bias=True, use_qk_norm=True)
    | {
        "n_routed_experts": 160,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
    },
    "glm-4.7-flash": {key: value for key, value in _GLM.items() if key != "quantization_config"}
    | {"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"], "num_hidden_layers": 47}
    | {"hidden_size": 2048, "num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768}
    | {
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "intermediate_size": 10240,
    },
    "glm-5.2": _GLM
    | {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"], "num_hidden_layers": 78}
    | {"hidden_size": 6144, "num_attention_heads": 64, "num_key_value_heads": 64, "q_lora_rank": 2048}
    | {"intermediate_size": 12288, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048}
    | {"index_topk_freq": 4, "index_skip_topk_offset": 1},  # the second layer shares the first's indexer
    "kimi-k2": _ONE_GROUP
    | {"model_type": "kimi_k2", "vocab_size": 163840, "n_routed_experts": 384}
    | {"num_attention_heads": 64, "num_key_value_heads": 64},
}
