import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import foveal
from checkpoints import edit_json, random_tokens

PROMPT = [5, 6, 7]


def tokens_of(llm, prompt=PROMPT, **options):
    return llm.generate(prompt, **{"max_tokens": 24, "end_tokens": []} | options).token_ids


def test_batch_and_threads_give_each_prompt_its_solitary_reply(llm, tiny_model):
    prompts = [random_tokens(length, length) for length in (1, 700, 31, 32, 33, 300)]
    wanted = [tokens_of(llm, prompt) for prompt in prompts]
    cramped = foveal.LLM(tiny_model, cache_bytes=768 * 512)  # so that sequences are evicted
    for model in (llm, cramped):
        replies = model.generate_batch(prompts, max_tokens=24, end_tokens=[])
        assert [reply.token_ids for reply in replies] == wanted
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(tokens_of, [model] * 6, prompts)) == wanted


def test_more_prompts_than_a_step_holds(llm):
    replies = llm.generate_batch([PROMPT] * 300, max_tokens=2)
    assert {tuple(reply.token_ids) for reply in replies} == {tuple(tokens_of(llm, max_tokens=2))}


def test_paused_stream_survives_other_work_that_takes_its_pages(llm, tiny_model):
    cramped = foveal.LLM(tiny_model, cache_bytes=64 * 512)
    stream = cramped.stream(PROMPT, max_tokens=24, end_tokens=[])
    first = next(stream)
    assert np.array_equal(cramped.logits(random_tokens(64)), llm.logits(random_tokens(64)))
    assert [token for piece in (first, *stream) for token in piece.token_ids] == tokens_of(llm)


def test_dropped_streams_stop_their_work(tiny_model):
    llm = foveal.LLM(tiny_model)
    engine = llm._model.engine

    def held():
        load = engine.load()
        return load.running, load.waiting, load.used_pages

    begun = llm.stream(PROMPT, end_tokens=[])
    next(begun)
    unbegun = llm.stream(PROMPT)
    assert held() == (1, 1, 1)
    del begun, unbegun
    assert held() == (0, 0, 0)
    with pytest.raises(ValueError, match="empty"):
        llm.generate_batch([PROMPT, []])
    assert held() == (0, 0, 0)
    assert not engine._inboxes


def test_logits_do_not_wait_for_an_endless_stream_that_fills_the_cache(tiny_model):
    llm = foveal.LLM(tiny_model, ring=64, keep=0, cache_bytes=2 * 64 * 512)
    wanted, tokens = llm.logits(random_tokens(100)), tokens_of(llm, max_tokens=200)
    stream = llm.stream(PROMPT, end_tokens=[])
    got = [token for _ in range(70) for token in next(stream).token_ids]
    assert np.array_equal(llm.logits(random_tokens(100)), wanted)
    while len(got) < 200:
        got += next(stream).token_ids
    assert got[:200] == tokens


