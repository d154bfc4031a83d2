"""Quantized safetensors, each beside a twin in float32 that its own library decodes."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import foveal
from checkpoints import edit_json, random_model, random_tokens
from families import ALL_EXPERTS, family_model
from oracle import worst_row_error
from quantizers import ENCODERS, gptq

TOKENS = random_tokens(200)
WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "spread": 0.04}


def twins(folder, encode, tokens=TOKENS, **settings):
    """encode(name, tensor) gives the tensors to store and what they decode to, or None."""
    stored, decoded = {}, safetensors.torch.load_file(folder / "model.safetensors")
    for name, tensor in decoded.items():
        parts, decoded[name] = encode(name, tensor) or ({name: tensor}, tensor)
        stored |= parts
    logits = []
    for kind, tensors in (("decoded", decoded), ("stored", stored)):
        copy = shutil.copytree(folder, folder.with_name(kind))
        safetensors.torch.save_file(
            {n: t.contiguous() for n, t in tensors.items()}, copy / "model.safetensors"
        )
        if kind == "stored":
            edit_json(copy / "config.json", quantization_config=settings)
        logits.append(foveal.LLM(copy, kv_dtype="float32").logits(tokens))
    return logits


@pytest.mark.parametrize("name", ENCODERS)
def test_each_scheme_decodes_as_its_library_does(name, tmp_path):
    """The matrix is the embedding of a model whose logits are that, normalized."""
    model = random_model(hidden_size=384, vocab_size=392, num_hidden_layers=1)
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.lm_head.weight.copy_(torch.eye(392, 384))
        model.model.embed_tokens.weight.mul_(torch.rand(392, 1) + 0.2)
    model.save_pretrained(tmp_path / "model")
    encode, settings = ENCODERS[name]
    wanted, got = twins(
        tmp_path / "model",
        lambda name, tensor: "embed" in name and encode(name, tensor),
        range(392),
        **settings,
    )
    # Offsets are kept in float16.
    assert worst_row_error(got, wanted) < (1e-3 if "asymmetric" in name else 1e-6)


@pytest.mark.parametrize("name", [*ENCODERS, "act-order"])
@pytest.mark.any_device
def test_each_scheme_runs_a_model(name, tmp_path):
    in_order = (lambda *given: gptq(*given, shuffled=True), {"quant_method": "gptq"})
    encode, settings = ENCODERS.get(name, in_order)
    family_model("qwen2", num_hidden_layers=1, **WIDE).save_pretrained(tmp_path / "model")
    wanted, got = twins(
        tmp_path / "model",
        lambda name, tensor: "proj.weight" in name and encode(name, tensor),
        TOKENS[:40],
        **settings,
    )
    assert worst_row_error(got, wanted) < 3e-2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {}),
        ("mixtral", {"num_experts_per_tok": 5}),
        ("qwen3_next", {"num_experts_per_tok": 6, "linear_key_head_dim": 32, "hidden_size": 128}),
        ("deepseek_v3", {"num_experts_per_tok": 12, "n_group": 1, "topk_group": 1}),
    ],
)
def test_what_mlx_lm_converts_gives_its_logits(name, changes, tmp_path):
    """It stacks experts, splits latent attention's heads, and shifts Qwen's norms."""
    core, utils = (pytest.importorskip(module) for module in ("mlx.core", "mlx_lm.utils"))
    if name == "qwen3_next":
        changes |= {"full_attention_interval": 2}
    original = family_model(name, spread=0.08, **changes)
    original.save_pretrained(tmp_path / "model")
    rope = original.config.rope_parameters
    published = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    edit_json(tmp_path / "model" / "config.json", rope_scaling=rope, **published | changes)
    model, config = utils.quantize_model(*utils.load_model(tmp_path / "model"), 32, 4)
    utils.save_model(tmp_path / "mlx", model)
    utils.save_config(config, tmp_path / "mlx" / "config.json")
    got = foveal.LLM(tmp_path / "mlx", kv_dtype="float32").logits(TOKENS[:20])
    assert worst_row_error(got, np.array(model(core.array([TOKENS[:20]]))[0])) < 5e-2


def test_inputs_in_uneven_groups_are_refused(tmp_path):
    def encode(name, tensor):
        if "o_proj" not in name:
            return None
        stored, decoded = gptq(name, tensor)
        stored[name.replace(".weight", ".g_idx")][0] = 7
        return stored, decoded

    family_model("qwen2", num_hidden_layers=1, **WIDE).save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match=r"o_proj\.g_idx: does not make groups of 128"):
        twins(tmp_path / "model", encode, quant_method="gptq")


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_matches_its_decoded_twin(dtype, tmp_path):
    def encode(name, tensor):
        if "proj" not in name:
            return None
        scales = torch.rand([-(-size // 128) for size in tensor.shape]) * 0.01 + 0.005
        spread = torch.kron(scales, torch.ones(128, 128))[: len(tensor), : tensor.shape[1]]
        narrow = (tensor / spread).to(dtype)
        return {name: narrow, f"{name}_scale_inv": scales}, narrow.float() * spread

    family_model("deepseek_v3", hidden_size=144, kv_lora_rank=160).save_pretrained(
        tmp_path / "model"
    )
    wanted, got = twins(
        tmp_path / "model", encode, quant_method="fp8", weight_block_size=[128, 128]
    )
    assert worst_row_error(got, wanted) < 2e-4


@pytest.mark.any_device
def test_mxfp4_matches_its_decoded_twin(tmp_path):
    def encode(name, tensor):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return None
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, [experts, outputs, inputs // 32, 16], dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, decoded

    family_model("gpt_oss", num_hidden_layers=2, **ALL_EXPERTS["gpt_oss"]).save_pretrained(
        tmp_path / "model"
    )
    wanted, got = twins(tmp_path / "model", encode, quant_method="mxfp4")
    assert worst_row_error(got, wanted) < 1e-2
