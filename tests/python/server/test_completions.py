"""Chat and text completions, through the openai package."""

import json

import openai
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

import command
from checkpoints import logits_of, random_model, random_tokens
from serving import serve

HELLO = [{"role": "user", "content": "hello"}]


def chat(server, messages=HELLO, **options):
    return server.openai.chat.completions.create(
        model="any", messages=messages, **{"max_tokens": 60} | options
    )


def complete(server, prompt, **options):
    """With no strict validation, which refuses the null that begins echoed logprobs."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    return client.completions.create(model="any", prompt=prompt, **options)


def streamed(server, **options):
    return "".join(
        each.choices[0].delta.content or "" for each in chat(server, stream=True, **options)
    )


def test_a_chat_is_the_librarys_reply(server, llm):
    wanted = llm.generate(HELLO, max_tokens=60)
    reply = chat(server, user="me", metadata={"a": "b"}, store=True)
    assert reply.choices[0].message.content == wanted.text
    assert reply.choices[0].finish_reason == wanted.finish_reason
    assert reply.usage.prompt_tokens == wanted.prompt_tokens
    assert reply.usage.completion_tokens == len(wanted.token_ids)
    assert reply.model == next(iter(server.openai.models.list())).id
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    assert chat(server, parts).choices[0].message.content == wanted.text
    *_, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], reply.usage)


@pytest.mark.parametrize("seed", range(4))
def test_streams_join_to_the_whole_with_cut_characters_and_stop_strings(server, llm, seed):
    options = {"seed": seed, "temperature": 1.5, "max_tokens": 90 + seed}
    text = chat(server, **options).choices[0].message.content
    assert text == streamed(server, **options) == llm.generate(HELLO, **options).text
    stop = text[9:13]
    stopped = chat(server, stop=["never", stop], **options).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    assert streamed(server, stop=stop, **options) == stopped.message.content


def test_n_replies_differ_and_repeat_with_a_seed(server):
    replies = [chat(server, n=3, seed=1, temperature=1).choices for _ in range(2)]
    assert replies[0] == replies[1]
    assert len({choice.message.content for choice in replies[0]}) == 3


def test_bias_and_penalties(server):
    assert complete(server, "x", logit_bias={64: 100}, max_tokens=3).choices[0].text == "aaa"
    for penalty in ("presence_penalty", "frequency_penalty"):
        reply = complete(server, "x", logit_bias={64: 100, 65: 80}, max_tokens=2, **{penalty: 50})
        assert reply.choices[0].text == "ab"


def test_settings_that_change_nothing_are_taken(server):
    neutral = {"mirostat": 0, "mirostat_tau": 5, "tfs_z": 1, "top_n_sigma": -1, "repeat_last_n": 64}
    others = {"add_generation_prompt": True, "logit_bias": [], "grammar": "", "new_field": [1]}
    assert chat(server, extra_body=neutral | others).choices == chat(server).choices


def test_what_llama_server_and_vllm_add(server):
    def text(**fields):
        return complete(server, "x", max_tokens=4, extra_body=fields).choices[0].text

    bias = [[257, 100], [64, 80], [65, 60]]  # the end, a and b
    assert text(logit_bias=bias) == ""
    assert text(logit_bias=bias, min_tokens=2) == "aa"
    assert text(logit_bias=[*bias[1:], [64, False]], n_predict=3) == "bbb"
    assert text(logit_bias=bias[1:], stop_token_ids=[64], min_tokens=1) == "b"
    assert text(grammar='root ::= "no" "!"') == "no!"
    assert text(json_schema={"const": 12}) == "12"


def test_other_routes_take_those_fields_or_refuse_them(server):
    create = server.openai.responses.create
    fields = {"logit_bias": {"64": 100}, "n": 1}
    assert create(model="", input="x", max_output_tokens=2, extra_body=fields).output_text == "aa"
    for name, value in (("n", 2), ("include", ["message.output_text.logprobs"])):
        with pytest.raises(openai.BadRequestError, match=f"{name}( is set|: logprobs)"):
            create(model="", input="x", extra_body={name: value})


def test_a_billing_line_that_changes_does_not_defeat_the_cache(server):
    for checksum in ("1b1b1", "2c2c2"):
        texts = f"x-anthropic-billing-header: cch={checksum};", "Be brief. " * 20
        system = [{"type": "text", "text": text} for text in texts]
        reply = server.anthropic.messages.create(
            model="", system=system, messages=HELLO, max_tokens=1
        )
    assert reply.usage.cache_read_input_tokens >= 192


def test_flags_set_the_template_and_defaults(tiny_model, llm, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("{{ word }}\n{{ messages[0].content }}\n", "utf-8-sig", newline="\r\n")
    flags = "--chat-template", path, "--template-arg", "word=Oh", "-n", 9, "--temperature", 2
    with serve(tiny_model, *flags) as server:
        own, given = (chat(server, max_tokens=None, seed=1, temperature=t) for t in (None, 0))
    prompt = llm._model.tokenizer.encode("Oh\nhello")[1:]
    for reply, temperature in ((own, 2), (given, 0)):
        wanted = llm.generate(prompt, max_tokens=9, seed=1, temperature=temperature)
        assert reply.choices[0].message.content == wanted.text
    path.write_text("{% for m in messages %}")
    result = command.foveal("run", "absent/model", "--chat-template", path)
    command.assert_refused(result, "template.jinja", "line 1")


def test_usage_counts_cached_tokens(server):
    prompt = random_tokens(200, seed=7)
    before = server.metric("foveal_cached_tokens_total")
    usages = [complete(server, prompt).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 192]
    assert server.metric("foveal_cached_tokens_total") == before + 192
    assert server.metric("foveal_first_token_seconds_count") >= 2
    assert server.metric("foveal_between_tokens_seconds_count") > 0


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echoed_logprobs_are_those_of_transformers(server, max_tokens):
    prompts = [random_tokens(300), random_tokens(300), random_tokens(1, seed=1)]
    reply = complete(server, prompts, echo=True, logprobs=3, max_tokens=max_tokens)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        wanted = logits_of(random_model(), prompt).log_softmax(-1)
        scores = choice.logprobs
        assert len(scores.tokens) == len(prompt) + max_tokens
        own = wanted[range(len(prompt) - 1), prompt[1:]].tolist()
        assert scores.token_logprobs[: len(prompt)] == pytest.approx([None, *own], abs=1e-4)
        best = [max(top.values()) for top in scores.top_logprobs[1 : len(prompt) + 1]]
        assert best == pytest.approx(wanted.max(-1).values.tolist()[: len(best)], abs=1e-4)


def test_chat_logprobs_spell_the_reply(server):
    choice = chat(server, logprobs=True, top_logprobs=2, logit_bias={64: 100}).choices[0]
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content) == b"a" * 60
    first = choice.logprobs.content[0]
    assert first.logprob <= first.top_logprobs[0].logprob < 0  # before the bias
    assert len(first.top_logprobs) == 2


def test_special_tokens_in_a_message_stay_text(server):
    def count(text):
        return chat(server, [{"role": "user", "content": text}]).usage.prompt_tokens

    assert count("</s>") == count("abcd")


def test_a_full_context_ends_the_reply_and_a_longer_prompt_is_refused(server):
    reply = complete(server, random_tokens(1020), max_tokens=99, extra_body={"ignore_eos": True})
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 1024)
    with pytest.raises(
        openai.BadRequestError,
        match=r"prompt is too long: 1025 tokens > 1024.*maximum context length is 1024",
    ) as caught:
        complete(server, random_tokens(1025), stream=True)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": [{"role": "villain", "content": "x"}]}, "no villains"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": []}, "messages"),
        ({"temperature": -1}, "temperature is -1"),
        ({"logit_bias": {301: 1}}, "outside the vocabulary"),
        ({"n": 1000}, "limit is 256"),
        ({"modalities": ["audio"]}, "modalities is set"),
        ({"extra_body": {"mirostat": 2}}, "mirostat is set"),
        ({"extra_body": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "repeat_last_n is set"),
        ({"extra_body": {"skip_special_tokens": False}}, "skip_special_tokens"),
        ({"extra_body": {"stop_token_ids": [301]}}, "stop_token_ids"),
        ({"extra_body": {"grammar": "root ::= x"}}, "not valid GBNF"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"extra_body": {"top_k": 2**70}}, "top_k"),
        ({"tool_choice": "required"}, "no tools"),
        ({"response_format": {"type": "json_object", "schema": {"type": "pear"}}}, "pear"),
    ],
)
def test_what_cannot_be_honoured_is_a_400(server, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        chat(server, **options)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_keeps_to_a_schema(server, seed):
    properties = {
        "color": {"enum": ["red", "blå"]},
        "size": {"type": "integer", "minimum": 3, "maximum": 9},
    }
    schema = {"properties": properties, "required": list(properties), "type": "object"}
    format = {"name": "thing", "schema": schema | {"additionalProperties": False}}
    reply = chat(
        server,
        response_format={"type": "json_schema", "json_schema": format},
        temperature=1,
        seed=seed,
        n=2,
    )
    for choice in reply.choices:
        thing = json.loads(choice.message.content)
        assert thing["color"] in ("red", "blå")
        assert 3 <= thing["size"] <= 9


def test_lm_eval_gets_the_log_likelihoods_of_transformers(default_model, tmp_path, record_property):
    pairs = [
        ("The capital of France is", " Paris"),
        ("The capital of France is", " a large potato"),
        ("Water boils at", " 100 degrees Celsius, or 212 °F."),
    ]
    # In float32, since products with bfloat16 weights may round their inputs.
    model = transformers.AutoModelForCausalLM.from_pretrained(default_model, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(default_model).save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        client = LocalCompletionsAPI(
            base_url=f"{server.url}/v1/completions", model=str(default_model),
            tokenizer_backend="huggingface", batch_size=2,
        )  # fmt: skip
        got = client.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    for (context, rest), (likelihood, greedy) in zip(pairs, got, strict=True):
        tokens, first = client.tok_encode(context + rest), len(client.tok_encode(context))
        rows = logits_of(model, tokens)[first - 1 : -1].log_softmax(-1)
        wanted = float(rows[range(len(rows)), tokens[first:]].sum())
        record_property("log_likelihoods", (likelihood, wanted))
        assert likelihood == pytest.approx(wanted, abs=1e-3)
        assert greedy == (rows.argmax(-1).tolist() == tokens[first:])
