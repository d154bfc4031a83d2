"""Writes GGUF files as llama.cpp's converter does, with the names and the writer of its package."""

import re

import gguf
import numpy as np
import torch

import gguf_newer

ARCHITECTURES = {
    "llama": "LLAMA",
    "mistral": "LLAMA",
    "mixtral": "LLAMA",
    "ministral3": "MISTRAL3",
    "smollm3": "SMOLLM3",
    "phi3": "PHI3",
    "granite": "GRANITE",
    "granitemoehybrid": "GRANITE_HYBRID",
    "lfm2": "LFM2",
    "glm4_moe": "GLM4_MOE",
    "glm4_moe_lite": "DEEPSEEK2",
    "qwen3_next": "QWEN3NEXT",
    "qwen2": "QWEN2",
    "qwen3": "QWEN3",
    "qwen3_moe": "QWEN3MOE",
    "qwen3_vl_text": "QWEN3VL",
    "qwen3_vl_moe_text": "QWEN3VLMOE",
    "qwen3_5_text": "QWEN35",
    "qwen3_5_moe_text": "QWEN35MOE",
    "gemma4_text": "GEMMA4",
    "gemma2": "GEMMA2",
    "gemma3_text": "GEMMA3",
    "gpt_oss": "GPT_OSS",
    "deepseek_v2": "DEEPSEEK2",
    "deepseek_v3": "DEEPSEEK2",
    "glm_moe_dsa": "GLM_DSA",
    # For the names that they share with these.
    "deepseek_v32": "GLM_DSA",
    "deepseek_v4": "DEEPSEEK2",
    "qwen4_exp_text": "QWEN35MOE",
}
SETTINGS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "kv_lora_rank": "kv_lora_rank",
    "q_lora_rank": "q_lora_rank",
    "qk_rope_head_dim": "rope_dimension_count",
    "v_head_dim": "value_length_mla",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
    "num_kv_shared_layers": "shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "norm_topk_prob": "expert_weights_norm",
    "n_routed_experts": "expert_count",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "mamba_d_conv": "ssm_conv_kernel",
    "mamba_d_state": "ssm_state_size",
    "mamba_n_groups": "ssm_group_count",
    "mamba_n_heads": "ssm_time_step_rank",
    "conv_L_cache": "shortconv_l_cache",
    "norm_eps": "layer_norm_rms_eps",
}
PERMUTED = ("llama", "mistral", "mixtral", "ministral3", "smollm3", "granite", "granitemoehybrid")
BLOCK_TYPES = [kind for kind in gguf.quants._type_traits if kind.name != "BF16"]


def random_blocks(kind, rows, columns, largest=100.0):
    """Any bytes, but for blocks whose weights would be above `largest` or far below it."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(0)
    kept, count = [], rows * columns // block
    while sum(map(len, kept)) < count:
        stored = random.integers(256, size=(4 * count, block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            sizes = abs(gguf.dequantize(stored, kind)).max(-1)
        kept.append(stored[(largest / 1e5 < sizes) & (sizes < largest)])
    return np.concatenate(kept)[:count].reshape(rows, -1)


def _add_gemma4(writer, model):
    layers = model.model.layers
    own = [model.config.per_layer_config[index] for index in range(len(layers))]
    writer.add_sliding_window_pattern([layer.self_attn.is_sliding for layer in layers])
    writer.add_feed_forward_length([layer.mlp.intermediate_size for layer in layers])
    writer.add_head_count_kv([each.num_key_value_heads for each in own])
    writer.add_key_length(own[-1].head_dim)
    writer.add_key_length_swa(own[0].head_dim)
    still = np.arange(own[-1].head_dim // 2) >= own[-1].head_dim // 8
    writer.add_tensor("rope_freqs.weight", np.where(still, 1e30, 1).astype(np.float32))


def _converted_linear(config, name, tensor):
    """Value heads go from groups by key head to tiles."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    tensor = tensor.squeeze(1) if "conv1d" in name else -tensor.exp() if "A_log" in name else tensor
    if "qkvz" in name:  # of Qwen3-Next, whose heads stay in groups
        sizes = [config.linear_key_head_dim] * 2 + [
            values // keys * config.linear_value_head_dim
        ] * 2
        *mixed, gate = (
            each.flatten(0, 1) for each in tensor.unflatten(0, (keys, -1)).split(sizes, 1)
        )
        yield name.replace("qkvz", "qkv"), torch.cat(mixed)
        yield name.replace("qkvz", "z"), gate
        return
    if "norm" not in name and config.model_type != "qwen3_next":
        axis = int("out_proj" in name)
        first = 2 * keys * config.linear_key_head_dim if re.search("qkv|conv", name) else 0
        rows = tensor.transpose(0, axis)
        tiled = rows[first:].unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)
        tensor = torch.cat([rows[:first], tiled]).transpose(0, axis)
    yield name.replace("dt_bias", "dt_proj.bias"), tensor


