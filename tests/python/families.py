"""A small random model of each family, with nothing at its default."""

from checkpoints import random_model

# Multiples of 32, for the block formats.
SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 3}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 50}
EXPERTS = {
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
DEEPSEEK = EXPERTS | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.707, "mscale_all_dim": 0.707},
}
QWEN3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e5, "partial_rotary_factor": 0.25},
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 50,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": 301,
}
# With fewer heads, the scores of several keys would often be exactly 0, and tie.
INDEXER = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 12}
FAMILIES = {
    "llama2": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}),
    "mistral": ("mistral", {"sliding_window": 50}),
    "mixtral": (
        "mixtral",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64},
    ),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": YARN
            | {
                "rope_theta": 1e6,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.3,
            },
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "phi3": (
        "phi3",
        {
            "sliding_window": 50,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.75,
            },
        },
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 1.5,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.22,
            "logits_scaling": 3.0,
            "rms_norm_eps": 1e-3,
        },
    ),
    "granite_hybrid": (
        "granitemoehybrid",
        {
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "embedding_multiplier": 1.5,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.22,
            "intermediate_size": 32,
            "shared_intermediate_size": 128,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "mamba_n_heads": 8,
            "mamba_n_groups": 2,
            "mamba_d_state": 20,
            "mamba_chunk_size": 32,
        },
    ),
    "lfm2": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention", "conv"],
            "block_multiple_of": 32,
            "norm_eps": 1e-3,
        },
    ),
    "qwen2": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
    "qwen3_5": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        QWEN3_5
        | {
            "linear_value_head_dim": 40,
            "linear_conv_kernel_dim": 3,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "qwen3_next": (
        "qwen3_next",
        QWEN3_5
        | {
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "num_hidden_layers": 6,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 16,
            "sliding_window": 50,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "rope_parameters": YARN | {"rope_theta": 150000.0, "truncate": False},
        },
    ),
    "deepseek_v2_lite": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "topk_method": "greedy", "n_group": 1, "topk_group": 1},
    ),
    "deepseek_v2": ("deepseek_v2", DEEPSEEK | {"topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "glm4_moe": (
        "glm4_moe",
        EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        DEEPSEEK | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    ),
    "deepseek_v32": ("deepseek_v32", DEEPSEEK | INDEXER),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        DEEPSEEK
        | INDEXER
        | {
            "indexer_types": ["full", "shared", "full"],
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
    ),
    "deepseek_v4": (
        "deepseek_v4",
        INDEXER
        | {
            "num_attention_heads": 8,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "qk_rope_head_dim": 8,
            "q_lora_rank": 32,
            "o_groups": 4,
            "o_lora_rank": 32,
            "sliding_window": 20,
            "compress_ratios": [0, 4, 128],
            "num_hash_layers": 1,
            "hc_mult": 3,
            "hc_sinkhorn_iters": 4,
            "swiglu_limit": 2.0,
            "intermediate_size": 128,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "rope_parameters": YARN,
        },
    ),
    "qwen4_exp": (
        "qwen4_exp_text",
        QWEN3_5
        | {
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
            "output_gate_type": "sigmoid",
            "hc_count": 3,
            "hc_lowrank": 32,
            "indexer_n_heads": 24,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 16,
            "indexer_budget": 24,
            "indexer_compress_ratio": 4,
            "ple_layer_ids": [3],
            "ple_embed_dim": 128,
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 100,
            "split_ngram_parts": 4,
            "eos_token_id": 44,
        },
    ),
}
# Rounding now and then changes a token's experts, and so its whole row. With these it cannot.
ALL_EXPERTS = {
    "qwen3_moe": {"num_experts_per_tok": 6},
    "gpt_oss": {"num_experts_per_tok": 5},
    "deepseek_v3": {"num_experts_per_tok": 12, "topk_group": 4},
}


def family_model(name, **changes):
    kind, settings = FAMILIES[name]
    return random_model(kind, **SIZES | settings | changes)
