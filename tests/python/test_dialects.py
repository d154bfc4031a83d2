"""Each way of reasoning and calling: what its parser reads, and what its grammar allows."""

import json
import re
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from foveal._native import Finish
from foveal._text.dialects import CALL_FORMATS, calls, reasoning
from foveal._text.dialects.gemma_calls import Gemma
from foveal._text.dialects.python_calls import Pythonic
from foveal._text.dialects.tagged_calls import Glm, Tagged
from foveal._text.grammar import Grammar
from foveal._text.messages import Tool
from foveal._text.parser import Parser, Syntax
from foveal._text.schemas import translated_tools
from texts import byte_tokenizer, compiled, draw, parse

QUOTE, THINK, HARMONY = '<|"|>', reasoning.THINK, reasoning.HARMONY
SPELLED = [text for way in (*CALL_FORMATS, *reasoning.FORMATS) for text in way.markers() if text]
MARKERS = sorted({m for text in SPELLED for m in re.findall(r"<[^<>=]+>|\[[A-Z_/]+]", text)})
TOKENIZERS = {
    "text": byte_tokenizer(),
    "special": byte_tokenizer(special=MARKERS),
    "added": byte_tokenizer(added=[text for text in MARKERS if text[0] == "<"]),
}
tokenizers = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
formats = pytest.mark.parametrize("way", CALL_FORMATS, ids=lambda way: type(way).__name__)


class Place(pydantic.BaseModel, extra="forbid"):
    tags: list[str]
    within: "Place | None" = None


class Find(pydantic.BaseModel, extra="forbid"):
    code: str
    count: int = 0
    note: str | None = None
    place: Place | None = None
    either: Annotated[int, pydantic.Field(ge=5)] | str = ""
    short: Annotated[str, pydantic.Field(pattern="^[a-c]{2}$")] = "aa"
    odd: Literal["null", QUOTE, "\n</parameter>\n", "</tool_call>"] = pydantic.Field(
        "null", alias="odd: <key>"
    )


TOOLS = {
    "find": Tool("find", "", Find.model_json_schema(), strict=True),
    "find.all": Tool("find.all", "", {"type": "object", "properties": {}}),
}


def syntax_of(way, **changes):
    thought = HARMONY if isinstance(way, calls.Harmony) else THINK
    tools = translated_tools(TOOLS) if changes.get("exact") else TOOLS
    return Syntax(thought, way, tools, **{"one_call": not way.parallel} | changes)


def call(arguments):
    return "find", json.dumps(arguments, ensure_ascii=False)


