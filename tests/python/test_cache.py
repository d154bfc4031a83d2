"""What the KV cache promises: the same bits, a ring, int8, the prefix cache, exact speculation."""

import numpy as np
import pytest
import torch

import foveal
from checkpoints import mean_divergence, random_tokens, real_text
from families import family_model
from oracle import relative_error
from stepping import decoded_logits, logits_together

TOKENS = random_tokens(700)


@pytest.mark.parametrize("name", ["llama2", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantize": "q4_k"},
        {"quantize": "int8"},
        {"kv_dtype": "int8"},
        {"kv_dtype": "int4"},
        {"ring": 200},
    ],
    ids=str,
)
@pytest.mark.any_device
def test_same_bits_whatever_the_chunks_threads_and_batch(name, options, tmp_path, device):
    if device in ("cuda", "webgpu") and options in ({"quantize": "int8"}, {"kv_dtype": "int4"}):
        pytest.skip("only the CPU has int8 weights and int4 caches")
    family_model(name).bfloat16().save_pretrained(tmp_path)
    llm = foveal.LLM(tmp_path, deterministic=True, **options)
    wanted = llm.logits(TOKENS)
    foveal.set_threads(3)
    assert np.array_equal(decoded_logits(llm, TOKENS, 697, 635), wanted[635:])  # a long chunk
    prompt = 62 if device == "webgpu" else 3  # steps are slow on a software adapter
    assert np.array_equal(decoded_logits(llm, TOKENS[:80], prompt), wanted[:80])
    # Beside others, which take their shares of each step, the chunks are of odd sizes.
    others = [(TOKENS[100:140], 37, 0), (TOKENS[200:300], 95, 20)]
    assert np.array_equal(logits_together(llm, *others, (TOKENS, 698, 0))[2], wanted)


@pytest.mark.parametrize("name", ["llama2", "gemma2", "deepseek_v3", "qwen3_5", "gemma4"])
def test_cache_hits_and_draft_tokens_leave_replies_unchanged(name, tmp_path):
    family_model(name).save_pretrained(tmp_path)
    llm = foveal.LLM(tmp_path, deterministic=True)
    prompt = TOKENS[:600]
    for _ in range(3):  # each turn begins with the pages of the one before
        reply = llm._model.start(prompt, {"max_tokens": 100, "end_tokens": []})
        assert reply.complete().token_ids
        cold = llm.logits(prompt + reply.token_ids[:-1])[len(prompt) - 1 :]
        assert reply.token_ids == cold.argmax(-1).tolist()
        prompt += reply.token_ids
    assert reply.steps <= 100  # and so at most one for the prompt


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_second_turn_resumes_although_the_template_rewrote_the_end_of_the_first(name, tmp_path):
    family_model(name).save_pretrained(tmp_path)
    llm = foveal.LLM(tmp_path)
    llm.generate(TOKENS[:642], max_tokens=200, end_tokens=[])
    second = llm._model.start(TOKENS[:638] + TOKENS[:40], {"max_tokens": 1})
    (progress,) = llm._model.engine.receive(second._tickets[0])
    assert progress.cached == 576
    assert progress.token == llm.logits(TOKENS[:638] + TOKENS[:40])[-1].argmax()


def test_recurrent_state_survives_preemption_and_rejected_draft_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_DRAFT_DEPTH", "6")
    family_model("qwen3_5").save_pretrained(tmp_path)
    roomy = foveal.LLM(tmp_path)
    small = foveal.LLM(
        tmp_path, context=320, cache_bytes=roomy._model.engine.footprint.cache_bytes(320) * 2
    )
    prompts = [TOKENS[: 30 * (index % 3)] + TOKENS[index : index + 9] * 12 for index in range(8)]
    # Few tokens are left to choose from, so replies repeat themselves, but not for long.
    options = {
        "max_tokens": 130,
        "end_tokens": [],
        "repetition_penalty": 0.2,
        "temperature": 0.5,
        "seed": 1,
    }
    together = small.generate_batch(prompts, **options)
    drafting = roomy._model.start(prompts[0], options)
    assert drafting.complete() == together[0]
    assert drafting.steps < 125
    plain = foveal.LLM(tmp_path, draft=None)
    assert together == [plain.generate(prompt, **options) for prompt in prompts]
    undrafted = plain._model.start(prompts[0], options)
    undrafted.complete()
    assert undrafted.steps == 130


@pytest.mark.parametrize("name", ["llama3", "deepseek_v3"])
@pytest.mark.parametrize("keep", [0, 4, 70])
@pytest.mark.any_device
def test_one_layer_with_a_ring_sees_the_kept_and_the_latest_tokens(name, keep, tmp_path):
    """With one layer, a key depends on its token alone, so recomputing the window is exact."""
    model = family_model(name, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    tokens = random_tokens(3000)
    ring = 100
    llm = foveal.LLM(tmp_path, ring=ring, keep=keep, cache_bytes=1 << 17)
    got = decoded_logits(llm, tokens, 2990)
    for end in (3, 99, 100, 101, 165, 1500, 2999, 3000):
        window = tokens[:end] if end <= ring else tokens[:keep] + tokens[end - ring + keep : end]
        with torch.no_grad():
            assert relative_error(got[end - 1], model(torch.tensor([window])).logits[0, -1]) < 2e-4
    assert len(llm.generate(tokens, max_tokens=50, end_tokens=[]).token_ids) == 50


@pytest.mark.any_device
def test_window_layers_keep_only_their_window(tmp_path):
    family_model("mistral").save_pretrained(tmp_path)
    two_pages = 2 * 64 * 3 * 2 * 2 * 16 * 4
    llm = foveal.LLM(tmp_path, cache_bytes=two_pages)
    assert llm.context == 1024
    assert np.array_equal(llm.logits(TOKENS), foveal.LLM(tmp_path).logits(TOKENS))


@pytest.mark.parametrize(
    ("kv_dtype", "bound", "share"), [("int8", 2e-3, 0.55), ("int4", 0.1, 0.33)]
)
def test_quantized_cache_on_the_default_model(
    default_model, kv_dtype, bound, share, record_property
):
    usual, narrow = foveal.LLM(default_model), foveal.LLM(default_model, kv_dtype=kv_dtype)
    tokens = real_text(usual, 800)
    divergence = mean_divergence(usual.logits(tokens), narrow.logits(tokens))
    record_property("mean_kl", divergence)
    assert divergence < bound
    sizes = [llm._model.engine.footprint.cache_bytes(1024) for llm in (narrow, usual)]
    assert sizes[0] < share * sizes[1]


def test_copying_from_the_prompt_takes_few_steps(default_model):
    llm = foveal.LLM(default_model)
    passage = real_text(llm, 60)
    reply = llm._model.start(passage * 2 + passage[:5], {"max_tokens": 40})
    assert reply.complete().token_ids
    assert reply.token_ids == passage[5:45]
    assert reply.steps < 10
