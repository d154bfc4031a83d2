"""Answers that are held to a schema or a grammar, and the limits on those."""

import datetime
import decimal
import enum
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import Field

from foveal._text import grammar, schemas
from foveal._text.constraint import Constraint
from foveal._text.grammar import grammar_of
from texts import END, byte_tokenizer, compiled, draw, spelled

TOKENIZER = byte_tokenizer(special=["<file>"])
Colour = enum.Enum("Colour", {"red": "red", "blue": "blue"})


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Tree(pydantic.BaseModel, extra="forbid"):
    kind: Literal["tree"]
    left: "Tree | None" = None


def answers(answer, count=5):
    matcher = compiled(TOKENIZER, grammar_of(TOKENIZER, answer))
    return [draw(TOKENIZER, matcher, seed) for seed in range(count)]


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[set[Colour], Field(min_length=1, max_length=2)],
        dict[Colour, bool],
        dict[Literal["a", "b"], int],
        dict[Annotated[str, Field(max_length=2)], bool],
        dict[uuid.UUID, bool],
        tuple[int, str],
        Annotated[Cat | Tree, Field(discriminator="kind")],
        Annotated[int, Field(gt=3, lt=40, multiple_of=7)],
        Tree,
        Path,
        bytes,
        datetime.date,
        pydantic.UUID4,
        pydantic.SecretStr,
    ],
    ids=str,
)
def test_what_pydantic_emits_gets_answers_that_it_accepts(kind):
    adapter = pydantic.TypeAdapter(kind)
    for answer in answers(adapter.json_schema()):
        adapter.validate_json(spelled(TOKENIZER, answer))


def test_the_lookahead_that_some_versions_of_pydantic_emit_for_a_decimal():
    for answer in answers({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}):
        assert decimal.Decimal(json.loads(spelled(TOKENIZER, answer))).is_finite()


def test_a_schema_that_spells_a_special_token_gets_text():
    value = {"<file>": f"x{END}y"}
    (answer,) = answers({"const": value}, 1)
    assert json.loads(TOKENIZER.decode(answer)) == value


def chain(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"$ref": "#/$defs/d0"}}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def rules(count):
    return (
        "root ::= r1\n"
        + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(1, count - 1))
        + f'r{count - 1} ::= "b"'
    )


@pytest.mark.parametrize(
    ("make", "most", "words"),
    [
        (chain, schemas.MOST_REFERENCE_DEPTH // 2 - 1, "levels of references"),
        (nested, schemas.MOST_NESTING, "levels of nesting"),
        (lambda n: {"properties": {f"p{i}": {} for i in range(n)}}, schemas.MOST_PROPERTIES, "one"),
        (lambda n: {"anyOf": [{"const": 1}] * n}, schemas.MOST_SUBSCHEMAS - 1, "subschemas"),
        (
            lambda n: {"enum": [[i] for i in range(n)]},
            schemas.MOST_SUBSCHEMAS // 2 - 1,
            "constants",
        ),
        (lambda n: {"allOf": [{}] * n}, schemas.MOST_INTERSECTIONS, "allOf"),
        (lambda n: {"pattern": "a" * n}, schemas.MOST_PATTERN_CHARACTERS, "in a pattern"),
        (rules, grammar.MOST_GBNF_RULES, "rules and groups"),
    ],
)
def test_llguidance_takes_what_is_within_a_limit_and_never_sees_more(make, most, words):
    assert not compiled(TOKENIZER, grammar_of(TOKENIZER, make(most))).is_error()
    with pytest.raises(ValueError, match=words):
        grammar_of(TOKENIZER, make(most + 2))


def test_a_value_counts_each_time_that_it_is_repeated():
    large = {"const": "a" * (schemas.MOST_CHARACTERS // 4)}
    names = {"propertyNames": {"enum": [*"abcde"]}, "additionalProperties": large}
    spellings = [{"$ref": f"#/x/{'0' * n}"} for n in range(1, 6)]
    for schema in (names, {"anyOf": spellings, "default": 0, "x": [large]}):
        with pytest.raises(ValueError, match="characters"):
            schemas.Translator().translate(schema)


@pytest.mark.parametrize("reference", ["#/$defs/absent", "other.json"])
def test_a_reference_must_lead_somewhere_in_the_schema(reference):
    with pytest.raises(ValueError, match="refers to what it lacks"):
        grammar_of(TOKENIZER, {"$ref": reference})


def test_gbnf():
    texts = {spelled(TOKENIZER, each) for each in answers('root ::= ("yes" | "no") [.!]', 30)}
    assert texts == {"yes.", "yes!", "no.", "no!"}
    with pytest.raises(ValueError, match="not valid GBNF"):
        grammar_of(TOKENIZER, "root ::= (")


def test_min_tokens_gives_way_to_a_grammar_that_has_ended():
    (end,), (letter,) = TOKENIZER.end_tokens, TOKENIZER.encode("a")
    matcher = compiled(TOKENIZER, grammar_of(TOKENIZER, 'root ::= "a"?'))
    constraint = Constraint(TOKENIZER.size, matcher, min_tokens=5, end_tokens=[end])
    masks = [int.from_bytes(constraint(last), "little") for last in (None, letter)]
    assert masks == [1 << letter, 1 << end]


def test_generate_keeps_to_a_schema_after_any_prompt(llm):
    for prompt in ("x", [{"role": "user", "content": "x"}]):
        reply = llm.generate(prompt, json_schema={"enum": [["blå"], ["red"]]}, end_tokens=[])
        assert json.loads(reply.text) in (["blå"], ["red"])
