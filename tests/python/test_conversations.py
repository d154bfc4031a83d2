"""From messages to a prompt, on templates that refuse or pass over some of them."""

import json
import re
from pathlib import Path

import huggingface_hub
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from foveal._text.conversation import Chat, Conversation
from foveal._text.dialects import Dialect, calls
from foveal._text.dialects.gemma_calls import Gemma
from foveal._text.dialects.tagged_calls import Glm, Tagged
from foveal._text.messages import read_messages, read_tools
from foveal._text.tokenizer import PromptTooLong
from texts import END, byte_tokenizer, compiled, draw, parse, spelled

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
QWEN = f'<tool_call>{{"name": "{NAME}", "arguments": {ARGUMENTS}}}</tool_call>'
TOOLS = read_tools([{"name": "find", "description": "Finds things."}])
ASK = {"role": "user", "content": "Why?"}


def template(call=QWEN, refused="false", shown="true", made="m.tool_calls or []", opening=""):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        f"{{% if {refused} %}}{{{{ raise_exception('not such a conversation') }}}}{{% endif %}}"
        f"{{{{ m.role }}}}: {{{{ m.content if {shown} }}}}"
        + (f"{{% for c in {made} %}}{call}{{% endfor %}}" if call else "")
        + f"{END}{{% endfor %}}assistant: {opening}"
    )


def conversation(source, messages, context=10**6, **fields):
    tokenizer = byte_tokenizer(source)
    chat = Chat(read_messages(messages), **fields)
    return tokenizer, Conversation(tokenizer, Dialect(tokenizer), chat, context)


def prompt(source, messages, **fields):
    tokenizer, own = conversation(source, messages, **fields)
    return spelled(tokenizer, own.prompt)


AFTER = "loop.previtem is defined and loop.previtem.role"
STRICT = {
    "system first": template(refused="m.role == 'system' and not loop.first"),
    "later system ignored": template(shown="m.role != 'system' or loop.first"),
    "only alternating text": template("", "m.role != loop.cycle('user', 'assistant')"),
    "one call": template(refused="m.tool_calls and m.tool_calls | length > 1"),
    "first call only": template(made="(m.tool_calls or [])[:1]"),
    "no text beside calls": template(shown="not m.tool_calls"),
    "no user after a result": template(refused=f"m.role == 'user' and {AFTER} == 'tool'"),
    "no stray result": template(refused=f"m.role == 'tool' and {AFTER} == 'user'"),
    "no results": template(shown="m.role != 'tool'"),
    "a user": template(refused="not messages | selectattr('role', 'eq', 'user') | list"),
}
SHAPES = some.lists(
    some.sampled_from(["system", "developer", "user", "assistant", "tool", 1, 2]),
    min_size=1,
    max_size=6,
)


def messages_of(shape):
    """A number is a turn with that many calls, and their results."""
    texts = (f"text{number}." for number in range(100))
    for place, role in enumerate(shape):
        if isinstance(role, str):
            yield {"role": role, "content": next(texts)}
            continue
        ids = [f"call_{place}{number}" for number in range(role)]
        made = [{"id": id, "name": "find", "arguments": {"what": next(texts)}} for id in ids]
        yield {"role": "assistant", "content": next(texts), "tool_calls": made}
        yield from ({"role": "tool", "tool_call_id": id, "content": next(texts)} for id in ids)


def assert_nothing_is_lost(source):
    tokenizer = byte_tokenizer(source)
    dialect = Dialect(tokenizer)

    @settings(max_examples=40)
    @given(SHAPES, some.sampled_from([{}, TOOLS]))
    def check(shape, tools):
        messages = list(messages_of(shape))
        chat = Chat(read_messages(messages), tools)
        text = spelled(tokenizer, Conversation(tokenizer, dialect, chat, 10**6).prompt)
        wanted = re.findall(r"text\d+\.", json.dumps(messages))
        assert sorted(re.findall(r"text\d+\.", text)) == sorted(wanted)
        assert ("Finds things." in text) == bool(tools)

    check()


@pytest.mark.parametrize("source", STRICT.values(), ids=STRICT)
def test_every_text_reaches_the_model_once(source):
    assert_nothing_is_lost(source)


def test_on_a_published_template_that_lists_tools_but_shows_no_calls():
    try:
        path = huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")
    except OSError as error:
        pytest.skip(f"needs the hub: {error}")
    assert_nothing_is_lost(Path(path).read_text(encoding="utf-8"))


