"""Reads text that is still arriving.

Parsers built on it are generators that yield when they need more. So each reads like recursive
descent over the whole text, and yet looks at each character once.
"""

import contextlib
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the parser was reading."""


class Marks:
    """Finds the first of some strings."""

    def __init__(self, marks: Iterable[str]) -> None:
        self._marks = sorted(marks, key=len, reverse=True)
        self._longest = len(self._marks[0]) if self._marks else 0
        self._initials = {mark[0] for mark in self._marks}

    def find(self, text: str, start: int = 0) -> tuple[int, str | None]:
        """Where the first begins. With none, where more text might complete one."""
        for index in range(start, len(text)) if self._marks else ():
            if text[index] in self._initials and (mark := self.at(text, index)):
                return index, mark
        for index in range(max(len(text) - self._longest, start), len(text)):
            if text[index] in self._initials and self.may_be_at(text, index):
                return index, None
        return len(text), None

    def at(self, text: str, index: int) -> str | None:
        return next((mark for mark in self._marks if text.startswith(mark, index)), None)

    def may_be_at(self, text: str, index: int) -> bool:
        rest = text[index : index + self._longest]
        return any(mark.startswith(rest) and mark != rest for mark in self._marks)


class Scanner:
    """Methods take and give marks as they are spelled, and ignore empty ones."""

    def __init__(self, fold: Callable[[str], str]) -> None:
        self._fold = fold
        self._known: dict[tuple[str, ...], tuple[Marks, dict[str, str]]] = {}
        self._text = ""
        self._position = 0
        self._recorded: list[str] | None = None
        self._closed = False

    def feed(self, text: str, last: bool = False) -> None:
        self._text, self._position, self._closed = self._text[self._position :] + text, 0, last

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[str]]:
        """Of all that is read meanwhile."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def copy(self, sink: Sink, *marks: str) -> Reading[str | None]:
        """Up to the first mark, which is left unread. None if the text ends with no mark."""
        finder, spelled = self._prepare(marks)
        while True:
            end, mark = finder.find(self._text, self._position)
            if text := self._take(len(self._text) if self._closed and not mark else end):
                sink(text)
            if mark or self._closed:
                return mark and spelled[mark]
            yield

    def until(self, *marks: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy(pieces.append, *marks)
        return "".join(pieces)

    def peek(self, *marks: str) -> Reading[str | None]:
        """The longest that comes next."""
        finder, spelled = self._prepare(marks)
        while not self._closed and finder.may_be_at(self._text, self._position):
            yield
        mark = finder.at(self._text, self._position)
        return mark and spelled[mark]

    def ends_or_has(self, *marks: str) -> Reading[bool]:
        """Whether one of them comes next, or nothing does."""
        return bool((yield from self.peek(*marks))) or not (yield from self.ahead(1))

    def skip(self, *marks: str) -> Reading[str | None]:
        if mark := (yield from self.peek(*marks)):
            self._take(self._position + len(self._fold(mark)))
        return mark

    def accept(self, *marks: str) -> Reading[str | None]:
        """Like skip, after any space."""
        yield from self.space()
        return (yield from self.skip(*marks))

    def space(self) -> Reading[str]:
        pieces = []
        while True:
            found = _SPACE.match(self._text, self._position)
            assert found
            pieces.append(self._take(found.end()))
            if self._closed or self._position < len(self._text):
                return "".join(pieces)
            yield

    def ahead(self, count: int) -> Reading[str]:
        """The next characters, which are left unread. Fewer only at the end."""
        while not self._closed and len(self._text) - self._position < count:
            yield
        return self._text[self._position : self._position + count]

    def advance(self, count: int) -> str:
        return self._take(self._position + count)

    def _take(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        if self._recorded is not None:
            self._recorded.append(text)
        return text

    def _prepare(self, marks: tuple[str, ...]) -> tuple[Marks, dict[str, str]]:
        if marks not in self._known:
            folded = {self._fold(mark): mark for mark in marks if mark}
            self._known[marks] = Marks(folded), folded
        return self._known[marks]
