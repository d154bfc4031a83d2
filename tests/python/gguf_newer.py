"""The architectures that are newer than the gguf package: their settings, and names of tensors."""

import re

import gguf
import numpy as np

ARCHITECTURES = {
    "deepseek_v32": "deepseek32",
    "deepseek_v4": "deepseek4",
    "qwen4_exp_text": "qwen4exp",
}
SETTINGS = {
    "index_n_heads": "attention.indexer.head_count",
    "indexer_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "indexer_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "indexer_budget": "attention.indexer.top_k",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "hc_mult": "hyper_connection.count",
    "hc_count": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
    "hc_lowrank": "hyper_connection.low_rank",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
}
RESIDUAL = "(?:hc_|input_mix_weight_|block_)(norm|down|up|inject)(?:_weight)?"
NAMES = {
    "deepseek_v4": {
        r"hc_head\.hc_(\w+)": r"output_hc_\1",
        r"(attn|ffn)_hc\.(\w+)": r"hc_\1_\2",
        r"self_attn\.compressor\.indexer\.scorer.*": "indexer.proj",
        r"self_attn\.compressor\.indexer\.q_b_proj": "indexer.attn_q_b",
        r"self_attn\.compressor\.indexer\.(kv|gate)_proj": r"indexer_compressor_\1",
        r"self_attn\.compressor\.indexer\.kv_norm": "indexer_compressor_norm",
        r"self_attn\.compressor\.indexer\.position_bias": "indexer_compressor_ape",
        r"self_attn\.compressor\.(kv|gate)_proj": r"attn_compressor_\1",
        r"self_attn\.compressor\.kv_norm": "attn_compressor_norm",
        r"self_attn\.compressor\.position_bias": "attn_compressor_ape",
        r"self_attn\.o_([ab])_proj": r"attn_output_\1",
        r"self_attn\.kv_proj": "attn_kv",
        r"self_attn\.kv_norm": "attn_kv_a_norm",
        r"self_attn\.(q_a_norm|sinks)": r"attn_\1",
        r"mlp\.gate\.tid2eid": "ffn_gate_tid2eid",
    },
    "qwen4_exp_text": {
        rf"hyper_connection_mixer\.{RESIDUAL}": r"output_hc_\1",
        rf"attn_hyper_connection\.{RESIDUAL}": r"hc_attn_\1",
        rf"mlp_hyper_connection\.{RESIDUAL}": r"hc_ffn_\1",
        r"self_attn\.indexer\.([qk])_(?:layer)?(norm|proj)": r"indexer.\1_\2",
        r"ple\.(\w+?)(?:_proj)?": r"ple_\1",
    },
}


def name_of(model_type, name):
    if "ngram_embedding" in name:
        return "per_layer_token_embd.weight"
    layer, module = re.fullmatch(
        r"(?:model\.)?(?:layers\.(\d+)\.)?(.*?)(?:\.weight)?", name
    ).groups()
    for pattern, theirs in NAMES.get(model_type, {}).items():
        if found := re.fullmatch(pattern, module):
            return (f"blk.{layer}." if layer else "") + found.expand(theirs) + ".weight"
    return None


def add_settings(writer, model):
    config = model.config

    def add(key, value):
        if isinstance(value, list):
            writer.add_array(f"{writer.arch}.{key}", value)
        else:
            own = writer.add_float32 if isinstance(value, float) else writer.add_uint32
            own(f"{writer.arch}.{key}", value)

    for theirs, key in SETTINGS.items():
        if hasattr(config, theirs):
            add(key, getattr(config, theirs))
    if config.model_type == "glm_moe_dsa":
        add("attention.indexer.types", [each == "full" for each in config.indexer_types])
    if config.model_type == "deepseek_v4":
        add(
            "attention.compress_ratios",
            [config.compress_rates.get(t, 0) for t in config.layer_types],
        )
        add("swiglu_clamp_exp", [config.swiglu_limit] * config.num_hidden_layers)
    if config.model_type == "qwen4_exp_text":
        attending = np.not_equal(config.layer_types, "linear_attention")
        add("attention.compress_ratios", (attending * config.indexer_compress_ratio).tolist())
        (layer,) = config.ple_layer_ids
        table = model.model.layers[layer - 1].ple.ple_embedding
        add("ple.layers", [layer - 1])
        add("ple.eos_token_id", config.eos_token_id)
        add("ple.head_offsets", table.head_offsets)
        add("ple.head_vocab_sizes", table.head_vocab_sizes)
        writer.add_embedding_length_per_layer_input(table.ngram_embedding.embedding_dim)
        writer.add_key_value(
            f"{writer.arch}.ple.layer_multipliers",
            table.layer_multipliers.tolist(),
            gguf.GGUFValueType.ARRAY,
            gguf.GGUFValueType.UINT64,
        )