def test_only_what_the_template_cannot_take_is_reshaped():
    messages = list(messages_of(["user", "system", "user"]))
    wanted = f"user: text0.{END}%s: text1.{END}user: text2.{END}assistant: "
    assert prompt(template(), messages) == wanted % "system"
    assert prompt(STRICT["system first"], messages) == wanted % "user"
    with pytest.raises(ValueError, match="leaves out part"):
        prompt(template(shown="loop.last"), list(messages_of(["user", "assistant", "user"])))


@pytest.mark.parametrize(
    ("call", "way"),
    [
        (QWEN, calls.Qwen),
        (f"<tool_call>\n<function={NAME}>", Tagged),
        (f"<|tool_call>call:{NAME}", Gemma),
        (f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}", calls.Mistral),
        (f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}', calls.Llama),
        (f"to=functions.{NAME}<|channel|>", calls.Harmony),
        (f"<tool_call>{NAME}<arg_key>", Glm),
        (f"<tool_call>{NAME}(", None),
    ],
)
def test_the_format_is_told_from_what_the_template_writes(call, way):
    dialect = Dialect(byte_tokenizer(template(call)))
    assert (type(dialect.calls), dialect.writes_calls) == (way or calls.Qwen, way is not None)


def test_a_call_goes_to_the_template_in_the_form_that_it_takes():
    messages = list(messages_of([1]))
    joining = QWEN.replace(ARGUMENTS, "{{ c.function['arguments'] + '' }}")
    assert prompt(template(joining), messages) == prompt(template(), messages)
    text = prompt(template(f"[TOOL_CALLS]{NAME} {{{{ c.id }}}};{ARGUMENTS}"), messages)
    assert re.search(r"find [0-9a-f]{9};", text)


def test_a_model_with_no_tool_template_is_told_to_answer_once_it_has_a_result():
    text = prompt(template("").replace("tools", "none"), list(messages_of([1])), tools=TOOLS)
    assert "answer the user" in text
    assert '"arguments": {"what": "text0."}}\n</tool_call>' in text
    assert "user: <tool_response>\ntext2.\n</tool_response>" in text


