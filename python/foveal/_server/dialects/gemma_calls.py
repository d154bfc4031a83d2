"""The calls of Gemma 4: like JSON, but keys are bare and a token stands for the quote."""

import json
import re
from typing import Any

from foveal._server.dialects.calls import Call, CallFormat, Tools, read_json
from foveal._server.dialects.schemas import Schemas
from foveal._server.errors import Json
from foveal._server.grammar import Grammar
from foveal._server.requests import Function

_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:][^{}\[\],:]*):")
_ANYTHING: Json = {"type": ["string", "number", "boolean", "null", "array", "object"]}


class Gemma(CallFormat):
    opening, closing = "<|tool_call>", "<tool_call|>"

    def markers(self) -> str:
        return super().markers() + _QUOTE

    def read(self, body: str, tools: Tools) -> Call:
        name, brace, rest = body.removeprefix("call:").partition("{")
        pieces = [
            json.dumps(piece)
            if index % 2
            else _BARE_KEY.sub(lambda key: json.dumps(key[1].strip()) + ":", piece)
            for index, piece in enumerate((brace + rest).split(_QUOTE))
        ]
        return Call(name.strip(), read_json("".join(pieces)))

    def body_rule(self, grammar: Grammar, tool: Function) -> str:
        rules = _Rules(grammar, Schemas(tool))
        return f"{grammar.plain(f'call:{tool.name}')} {rules.of_object(tool.parameters)}"


class _Rules:
    def __init__(self, grammar: Grammar, schemas: Schemas) -> None:
        self._grammar = grammar
        self._schemas = schemas
        self._known: dict[str, str] = {}

    def of_value(self, schema: Any) -> str:
        """One rule for each schema, which ends the recursion of those that refer to themselves."""
        key = json.dumps(schema)
        if key not in self._known:
            self._known[key] = name = self._grammar.declare()
            self._grammar.define(
                name, " | ".join(map(self._of_option, self._schemas.options(schema)))
            )
        return self._known[key]

    def of_object(self, schema: Json) -> str:
        grammar = self._grammar
        if "properties" not in schema:
            pair = rf'/[\w.-]+/ ":" {self.of_value(schema.get("additionalProperties"))}'
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        # In the template's order. From the last key back: the rest, with none before it or some.
        first = later = '""'
        for key in sorted(self._schemas.properties(schema), key=str.lower, reverse=True):
            pair = f"{grammar.plain(key + ':')} {self.of_value(schema['properties'][key])} {later}"
            optional = not self._schemas.requires(schema, key)
            first = grammar.define(grammar.declare(), pair + f" | {first}" * optional)
            later = grammar.define(grammar.declare(), f'"," {pair}' + f" | {later}" * optional)
        return f'"{{" {first} "}}"'

    def _of_option(self, schema: Json) -> str:
        grammar, kind = self._grammar, schema.get("type")
        self._schemas.check_plain(schema)
        quote = grammar.literal(_QUOTE)
        if kind == "string" and "const" in schema:
            return f"{quote} {grammar.plain(schema['const'])} {quote}"
        if kind == "string":
            return f"{quote} {grammar.until(_QUOTE)}"
        if kind == "array":
            item = self.of_value(schema.get("items"))
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind == "object" or "properties" in schema:
            return self.of_object(schema)
        if kind is None and "const" not in schema:
            return self.of_value(_ANYTHING)
        return self._schemas.as_json(grammar, schema)
