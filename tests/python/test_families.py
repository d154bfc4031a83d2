"""Each family against transformers, and the formats of safetensors against their decoded twins."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import foveal
from checkpoints import edit_json, logits_of, random_tokens
from families import ALL_EXPERTS, FAMILIES, family_model
from oracle import relative_error, worst_row_error
from stepping import decoded_logits, logits_together

pytestmark = pytest.mark.any_device

TOKENS = random_tokens(300)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in FAMILIES),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [1], "attention_bias": True}),
        ("gemma2", {"query_pre_attn_scalar": 11, "final_logit_softcapping": None}),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "rms_norm_eps": 1e-3}),
    ],
)
def test_prefilled_and_decoded_past_the_window(name, changes, device, tmp_path):
    model = family_model(name, **changes)
    model.save_pretrained(tmp_path)
    llm = foveal.LLM(tmp_path)
    wanted = logits_of(model, TOKENS)
    assert worst_row_error(llm.logits(TOKENS), wanted) < 2e-4
    length = 80 if device == "webgpu" else 300  # slow on a software adapter
    assert worst_row_error(decoded_logits(llm, TOKENS[:length], 20), wanted[:length]) < 2e-4
    # The other tokens of these skip the last blocks.
    for last in logits_together(llm, *[(TOKENS[:60], 60, 57)] * 2):
        assert worst_row_error(last, wanted[57:60]) < 2e-4
    assert llm._model.engine.info.parameters == sum(
        tensor.numel()
        for tensor in safetensors.torch.load_file(tmp_path / "model.safetensors").values()
    )


def twins(folder, encode, **settings):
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
        logits.append(foveal.LLM(copy, kv_dtype="float32").logits(TOKENS))
    return logits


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


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("gemma3", "language_model.model."),
        ("ministral3", "language_model.model."),
        ("gemma4_moe", "model.language_model."),
        ("qwen3_5_moe", "model.language_model."),
    ],
)
def test_text_of_a_model_that_also_sees(name, prefix, tmp_path):
    model = family_model(name)
    tensors = {key.replace("model.", prefix, 1): t.clone() for key, t in model.state_dict().items()}
    safetensors.torch.save_file(
        tensors | {"vision_tower.weight": torch.ones(3)}, tmp_path / "model.safetensors"
    )
    text = model.config.to_dict()
    if name == "gemma4_moe":  # as its first checkpoints say it
        del text["per_layer_config"]
        text |= FAMILIES[name][1] | {"use_bidirectional_attention": "vision"}
    (tmp_path / "config.json").write_text("{}")
    wrapper = "mistral3" if name == "ministral3" else text["model_type"][:-5]
    edit_json(tmp_path / "config.json", model_type=wrapper, text_config=text)
    assert worst_row_error(foveal.LLM(tmp_path).logits(TOKENS), logits_of(model, TOKENS)) < 2e-4


@pytest.mark.parametrize(("quantize", "bound"), [("q8_0", 0.04), ("int8", 0.05), ("q4_k", 0.35)])
@pytest.mark.parametrize("name", ["llama2", "deepseek_v3", "gpt_oss"])
def test_quantizing_on_load(name, quantize, bound, device, tmp_path):
    family_model(
        name,
        hidden_size=256 + 32 * (name == "deepseek_v3"),
        num_attention_heads=8,
        num_key_value_heads=8,
        num_hidden_layers=2,
        spread=0.06,
        **ALL_EXPERTS.get(name, {}),
    ).save_pretrained(tmp_path)
    if quantize == "int8" and device in ("cuda", "webgpu"):
        with pytest.raises(ValueError, match="int8"):
            foveal.LLM(tmp_path, quantize=quantize)
        return
    exact, reports = foveal.LLM(tmp_path), []
    llm = foveal.LLM(tmp_path, quantize=quantize, progress=lambda *report: reports.append(report))
    got, wanted = llm.logits(TOKENS), exact.logits(TOKENS)
    assert np.median([relative_error(*rows) for rows in zip(got, wanted, strict=True)]) < bound
    assert worst_row_error(got, wanted) < 2 * bound
    size = llm._model.engine.footprint.weight_bytes
    assert size < exact._model.engine.footprint.weight_bytes * (
        0.25 if quantize == "q4_k" else 0.33
    )
    assert reports == sorted(reports)
    assert reports[-1] == (size, size)