def test_special_tokens_stay_text_wherever_they_are_typed():
    def count(text):
        made = {"id": "c", "function": {"name": "find", "arguments": json.dumps({text: text})}}
        parts = [{"type": "text", "text": each} for each in (text[:2], text[2:], text)]
        messages = [
            {"role": "user", "content": parts},
            {"role": "assistant", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": "c", "content": text},
            {"role": "assistant", "content": text},
        ]
        tools = read_tools([{"name": "find", "description": text, "parameters": {text: text}}])
        return len(conversation(template(), messages, tools=tools, prefills=True)[1].prompt)

    assert count(END) == count("abcd")


def test_what_the_model_cannot_read_is_noted_in_the_history_but_refused_in_the_question():
    image = {"role": "user", "content": [{"type": "image_url"}]}
    parts = [
        {
            "type": "document",
            "title": "Title",
            "source": {"type": "text", "media_type": "", "data": "Body"},
        },
        {"type": "tool_reference", "tool_name": "find"},
    ]
    cut = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": '{"what": "Os'}]}
    text = prompt(template(), [image, cut, {"role": "user", "content": parts}])
    assert all(words in text for words in ("[image_url left out", "Os", "Title\nBody", "tool_name"))
    with pytest.raises(ValueError, match=r"message 1.*only text"):
        prompt(template(), [ASK, image])


@pytest.mark.parametrize("opening", ["{{ '<think>\\n' }}", "{# </think> #}"])
@pytest.mark.parametrize(
    ("prefill", "ending", "wanted"),
    [
        ({"reasoning_content": "So"}, "<think>\nSo", [("reasoning", " far"), ("text", "42")]),
        ({"content": "<think>\nSo"}, "<think>\nSo", [("reasoning", " far"), ("text", "42")]),
        ({"content": "<think>So</think>It"}, "<think>\nSo\n</think>\n\nIt", None),
        ({"content": "It", "reasoning": "So"}, "<think>\nSo\n</think>\n\nIt", None),
    ],
)
def test_a_prefill_goes_on_in_its_own_part_of_the_reply(opening, prefill, ending, wanted):
    source = template(opening=opening + "{# </think> #}")
    tokenizer, own = conversation(source, [ASK, {"role": "assistant"} | prefill], prefills=True)
    assert spelled(tokenizer, own.prompt) == f"user: Why?{END}assistant: {ending}"
    reply = " far</think>42"
    assert parse(tokenizer, own.syntax, reply) == (wanted or [("text", reply)])


def test_a_prefill_counts_toward_the_schema():
    def rest(start):
        messages = [ASK, {"role": "assistant", "content": start}]
        schema = {"const": {"city": "Rome"}}
        tokenizer, own = conversation(template(), messages, prefills=True, answer=schema)
        return spelled(tokenizer, draw(tokenizer, compiled(tokenizer, own.grammar()), 0))

    assert rest('{"city": "R') == 'ome"}'
    with pytest.raises(ValueError, match="does not begin as the schema demands"):
        rest("Sure")


def test_an_answer_that_is_held_to_a_schema_may_spell_a_call():
    value = {"a": '<tool_call>{"name": "find"}</tool_call>'}
    tokenizer, own = conversation(template(), [ASK], tools=TOOLS, answer={"const": value})
    assert parse(tokenizer, own.syntax, json.dumps(value)) == [("text", json.dumps(value))]


def test_a_huge_prompt_is_refused_after_its_beginning_is_counted():
    with pytest.raises(PromptTooLong) as caught:
        conversation(template(), [{"role": "user", "content": "x" * 10**7}], context=1000)
    assert caught.value.tokens < 10**5


def test_reasoning_that_the_template_leaves_out_does_not_count_toward_the_context():
    source = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    earlier = {"role": "assistant", "content": f"<think>{'Hm. ' * 10**5}</think>So."}
    assert prompt(source, [ASK, earlier, ASK], context=100) == "Why?So.Why?"


@pytest.mark.parametrize("result", [{"degrees": 3}, [{"degrees": 3}], 0, ["a"]])
def test_a_result_that_is_not_text_is_given_as_json(result):
    (message,) = read_messages([{"role": "tool", "content": result}])
    assert json.loads(message.content) == result


def test_a_bare_call_that_is_demanded_may_follow_a_prefill():
    source = template(f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}')
    messages = [ASK, {"role": "assistant", "content": "Well."}]
    tokenizer, own = conversation(source, messages, tools=TOOLS, must_call=True, prefills=True)
    reply = draw(tokenizer, compiled(tokenizer, own.grammar()), 0)
    assert parse(tokenizer, own.syntax, reply) == [("find", "{}")]


@pytest.mark.parametrize(("opening", "is_kept"), [("", True), ("<think></think>", False)])
def test_the_latest_reasoning_goes_back_as_text_if_the_template_copies_replies(opening, is_kept):
    source = "{# </think> #}" + template("", opening=opening)
    made = [{"id": "1", "name": "find", "arguments": {}}]
    messages = [
        ASK,
        {"role": "assistant", "content": "Because.", "reasoning_content": "Earlier."},
        ASK,
        {"role": "assistant", "tool_calls": made, "reasoning_content": "Latest."},
        {"role": "tool", "tool_call_id": "1", "content": "Found."},
    ]
    text = prompt(source, messages, tools=TOOLS)
    assert ("<think>Latest.</think>\n<tool_call>" in text) == is_kept
    assert "Earlier." not in text


FOUND = '[{"name": "find", "arguments": {"what": "text1."}}, {"name": "find", '


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (
            "List of tools: {{ tools | tojson if tools }}",
            "<|tool_call_start|>[find(what='text1.'), find(",
        ),
        ("Say <|tool_call|> to use {{ tools | tojson if tools }}", f"<|tool_call|>{FOUND}"),
        ("<|tool|>{{ messages[0].tools }}<|/tool|>", f"<|tool_call|>{FOUND}"),
    ],
    ids=["lfm2", "granite 3", "phi 4"],
)
def test_a_template_that_only_hints_at_its_calls_gets_them_in_its_own_way(source, shown):
    listless = template("").removeprefix("{{ tools | tojson if tools }}")
    text = prompt(source + listless, list(messages_of(["system", 2])), tools=TOOLS)
    assert shown in text
    assert "Finds things." in text
    assert "tool: text4." in text
    assert "You can call" not in text
    assert_nothing_is_lost(source + listless)
