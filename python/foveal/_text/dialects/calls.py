"""How models call tools, with their arguments as JSON."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from foveal._text.dialects.values import ValueReader
from foveal._text.grammar import Grammar
from foveal._text.messages import Call, Tool, Tools
from foveal._text.parts import Parts
from foveal._text.scanner import Malformed, Reading, Scanner

NAME = r"([\w.:/-]+)"


@dataclass
class CallReader:
    """Where a format reads calls from, and where it puts them."""

    scanner: Scanner
    parts: Parts
    tools: Tools
    exact: bool
    known_only: bool = False
    """With no marker, or within a thought, only a tool's name tells a call from other text."""
    one_call: bool = False

    def values(self, ends: Sequence[str]) -> ValueReader:
        return ValueReader(self.scanner, self.parts.spell, ends)

    def begin(self, name: str) -> None:
        if not re.fullmatch(NAME, name) or (self.known_only and name not in self.tools):
            raise Malformed
        self.parts.call(name)

    def call(self, name: str, ends: Sequence[str]) -> Reading[None]:
        """From its arguments on."""
        self.begin(name)
        yield from self.scanner.space()
        if (yield from self.scanner.peek("{")):
            yield from self.values(ends).copy(self.parts.arguments)
        elif (yield from self.scanner.ends_or_has(*ends)):
            self.parts.arguments("{}")
        else:
            self.parts.arguments(_unquoted((yield from self.values(ends).whole())))

    def objects(self, ends: Sequence[str]) -> Reading[None]:
        """One object with a name and arguments, or an array of them."""
        if not (yield from self.scanner.accept("[")):
            yield from self._object(ends)
            return
        before = self.parts.calls
        while (yield from self.values(ends).has_more("]")):
            yield from self._object(ends)
            if self.one_call:
                return
        if self.parts.calls == before:
            raise Malformed

    def _object(self, ends: Sequence[str]) -> Reading[None]:
        if not (yield from self.scanner.accept("{")):
            raise Malformed
        values, name, early, is_made = self.values(ends), "", "{}", False
        while (yield from values.has_more("}")):
            key = yield from values.key()
            if key in ("arguments", "parameters") and name and not is_made:
                is_made = True
                yield from self.call(name, ends)
            elif key in ("arguments", "parameters"):
                early = _unquoted((yield from values.whole()))
            elif key == "name":
                name = json.loads(text) if (text := (yield from values.whole()))[0] == '"' else ""
            elif key in ("id", "type") or is_made:
                yield from values.whole()
            else:
                raise Malformed
        if not is_made:
            if self.parts.is_cut:
                raise Malformed
            self.begin(name)
            self.parts.arguments(early)


def _unquoted(arguments: str) -> str:
    """Some models put them in a string, as OpenAI's interface does."""
    text = json.loads(arguments) if arguments.startswith('"') else arguments
    return "{}" if text in ("", "null") else text.encode(errors="replace").decode()


class CallFormat(ABC):
    """A call is `opening`, `head`, its name, `middle`, its arguments, `tail` and `closing`."""

    opening = ""
    """With none, a call is the whole answer."""
    head = middle = tail = closing = ""
    before = between = after = ""
    """Of all the calls of a reply."""
    parallel = True
    ends: tuple[str, ...] = ()
    """Tokens that end a turn, which GGUF files may leave out of their end tokens."""
    name_pattern = NAME
    """Finds the name in what is between the opening and the arguments."""
    id_length: int | None = None
    """That its templates insist on."""
    hint = ""
    """In the source of a template that writes no calls, but whose model makes these."""
    tools_key = ""
    """Of the system message, if that is where its templates look for the tools."""

    def sign(self, name: str) -> str:
        """What a template of this format writes for a call, give or take space."""
        return self.opening + self.head + name + self.middle

    def markers(self) -> tuple[str, ...]:
        return self.opening, self.head, self.middle, self.closing, self.before, self.after

    def openings(self, exact: bool) -> tuple[str, ...]:
        marks = [self.before + self.opening] if exact else [self.before, self.opening]
        return tuple(filter(None, marks))

    def read(self, reader: CallReader) -> Reading[None]:
        """From an opening on. Raises Malformed."""
        scanner = reader.scanner
        yield from scanner.skip(self.before)
        yield from scanner.accept(self.opening)
        yield from scanner.space()
        if (yield from scanner.peek("{", "[")):
            yield from reader.objects([self.closing, self.opening])
        else:
            yield from self._read_named(reader)
        while self.closing and (yield from scanner.accept("}")):
            pass  # a spare one
        yield from scanner.accept(self.closing)
        yield from scanner.accept(self.after)

    def _read_named(self, reader: CallReader) -> Reading[None]:
        ends = self.closing, self.opening
        header = reader.parts.spell((yield from reader.scanner.until("{", *ends)))
        if reader.parts.is_cut or not (found := re.fullmatch(self.name_pattern, header.strip())):
            raise Malformed
        yield from reader.call(found[1], ends)
        yield from reader.scanner.accept(self.tail.strip())

    def rule(self, grammar: Grammar, tools: Tools, one_call: bool, after_text: bool) -> str:
        """Of calls of the tools, whose schemas have been translated."""
        rest = self._body_rule(grammar, tools, self.tail + self.closing)
        begin = grammar.until if after_text and self.opening else grammar.literal
        more = f"({grammar.literal(self.between + self.opening)} {rest})*"
        many = self.parallel and not one_call
        first = begin(self.before + self.opening)
        return f"{first} {rest} {more * many} {grammar.literal(self.after)}"

    def _body_rule(self, grammar: Grammar, tools: Tools, end: str) -> str:
        bodies = " | ".join(
            f"{grammar.plain(tool.name)} {grammar.literal(self.middle)}"
            f" {self._arguments_rule(grammar, tool)}"
            for tool in tools.values()
        )
        return grammar.rule(f"{grammar.literal(self.head)} ({bodies}) {grammar.literal(end)}")

    def text_rule(self, grammar: Grammar) -> str:
        return grammar.TEXT if self.opening else r"/[^{\[\s](.|\n)*/"

    @abstractmethod
    def _arguments_rule(self, grammar: Grammar, tool: Tool) -> str: ...