A, AB = call({"code": "12"}), call({"code": "12", "count": 3})
HM, LOOK = ("reasoning", "Hm."), ("text", "I will look.")
OBJECT = '{"name": "find", "arguments": {"code": "12"}}'
QWEN = f"<tool_call>\n{OBJECT}\n</tool_call>"
CODE, COUNT = "<parameter=code>\n12\n", "<parameter=count>\n3\n"
FUNCTION = f"<function=find>\n{CODE}</parameter>\n</function>\n"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
PAIR = "<arg_key>{}</arg_key><arg_value>{}</arg_value>".format
GLM = f"<tool_call>find{PAIR('code', 12)}</tool_call>"
DEEP = calls.DeepSeek
HABITS = {
    calls.Qwen: [
        (f"<think>\nHm.\n</think>\n\nI will look.\n{QWEN}\n{QWEN}", [HM, LOOK, A, A]),
        (f"I will look.{QWEN} Done.", [LOOK, A, ("text", "\n\nDone.")]),
        (f"<think>Hm.{QWEN}</think>", [HM, A]),
        (f"<think>Hm.\n{QWEN}{QWEN}", [HM, A, A]),
        (f"<think>Or {QWEN} no.</think>{QWEN}", [("reasoning", f"Or {QWEN} no."), A]),
        (f"<tool_call>{OBJECT}", [A]),
        (f"<tool_call>{OBJECT[:-2]}</tool_call>", [A]),
        (f"<tool_call>[{OBJECT}, {OBJECT}]</tool_call>", [A, A]),
        (f"<tool_call>{OBJECT}}}\n</tool_call>", [A]),
        (OBJECT, [A]),
        ("<tool_call>{'name': 'find', 'arguments': {'code': '12', count: 3,}}</tool_call>", [AB]),
        ('<tool_call>{"arguments": {"code": "12"}, "name": "find"}</tool_call>', [A]),
        ('<tool_call>{"name": "find", "arguments": "{\\"code\\": \\"12\\"}"}</tool_call>', [A]),
        ('<tool_call>{"name": "find"}</tool_call>', [("find", "{}")]),
        (QWEN.replace("12", "a </tool_call>\nb\\d"), [call({"code": "a </tool_call>\nb\\d"})]),
        ('{"name": "Bob", "age": 3}', [("text", '{"name": "Bob", "age": 3}')]),
        ("</think>\n\nI will look.", [LOOK]),
        ("<think>Hm.</think>\n</think>\nI will look.", [HM, LOOK]),
    ],
    Tagged: [
        (f"I will look.\n\n<tool_call>\n{FUNCTION}</tool_call>", [LOOK, A]),
        (f"I will look.\n\n{FUNCTION}</tool_call>\n{FUNCTION}", [LOOK, A, A]),
        (f"<think>Hm.\n<tool_call>\n{FUNCTION}</tool_call>", [HM, A]),
        (f"<tool_call>\n<function=find>\n{CODE}{COUNT}</function>\n</tool_call>", [AB]),
        (f"<tool_call>\n<function=find>\n{CODE}</parameter>\n{COUNT}</tool_call>", [AB]),
        (FUNCTION.replace("12", " a</parameter>b\n"), [call({"code": " a</parameter>b\n"})]),
        (FUNCTION.replace("code", "note").replace("12", "None"), [call({"note": None})]),
        (FUNCTION.replace("code", "note").replace("12", "null b"), [call({"note": "null b"})]),
        (
            FUNCTION.replace("code", "place").replace("12", "{'tags': ['a']}"),
            [call({"place": {"tags": ["a"]}})],
        ),
        (QWEN, [A]),
    ],
    Glm: [
        (f"I will look.{GLM}{GLM}", [LOOK, A, A]),
        (f"<think>Hm.</think>{GLM}".replace("><", ">\n<").replace("find", "find\n"), [HM, A]),
        (f"<tool_call>find{PAIR('code', 12)}{PAIR('count', 3)}", [AB]),
        (f"<tool_call>find<arg_key>code</arg_key><arg_value>12{PAIR('count', 3)}", [AB]),
        (GLM.replace("12", "\na</arg_value>b\n"), [call({"code": "\na</arg_value>b\n"})]),
        ("<tool_call>find</tool_call>", [("find", "{}")]),
        (QWEN, [A]),
    ],
    Pythonic: [
        (f"I will look.<|tool_call_start|>{listed}<|tool_call_end|>", [LOOK, *wanted])
        for listed, wanted in [
            ("[find(code='12')]", [A]),
            ('[find(code="12", count=3), find(code="12")]', [AB, A]),
            ("find(code='12', count=3,)", [AB]),
            ("[find()]", [("find", "{}")]),
            ("[find(code='f(x)]', note=None)]", [call({"code": "f(x)]", "note": None})]),
            ("[find(place={'tags': ['a']})]", [call({"place": {"tags": ["a"]}})]),
            (f"[{OBJECT}]", [A]),
        ]
    ],
    calls.Granite: [(f"<|tool_call|>[{OBJECT}, {OBJECT}]", [A, A])],
    calls.Phi: [(f"<|tool_call|>[{OBJECT}]<|/tool_call|> Done.", [A, ("text", "Done.")])],
    Gemma: [
        (f"<|tool_call>call:find{{{arguments}}}<tool_call|>", [wanted])
        for arguments, wanted in [
            (f"code:{QUOTE}12{QUOTE},count:3", AB),
            ('"code": "12"', A),
            ("code:'12'", A),
            ('code="12", count=3', AB),
            ("code:Oslo", call({"code": "Oslo"})),
            (f'code:{QUOTE}"\\<tool_call|>}}{QUOTE}', call({"code": '"\\<tool_call|>}'})),
        ]
    ],
    calls.Llama: [
        (OBJECT.replace("arguments", "parameters"), [A]),
        ('{"type": "function", ' + OBJECT[1:], [A]),
        ('[1, {"name": "find"}]', [("text", '[1, {"name": "find"}]')]),
    ],
    calls.Mistral: [
        ("I will look." + '[TOOL_CALLS]find[ARGS]{"code": "12"}' * 2, [LOOK, A, A]),
        ('[TOOL_CALLS]find[CALL_ID]a1b2c3d4e[ARGS]{"code": "12"}', [A]),
        ('[TOOL_CALLS]find{"code": "12"}', [A]),
    ],
    calls.ListingMistral: [(f'[TOOL_CALLS] [{OBJECT[:-1]}, "id": "a1"}}, {OBJECT}]', [A, A])],
    calls.Harmony: [
        (f"{ANALYSIS}<|channel|>final<|message|>I will look.", [HM, LOOK]),
        ("<|channel|>final <|constrain|>json<|message|>[1]", [("text", "[1]")]),
        (f"{ANALYSIS}<|channel|>commentary to=functions.find json<|message|>{A[1]}", [HM, A]),
        (f"{ANALYSIS} to=functions.find<|channel|>analysis<|message|>{A[1]}", [HM, A]),
        (
            "<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant"
            f"<|channel|>commentary to=find <|constrain|>json<|message|>{A[1]}",
            [LOOK, A],
        ),
        (f"{ANALYSIS}<|channel|>final I will look.<|end|>", [HM, LOOK]),
        ("<|channel|>analysis to=python<|message|>Hm.", [HM]),
        ("I will look.", [LOOK]),
    ],
    DEEP: [
        (f"{DEEP.before}{f'{DEEP.opening}find{DEEP.middle}{A[1]}{DEEP.closing}' * 2}{DEEP.after}",
         [A, A]),
    ],
    calls.FencedDeepSeek: [
        (f"I will look.{DEEP.before}{DEEP.opening}function{DEEP.middle}find\n```json\n{A[1]}\n```"
         f"{DEEP.closing}{DEEP.after}", [LOOK, A]),
    ],
}  # fmt: skip


