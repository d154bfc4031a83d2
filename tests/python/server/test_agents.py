"""Tools and reasoning through all three interfaces, on a model whose replies a test can script."""

import json
import shutil

import anthropic
import openai
import pytest
import tokenizers

from checkpoints import edit_json
from foveal._server import store
from serving import serve

TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}{{ message.role }}: {{ message.content }}
{% for call in message.tool_calls or [] %}
{% if call.function.arguments is not mapping %}{{ raise_exception("no mapping") }}{% endif %}
<tool_call>{{ call.function | tojson }}</tool_call>
{% endfor %}
{% if message.content == "show" %}{{ raise_exception(messages | tojson) }}{% endif %}
{% endfor %}
assistant:{{ "<think></think>" if enable_thinking is false else "<think>" }}"""
WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "Let me see.", " Sunny."]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Łódź"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASK = [{"role": "user", "content": "Weather?"}]
SHOW = {"role": "user", "content": "show"}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("agent") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(WORDS)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    with serve(folder) as running:
        yield running


def history_in(caught):
    """As the template got it, which its reason for refusing shows."""
    messages = json.loads(caught.value.response.json()["error"]["message"].partition(": ")[2])
    assistant, result = messages[-3:-1]
    assert assistant["tool_calls"][0]["function"]["arguments"]["city"] in ("Oslo", "Łódź")
    assert (result["role"], result["content"]) == ("tool", "rain")
    assert result["tool_call_id"] == assistant["tool_calls"][0]["id"]
    return messages


def test_reasoning_is_set_apart(server):
    script = [258 + WORDS.index(word) for word in ("Let me see.", "</think>", " Sunny.")] + [257]
    bias = {token: 100 - 20 * place for place, token in enumerate(script)}
    options = {"model": "", "messages": ASK, "logit_bias": bias, "presence_penalty": 200}
    whole = server.openai.chat.completions.create(**options)
    with server.openai.chat.completions.stream(**options) as stream:
        joined = stream.get_final_completion()
    for message in (whole.choices[0].message, joined.choices[0].message):
        assert (message.reasoning_content, message.content) == ("Let me see.", "Sunny.")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2


def test_call_result_and_next_turn_as_a_chat(server):
    create = server.openai.chat.completions.create
    options = {"model": "", "tools": TOOLS, "reasoning_effort": "none", "max_tokens": 200}
    named = {"type": "function", "function": {"name": "weather"}}
    choice = create(messages=ASK, tool_choice=named, **options).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Łódź")
    turns = [*ASK, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    assert create(messages=turns, tool_choice="none", **options).choices[0].message.content
    with pytest.raises(openai.BadRequestError) as caught:
        create(messages=[*turns, SHOW], **options)
    history_in(caught)


@pytest.mark.parametrize("parallel", [False, True])
def test_parallel_calls_are_streamed_with_their_indices(server, parallel):
    chunks = server.openai.chat.completions.create(
        model="", messages=ASK, tools=TOOLS, tool_choice="required", parallel_tool_calls=parallel,
        reasoning_effort="none", logit_bias={257: -100}, max_tokens=200, stream=True,
    )  # fmt: skip
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    firsts = [call for call in calls if call.id]
    assert [call.index for call in firsts] == ([0, 1, 2, 3] if parallel else [0])
    assert len({call.id for call in firsts}) == len(firsts) < len(calls)
    arguments = "".join(call.function.arguments for call in calls if call.index == 0)
    assert json.loads(arguments)["city"] in ("Oslo", "Łódź")


def test_allowed_tools_restrict_calls_but_not_the_prompt(server):
    create = server.openai.chat.completions.create
    clock = {"type": "function", "function": {"name": "clock"}}
    options = {"model": "", "messages": ASK, "tools": [*TOOLS, clock], "reasoning_effort": "none"}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    reply = create(tool_choice=allowed, parallel_tool_calls=False, **options)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("clock", "{}")
    assert reply.usage.prompt_tokens == create(max_tokens=1, **options).usage.prompt_tokens


def test_responses(server):
    responses = server.openai.responses
    options = {"model": "", "tools": [{"type": "function", **FUNCTION}], "store": False}
    calling = options | {
        "input": "Weather?",
        "instructions": "Be brief.",
        "reasoning": {"effort": "none"},
        "tool_choice": {"type": "function", "name": "weather"},
    }
    whole = responses.create(**calling)
    with responses.stream(**calling) as stream:
        (call,) = stream.get_final_response().output
    assert (whole.status, call.name, call.arguments) == (
        "completed",
        "weather",
        whole.output[0].arguments,
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    with pytest.raises(openai.BadRequestError) as caught:
        responses.create(input=[*ASK, call.to_dict(), result, SHOW], **options)
    history_in(caught)

    for effort, kind in (("none", "output_text"), ("low", "reasoning_text")):
        asking = {
            "model": "",
            "input": ASK,
            "max_output_tokens": 8,
            "reasoning": {"effort": effort},
        }
        events = list(responses.create(stream=True, **asking))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        text = "".join(event.delta for event in events if event.type == f"response.{kind}.delta")
        assert text == responses.create(**asking).output[0].content[0].text
        assert events[-1].response.incomplete_details.reason == "max_output_tokens"
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        responses.create(model="", input="x", previous_response_id="resp_1")


def test_a_response_goes_on_from_a_stored_one(server):
    create = server.openai.responses.create
    options = {
        "model": "",
        "tools": [{"type": "function", **FUNCTION}],
        "reasoning": {"effort": "none"},
    }
    calling = {"input": ASK, "tool_choice": {"type": "function", "name": "weather"}} | options
    first = create(instructions="Only once.", **calling)
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    reference = {"type": "item_reference", "id": call.id}
    for given in (
        {"previous_response_id": first.id, "input": [result, SHOW]},
        {"input": [*ASK, reference, result, SHOW]},
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            create(**given, **options)
        assert history_in(caught)[:-3] == ASK
    with pytest.raises(openai.BadRequestError, match="not stored"):
        create(previous_response_id=create(store=False, **calling).id, input="x", **options)


def test_the_store_forgets_what_was_used_longest_ago():
    own, half = store.Store(), bytes(store.MOST_BYTES // 2)
    own.put("a", half), own.put("b", half), own.get("a"), own.put("c", b"c")
    assert [key for key in "abc" if own.get(key)] == ["a", "c"]
    for number in range(store.MOST_ENTRIES):
        own.put(str(number), b"n")
    assert (own.get("c"), own.get("0")) == (None, b"n")


def test_messages(server):
    messages = server.anthropic.messages
    tools = [{"name": "weather", "input_schema": PARAMETERS}]
    options = {"model": "", "max_tokens": 200, "tools": tools, "system": "Be brief."}
    calling = options | {"messages": ASK, "tool_choice": {"type": "tool", "name": "weather"}}
    whole = messages.create(**calling)
    with messages.stream(**calling) as stream:
        joined = stream.get_final_message()
    (call,) = joined.content
    assert (joined.stop_reason, call.input) == ("tool_use", whole.content[0].input)
    counted = messages.count_tokens(model="", messages=ASK, tools=tools, system="Be brief.")
    start = next(iter(messages.create(stream=True, **calling))).message
    assert start.usage.cache_read_input_tokens == joined.usage.cache_read_input_tokens > 0
    assert counted.input_tokens == joined.usage.input_tokens + joined.usage.cache_read_input_tokens
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "rain"}],
    }
    turns = [
        *ASK,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result, {"type": "text", "text": "show"}]},
    ]
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(messages=turns, **options)
    assert history_in(caught)[0] == {"role": "system", "content": "Be brief."}

    plain = {"model": "", "max_tokens": 30, "messages": ASK}
    text = messages.create(**plain).content[0].text
    with messages.stream(stop_sequences=[text[4:7]], **plain) as stream:
        stopped = stream.get_final_message()
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", text[4:7])
    assert messages.create(thinking={"type": "adaptive"}, **plain).content[0].type == "thinking"
    begun = [*ASK, {"role": "assistant", "content": "It is"}]
    sizes = [messages.count_tokens(model="", messages=each).input_tokens for each in (ASK, begun)]
    assert sizes[1] == sizes[0] + len("It is")
