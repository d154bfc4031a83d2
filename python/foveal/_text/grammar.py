"""Writes the grammar of a reply, in the dialect of Lark that llguidance reads."""

import json
import re
from typing import Self, TypeAlias

from foveal._text.messages import Json
from foveal._text.schemas import MOST_CHARACTERS, Translator
from foveal._text.tokenizer import Tokenizer

Answer: TypeAlias = Json | str
"""What holds the text of a reply: a JSON schema, or a grammar in GBNF."""

MOST_GBNF_CHARACTERS = 32 << 10
MOST_GBNF_RULES = 500  # with groups, since a long chain of either overflows llguidance's stack

# Free space would let a model that has lost its way write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# To force text, llguidance tokenizes it, which makes a special token of text that spells one.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Grammar:
    """Each method that builds gives an expression."""

    TEXT = "TEXT?"
    SPACE = "SPACE?"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules = [_OPTIONS, r"TEXT: /(.|\n)+/", r"SPACE: /[ \n]{1,2}/"]
        self._declared = 0
        self._characters = 0
        self.written = ""
        """The beginning of the reply, which is in the prompt."""

    def starting(self, start: str, written: str = "") -> Self:
        self.define("start", start)
        self.written = written
        return self

    def lark(self) -> str:
        return "\n".join(self._rules)

    def declare(self) -> str:
        """A name for define(), so that a rule can refer to itself."""
        self._declared += 1
        return f"rule_{self._declared}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._characters += len(body)
        if self._characters > MOST_CHARACTERS:
            raise ValueError(
                f"a request's schemas may come to at most {MOST_CHARACTERS} characters"
            )
        self._rules.append(f"{name}{options}: {body}")
        return name

    def rule(self, body: str, options: str = "") -> str:
        return self.define(self.declare(), body, options)

    def literal(self, text: str) -> str:
        """With each marker in it as its token."""
        return " ".join(
            f"<[{self._tokenizer.added_tokens[part]}]>" if index % 2 else self.plain(part)
            for index, part in enumerate(self._tokenizer.marker_pattern.split(text))
            if part
        )

    @staticmethod
    def plain(text: str) -> str:
        """Never a special token, so users' text may go here."""
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def until(self, marker: str) -> str:
        """Any text, and then the marker."""
        head, *rest = self._tokenizer.marker_pattern.split(marker)
        text = rf"/(.|\n)*/ {self.plain(head)}"
        if not rest:
            return self.rule(text, "[lazy]")
        before = self.define(self.declare().upper(), text) if head else self.TEXT
        return f"{before} {self.literal(marker.removeprefix(head))}"

    def json(self, translated: Json, lenient: bool = False) -> str:
        options = _SPACING | {"lenient": lenient, "coerce_one_of": True}
        return self.rule("%json " + json.dumps(translated | {"x-guidance": options}))

    def answer(self, answer: Answer) -> str:
        if isinstance(answer, str):
            return self.rule(f"%lark {{\n{_from_gbnf(answer)}\n}}")
        return self.json(Translator().translate(answer))


def grammar_of(tokenizer: Tokenizer, answer: Answer) -> Grammar:
    """Of a reply that is nothing but the answer."""
    grammar = Grammar(tokenizer)
    return grammar.starting(grammar.answer(answer))


def _from_gbnf(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if len(text) > MOST_GBNF_CHARACTERS or text.count("::=") + text.count("(") > MOST_GBNF_RULES:
        raise ValueError(
            f"grammar may have at most {MOST_GBNF_CHARACTERS} characters,"
            f" and {MOST_GBNF_RULES} rules and groups"
        )
    try:
        return re.sub(r"^%llguidance .*", "", gbnf_to_lark(text), count=1)
    except Exception as error:  # the library raises no narrower type
        raise ValueError(f"grammar is not valid GBNF: {error}") from None