@tokenizers
@formats
def test_calls_are_read_as_models_write_them(way, tokenizer):
    for reply, wanted in HABITS[type(way)]:
        assert parse(tokenizer, syntax_of(way), reply) == wanted, reply


@formats
@settings(max_examples=40)
@given(
    reply=some.lists(some.sampled_from([*SPELLED, *"{}[]:,'\"\\\n u", "find", OBJECT, FUNCTION]))
)
def test_any_reply_divides_the_same_however_it_is_cut_into_tokens(way, reply):
    text = "".join(reply)
    whole = byte_tokenizer(added=[f" {text}"])
    assert parse(whole, syntax_of(way), f" {text}") == parse(
        TOKENIZERS["text"], syntax_of(way), f" {text}"
    )


@formats
def test_arguments_are_streamed_and_never_completed_when_cut(way):
    tokenizer, (reply, _) = (
        TOKENIZERS["special"],
        HABITS[type(way)][2 * (way.ends == calls.Harmony.ends)],
    )
    tokens = tokenizer.encode(reply[: reply.index("12") + 1])
    parser = Parser(tokenizer, syntax_of(way))
    parts = [part for token in tokens for part in parser.take(token) if part.kind == "call"]
    assert "".join(part.text for part in parts) == '{"code": "1'
    assert parser.take(None, Finish.LENGTH) == []


@pytest.mark.parametrize("way", [calls.Qwen(), Glm()])
def test_what_never_becomes_a_call_stays_text(way):
    for text in ("Write <tool_call> tags.", "<tool_call>{nonsense}</tool_call>", QWEN[:25]):
        assert parse(TOKENIZERS["added"], syntax_of(way), text) == [("text", text)]