def _add_settings(writer, model):
    config = model.config
    common = config.per_layer_config[0] if config.model_type == "gemma4_text" else config
    for theirs, ours in SETTINGS.items():
        if (value := getattr(common, theirs, None)) is not None:
            getattr(writer, f"add_{ours}")(value)
    if config.model_type == "gemma4_text":
        _add_gemma4(writer, model)
        return
    gguf_newer.add_settings(writer, model)
    if config.model_type.startswith(("qwen3_5", "qwen3_next", "qwen4")):
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    if config.model_type in ("lfm2", "granitemoehybrid"):
        attending = [kind == "full_attention" for kind in config.layer_types]
        writer.add_head_count_kv([each * config.num_key_value_heads for each in attending])
    if config.model_type == "lfm2":
        writer.add_feed_forward_length(model.model.layers[0].feed_forward.w1.out_features)
    if config.model_type == "granitemoehybrid":
        writer.add_ssm_inner_size(config.mamba_expand * config.hidden_size)
        writer.add_rope_scaling_finetuned(False)
    if config.model_type == "gpt_oss":
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if hasattr(config, "kv_lora_rank"):
        writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
    rotary = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rotary.get("main", rotary)["rope_theta"])
    if "compress" in rotary:
        rotary = rotary["compress"]
    elif rotary.get("partial_rotary_factor", 1) != 1:
        writer.add_rope_dimension_count(2 * len(model.model.rotary_emb.inv_freq))
    if "llama_4_scaling_beta" in rotary:
        writer.add_attn_temperature_scale(rotary["llama_4_scaling_beta"])
    if rotary["rope_type"] == "longrope":
        writer.add_rope_scaling_orig_ctx_len(rotary["original_max_position_embeddings"])
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for length in ("long", "short"):
            writer.add_tensor(
                f"rope_factors_{length}.weight", np.float32(rotary[f"{length}_factor"])
            )
    elif rotary["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        plain = rotary["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    elif rotary["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rotary["rope_type"]))
        writer.add_rope_scaling_factor(rotary["factor"])
        writer.add_rope_scaling_orig_ctx_len(rotary.get("original_max_position_embeddings", 1))
        if "mscale_all_dim" in rotary:
            writer.add_rope_scaling_yarn_log_mul(0.1 * rotary["mscale_all_dim"])


def _converted(config, name, tensor):
    """Gives what becomes of one tensor, still under the names of transformers."""
    kind = config.model_type
    if name == "lm_head.weight" and config.tie_word_embeddings:
        return
    if kind in PERMUTED and re.search("[qk]_proj", name):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        halves = tensor.unflatten(0, (heads, 2, -1))
        yield name, halves.transpose(1, 2).reshape(tensor.shape)
    elif "linear_attn" in name:
        yield from _converted_linear(config, name, tensor)
    elif ".mamba." in name:
        tensor = -tensor.exp() if "A_log" in name else tensor.squeeze()
        shape = [config.mamba_n_groups, -1] if "norm" in name else tensor.shape
        yield name.replace("dt_bias", "dt_proj.bias"), tensor.reshape(shape)
    elif "shared_mlp.input" in name:
        for part, values in zip(("gate", "up"), tensor.chunk(2), strict=True):
            yield name.replace("shared_mlp.input_linear", f"mlp.shared_expert.{part}_proj"), values
    elif kind == "granitemoehybrid" and "block_sparse_moe" in name:
        yield from _converted(
            config, name.replace("block_sparse_moe", "mlp").replace("router", "gate"), tensor
        )
    elif kind == "gemma4_text":
        name = name.replace("router.scale", "router.proj.scale")
        name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
        yield name if name.endswith((".weight", ".scale")) else f"{name}.weight", tensor
    elif kind.startswith(("gemma", "qwen3_5", "qwen3_next", "qwen4")) and "norm" in name:
        yield name, tensor + 1
    elif "index_qk_proj" in name:
        yield name.replace("index_qk", "q"), tensor[: -config.indexer_head_dim]
        yield name.replace("index_qk", "k"), tensor[-config.indexer_head_dim :]
    elif tensor.dtype == torch.int64:  # the constants of n-grams are among the settings
        yield from [(name, tensor.int())] if "tid2eid" in name else []
    elif "kv_b_proj" in name:
        heads = tensor.reshape(config.num_attention_heads, -1, tensor.shape[1])
        yield name.replace("kv_b", "k_b"), heads[:, : config.qk_nope_head_dim].transpose(1, 2)
        yield name.replace("kv_b", "v_b"), heads[:, config.qk_nope_head_dim :]
    elif found := re.fullmatch(r"(.*\.experts\.)(gate_up|down)_proj(_bias)?", name):
        if kind == "gpt_oss" and not found[3]:
            tensor = tensor.transpose(1, 2)
        parts = {"down": tensor}
        if found[2] == "gate_up":
            pair = (tensor[:, ::2], tensor[:, 1::2]) if kind == "gpt_oss" else tensor.chunk(2, 1)
            parts = dict(zip(("gate", "up"), pair, strict=True))
        for part, values in parts.items():
            yield f"{found[1]}{part}_proj.{'bias' if found[3] else 'weight'}", values
    else:
        yield (
            name.replace("correction_bias", "correction.bias").replace("sinks", "sinks.weight"),
            tensor,
        )


def write_gguf(
    model, path, encode=lambda name, values: None, extra=lambda writer: None, fused=False, **options
):
    """encode(name, values) may give the bytes of a tensor and their type."""
    model_type = model.config.model_type
    architecture = gguf.MODEL_ARCH[ARCHITECTURES[model_type]]
    named = gguf_newer.ARCHITECTURES.get(model_type, gguf.MODEL_ARCH_NAMES[architecture])
    writer = gguf.GGUFWriter(path, named, **options)
    _add_settings(writer, model)
    extra(writer)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    tensors = {
        gguf_newer.name_of(model_type, original)
        or names.get_name(original, (".weight", ".bias", ".scale")): tensor
        for item in model.state_dict().items()
        for original, tensor in _converted(model.config, *item)
    }
    for name in [name for name in tensors if fused and "attn_q." in name]:
        parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = torch.cat(parts)
    for name, tensor in tensors.items():
        values = np.ascontiguousarray(tensor.numpy())
        values, kind = encode(name, values) or (values, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
