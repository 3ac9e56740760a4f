"""Configs of tiny models, with limits so low that every top-k, window and clamp takes effect."""

SPECIAL_TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>"]
EOS = 1
VOCAB_SIZE = 389
MAX_CONTEXT = 1024

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": MAX_CONTEXT,
    "hidden_act": "silu",
    "eos_token_id": EOS,
    "bos_token_id": 2,
    "pad_token_id": 0,
    "torch_dtype": "float32",
}
_YARN = {
    "type": "yarn",
    "factor": 8,
    "original_max_position_embeddings": 128,
    "beta_fast": 32,
    "beta_slow": 1,
}
_SMALL = _COMMON | {
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "num_experts_per_tok": 3,
}
_MLA = _SMALL | {
    "hidden_size": 144,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "intermediate_size": 176,
    "moe_intermediate_size": 48,
    "first_k_dense_replace": 1,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_DEEPSEEK = _MLA | {
    "num_key_value_heads": 6,
    "q_lora_rank": 80,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "moe_layer_freq": 1,
}
_V2 = _DEEPSEEK | {
    "model_type": "deepseek_v2",
    "architectures": ["DeepseekV2ForCausalLM"],
    "hidden_size": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
    "n_shared_experts": 2,
    "scoring_func": "softmax",
    "topk_method": "group_limited_greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 3.0,
    "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
_V3 = _DEEPSEEK | {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
}
_SARVAM = {
    "num_experts": 12,
    "num_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "moe_router_enable_expert_bias": True,
    "use_qk_norm": True,
}
# An index score is exactly zero when no head's dot product is positive. With many heads, no two tie that way.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 32}

# Keys are spelled as in the published files. Sizes are deliberately not all powers of two.
CONFIGS = {
    "granite": _COMMON
    | {
        "model_type": "granitemoe",
        "architectures": ["GraniteMoeForCausalLM"],
        "num_hidden_layers": 3,
        "hidden_size": 192,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "intermediate_size": 48,
        "num_local_experts": 12,
        "num_experts_per_tok": 3,
        "rope_theta": 5000.0,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.25,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "llama": _COMMON
    | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 2,
        "hidden_size": 80,
        "head_dim": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "intermediate_size": 112,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        "tie_word_embeddings": False,
    },
    "deepseek_v2": _V2,
    "deepseek_v2_lite": _V2
    | {
        "q_lora_rank": None,
        "topk_method": "greedy",
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
    },
    "deepseek_v3": _V3,
    "deepseek_v32": _V3
    | _INDEXER
    | {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"], "index_topk": 24},
    "deepseek_v4": _SMALL
    | _INDEXER
    | {
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
        "num_hidden_layers": 5,
        "hidden_size": 160,
        "compress_ratios": [0, 4, 128, 4, 128, 0],
        "compress_rope_theta": 160000,
        "rope_scaling": _YARN,
        "sliding_window": 24,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 80,
        "o_groups": 2,
        "o_lora_rank": 48,
        "index_topk": 6,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "num_hash_layers": 2,
        "n_routed_experts": 12,
        "n_shared_experts": 1,
        "moe_intermediate_size": 96,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 1.25,
        "num_nextn_predict_layers": 0,
    },
    "sarvam_mla": _MLA
    | _SARVAM
    | {
        "model_type": "sarvam_mla",
        "architectures": ["SarvamMLAForCausalLM"],
        "hidden_size": 120,
        "head_dim": 80,
        "q_head_dim": 48,
        "rope_scaling": _MLA["rope_scaling"] | {"type": "deepseek_yarn"},
    },
    "sarvam_moe": _SMALL
    | _SARVAM
    | {
        "model_type": "sarvam_moe",
        "architectures": ["SarvamMoEForCausalLM"],
        "hidden_size": 112,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "intermediate_size": 176,
        "moe_intermediate_size": 48,
        "moe_shared_expert_intermediate_size": 48,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "score_function": "sigmoid",
        "use_bias": False,
        "use_qkv_bias": False,
        "rope_theta": 80000.0,
        "rope_scaling": None,
    },
    "minimax_m3": {
        "model_type": "minimax_m3_vl",
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "torch_dtype": "float32",
        "projector_hidden_size": 16,
        "image_token_index": 200025,
        "video_token_index": 200026,
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 28,
            "patch_size": 14,
        },
        "text_config": _SMALL
        | {
            "architectures": ["MiniMaxM3SparseForCausalLM"],
            "hidden_size": 160,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "rotary_dim": 16,
            "partial_rotary_factor": 0.5,
            "rope_theta": 50000.0,
            "use_gemma_norm": True,
            "use_qk_norm": True,
            "qk_norm_type": "per_head",
            "attention_output_gate": False,
            "hidden_act": "swigluoai",
            "swiglu_alpha": 1.702,
            "swiglu_limit": 1.25,
            "intermediate_size": 64,
            "shared_intermediate_size": 96,
            "dense_intermediate_size": 224,
            "num_local_experts": 12,
            "n_shared_experts": 1,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "routed_scaling_factor": 2.0,
            "moe_layer_freq": [0, 1, 1],
            "num_mtp_modules": 0,
            "sparse_attention_config": {
                "use_sparse_attention": True,
                "sparse_attention_freq": [0, 1, 1],
                "sparse_disable_index_value": [0, 1, 1],
                "sparse_num_index_heads": 2,
                "sparse_index_dim": 32,
                "sparse_block_size": 16,
                "sparse_topk_blocks": 3,
                "sparse_init_block": 0,
                "sparse_local_block": 1,
                "sparse_score_type": "max",
            },
        },
    },
}

_GQA = _SMALL | {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 48,
}
_GLM = {"n_group": 1, "topk_group": 1, "rope_scaling": None, "qk_nope_head_dim": 48, "v_head_dim": 64}

# Families that recombine the layers of those above, so that fewer tests need them.
RELATIVES = {
    "qwen2": _GQA | {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
    "qwen3": _GQA | {"model_type": "qwen3", "rope_scaling": _YARN, "tie_word_embeddings": True},
    "qwen3_moe": _GQA
    | {
        "model_type": "qwen3_moe",
        "num_experts": 12,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
    "mixtral": _GQA | {"model_type": "mixtral", "num_local_experts": 8},
    "minimax_m2": _GQA | {"model_type": "minimax_m2", "num_local_experts": 12, "rotary_dim": 16},
    "glm4_moe": _GQA
    | {
        "model_type": "glm4_moe",
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 12,
        "n_shared_experts": 1,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
    },
    "glm4_moe_lite": _V3
    | _GLM
    | {"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"], "num_hidden_layers": 2},
    "glm_moe_dsa": _V3
    | _GLM
    | _INDEXER
    | {
        "model_type": "glm_moe_dsa",
        "architectures": ["GlmMoeDsaForCausalLM"],
        "num_hidden_layers": 5,  # 0 and 3 have an indexer
        "first_k_dense_replace": 2,
        "index_topk": 24,
        "index_topk_freq": 3,
        "index_skip_topk_offset": 1,
    },
    "kimi_k25": {
        "model_type": "kimi_k25",
        "tie_word_embeddings": False,
        "projection_hidden_size": 32,
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "pos_emb_height": 2,
            "pos_emb_width": 2,
        },
        "text_config": _V3 | {"model_type": "kimi_k2", "num_hidden_layers": 2, "n_group": 1, "topk_group": 1},
    },
}
