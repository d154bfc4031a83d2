"""Holds a reply to a grammar, through llguidance."""

import json

from llguidance import LLMatcher

from foveal._server.errors import Json
from foveal._server.vocabulary import Vocabulary

# Free space would let a model that has lost its way write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Builds one in Lark's syntax. Each method gives an expression."""

    TEXT = "TEXT?"
    SPACE = "SPACE?"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules = [r"TEXT: /(.|\n)+/", r"SPACE: /[ \n]{1,2}/"]

    def declare(self) -> str:
        """A name for define(), so that a rule can refer to itself."""
        self._rules.append("")
        return f"rule_{len(self._rules)}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._rules.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._vocabulary.added[part]}]>" if index % 2 else self.plain(part)
            for index, part in enumerate(self._vocabulary.markers.split(text))
            if part
        )

    @staticmethod
    def plain(text: str) -> str:
        """Never a special token, so users' text may go here."""
        return json.dumps(text, ensure_ascii=False)

    def until(self, marker: str) -> str:
        """Any text, and then the marker."""
        head, *rest = self._vocabulary.markers.split(marker)
        if rest:
            return f"{self.TEXT} {self.literal(marker.removeprefix(head))}"
        return self.define(self.declare(), rf"/(.|\n)*/ {self.plain(marker)}", "[lazy]")

    def json(self, schema: Json, lenient: bool = False) -> str:
        options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
        return self.define(self.declare(), "%json " + json.dumps(schema | {"x-guidance": options}))

    def compile(self, start: str) -> LLMatcher:
        lark = "\n".join([f"start: {start}", *self._rules])
        matcher = LLMatcher(
            self._vocabulary.guidance, LLMatcher.grammar_from_lark(lark), log_level=0
        )
        matcher.compute_bitmask()  # which is where some mistakes show
        if matcher.is_error():
            raise ValueError(f"the schema cannot be followed: {_cause(matcher)}")
        return matcher


class Constraint:
    """The engine calls it before each token of one reply."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher.deep_copy()

    def __call__(self, last: int | None) -> bytes:
        if last is not None:
            self._matcher.consume_token(last)
        allowed = self._matcher.compute_bitmask()
        return b"" if self._matcher.is_error() else allowed

    def error(self) -> str | None:
        return _cause(self._matcher) if self._matcher.is_error() else None


def _cause(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0]
