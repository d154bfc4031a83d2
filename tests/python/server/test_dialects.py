"""Each way of reasoning and calling: its parser, in any pieces, and its grammar."""

import itertools
import json
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as some

from foveal._server.dialects import calls, reasoning
from foveal._server.dialects.gemma_calls import Gemma
from foveal._server.dialects.tagged_calls import Tagged
from foveal._server.grammar import Grammar
from foveal._server.parser import Parser
from foveal._server.requests import Function
from foveal._server.vocabulary import Vocabulary
from foveal._text.tokenizer import load_tokenizer

PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "place": {"$ref": "#/$defs/place"},
}
PLACE = {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}}
SCHEMA = {"properties": PROPERTIES, "required": ["code"], "$defs": {"place": PLACE}}
TOOLS = {"find": Function(name="find", parameters=SCHEMA)}
ARGUMENTS = {"code": "12", "count": 3, "place": {"tags": ['a "b", c: {']}}
JSON = json.dumps(ARGUMENTS)
BEFORE, AFTER = calls.DeepSeek.around
BEGIN, END, MIDDLE = calls.DeepSeek.opening, calls.DeepSeek.closing, calls.DeepSeek.middle
WRITTEN = {
    calls.Qwen: f'<tool_call>\n{{"name": "find", "arguments": {JSON}}}\n</tool_call>',
    calls.Llama: f'{{"name": "find", "parameters": {JSON}}}',
    calls.DeepSeek: f"{BEGIN}find{MIDDLE}{JSON}{END}",
    calls.FencedDeepSeek: f"{BEGIN}function{MIDDLE}find\n```json\n{JSON}\n```{END}",
    Tagged: "<tool_call>\n<function=find>\n<parameter=code>\n12\n</parameter>\n"
    "<parameter=count>\n3\n</parameter>\n"
    f"<parameter=place>\n{json.dumps(ARGUMENTS['place'])}\n</parameter>\n</function>\n</tool_call>",
    Gemma: '<|tool_call>call:find{code:<|"|>12<|"|>,count:3,'
    'place:{tags:[<|"|>a "b", c: {<|"|>]}}<tool_call|>',
}
formats = pytest.mark.parametrize("kind", WRITTEN)


def reply_of(kind):
    before, after = kind.around or ("", "")
    if not kind.parallel:
        return f"<think>\nHm.\n</think>\n\n{WRITTEN[kind]}", [("reasoning", "Hm."), ("call", JSON)]
    both = kind.between.join([WRITTEN[kind]] * 2)
    text = f"<think>\nHm.\n</think>\n\nOne  <moment>.\n{before}{both}{after}"
    return text, [("reasoning", "Hm."), ("text", "One  <moment>."), ("call", JSON), ("call", JSON)]


def parse(parser, text, cuts=()):
    ends = [0, *sorted(cuts), len(text)]
    parts = [part for a, b in itertools.pairwise(ends) for part in parser.push(text[a:b])]
    joined = []
    for part in [*parts, *parser.push("", last=True)]:
        continues = joined and joined[-1][0] == part.kind != "call"
        joined.append((part.kind, (joined.pop()[1] if continues else "") + part.text))
    return joined


@formats
@settings(max_examples=30)
@given(cuts=some.sets(some.integers(0, 400), max_size=200))
def test_a_reply_divides_the_same_in_any_pieces(kind, cuts):
    text, wanted = reply_of(kind)
    parser = Parser([], reasoning.THINK, False, kind(), TOOLS)
    assert parse(parser, text, {min(cut, len(text)) for cut in cuts}) == wanted


@formats
def test_a_malformed_or_cut_call_is_text(kind):
    for text in (WRITTEN[kind][:50], f"{kind.opening}{{nonsense{kind.closing}"):
        ((part, got),) = parse(Parser([], calls=kind(), tools=TOOLS), text)
        assert (part, got.replace("\n", "")) == ("text", text.replace("\n", ""))


@pytest.mark.parametrize("way", [reasoning.THINK, reasoning.GEMMA, reasoning.HARMONY])
def test_reasoning_is_optional_and_no_stop_string_ends_it(way):
    text = f"{way.opening}\nA. B{way.closing}C. D"
    assert parse(Parser(["."], way), text, range(len(text))) == [
        ("reasoning", "A. B"),
        ("text", "C"),
    ]
    assert parse(Parser([], way), way.without + "Plain < text ") == [("text", "Plain < text ")]


@pytest.fixture(scope="module", params=[False, True], ids=["markers as text", "markers as tokens"])
def tokenizer(request, tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("markers") / "model")
    own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    markers = [text for kind in WRITTEN for text in (kind.opening, kind.closing, *kind.around)]
    own.add_special_tokens([*markers, MIDDLE, '<|"|>', "<think>", "</think>"] * request.param)
    own.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


@formats
def test_the_grammar_takes_a_right_call_and_no_wrong_one(kind, tokenizer):
    def accepts(text):
        grammar = Grammar(Vocabulary(tokenizer, 0, [257]))
        rule = kind().rule(grammar, TOOLS, one_call=False, after_text=True)
        matcher = grammar.compile(f"{reasoning.THINK.rule(grammar, False)} {rule}")
        return matcher.consume_tokens(tokenizer.encode_rendered(text)) and matcher.is_accepting()

    text = reply_of(kind)[0]
    assert accepts(text)
    for right, wrong in (("find", "lose"), ("3", "x"), ("code", "node")):
        assert not accepts(text.replace(right, wrong))
