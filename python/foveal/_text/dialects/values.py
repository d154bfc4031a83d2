"""Reads a value as models write it, and passes it on as JSON while it arrives.

Beside JSON, that is Python's literals and Gemma's notation: other quotes, bare keys and words,
= for :, line breaks within strings, and commas or last brackets that are spare or missing.
"""

import json
import re
from collections.abc import Callable, Sequence

from foveal._text.scanner import Malformed, Reading, Scanner, Sink

GEMMA_QUOTE = '<|"|>'
MOST_DEPTH = 100

_QUOTES = '"', "'", GEMMA_QUOTE
_WORDS = {"True": "true", "False": "false", "None": "null"}
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ValueReader:
    def __init__(self, scanner: Scanner, spell: Callable[[str], str], ends: Sequence[str]) -> None:
        """Outside a string, any of `ends` closes all that is open."""
        self._scanner = scanner
        self._spell = spell
        self._ends = ends

    def copy(self, sink: Sink, depth: int = 0) -> Reading[None]:
        if depth > MOST_DEPTH:
            raise Malformed
        opening = yield from self._scanner.accept("{", "[", *_QUOTES)
        if opening in ("{", "["):
            closing, separator = "}" if opening == "{" else "]", ""
            sink(opening)
            while (yield from self.has_more(closing)):
                key = f'"{(yield from self.key())}": ' if opening == "{" else ""
                sink(separator + key)
                yield from self.copy(sink, depth + 1)
                separator = ", "
            sink(closing)
        elif opening:
            sink('"')
            yield from self._copy_string(sink, opening)
            sink('"')
        else:
            word = yield from self._bare(",", "}", "]", "\n")
            word = _WORDS.get(word, word)
            sink(word if _LITERAL.fullmatch(word) else f'"{escaped(word)}"')

    def whole(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy(pieces.append)
        return "".join(pieces)

    def has_more(self, closing: str) -> Reading[bool]:
        """Moves to the next item of an object or an array, or past its end."""
        scanner = self._scanner
        while (mark := (yield from scanner.accept(",", closing))) == ",":
            pass
        return not mark and not (yield from scanner.ends_or_has(*self._ends))

    def key(self) -> Reading[str]:
        """As it would stand between the quotes of JSON."""
        pieces: list[str] = []
        if quote := (yield from self._scanner.accept(*_QUOTES)):
            yield from self._copy_string(pieces.append, quote)
        else:
            pieces.append(escaped((yield from self._bare(":", "=", ",", "{", "}", "\n"))))
        if not (yield from self._scanner.accept(":", "=")):
            raise Malformed
        return "".join(pieces)

    def _bare(self, *ends: str) -> Reading[str]:
        if word := (yield from self._scanner.until(*ends, *self._ends)).strip():
            return self._spell(word)
        raise Malformed

    def _copy_string(self, sink: Sink, quote: str) -> Reading[None]:
        scanner, backslash = self._scanner, "\\" * (quote != GEMMA_QUOTE)

        def plain(text: str) -> None:
            sink(escaped(self._spell(text)))

        while (mark := (yield from scanner.copy(plain, quote, backslash))) == "\\":
            ahead = yield from scanner.ahead(2)
            if ahead == "\\u":
                ahead = yield from scanner.ahead(6)
            if _ESCAPE.fullmatch(ahead):
                sink(scanner.advance(len(ahead)))
            else:
                plain(scanner.advance(2)[1] if ahead == "\\'" else scanner.advance(1))
        if not mark:
            raise Malformed  # nobody can tell where the string should have ended
        yield from scanner.skip(quote)
