"""The calls of Gemma 4: like JSON, but keys are bare and a token stands for the quote."""

import json
import re
from typing import Any

from foveal._text.dialects.calls import NAME, CallFormat
from foveal._text.dialects.values import GEMMA_QUOTE
from foveal._text.grammar import Grammar
from foveal._text.messages import Json, Tool
from foveal._text.schemas import is_plain_string, options, properties, with_definitions

_BARE_KEY = r"[\w.-]+"
_ANYTHING: Json = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties", "$defs"}


class Gemma(CallFormat):
    opening, head, closing = "<|tool_call>", "call:", "<tool_call|>"
    name_pattern = rf"(?:call)?:?{NAME}"
    ends = "<|tool_response>", "<turn|>"

    def markers(self) -> tuple[str, ...]:
        return *super().markers(), GEMMA_QUOTE

    def _arguments_rule(self, grammar: Grammar, tool: Tool) -> str:
        root = tool.parameters
        return _Rules(grammar, root, lenient=not tool.strict).of_arguments()


class _Rules:
    """What the notation has no rule for is written as JSON, which the parser reads too."""

    def __init__(self, grammar: Grammar, root: Json, lenient: bool) -> None:
        self._grammar = grammar
        self._root = root
        self._lenient = lenient
        self._known: dict[str, str] = {}
        self._undefined: list[tuple[str, Any]] = []

    def of_arguments(self) -> str:
        grammar, start = self._grammar, self._of_value(self._root)
        while self._undefined:
            name, schema = self._undefined.pop()
            grammar.define(name, " | ".join(map(self._of_option, options(schema, self._root))))
        return start

    def _of_value(self, schema: Any) -> str:
        """One rule for each schema, which ends the recursion of those that refer to themselves."""
        key = json.dumps(schema)
        if key not in self._known:
            self._known[key] = self._grammar.declare()
            self._undefined.append((self._known[key], schema))
        return self._known[key]

    def _of_option(self, schema: Json) -> str:
        grammar, kind = self._grammar, schema.get("type")
        quote = grammar.literal(GEMMA_QUOTE)
        if is_plain_string(schema, GEMMA_QUOTE):
            if "const" in schema:
                return f"{quote} {grammar.plain(schema['const'])} {quote}"
            return f"{quote} {grammar.until(GEMMA_QUOTE)}"
        if kind == "array" and schema.keys() <= {"type", "items"} and schema.get("items", True):
            item = self._of_value(schema.get("items"))
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind == "object" and schema.keys() <= _OF_OBJECTS:
            required, own = schema.get("required", []), properties(schema)
            if own and set(required) <= own.keys():
                return self._of_properties(own, required)
            if not required and (others := schema.get("additionalProperties", {})) is not False:
                pair = f'/{_BARE_KEY}/ ":" {self._of_value(others)}'
                return f'"{{" ({pair} ("," {pair})*)? "}}"'
        if not schema:
            return self._of_value(_ANYTHING)
        return grammar.json(with_definitions(schema, self._root), self._lenient)

    def _of_properties(self, own: Json, required: list[str]) -> str:
        grammar = self._grammar
        # In the template's order. From the last key back: the rest, with none before it or some.
        first = later = '""'
        for key in sorted(own, key=str.lower, reverse=True):
            written = key if re.fullmatch(_BARE_KEY, key) else json.dumps(key, ensure_ascii=False)
            pair = f"{grammar.plain(written + ':')} {self._of_value(own[key])} {later}"
            optional = key not in required
            first = grammar.rule(pair + f" | {first}" * optional)
            later = grammar.rule(f'"," {pair}' + f" | {later}" * optional)
        return f'"{{" {first} "}}"'
