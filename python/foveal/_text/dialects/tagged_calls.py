"""The calls of Qwen3.5 and Qwen3-Coder, with each argument in a tag of its own."""

import contextlib
from collections.abc import Sequence

from foveal._text.dialects.calls import CallFormat, CallReader
from foveal._text.dialects.values import ValueReader, escaped
from foveal._text.grammar import Grammar
from foveal._text.messages import Json, Tool
from foveal._text.scanner import Malformed, Reading, Scanner, Sink
from foveal._text.schemas import is_plain_string, options, properties, with_definitions

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_VALUE_END = f"\n{_PARAMETER_END}\n"
_NULL = {"type": "null"}
_MOST_ALTERNATIVES = 256  # llguidance limits those of a rule, but not those of an enum


class Tagged(CallFormat):
    opening, closing, between = "<tool_call>", "</tool_call>", "\n"
    head, middle, tail = f"\n{_FUNCTION}", ">\n", f"{_FUNCTION_END}\n"

    def markers(self) -> tuple[str, ...]:
        return *super().markers(), _FUNCTION_END, _PARAMETER, _PARAMETER_END

    def openings(self, exact: bool) -> tuple[str, ...]:
        """Qwen3-Coder often leaves out the outer tag after text."""
        return (self.opening,) if exact else (self.opening, _FUNCTION)

    def _read_named(self, reader: CallReader) -> Reading[None]:
        scanner, parts = reader.scanner, reader.parts
        if not (yield from scanner.skip(_FUNCTION)):
            raise Malformed
        name = yield from scanner.until(">", "\n", " ")
        if not (yield from scanner.skip(">")):
            raise Malformed
        reader.begin(name)
        root = reader.tools[name].parameters if name in reader.tools else {}
        unseen, separator = dict(properties(options(root, root)[0])), ""
        parts.arguments("{")
        while (yield from scanner.accept(_PARAMETER)):
            ends = [">\n"] if reader.exact else [">", "\n"]
            key = parts.spell((yield from scanner.until(*ends)))
            yield from scanner.skip(*ends)
            parts.arguments(f'{separator}"{escaped(key)}": ')
            choices, separator = options(unseen.pop(key, {}), root), ", "
            if reader.exact:
                yield from _read_exact_value(reader, choices)
            else:
                yield from self._read_value(reader, choices, [f"{_PARAMETER}{k}>" for k in unseen])
        yield from scanner.skip(_FUNCTION_END)
        parts.arguments("}")

    def _read_value(
        self, reader: CallReader, choices: list[Json], next_tags: Sequence[str]
    ) -> Reading[None]:
        """Strings have no quotes, so only the schema tells "1" from 1."""
        parts, types = reader.parts, {str(each.get("type")) for each in choices}
        yield from reader.scanner.skip("\n")
        is_null = "null" in types and (yield from reader.scanner.peek("null", "None"))
        if types - {"null"} == {"string"} and not is_null:
            parts.arguments('"')
            yield from self._copy_text(reader, lambda t: parts.arguments(escaped(t)), next_tags)
            parts.arguments('"')
        else:
            pieces: list[str] = []
            yield from self._copy_text(reader, pieces.append, next_tags)
            parts.arguments(_as_json("".join(pieces)))

    def _copy_text(self, reader: CallReader, sink: Sink, next_tags: Sequence[str]) -> Reading[None]:
        """A closing tag may be missing, or be part of the value. What follows it tells which."""
        scanner, spell = reader.scanner, reader.parts.spell
        followers = {
            _PARAMETER_END: (_PARAMETER, _FUNCTION_END, self.closing),
            _FUNCTION_END: (self.closing, self.opening, _FUNCTION),
            self.closing: (self.opening,),
        }
        while (yield from scanner.copy(lambda t: sink(spell(t)), "\n", *followers, *next_tags)):
            newline = (yield from scanner.skip("\n")) or ""
            if (yield from scanner.peek(*next_tags)):
                return
            if tag := (yield from scanner.skip(*followers)):
                space = yield from scanner.space()
                if (yield from scanner.ends_or_has(*followers[tag])):
                    return
                sink(newline + tag + space)
            else:
                sink(newline)

    def _arguments_rule(self, grammar: Grammar, tool: Tool) -> str:
        root = tool.parameters
        own, rules = options(root, root)[0], []
        for key, schema in properties(own).items():
            choices = options(schema, root)
            if _is_unquoted(choices):
                value = " | ".join(_unquoted_rule(grammar, each) for each in choices)
            else:
                as_json = grammar.json(with_definitions(schema, root), lenient=not tool.strict)
                value = f"{as_json} {grammar.literal(_VALUE_END)}"
            tag = grammar.literal(_PARAMETER) + " " + grammar.plain(f"{key}>\n")
            rules.append(
                f"({tag} {grammar.rule(value)}){'' if key in own.get('required', []) else '?'}"
            )
        return " ".join(rules)


def _is_unquoted(choices: list[Json]) -> bool:
    """A grammar has other values written as JSON, which keeps their types and limits exact."""
    is_few = len(choices) <= _MOST_ALTERNATIVES
    return is_few and all(c == _NULL or is_plain_string(c, _PARAMETER_END) for c in choices)


def _unquoted_rule(grammar: Grammar, schema: Json) -> str:
    if schema == _NULL or "const" in schema:
        return f"{grammar.plain(schema.get('const', 'null'))} {grammar.literal(_VALUE_END)}"
    return grammar.until(_VALUE_END)


def _read_exact_value(reader: CallReader, choices: list[Json]) -> Reading[None]:
    scanner, parts = reader.scanner, reader.parts
    if not _is_unquoted(choices) or (
        _NULL in choices and (yield from scanner.peek("null" + _VALUE_END))
    ):
        yield from reader.values([]).copy(parts.arguments)
    else:
        parts.arguments('"')
        yield from scanner.copy(lambda t: parts.arguments(escaped(parts.spell(t))), _VALUE_END)
        parts.arguments('"')
    yield from scanner.skip(_VALUE_END)


def _as_json(text: str) -> str:
    """A literal of JSON, or of Python as the template itself writes them. Otherwise a string."""
    scanner, pieces = Scanner(str), list[str]()
    scanner.feed(text, last=True)

    def read() -> Reading[None]:
        yield from ValueReader(scanner, str, []).copy(pieces.append)
        yield from scanner.space()
        if (yield from scanner.ahead(1)):
            raise Malformed

    with contextlib.suppress(Malformed):
        next(read(), None)
        if len(pieces) > 1 or not pieces[0].startswith('"'):  # a bare word keeps its space
            return "".join(pieces)
    return f'"{escaped(text)}"'
