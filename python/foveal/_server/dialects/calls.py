"""How models call tools, with their arguments as JSON."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from pydantic_core import from_json

from foveal._server.errors import Json
from foveal._server.grammar import Grammar
from foveal._server.requests import Function

Tools: TypeAlias = Mapping[str, Function]


def read_json(text: str) -> Any:
    """Unlike the standard reader, it refuses what cannot be written again as JSON in UTF-8."""
    value = from_json(text, allow_inf_nan=False)
    json.dumps(value, allow_nan=False)
    return value


@dataclass
class Call:
    name: str
    arguments: Json
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.arguments, dict):
            raise ValueError("a call needs a name, and an object of arguments")

    @property
    def text(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


class CallFormat(ABC):
    opening = ""
    """With none, a call is the whole reply."""
    closing = ""
    around: tuple[str, ...] = ()
    """What comes before all the calls, and after them."""
    between = ""
    parallel = True

    @abstractmethod
    def read(self, body: str, tools: Tools) -> Call:
        """From between the markers. Raises ValueError if it is malformed."""

    @abstractmethod
    def body_rule(self, grammar: Grammar, tool: Function) -> str: ...

    def markers(self) -> str:
        return "".join([self.opening, self.closing, *self.around])

    def text_rule(self, grammar: Grammar) -> str:
        return grammar.TEXT if self.opening else r"/[^{\s](.|\n)*/"

    def rule(self, grammar: Grammar, tools: Tools, one_call: bool, after_text: bool) -> str:
        before, after = self.around or ("", "")
        bodies = " | ".join(self.body_rule(grammar, tool) for tool in tools.values())
        rest = grammar.define(grammar.declare(), f"({bodies}) {grammar.literal(self.closing)}")
        begin = grammar.until if after_text and self.opening else grammar.literal
        more = f"({grammar.literal(self.between + self.opening)} {rest})*"
        many = self.parallel and not one_call
        return f"{begin(before + self.opening)} {rest} {more * many} {grammar.literal(after)}"


class JsonFormat(CallFormat):
    """A call is `head`, its name, `middle`, its arguments, and `tail`."""

    head = middle = tail = ""

    def body_rule(self, grammar: Grammar, tool: Function) -> str:
        arguments = grammar.json({"type": "object"} | tool.parameters, lenient=not tool.strict)
        start = grammar.literal(self.head + tool.name + self.middle)
        return f"{start} {arguments} {grammar.literal(self.tail)}"

    def write(self, call: Call) -> str:
        parts = self.opening, self.head, call.name, self.middle, call.text, self.tail, self.closing
        return "".join(parts)

    def read(self, body: str, tools: Tools) -> Call:
        call: Any = read_json(body)
        if not isinstance(call, dict):
            raise ValueError("a call is an object")
        arguments: Any = call.get("arguments", call.get("parameters", {}))
        name: Any = call.get("name")
        return Call(name, read_json(arguments) if isinstance(arguments, str) else arguments)


class Qwen(JsonFormat):
    opening, closing, between = "<tool_call>", "</tool_call>", "\n"
    head, middle, tail = '\n{"name": "', '", "arguments": ', "}\n"


class Llama(JsonFormat):
    parallel = False  # its template refuses a message with more
    head, middle, tail = '{"name": "', '", "parameters": ', "}"

    def read(self, body: str, tools: Tools) -> Call:
        call = super().read(body, tools)
        if call.name not in tools:
            raise ValueError("with no marker, only a tool's name tells a call from other JSON")
        return call


def _deepseek(words: str) -> str:
    bar, low = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', low)}{bar}>"


class DeepSeek(JsonFormat):
    """From V3.1 on."""

    opening, closing = _deepseek("tool call begin"), _deepseek("tool call end")
    around = _deepseek("tool calls begin"), _deepseek("tool calls end")
    middle = _deepseek("tool sep")

    def markers(self) -> str:
        return super().markers() + DeepSeek.middle

    def read(self, body: str, tools: Tools) -> Call:
        name, _, arguments = body.removeprefix(self.head).partition(self.middle)
        return Call(name.strip(), read_json(arguments.removesuffix(self.tail)))


class FencedDeepSeek(DeepSeek):
    between = "\n"
    head, middle, tail = "function" + DeepSeek.middle, "\n```json\n", "\n```"
