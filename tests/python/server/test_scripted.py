"""One reply with reasoning, text and two calls, through every way of asking for it."""

import json

import pytest

import command
import foveal
from foveal._server.protocols import messages
from foveal._text.parts import Part
from scripted import write_scripted
from serving import serve

SCRIPT = [
    "<think>Hm.</think>",
    "I will look.",
    '<tool_call>{"name": "maps.route", "arguments": {"to": "Os',
    'lo"}}</tool_call>',
    '<tool_call>{"name": "edit", "arguments": {"input": "a\\nb"}}</tool_call>',
]
ASK = [{"role": "user", "content": "Go"}]
CALLS = [("maps.route", {"to": "Oslo"}), ("edit", {"input": "a\nb"})]
FUNCTIONS = [{"type": "function", "function": {"name": name}} for name, _ in CALLS]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted"), SCRIPT)


@pytest.fixture(scope="module")
def server(scripted):
    with serve(scripted) as running:
        yield running


def test_generate(scripted):
    reply = foveal.LLM(scripted).generate(ASK, tools=FUNCTIONS)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "I will look.", "stop")
    assert [tuple(call["function"].values()) for call in reply.tool_calls] == CALLS


def test_a_stream_ends_with_its_reasoning_and_calls(scripted):
    stream = foveal.LLM(scripted).stream(ASK, tools=FUNCTIONS)
    assert ("".join(stream), stream.result.reasoning) == ("I will look.", "Hm.")
    assert [tuple(call["function"].values()) for call in stream.result.tool_calls] == CALLS


@pytest.mark.parametrize("streams", [False, True])
def test_ollama_gets_whole_calls_and_sends_them_back(server, streams):
    answer = server.ollama.chat("any", ASK, tools=FUNCTIONS, stream=streams)
    lines = [line.message for line in (answer if streams else [answer])]
    assert "".join(line.thinking or "" for line in lines) == "Hm."
    assert "".join(line.content for line in lines) == "I will look."
    (last,) = (line for line in lines if line.tool_calls)
    assert [(call.function.name, call.function.arguments) for call in last.tool_calls] == CALLS
    results = [{"role": "tool", "tool_name": name, "content": "done"} for name, _ in CALLS]
    assert server.ollama.chat("any", [*ASK, last, *results], tools=FUNCTIONS).done_reason == "stop"
    assert "thinking" in server.ollama.show("any").capabilities


def test_run_keeps_reasoning_off_standard_output(scripted):
    result = command.foveal("run", scripted, "-n", 2)
    assert (result.stdout, "Hm.\n" in result.stderr) == ("I will look.\n", True)


def test_chat(server):
    chats, options = (
        server.openai.chat.completions,
        {"model": "", "messages": ASK, "tools": FUNCTIONS},
    )
    with chats.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (chats.create(**options).choices, streamed.choices):
        made = [call.function for call in choice.message.tool_calls]
        assert [(each.name, json.loads(each.arguments)) for each in made] == CALLS
        assert (choice.message.content, choice.finish_reason) == ("I will look.", "tool_calls")
    (cut,) = chats.create(max_tokens=3, **options).choices
    assert (cut.message.tool_calls[0].function.arguments, cut.finish_reason) == (
        '{"to": "Os',
        "length",
    )


def test_messages_skip_hosted_tools(server):
    tools = [{"name": name, "input_schema": {"type": "object"}} for name, _ in CALLS]
    tools.append({"type": "web_search_20250305", "name": "web_search"})
    options = {"model": "", "messages": ASK, "tools": tools, "max_tokens": 9}
    with server.anthropic.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    for reply in (server.anthropic.messages.create(**options), streamed):
        thought, text, *made = reply.content
        assert (thought.thinking, text.text) == ("Hm.", "I will look.")
        assert [(call.name, call.input) for call in made] == CALLS


