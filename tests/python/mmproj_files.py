"""Writes a model that sees as llama.cpp's converter does: a GGUF file, and its mmproj."""

import json
import re
from types import SimpleNamespace

import gguf
import numpy as np
import safetensors.torch
import torch

from gguf_files import write_gguf

PROJECTORS = {
    "idefics3": "idefics3",
    "smolvlm": "idefics3",
    "qwen3_vl": "qwen3vl_merger",
    "qwen3_vl_moe": "qwen3vl_merger",
    "qwen3_5": "qwen3vl_merger",
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
    "gemma4_unified": "gemma4uv",
}
# Which the gguf package does not have yet.
UNIFIED = {
    "patch_dense": "v.patch_embd",
    "patch_ln": "v.patch_norm.",
    "pos_embedding": "v.position_embd.weight",
}
_ENDINGS = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")


def write_text_model(seeing, path):
    whole, tokenizer = seeing.model, seeing.processor.tokenizer
    inner = getattr(whole.model, "language_model", None) or whole.model.text_model
    tensors = {f"model.{key}": value for key, value in inner.state_dict().items()}
    config = whole.config.text_config
    config.tie_word_embeddings = False

    def extra(writer):
        tokens = [*tokenizer.convert_ids_to_tokens(range(len(tokenizer))), "~~"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(tokens)
        writer.add_token_types([1] * 256 + [3] * (len(tokens) - 257) + [1])
        writer.add_token_merges(["~ ~"])
        writer.add_chat_template(tokenizer.chat_template)
        if sections := config.rope_parameters.get("mrope_section"):
            writer.add_rope_dimension_sections([*sections, 0])
        if tapped := getattr(whole.config.vision_config, "deepstack_visual_indexes", None):
            writer.add_num_deepstack_layers(len(tapped))

    tensors["lm_head.weight"] = whole.lm_head.weight.detach()
    model = SimpleNamespace(config=config, model=inner, state_dict=lambda: tensors)
    return write_gguf(model, path, extra=extra)


def _channels_first(tensor, side):
    return tensor.unflatten(-1, (side, side, 3)).movedim(-1, -3).flatten(-3)


def _converted(kind, vision, name, tensor):
    """Under a name of transformers' that gguf's table knows, or under GGUF's own."""
    if kind.startswith("qwen"):
        name = name.removeprefix("model.")
        if name == "visual.patch_embed.proj.weight":
            yield "v.patch_embd.weight", tensor[:, :, 0]
            yield "v.patch_embd.weight.1", tensor[:, :, 1]
            return
        if found := re.fullmatch(r"visual.deepstack_merger_list.(\d).(linear_)?(.*)", name):
            layer = vision["deepstack_visual_indexes"][int(found[1])]
            name = f"v.deepstack.{layer}.{found[3]}"
        for theirs, own in (("norm", "v.post_ln"), ("linear_fc1", "mm.0"), ("linear_fc2", "mm.2")):
            name = name.replace(f"visual.merger.{theirs}", own)
    elif kind == "gemma3":
        name = re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)
        name, tensor = name.replace("_weight", ".weight"), tensor + ("soft_emb_norm" in name)
    elif kind.startswith("gemma4"):
        name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
        name = name.replace(".linear.weight", ".weight").replace(".pos_norm.", ".patch_ln3.")
        side = vision["patch_size"]
        if "input_proj" in name:
            tensor = _channels_first(tensor, side).unflatten(-1, (3, side, side))
        if "patch_ln1" in name or "patch_dense.weight" in name:
            tensor = _channels_first(tensor, 3 * side)
        if name.endswith("pos_embedding"):
            tensor = tensor.transpose(0, 1)
        for theirs, own in UNIFIED.items():
            name = name.replace(f"model.vision_embedder.{theirs}", own)
        name += ".weight" * name.endswith("position_embedding_table")
    yield name, torch.atleast_1d(tensor)


def _add_settings(writer, kind, config, processor):
    vision = config["vision_config"]
    side = vision.get("image_size") or vision["patch_size"] * 7
    writer.add_clip_projector_type(PROJECTORS[kind])
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_image_size(side)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision.get("hidden_size") or vision["mm_embed_dim"])
    writer.add_vision_block_count(vision.get("depth") or vision.get("num_hidden_layers", 0))
    writer.add_vision_head_count(vision.get("num_heads") or vision.get("num_attention_heads", 0))
    writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
    writer.add_vision_image_mean(list(processor.image_mean))
    writer.add_vision_image_std(list(processor.image_std))
    if PROJECTORS[kind] == "idefics3":
        writer.add_vision_projector_scale_factor(config["scale_factor"])
        writer.add_vision_preproc_image_size(processor.size["longest_edge"])
    elif kind == "gemma3":
        writer.add_vision_projector_scale_factor(2)
    elif kind.startswith("qwen"):
        tapped = vision.get("deepstack_visual_indexes", [])
        writer.add_vision_is_deepstack_layers([each in tapped for each in range(vision["depth"])])
        writer.add_vision_min_pixels(processor.size["shortest_edge"])
        writer.add_vision_max_pixels(processor.size["longest_edge"])


def write_mmproj(seeing, path, swapped=False):
    """Early files have the names of the MLP's projections `swapped`."""
    config = json.loads((seeing.folder / "config.json").read_text())
    kind, writer = config["model_type"], gguf.GGUFWriter(path, "clip")
    _add_settings(writer, kind, config, seeing.processor.image_processor)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    for item in safetensors.torch.load_file(seeing.folder / "model.safetensors").items():
        if re.search("vision|visual|projector|connector", item[0]):
            for name, tensor in _converted(kind, config["vision_config"], *item):
                name = names.get_name(name, _ENDINGS) or name
                if swapped:
                    name = re.sub(
                        "ffn_(up|down)", lambda it: "ffn_" + "updown".replace(it[1], ""), name
                    )
                writer.add_tensor(name, np.ascontiguousarray(tensor.numpy()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
