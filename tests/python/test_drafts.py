"""Speculative decoding. A fixed depth makes tiny models draft, though it does not pay for them."""

import json
import random

import numpy as np
import pytest
import torch

import foveal
from checkpoints import add_tokenizer, edit_json, random_model
from command import foveal as command
from draft_heads import Assistant, Mtp
from families import FAMILIES, family_model
from foveal import _native
from foveal._generation import sampling_of
from serving import serve

DEPTH = 4
HEADED = [
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
    "deepseek_v32",
]


@pytest.fixture(autouse=True)
def _fixed_depth(monkeypatch):
    monkeypatch.setenv("FOVEAL_DRAFT_DEPTH", str(DEPTH))


def save_with_draft(model, folder):
    """The draft model is often right, often second best, and often wrong."""
    model.save_pretrained(folder / "model")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.008 * torch.randn_like(parameter)
    model.save_pretrained(folder / "draft")
    return folder / "model", folder / "draft"


def run(llm, prompts, count, allowed=None, **options):
    """Together. Gives each one's tokens and logits, and the draft tokens that were accepted."""
    engine, tickets = llm._model.engine, []
    for prompt in prompts:
        generation = _native.Generation(
            prompt, sampling_of(engine.info.sampling, options), count, []
        )
        generation.logits_from = len(prompt) - 1
        if allowed:
            generation.constrain(allowed)
        tickets.append(engine.submit(generation))
    replies, accepted = [], 0
    for ticket in tickets:
        news = []
        while not news or news[-1].finish == _native.Finish.NONE:
            news += engine.receive(ticket)
        tokens = [each.token for each in news if each.token is not None]
        replies.append((tokens, np.concatenate([each.take_logits() for each in news]).tobytes()))
        accepted += news[-1].accepted_draft_tokens
    return replies, accepted


def assert_same_replies(model, draft, seed, count=50, least_accepted=10, **engine):
    """Replies cross the ends of pages, and one keeps to a few tokens for the n-grams."""
    chance = random.Random(seed)
    prompts = [chance.choices(range(301), k=chance.randrange(20, 70)) for _ in range(2)]
    prompts.append(chance.choices(prompts[0][:3], k=60))
    plain, drafting = (
        foveal.LLM(model, draft=each, deterministic=True, **engine) for each in (None, draft)
    )
    accepted = 0
    for options in (
        {"temperature": 0, "repetition_penalty": 0.01},
        {"temperature": 0.7, "seed": chance.randrange(1000), "top_k": 20, "top_p": 0.9},
    ):
        replies, more = run(drafting, prompts, count, **options)
        assert run(plain, prompts, count, **options) == (replies, 0)
        accepted += more
    assert accepted >= least_accepted


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_gives_the_same_tokens_and_logits(name, tmp_path):
    model, draft = save_with_draft(family_model(name), tmp_path)
    assert_same_replies(model, draft, name, least_accepted=100)
    assert_same_replies(model, "ngram", name, least_accepted=3)


@pytest.mark.any_device
@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3", "qwen3_5", "deepseek_v4"])
def test_on_any_device(name, tmp_path):
    assert_same_replies(*save_with_draft(family_model(name), tmp_path), name, count=12)