def test_responses_with_namespaces_and_custom_tools(server):
    route = {"type": "function", "name": "route", "parameters": {}, "strict": False}
    tools = [
        {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [route]},
        {"type": "custom", "name": "edit"},
        {"type": "web_search"},
    ]
    responses, options = server.openai.responses, {"model": "", "tools": tools}
    events = list(responses.create(input=ASK, stream=True, **options))
    pieces = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert pieces == ['{"to": "Os', 'lo"}']
    for reply in (responses.create(input=ASK, **options), events[-1].response):
        *_, function, custom = reply.output
        assert (function.namespace, function.name) == ("maps", "route")
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "edit", "a\nb")
    output = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "x" * 500}
    later = responses.create(input=[output], previous_response_id=reply.id, **options)
    assert later.usage.input_tokens > reply.usage.input_tokens + 500


def test_a_call_that_is_cut_is_an_incomplete_item(server):
    tools = [{"type": "function", "name": name, "parameters": {}} for name, _ in CALLS]
    options = {"model": "", "input": ASK, "tools": tools, "max_output_tokens": 3}
    events = list(server.openai.responses.create(stream=True, **options))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    for items in (done, server.openai.responses.create(**options).output):
        assert [item.status for item in items] == ["completed", "completed", "incomplete"]


def test_the_start_of_malformed_arguments_does_not_pass_for_all_of_them():
    call = Part("call", '{"path": "a", "content": "say "', "write")
    assert messages._block(call)["input"] == {"malformed_arguments": call.text}


def test_what_a_small_request_would_expand_to_is_limited(server):
    def status(**body):
        return server.call("/v1/responses", {"input": "x", "max_output_tokens": 1} | body).status

    for description, count in (("d" * 10**6, 5), ("d", 2000)):
        tools = [{"name": f"t{index}"} for index in range(count)]
        space = {"type": "namespace", "name": "n", "description": description, "tools": tools}
        assert status(tools=[space]) == 400
    item = ASK[0] | {"other": [[]] * 150_000}
    stored = server.openai.responses.create(model="", input=[item], max_output_tokens=1)
    assert [status(input=[{"id": stored.id}] * count) for count in (1, 2)] == [200, 413]


def test_switches_and_content_that_clients_leave_out(server):
    body = {"messages": [{"role": "user"}], "thinking": False, "reasoning": False, "max_tokens": 1}
    assert server.call("/v1/chat/completions", body).status == 200


FIELDS = {"name": "f", "strict": True, "description": "d"}
SCHEMA = {
    "properties": {"a": {"$ref": "#/$defs/a"}},
    "required": ["a"],
    "$defs": {"a": {"enum": [1]}},
}
TEXT = [{"type": "text", "text": "t"}]
CALL = {"name": "f", "arguments": "{}"}
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": TEXT}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "name": "f", "content": TEXT},
        ],
        "tools": [{"type": "function", "function": FIELDS | {"parameters": SCHEMA}}],
        "logit_bias": [[1, 1]], "stop": ["s"], "seed": 1, "max_tokens": 2,
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            {"role": "assistant", "content": [USE]},
            {"role": "user", "content": [RESULT]},
        ],
        "tools": [FIELDS | {"input_schema": SCHEMA}], "max_tokens": 2,
    },
    "/v1/responses": {
        "input": [
            {"type": "reasoning", "summary": TEXT},
            {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "i"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": TEXT},
        ],
        "tools": [{"type": "custom", "format": {"definition": "g"}} | FIELDS],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "f"}]},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "max_output_tokens": 2,
    },
}  # fmt: skip


def spoiled(value):
    """With one part, at any depth, replaced by a value of each type."""
    yield from (None, -1.5, 2**64, "", [[]], {"type": []})
    if isinstance(value, dict):
        yield from (value | {key: each} for key in value for each in spoiled(value[key]))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], each, *value[index + 1 :]] for each in spoiled(item))


@pytest.mark.parametrize("path", BODIES)
def test_a_wrong_value_anywhere_is_answered_or_refused(server, path):
    assert server.call(path, BODIES[path]).status == 200
    for body in spoiled(BODIES[path]):
        assert server.call(path, json.dumps(body).encode()).status in (200, 400), body
