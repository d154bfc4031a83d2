"""Adapters that PEFT saves, beside what PEFT computes with them."""

import copy

import gguf
import numpy as np
import peft
import pytest
import safetensors.torch
import torch

import foveal
from checkpoints import edit_json, logits_of, random_tokens
from families import family_model
from gguf_files import write_gguf
from oracle import worst_row_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = random_tokens(70)
EMBEDDINGS = ["embed_tokens", "lm_head"]
CASES = {
    "all-linear": ("llama3", {}),
    "some-parts": ("qwen2", {"target_modules": ["q_proj", "v_proj", "up_proj"], "bias": "all"}),
    "patterns": (
        "gemma2",
        {
            "use_rslora": True,
            "rank_pattern": {"k_proj": 3},
            "alpha_pattern": {"1.mlp.(up|down)_proj": 2},
        },
    ),
    "fused": ("phi3", {}),
    "grouped-rows": ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]}),
    "latent": ("deepseek_v3", {"target_modules": ["q_a_proj", "q_b_proj", "o_proj"]}),
    "tied-embedding": ("qwen3", {"target_modules": ["embed_tokens"]}),
    "head": ("llama2", {"target_modules": EMBEDDINGS}),
    "whole-modules": ("qwen3", {"modules_to_save": ["lm_head", "input_layernorm"]}),
}


def adapted(model, folder, **settings):
    """Saves a random adapter, and gives the logits with it."""
    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | settings)
    tuned = peft.get_peft_model(copy.deepcopy(model), config).eval()
    with torch.no_grad():
        for parameter in tuned.parameters():
            parameter += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    wanted = logits_of(tuned, TOKENS)
    assert worst_row_error(wanted, logits_of(model, TOKENS)) > 0.05
    return wanted


@pytest.mark.parametrize("case", CASES)
@pytest.mark.any_device
def test_adapter_matches_peft(case, tmp_path):
    name, settings = CASES[case]
    model = family_model(name)
    model.save_pretrained(tmp_path / "model")
    wanted = adapted(model, tmp_path / "adapter", **settings)
    llm = foveal.LLM(tmp_path / "model", lora=tmp_path / "adapter")
    assert worst_row_error(llm.logits(TOKENS), wanted) < 2e-4


@pytest.mark.parametrize("name", ["llama3", "qwen3", "phi3"])
def test_peft_adapter_on_a_gguf_model(name, tmp_path):
    model = family_model(name)
    wanted = adapted(model, tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    llm = foveal.LLM(write_gguf(model, tmp_path / "model.gguf"), lora=str(file))
    assert worst_row_error(llm.logits(TOKENS), wanted) < 2e-4


def write_gguf_adapter(folder, path, architecture="qwen3"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 7)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3)
    for name, tensor in safetensors.torch.load_file(folder / "adapter_model.safetensors").items():
        module, _, part = name.removeprefix("base_model.model.").partition(".lora_")
        values = np.ascontiguousarray(tensor.T if part == "embedding_A" else tensor)
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_{'ab'['B' in part]}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_gguf_adapter_on_a_quantized_model(tmp_path):
    def quantized(name, values):
        kind = gguf.GGMLQuantizationType.Q8_0
        return (gguf.quantize(values, kind), kind) if values.ndim > 1 else None

    model = family_model("qwen3", spread=0.08)
    wanted = adapted(model, tmp_path, target_modules=["embed_tokens", "k_proj", "gate_proj"])
    adapter = write_gguf_adapter(tmp_path, tmp_path / "adapter.gguf")
    for encode, bound in ((lambda *_: None, 2e-4), (quantized, 5e-2)):
        llm = foveal.LLM(write_gguf(model, tmp_path / f"{bound}.gguf", encode), lora=adapter)
        assert worst_row_error(llm.logits(TOKENS), wanted) < bound


def test_what_does_not_fit_is_refused_with_the_cause(tmp_path):
    model = family_model("qwen3")
    adapter = tmp_path / "adapter"
    adapted(model, adapter)
    model.save_pretrained(tmp_path / "model")
    family_model("qwen3", num_hidden_layers=2).save_pretrained(tmp_path / "shorter")
    family_model("qwen3", head_dim=16).save_pretrained(tmp_path / "narrower")
    file = write_gguf(model, tmp_path / "model.gguf")
    other = write_gguf_adapter(adapter, tmp_path / "other.gguf", "llama")
    for base, lora, cause in [
        (tmp_path / "shorter", adapter, r"layers\.2\..*fits no matrix"),
        (tmp_path / "narrower", adapter, r"q_proj\.lora_B\.weight: has shape \[192, 5\]"),
        (tmp_path / "model", other, "its model must be in GGUF too"),
        (file, other, "'llama', but the model's is 'qwen3'"),
        (file, file, "is not a LoRA adapter"),
        (adapter, None, "is an adapter"),
    ]:
        with pytest.raises(ValueError, match=cause):
            foveal.LLM(base, lora=lora)
    edit_json(adapter / "adapter_config.json", use_dora=True)
    with pytest.raises(ValueError, match="use_dora is not supported"):
        foveal.LLM(file, lora=adapter)