def test_text_that_spells_a_special_marker_is_text():
    tokens = TOKENIZERS["text"].encode(f"Write {QWEN}")
    wanted = [("text", f"Write {QWEN}")]
    assert parse(TOKENIZERS["special"], syntax_of(calls.Qwen()), tokens) == wanted


@tokenizers
@pytest.mark.parametrize("way", reasoning.FORMATS, ids=lambda way: way.sign)
def test_reasoning_is_optional_and_no_stop_string_ends_it(way, tokenizer):
    text = f"{way.opening}\nA. B{way.closing}{way.answer}C. D"
    assert parse(tokenizer, Syntax(way), text, ["."]) == [("reasoning", "A. B"), ("text", "C")]
    assert parse(tokenizer, Syntax(way), way.answer + "Plain < a ") == [("text", "Plain < a ")]


@tokenizers
def test_the_end_of_the_reasoning_can_be_a_stop_string(tokenizer):
    assert parse(tokenizer, Syntax(THINK), "<think>Hm.</think>No", ["</think>"]) == [HM]


def matcher_of(tokenizer, syntax):
    grammar = Grammar(tokenizer)
    rule = syntax.calls.rule(grammar, syntax.tools, syntax.one_call, after_text=True)
    return compiled(tokenizer, grammar.starting(f"{syntax.reasoning.rule(grammar, True)} {rule}"))


@tokenizers
@formats
def test_whatever_the_grammar_allows_is_read_as_calls_that_fit_their_schemas(way, tokenizer):
    syntax = syntax_of(way, exact=True, begins_in="reasoning")
    matcher = matcher_of(tokenizer, syntax)
    snippets = [*syntax.markers(), way.before + way.opening, "\n</parameter>\n", "null", "\\", ","]
    for seed in range(20):
        blocks = parse(tokenizer, syntax, draw(tokenizer, matcher, seed, filter(None, snippets)))
        assert re.fullmatch("r?t?f+", "".join(kind[0] for kind, _ in blocks)), blocks
        for kind, text in blocks:
            if kind == "find":
                Find.model_validate_json(text, strict=True)
            assert kind != "find.all" or text == "{}"


def written(way, code):
    if isinstance(way, Tagged):
        arguments = f"<parameter=code>\n{code}\n</parameter>\n{COUNT}</parameter>\n"
    elif isinstance(way, Glm):
        arguments = PAIR("code", code) + PAIR("count", 3)
    elif isinstance(way, Gemma):
        arguments = f"{{code:{QUOTE}{code}{QUOTE},count:3}}"
    elif isinstance(way, Pythonic):
        arguments = f"code={json.dumps(code, ensure_ascii=False)}, count=3"
    else:
        arguments = call({"code": code, "count": 3})[1]
    body = "".join([way.head, "find", way.middle, arguments, way.tail])
    body = f"[{body}]" if isinstance(way, calls.ListFormat) else body
    return "".join([way.before, way.opening, body, way.closing, way.after])


@formats
def test_the_grammar_takes_a_right_call_and_the_parser_gives_back_its_values(way):
    tokenizer, syntax = TOKENIZERS["text"], syntax_of(way, exact=True, begins_in="reasoning")
    matcher = matcher_of(tokenizer, syntax)

    def accepts(text):
        own = matcher.deep_copy()
        return own.consume_tokens(tokenizer.encode(text)) and own.is_accepting()

    @settings(max_examples=25)
    @given(some.lists(some.sampled_from([*"a1 \n\"'\\{}é🙂", way.closing, "</think>", COUNT])))
    def check(pieces):
        code = "".join(pieces)
        text = f"Hm.{syntax.reasoning.closing}{written(way, code)}"
        assert accepts(text)
        assert parse(tokenizer, syntax, text) == [HM, call({"code": code, "count": 3})]

    check()
    text = syntax.reasoning.closing + written(way, "a")
    for right, wrong in (("find", "lose"), ("3", "x"), ("code", "node")):
        assert not accepts(text.replace(right, wrong))