class JsonFormat(CallFormat):
    def write(self, made: Sequence[Call]) -> str:
        each = (self.opening + self._body(call) + self.closing for call in made)
        return self.before + self.between.join(each) + self.after

    def _body(self, call: Call) -> str:
        return self.head + call.name + self.middle + self._written(call) + self.tail

    def _written(self, call: Call) -> str:
        return json.dumps(call.arguments, ensure_ascii=False)

    def _arguments_rule(self, grammar: Grammar, tool: Tool) -> str:
        return grammar.json(tool.parameters, lenient=not tool.strict)


class ObjectFormat(JsonFormat):
    """The name and the arguments are in one object."""

    def _read_named(self, reader: CallReader) -> Reading[None]:
        yield from reader.objects([self.closing])


class ListFormat(ObjectFormat):
    """All the calls are in one array, between `opening` and `closing`."""

    head, middle, tail = '{"name": "', '", "arguments": ', "}"

    def sign(self, name: str) -> str:
        return f"{self.opening}[{self.head}{name}{self.middle}"

    def write(self, made: Sequence[Call]) -> str:
        return f"{self.opening}[{', '.join(map(self._body, made))}]{self.closing}"

    def rule(self, grammar: Grammar, tools: Tools, one_call: bool, after_text: bool) -> str:
        call = self._body_rule(grammar, tools, self.tail)
        first = (grammar.until if after_text else grammar.literal)(self.opening)
        more = "" if one_call else f'(", " {call})*'
        return f'{first} "[" {call} {more} "]" {grammar.literal(self.closing)}'


class Qwen(ObjectFormat):
    opening, closing, between = "<tool_call>", "</tool_call>", "\n"
    head, middle, tail = '\n{"name": "', '", "arguments": ', "}\n"


class Llama(ObjectFormat):
    head, middle, tail = '{"name": "', '", "parameters": ', "}"
    parallel = False
    ends = "<|eom_id|>", "<|eot_id|>"


class Mistral(JsonFormat):
    opening, middle = "[TOOL_CALLS]", "[ARGS]"
    name_pattern = rf"{NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?"
    id_length = 9

    def sign(self, name: str) -> str:
        return self.opening + name

    def markers(self) -> tuple[str, ...]:
        return *super().markers(), "[CALL_ID]"


class ListingMistral(ListFormat):
    """Up to Nemo."""

    opening, id_length = Mistral.opening, Mistral.id_length


class Granite(ListFormat):
    """Of Granite 3. Granite 4 has Qwen's."""

    opening = hint = "<|tool_call|>"


class Phi(ListFormat):
    opening, closing = "<|tool_call|>", "<|/tool_call|>"
    hint, tools_key = "<|/tool|>", "tools"


class Harmony(JsonFormat):
    """Of gpt-oss. The parser reads these with its other channels."""

    opening, middle = "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"
    parallel = False
    ends = "<|call|>", "<|return|>"

    def sign(self, name: str) -> str:
        return f"to=functions.{name}<|channel|>"

    def rule(self, grammar: Grammar, tools: Tools, one_call: bool, after_text: bool) -> str:
        return super().rule(grammar, tools, one_call, after_text=False)


def _deepseek(words: str) -> str:
    bar, low = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', low)}{bar}>"


class DeepSeek(JsonFormat):
    """From V3.1 on."""

    opening, closing = _deepseek("tool call begin"), _deepseek("tool call end")
    before, after = _deepseek("tool calls begin"), _deepseek("tool calls end")
    middle = _deepseek("tool sep")
    name_pattern = rf"{NAME}\s*(?:{middle})?"


class FencedDeepSeek(DeepSeek):
    between = "\n"
    head, middle, tail = "function" + DeepSeek.middle, "\n```json\n", "\n```"
    name_pattern = rf"(?:{head})?{NAME}\s*(?:```(?:json)?)?"