@pytest.mark.parametrize("name", ["llama3", "deepseek_v3", "qwen3_5", "lfm2"])
@pytest.mark.parametrize(
    "engine",
    [
        {"ring": 40, "keep": 4},
        {"kv_dtype": "int8", "quantize": "q8_0"},
        {"kv_dtype": "int4"},
        {"context": 128, "pages": 3},
    ],
    ids=["ring", "int8", "int4", "preempted"],
)
def test_in_a_ring_in_bytes_and_short_of_pages(name, engine, tmp_path):
    model, draft = save_with_draft(family_model(name), tmp_path)
    if "pages" in engine:
        footprint = foveal.LLM(model)._model.engine.footprint
        engine = {"context": 128, "cache_bytes": footprint.cache_bytes(128) * 3 // 2}
    assert_same_replies(model, draft, name, **engine)


def follow_script(llm, head, name):
    """A grammar forces the reply along the reference's choices, so ours must be the same."""
    chance = random.Random(name)
    prompt = chance.choices(range(301), k=40)
    tokens, wanted = [*prompt, 7], 0
    while len(tokens) < 95:
        ranked = [row.argsort(descending=True).tolist() for row in head.chain(tokens, DEPTH)]
        right = chance.choice([*range(DEPTH), DEPTH, DEPTH])
        tokens += [each[0] for each in ranked[:right]]
        if right < DEPTH:  # a leaf, or no token of the tree
            is_leaf = chance.random() < 0.5
            tokens += [ranked[right][1], 7] if is_leaf else [ranked[right][-1]]
            wanted += is_leaf
        else:
            tokens.append(7)
        wanted += right
    script = iter([*tokens[len(prompt) :], *[None] * DEPTH])
    left = ranked[0][-1]

    def allowed(last):
        token = next(script)
        return (1 << (left if token is None else token)).to_bytes(38, "little")

    ((got, _),), accepted = run(llm, [prompt], len(tokens) - len(prompt) + DEPTH, allowed)
    assert prompt + got[:-DEPTH] == tokens
    assert accepted == wanted


@pytest.mark.parametrize("name", HEADED)
def test_a_models_own_head_chooses_as_transformers_does_in_float64(name, tmp_path):
    head = Mtp(name)
    for path in (head.save(tmp_path / "model"), head.save_gguf(tmp_path / "model.gguf")):
        follow_script(foveal.LLM(path, draft="mtp"), head, name)
    assert_same_replies(path, "auto", name)
    assert_same_replies(path, "mtp", name, least_accepted=1, ring=None if "v32" in name else 40)


@pytest.mark.any_device
def test_a_head_on_any_device(tmp_path):
    head = Mtp("qwen3_5")
    follow_script(foveal.LLM(head.save(tmp_path), draft="mtp"), head, "")


@pytest.mark.parametrize("name", ["gemma4", "gemma4_moe"])
def test_gemmas_assistant_chooses_as_transformers_does_in_float64(name, tmp_path):
    head = Assistant(name)
    head.whole.save_pretrained(tmp_path / "model")
    head.own.save_pretrained(tmp_path / "assistant")
    follow_script(foveal.LLM(tmp_path / "model", draft=tmp_path / "assistant"), head, name)
    assert_same_replies(tmp_path / "model", tmp_path / "assistant", name)
    random_model().save_pretrained(tmp_path / "llama")
    with pytest.raises(ValueError, match="is the assistant of a Gemma 4"):
        foveal.LLM(tmp_path / "llama", draft=tmp_path / "assistant")


def test_a_damaged_head_stops_only_those_who_ask_for_it(tmp_path):
    head = Mtp("glm4_moe")
    del head.tensors["hnorm"]
    head.save(tmp_path)
    with pytest.warns(UserWarning, match=r"hnorm\.weight; so the model's own head will not draft"):
        assert foveal.LLM(tmp_path).generate([1, 2], max_tokens=3).token_ids
    with pytest.raises(ValueError, match="hnorm"):
        foveal.LLM(tmp_path, draft="mtp")


def test_only_padding_may_differ_in_a_drafts_vocabulary(folder, tmp_path):
    for size in (260, 340, 2000):
        model = random_model()
        model.resize_token_embeddings(size, mean_resizing=False)
        model.save_pretrained(tmp_path / str(size))
        add_tokenizer(tmp_path / str(size))
    assert_same_replies(folder, tmp_path / "260", 0, least_accepted=50)
    assert_same_replies(folder, tmp_path / "340", 0, least_accepted=50)
    with pytest.raises(
        ValueError, match="another vocabulary: 2000 tokens, where the model has 301"
    ):
        foveal.LLM(folder, draft=tmp_path / "2000")
    path = tmp_path / "340" / "tokenizer.json"
    definition = json.loads(path.read_text())["model"]
    edit_json(
        path, model=definition | {"vocab": {k: 255 - v for k, v in definition["vocab"].items()}}
    )
    with pytest.raises(
        ValueError, match=r"another vocabulary: its token 0 is .* the model's is '!'"
    ):
        foveal.LLM(folder, draft=path.parent)
    with pytest.raises(ValueError, match="has no head for multi-token prediction"):
        foveal.LLM(folder, draft="mtp")


def test_stop_strings_schemas_and_counts(tiny_model):
    plain, drafting = (foveal.LLM(tiny_model, draft=each) for each in (None, tiny_model))
    whole = plain.generate("Hello", max_tokens=60, end_tokens=[])
    stop = next(letter for letter in reversed(whole.text) if letter.isascii())
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 9}
    for options in ({"stop": stop, "end_tokens": []}, {"json_schema": schema}):
        got = drafting.generate("Hello", max_tokens=60, **options)
        assert got == plain.generate("Hello", max_tokens=60, **options)
        assert 0 < got.accepted_draft_tokens < min(got.draft_tokens, len(got.token_ids))
    assert (whole.draft_tokens, whole.accepted_draft_tokens) == (0, 0)
    result = command("run", tiny_model, "-p", "Hello", "-n", "20", "--draft", tiny_model)
    assert " draft tokens accepted" in result.stderr


def test_the_server_counts_draft_tokens_and_gives_the_same_logprobs(tiny_model):
    asked = {"model": "any", "prompt": "Hello", "max_tokens": 30, "logprobs": 2, "temperature": 0}
    found = []
    for draft in ("none", tiny_model):
        with serve(tiny_model, "--draft", draft) as server:
            choices = server.openai.completions.create(**asked).choices
            counts = [
                server.metric(f"foveal_{kind}draft_tokens_total") for kind in ("accepted_", "")
            ]
            found.append((choices, *counts))
    assert found[0] == (choices, 0, 0)
    assert 15 < counts[0] < min(counts[1], 30)


@pytest.mark.any_device
def test_a_drafter_reads_only_the_part_of_its_head_that_the_text_uses(tiny_model):
    llm = foveal.LLM(tiny_model, draft=tiny_model, context=256)
    for last_id in (63, 300):
        prompt = random.Random(1).choices(range(last_id + 1), k=120)
        reply = llm.generate(prompt, max_tokens=3, end_tokens=[])
        assert reply.token_ids[1] >= 64
        assert reply.accepted_draft_tokens == (last_id == 300)
