"""Calls with each argument in a tag of its own: those of Qwen3.5, Qwen3-Coder and GLM."""

import contextlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from foveal._text.dialects.calls import CallFormat, CallReader
from foveal._text.dialects.values import ValueReader, escaped
from foveal._text.grammar import Grammar
from foveal._text.messages import Json, Tool
from foveal._text.scanner import Malformed, Reading, Scanner, Sink
from foveal._text.schemas import is_plain_string, options, properties, with_definitions

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_NULL = {"type": "null"}
_MOST_ALTERNATIVES = 256  # llguidance limits those of a rule, but not those of an enum


class TaggedFormat(CallFormat):
    """An argument is `key_opening`, a key, `key_closing`, `value_opening`, a value, `value_end`."""

    opening, closing = "<tool_call>", "</tool_call>"
    key_opening = key_closing = value_opening = value_closing = ""
    padding = ""
    """Around a value, and after its closing tag."""
    followers: Mapping[str, Sequence[str]]
    """The tags that may end a value, each with what would then come next."""

    @property
    def value_end(self) -> str:
        return self.padding + self.value_closing + self.padding

    @abstractmethod
    def _read_name(self, reader: CallReader) -> Reading[str]: ...

    def _read_named(self, reader: CallReader) -> Reading[None]:
        scanner, parts = reader.scanner, reader.parts
        name = yield from self._read_name(reader)
        reader.begin(name)
        root = reader.tools[name].parameters if name in reader.tools else {}
        unseen, separator = dict(properties(options(root, root)[0])), ""
        parts.arguments("{")
        while (yield from scanner.accept(self.key_opening)):
            key = yield from self._read_key(reader)
            parts.arguments(f'{separator}"{escaped(key)}": ')
            choices, separator = options(unseen.pop(key, {}), root), ", "
            if reader.exact:
                yield from self._read_exact_value(reader, choices)
            else:
                next_tags = [self.key_opening + each + self.key_closing for each in unseen]
                yield from self._read_value(reader, choices, next_tags)
        yield from scanner.skip(self.tail.strip())
        parts.arguments("}")

    def _read_key(self, reader: CallReader) -> Reading[str]:
        scanner, whole = reader.scanner, self.key_closing + self.value_opening + self.padding
        ends = [whole] if reader.exact else [self.key_closing, "\n"]
        key = yield from scanner.until(*ends)
        yield from scanner.skip(*ends)
        if self.value_opening and not reader.exact:
            yield from scanner.accept(self.value_opening)
        return reader.parts.spell(key)

    def _read_value(
        self, reader: CallReader, choices: list[Json], next_tags: Sequence[str]
    ) -> Reading[None]:
        """Strings have no quotes, so only the schema tells "1" from 1."""
        parts, types = reader.parts, {str(each.get("type")) for each in choices}
        yield from reader.scanner.skip(self.padding)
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
        scanner, spell, followers = reader.scanner, reader.parts.spell, self.followers
        marks = self.padding, *followers, *next_tags
        while (yield from scanner.copy(lambda text: sink(spell(text)), *marks)):
            padding = (yield from scanner.skip(self.padding)) or ""
            if (yield from scanner.peek(*next_tags)):
                return
            if tag := (yield from scanner.skip(*followers)):
                space = yield from scanner.space()
                if (yield from scanner.ends_or_has(*followers[tag])):
                    return
                sink(padding + tag + space)
            else:
                sink(padding)

    def _read_exact_value(self, reader: CallReader, choices: list[Json]) -> Reading[None]:
        scanner, parts, end = reader.scanner, reader.parts, self.value_end
        if not self._is_unquoted(choices) or (
            _NULL in choices and (yield from scanner.peek("null" + end))
        ):
            yield from reader.values([end]).copy(parts.arguments)
        else:
            parts.arguments('"')
            yield from scanner.copy(lambda text: parts.arguments(escaped(parts.spell(text))), end)
            parts.arguments('"')
        yield from scanner.skip(end)

    def _arguments_rule(self, grammar: Grammar, tool: Tool) -> str:
        root = tool.parameters
        own, rules = options(root, root)[0], []
        for key, schema in properties(own).items():
            choices = options(schema, root)
            if self._is_unquoted(choices):
                value = " | ".join(self._unquoted_rule(grammar, each) for each in choices)
            else:
                as_json = grammar.json(with_definitions(schema, root), lenient=not tool.strict)
                value = f"{as_json} {grammar.literal(self.value_end)}"
            between = grammar.literal(self.key_closing + self.value_opening + self.padding)
            tag = f"{grammar.literal(self.key_opening)} {grammar.plain(key)} {between}"
            rules.append(
                f"({tag} {grammar.rule(value)}){'' if key in own.get('required', []) else '?'}"
            )
        return " ".join(rules)

    def _is_unquoted(self, choices: list[Json]) -> bool:
        """A grammar has other values written as JSON, which keeps their types and limits exact."""
        return len(choices) <= _MOST_ALTERNATIVES and all(
            each == _NULL or is_plain_string(each, self.value_closing) for each in choices
        )

    def _unquoted_rule(self, grammar: Grammar, schema: Json) -> str:
        if schema == _NULL or "const" in schema:
            return f"{grammar.plain(schema.get('const', 'null'))} {grammar.literal(self.value_end)}"
        return grammar.until(self.value_end)


class Tagged(TaggedFormat):
    """Qwen's."""

    head, middle, tail, between = f"\n{_FUNCTION}", ">\n", f"{_FUNCTION_END}\n", "\n"
    key_opening, key_closing, value_closing, padding = "<parameter=", ">", "</parameter>", "\n"
    followers: Mapping[str, Sequence[str]] = {
        value_closing: (key_opening, _FUNCTION_END, TaggedFormat.closing),
        _FUNCTION_END: (TaggedFormat.closing, TaggedFormat.opening, _FUNCTION),
        TaggedFormat.closing: (TaggedFormat.opening,),
    }

    def markers(self) -> tuple[str, ...]:
        return *super().markers(), _FUNCTION_END, self.key_opening, self.value_closing

    def openings(self, exact: bool) -> tuple[str, ...]:
        """Qwen3-Coder often leaves out the outer tag after text."""
        return (self.opening,) if exact else (self.opening, _FUNCTION)

    def _read_name(self, reader: CallReader) -> Reading[str]:
        if not (yield from reader.scanner.skip(_FUNCTION)):
            raise Malformed
        name = yield from reader.scanner.until(">", "\n", " ")
        if not (yield from reader.scanner.skip(">")):
            raise Malformed
        return name


class Glm(TaggedFormat):
    """Up to GLM-4.6, each tag is on a line of its own."""

    key_opening, key_closing = "<arg_key>", "</arg_key>"
    value_opening, value_closing = "<arg_value>", "</arg_value>"
    ends = ("<|observation|>",)
    followers: Mapping[str, Sequence[str]] = {
        value_closing: (key_opening, TaggedFormat.closing),
        TaggedFormat.closing: (TaggedFormat.opening,),
    }

    def sign(self, name: str) -> str:
        return self.opening + name + self.key_opening

    def markers(self) -> tuple[str, ...]:
        own = self.key_opening, self.key_closing, self.value_opening, self.value_closing
        return *super().markers(), *own

    def _read_name(self, reader: CallReader) -> Reading[str]:
        name = yield from reader.scanner.until(self.key_opening, self.closing, "\n", " ")
        yield from reader.scanner.space()
        if not (yield from reader.scanner.peek(self.key_opening, self.closing)):
            raise Malformed
        return name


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
