"""What LLM offers beside one plain reply."""

import asyncio
import itertools
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import foveal
from checkpoints import random_model

CHAT = [{"role": "user", "content": "Héllo"}]
SAMPLED = {"max_tokens": 12, "temperature": 1, "end_tokens": []}


def held(llm):
    load = llm._model.engine.load()
    return load.running + load.waiting


def test_n_replies_have_successive_seeds_and_read_the_prompt_once(tiny_model):
    llm, prompt = foveal.LLM(tiny_model), list(range(200))
    replies = llm.generate(prompt, n=3, seed=5, **SAMPLED)
    assert replies == [llm.generate(prompt, seed=seed, **SAMPLED) for seed in (5, 6, 7)]
    assert len({tuple(reply.token_ids) for reply in replies}) == 3
    assert [reply.cached_tokens > 128 for reply in replies] == [False, True, True]
    with pytest.raises(ValueError, match="n is 0"):
        llm.generate(prompt, n=0)


def test_logprobs_are_those_of_transformers_whatever_the_bias(llm, tiny_model):
    prompt, bias = [1, 2, 3], {9: 100.0, 10: -math.inf}
    reply = llm.generate(prompt, max_tokens=4, logprobs=2, logit_bias=bias)
    assert reply.token_ids == [each.token_id for each in reply.logprobs] == [9] * 4
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    rows = model(torch.tensor([prompt + reply.token_ids])).logits[0, 2:-1].detach().log_softmax(-1)
    for each, row in zip(reply.logprobs, rows, strict=True):
        assert each.logprob == pytest.approx(float(row[9]), abs=1e-4)
        assert list(each.top) == row.topk(2).indices.tolist()
    assert llm.generate(prompt, max_tokens=1).logprobs is None
    for options in ({"logit_bias": {10**6: 1}}, {"logit_bias": {1: math.nan}}, {"logprobs": -1}):
        with pytest.raises(ValueError, match=r"bias|scores|logprobs|token"):
            llm.generate(prompt, **options)


def test_each_prompt_of_a_batch_has_its_own_options(llm):
    each = [{"max_tokens": 3}, {"seed": 2}]
    wanted = [llm.generate(CHAT, **SAMPLED | {"seed": 1} | own) for own in each]
    assert llm.generate_batch([CHAT, CHAT], each, seed=1, **SAMPLED) == wanted
    with pytest.raises(ValueError, match="one for each prompt"):
        llm.generate_batch([CHAT], each)


def test_tokenize_agrees_with_transformers_past_the_context(default_model):
    llm = foveal.LLM(default_model, context=64)
    reference = transformers.AutoTokenizer.from_pretrained(default_model)
    chat = [{"role": "user", "content": [{"type": "text", "text": "Héllo 🌍 " * 50}]}]
    plain = [{"role": "user", "content": "Héllo 🌍 " * 50}]
    text = reference.apply_chat_template(plain, tokenize=False, add_generation_prompt=True)
    assert llm.tokenize(chat) == llm.tokenize(text) == reference.encode(text)
    assert llm.detokenize(np.array(llm.tokenize(chat))) == text
    with pytest.raises(ValueError, match="outside the vocabulary"):
        llm.detokenize([-1])


def test_a_stream_has_a_result_only_at_its_end(llm):
    stream = llm.stream(CHAT, seed=1, **SAMPLED)
    with pytest.raises(RuntimeError, match="no result"):
        _ = stream.result
    assert "".join(stream) == stream.result.text
    assert stream.result == llm.generate(CHAT, seed=1, **SAMPLED)
    unbegun = llm.stream(CHAT)
    unbegun.close()
    assert (held(llm), list(unbegun)) == (0, [])


def test_async_streams_run_together_and_stop_when_cancelled(tiny_model):
    llm = foveal.LLM(tiny_model, ring=64)

    async def read(stream):
        return "".join([piece async for piece in stream]), stream.result

    async def main():
        endless = llm.astream(CHAT, end_tokens=[])
        await anext(endless)
        task = asyncio.create_task(read(endless))
        streams = [llm.astream(CHAT, seed=seed, **SAMPLED) for seed in range(40)]
        replies = await asyncio.gather(*map(read, streams))
        task.cancel()
        await asyncio.wait([task])
        return replies, endless

    replies, _still_held = asyncio.run(main())
    assert held(llm) == 0
    wanted = llm.generate(CHAT, n=40, seed=0, **SAMPLED)
    assert replies == [(reply.text, reply) for reply in wanted]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_closing_gives_back_the_weights_while_the_object_lives(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    random_model(vocab_size=1 << 18).save_pretrained(tmp_path)
    with foveal.LLM(tmp_path) as llm:
        stream = llm.stream([1, 2], end_tokens=[])
        next(stream)
        before, weights = resident(), llm._model.engine.footprint.weight_bytes
    assert before - resident() > weights // 3
    llm.close()
    for call in (lambda: list(stream), lambda: llm.generate([1]), lambda: llm.logits([1])):
        with pytest.raises(ValueError, match="closed"):
            call()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_call_or_return_leaves_nothing_running(tiny_model):
    llm = foveal.LLM(tiny_model, ring=64)
    llm.generate([1], max_tokens=1)
    kept = []  # as a notebook keeps its tracebacks
    for moment in range(700):
        events = itertools.count()

        def interrupt(frame, event, argument, events=events, moment=moment):
            if event in ("call", "c_return") and next(events) >= moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            llm.generate([5, 6, 7], n=2, max_tokens=1000, end_tokens=[])
        except KeyboardInterrupt as error:
            kept.append(error)
        finally:
            sys.setprofile(None)
        assert held(llm) == 0, moment
    assert len(kept) > 600
