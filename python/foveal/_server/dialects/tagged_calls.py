"""The calls of Qwen3.5 and Qwen3-Coder, with each argument in a tag of its own."""

import contextlib
import re
from typing import Any

from foveal._server.dialects.calls import Call, CallFormat, Tools, read_json
from foveal._server.dialects.schemas import Schemas
from foveal._server.grammar import Grammar
from foveal._server.requests import Function

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_END = "\n</parameter>\n"
_PYTHON = {"True": True, "False": False, "None": None}  # as the template itself writes them


class Tagged(CallFormat):
    opening, closing, between = "<tool_call>", "</tool_call>", "\n"

    def read(self, body: str, tools: Tools) -> Call:
        if not (function := _FUNCTION.fullmatch(body)):
            raise ValueError("a call is a function's tag")
        name, rest = function.groups()
        schemas = Schemas(tools.get(name) or Function(name="unknown"))
        arguments = {}
        *parameters, left = rest.split("</parameter>")
        for parameter in parameters:
            key, _, text = parameter.partition("<parameter=")[2].partition(">")
            text = text.removeprefix("\n").removesuffix("\n")
            arguments[key] = _value(text, schemas.types(schemas.properties(schemas.root).get(key)))
        if left.strip() or "" in arguments:
            raise ValueError("an argument is not within its tags")
        return Call(name, arguments)

    def body_rule(self, grammar: Grammar, tool: Function) -> str:
        schemas = Schemas(tool)
        parts = [grammar.plain(f"\n<function={tool.name}>\n")]
        for key, schema in schemas.properties(schemas.root).items():
            values = " | ".join(_rule(grammar, schemas, each) for each in schemas.options(schema))
            tag = grammar.plain(f"<parameter={key}>\n")
            parts.append(f"({tag} ({values})){'' if schemas.requires(schemas.root, key) else '?'}")
        return " ".join([*parts, grammar.plain("</function>\n")])


def _rule(grammar: Grammar, schemas: Schemas, schema: dict[str, Any]) -> str:
    if schema.get("type") != "string":
        return f"{schemas.as_json(grammar, schema)} {grammar.plain(_END)}"
    schemas.check_plain(schema)
    return grammar.plain(schema["const"] + _END) if "const" in schema else grammar.until(_END)


def _value(text: str, types: set[str | None]) -> Any:
    """Strings have no quotes, so only the schema tells "1" from 1."""
    if types == {"string"}:
        return text
    with contextlib.suppress(ValueError):
        value = _PYTHON[text] if text in _PYTHON else read_json(text)
        if value is None or types != {"string", "null"}:
            return value
    return text
