"""Each family against transformers."""

import numpy as np
import pytest
import safetensors.torch
import torch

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
        ("lfm2", {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
        (
            "granite_hybrid",
            {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
        ),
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