def test_stream_joins_to_the_text_and_stops_at_a_string(llm):
    options = {"max_tokens": 200, "temperature": 2.0, "seed": 1, "end_tokens": []}
    whole = llm.generate("Once", **options).text
    assert "".join(llm.stream("Once", **options)) == whole
    stop = whole[40:43]
    stopped = llm.generate("Once", stop=stop, **options)
    assert (stopped.text, stopped.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert "".join(llm.stream("Once", stop=[stop, "never"], **options)) == stopped.text


def test_context_and_max_tokens_end_a_reply(tiny_model):
    llm = foveal.LLM(tiny_model, context=10)
    for prompt, max_tokens, count in ((PROMPT, None, 7), (PROMPT, 0, 0), ([1] * 10, 5, 0)):
        reply = llm.generate(prompt, max_tokens=max_tokens, end_tokens=[])
        assert (len(reply.token_ids), reply.finish_reason) == (count, "length")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_an_end_token_in_any_file_stops(file, folder, llm):
    reply = tokens_of(llm)
    end = next(token for token in reply[3:] if token < 256)
    name = llm._model.tokenizer._tokenizer.id_to_token(end)
    edit_json(folder / file, eos_token_id=[299, end], eos_token=name)
    stopped = foveal.LLM(folder).generate(PROMPT, max_tokens=24)
    assert (stopped.token_ids, stopped.finish_reason) == (reply[: reply.index(end) + 1], "stop")


def test_sampling_defaults_come_from_the_model(folder, llm):
    settings = {"temperature": 1.5, "top_k": 20, "top_p": 0.9}
    edit_json(folder / "generation_config.json", do_sample=True, **settings)
    sampled = tokens_of(foveal.LLM(folder), seed=3)
    assert sampled == tokens_of(llm, seed=3, **settings)
    assert sampled != tokens_of(llm, seed=4, **settings)


@pytest.mark.parametrize(
    ("options", "warper"),
    [
        ({}, lambda _, scores: scores),
        ({"top_k": 5}, transformers.TopKLogitsWarper(5)),
        ({"top_p": 0.6}, transformers.TopPLogitsWarper(0.6)),
        ({"min_p": 0.2}, transformers.MinPLogitsWarper(0.2)),
    ],
)
def test_samples_follow_the_distribution_of_transformers(options, warper, llm):
    draws = 2000
    wanted = warper(None, torch.from_numpy(llm.logits(PROMPT)[-1:]) / 0.7)[0].softmax(-1)
    tokens = [
        tokens_of(llm, max_tokens=1, temperature=0.7, seed=seed, **options)[0]
        for seed in range(draws)
    ]
    shares = torch.bincount(torch.tensor(tokens), minlength=len(wanted)) / draws
    assert not shares[wanted == 0].any()
    assert ((shares - wanted).abs() <= 4 * (wanted / draws).sqrt() + 1 / draws).all()


def test_penalties(llm):
    reply = tokens_of(
        llm, max_tokens=60, repetition_penalty=1.1, presence_penalty=-0.7, frequency_penalty=0.2
    )
    logits = torch.from_numpy(llm.logits(PROMPT + reply)[len(PROMPT) - 1 :])
    repetition = transformers.RepetitionPenaltyLogitsProcessor(1.1)
    for index, token in enumerate(reply):
        scores = repetition(torch.tensor([PROMPT + reply[:index]]), logits[None, index])[0]
        uses = torch.bincount(torch.tensor(reply[:index], dtype=torch.long), minlength=len(scores))
        assert token == (scores + 0.7 * (uses > 0) - 0.2 * uses).argmax()
    assert len(set(reply)) < len(reply)


def test_model_with_no_tokenizer_takes_token_ids(folder, llm):
    (folder / "tokenizer.json").unlink()
    bare = foveal.LLM(folder)
    assert tokens_of(bare, np.array(PROMPT)) == tokens_of(llm)
    assert [piece.token_ids[0] for piece in bare.stream(PROMPT, max_tokens=24)] == tokens_of(llm)
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        bare.generate("text")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        ([1] * 1025, {}, "1025 tokens, but the context holds only 1024"),
        pytest.param("a" * 2**21, {}, "2097152 characters", id="huge"),
        ([1, 301], {}, "token id 301 is outside the vocabulary"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "a token id is 1.5"),
        (b"bytes", {}, "got a bytes"),
        ("\udc80", {}, "not valid Unicode"),
        ([{"content": "hi"}], {}, "message 0 must be"),
        ([{"role": "villain", "content": "hi"}], {}, "rejects this conversation: no villains"),
        (PROMPT, {"temperature": -1}, "temperature is -1"),
        (PROMPT, {"temperature": math.nan}, "temperature is nan"),
        (PROMPT, {"top_p": 1.5}, "top_p is 1.5"),
        (PROMPT, {"top_k": -2}, "top_k is -2"),
        (PROMPT, {"min_p": 2}, "min_p is 2"),
        (PROMPT, {"repetition_penalty": 0}, "repetition_penalty is 0"),
        (PROMPT, {"seed": -1}, "seed is -1"),
        (PROMPT, {"max_tokens": -1}, "max_tokens is -1"),
        (PROMPT, {"stop": ""}, "stop is ''"),
        (PROMPT, {"temprature": 1}, "'temprature' is not an option"),
    ],
)
def test_bad_request_is_named(prompt, options, message, llm):
    with pytest.raises((ValueError, TypeError), match=message):
        llm.stream(prompt, **options)
