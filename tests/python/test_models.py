"""Logits against transformers."""

import os
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers

import foveal
from checkpoints import edit_json, logits_of, random_model, random_tokens
from oracle import relative_error

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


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


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512", "avx512_bf16", "neon", "neon_bf16"])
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


def test_default_model_on_real_text(default_model, record_property):
    tokenizer = transformers.AutoTokenizer.from_pretrained(default_model)
    tokens = tokenizer(topics["execmodel"]).input_ids[:800]
    assert len(tokens) == 800
    model = transformers.AutoModelForCausalLM.from_pretrained(default_model, dtype=torch.float32)
    wanted = logits_of(model, tokens).log_softmax(-1)
    got = torch.from_numpy(foveal.LLM(default_model).logits(tokens)).log_softmax(-1)
    divergence = float((wanted.exp() * (wanted - got)).sum(-1).mean())
    record_property("mean_kl", divergence)
    assert divergence < 2e-3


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
