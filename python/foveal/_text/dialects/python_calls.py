"""The calls of LFM2: a list of Python's calls, with keyword arguments."""

import json
import re

from foveal._text.dialects.calls import CallReader, ListFormat
from foveal._text.grammar import Grammar
from foveal._text.messages import Call, Tool
from foveal._text.scanner import Malformed, Reading
from foveal._text.schemas import options, properties, with_definitions


class Pythonic(ListFormat):
    opening, closing = "<|tool_call_start|>", "<|tool_call_end|>"
    head, middle, tail = "", "(", ")"
    hint = "List of tools: "

    def _written(self, call: Call) -> str:
        return ", ".join(f"{_keyword(key)}={value!r}" for key, value in call.arguments.items())

    def read(self, reader: CallReader) -> Reading[None]:
        scanner = reader.scanner
        yield from scanner.accept(self.opening)
        is_listed = yield from scanner.accept("[")
        before = reader.parts.calls
        while (yield from reader.values([self.closing]).has_more("]")):
            if (yield from scanner.peek("{")):  # as it does when asked for JSON
                yield from reader.objects([self.closing])
            else:
                yield from self._read_named(reader)
            if reader.one_call or not is_listed:
                break
        if reader.parts.calls == before:
            raise Malformed
        yield from scanner.accept("]")
        yield from scanner.accept(self.closing)

    def _read_named(self, reader: CallReader) -> Reading[None]:
        parts, values = reader.parts, reader.values([self.tail, self.closing])
        name = yield from reader.scanner.until(self.middle, self.closing)
        if not (yield from reader.scanner.skip(self.middle)):
            raise Malformed
        reader.begin(parts.spell(name).strip())
        parts.arguments("{")
        separator = ""
        while (yield from values.has_more(self.tail)):
            parts.arguments(f'{separator}"{(yield from values.key())}": ')
            yield from values.copy(parts.arguments)
            separator = ", "
        parts.arguments("}")

    def _arguments_rule(self, grammar: Grammar, tool: Tool) -> str:
        root = tool.parameters
        own = options(root, root)[0]
        # From the last key back: the rest, with none before it or some.
        first = later = '""'
        for key, schema in reversed(properties(own).items()):
            value = grammar.json(with_definitions(schema, root), lenient=not tool.strict)
            pair = f"{grammar.plain(_keyword(key) + '=')} {value} {later}"
            optional = key not in own.get("required", [])
            first = grammar.rule(pair + f" | {first}" * optional)
            later = grammar.rule(f'", " {pair}' + f" | {later}" * optional)
        return first


def _keyword(key: str) -> str:
    return key if re.fullmatch(r"[\w.-]+", key) else json.dumps(key, ensure_ascii=False)
