"""Logits against transformers."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import foveal
from checkpoints import (
    edit_json,
    logits_of,
    mean_divergence,
    random_model,
    random_tokens,
    real_text,
)
from families import LLAMA3
from oracle import relative_error


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 6},
        {"head_dim": 40, "attention_bias": True, "mlp_bias": True},
        {"hidden_size": 35, "num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 6},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
    ],
)
@pytest.mark.any_device
def test_random_checkpoint_prefilled_and_decoded(changes, tmp_path):
    model = random_model(**changes)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    llm = foveal.LLM(tmp_path)
    tokens = random_tokens(641)  # the logits of the last come from a step of one token
    wanted = logits_of(model, tokens)
    got = llm.logits(tokens)
    assert got.dtype == np.float32
    assert relative_error(got, wanted) < 2e-4
    assert relative_error(got[-1], wanted[-1]) < 2e-4
    reply = llm.generate(tokens, max_tokens=40).token_ids
    assert reply == logits_of(model, tokens + reply[:-1])[640:].argmax(-1).tolist()


def test_older_rotary_settings_give_the_same_logits(folder):
    edit_json(folder / "config.json", rope_parameters=LLAMA3 | {"rope_theta": 5e5})
    newer = foveal.LLM(folder).logits(random_tokens(90))
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=LLAMA3, rope_theta=5e5)
    assert np.array_equal(foveal.LLM(folder).logits(random_tokens(90)), newer)


@pytest.mark.parametrize(
    "isa", ["portable", "avx2", "avx512", "avx512_bf16", "amx", "neon", "neon_bf16"]
)
def test_each_weight_type_on_each_instruction_set(isa, tmp_path):
    bounds = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
    tokens = random_tokens(129)
    wanted = {}
    for dtype in bounds:
        model = random_model(attention_bias=True)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        model.save_pretrained(tmp_path / str(dtype))
        wanted[dtype] = logits_of(model.float(), tokens)
    script = f"""
import foveal, numpy, sys
for name in sys.argv[1:]: numpy.save(name, foveal.LLM(name).logits({tokens}))"""
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, bounds)],
        cwd=tmp_path,
        env=os.environ | {"FOVEAL_ISA": isa},
        capture_output=True,
        text=True,
    )
    if "this processor runs only" in result.stderr:
        pytest.skip(f"this processor lacks {isa}")
    assert result.returncode == 0, result.stderr
    for dtype, bound in bounds.items():
        assert relative_error(np.load(tmp_path / f"{dtype}.npy"), wanted[dtype]) < bound


@pytest.mark.any_device
def test_default_model_on_real_text(default_model, record_property, device):
    llm = foveal.LLM(default_model)
    tokens = real_text(llm, 200 if device == "webgpu" else 800)  # the adapter may be software
    model = transformers.AutoModelForCausalLM.from_pretrained(default_model, dtype=torch.float32)
    divergence = mean_divergence(logits_of(model, tokens), llm.logits(tokens))
    record_property("mean_kl", divergence)
    # About three times what is measured. A bfloat16 dot also rounds the inputs of each GEMM.
    rounds = device == "cuda" or foveal.instruction_set().endswith(("bf16", "amx", "i8mm"))
    assert divergence < (4e-4 if rounds else 2e-4)


@pytest.mark.parametrize(("quantize", "bound"), [("q8_0", 5e-3), ("int8", 5e-3), ("q4_k", 0.1)])
def test_default_model_quantized(quantize, bound, default_model):
    exact, quantized = foveal.LLM(default_model), foveal.LLM(default_model, quantize=quantize)
    tokens = real_text(exact, 400)
    assert mean_divergence(exact.logits(tokens), quantized.logits(tokens)) < bound


@pytest.mark.any_device
def test_default_model_chats(default_model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = foveal.LLM(default_model).generate(messages, max_tokens=60)
    tokenizer = transformers.AutoTokenizer.from_pretrained(default_model)
    assert reply.prompt_tokens == len(
        tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    )
    assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"
