"""Divides a reply's text, as it arrives, into reasoning, text for the user, and calls of tools."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from foveal._server.dialects.calls import Call, CallFormat, Tools
from foveal._server.dialects.reasoning import ReasoningFormat
from foveal._text.detokenizer import split_at

Kind: TypeAlias = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    kind: Kind
    text: str
    """Of a call, its arguments as JSON."""
    call: Call | None = None


class Parser:
    """Space beside a marker is dropped. A call is given whole, or as text if it is malformed."""

    def __init__(
        self,
        stop: Sequence[str],
        reasoning: ReasoningFormat | None = None,
        is_reasoning: bool = False,
        calls: CallFormat | None = None,
        tools: Tools | None = None,
        one_call: bool = False,
    ) -> None:
        self._stop = stop
        self._reasoning = reasoning
        self._calls = calls
        self._tools = tools or {}
        self._one_call = one_call or (calls is not None and not calls.parallel)
        self._state: Kind | Literal["start"] = "reasoning" if is_reasoning else "start"
        self._held = ""
        self._after_marker = is_reasoning
        self.stopped = False
        self.stop_string: str | None = None

    @property
    def is_reasoning(self) -> bool:
        return self._state == "reasoning"

    def push(self, text: str, last: bool = False) -> Iterator[Part]:
        self._held += text
        while not self.stopped and self._held:
            before = self._state, len(self._held)
            if self._after_marker:
                self._held = self._held.lstrip()
                self._after_marker = not self._held
            if self._state == "start":
                self._begin(last)
            elif self._state == "call":
                yield from self._read_call(last)
            else:
                yield from self._read_text(self._state, last)
            if before == (self._state, len(self._held)):
                return

    def _begin(self, last: bool) -> None:
        openings: dict[str, Kind] = {}
        if self._reasoning:
            openings[self._reasoning.opening] = "reasoning"
            openings[self._reasoning.without] = "text"
        if self._calls and not self._calls.opening:
            openings["{"] = "call"
        text = self._held.lstrip()
        for opening, state in openings.items():
            if opening and text.startswith(opening):
                self._enter(state, text if state == "call" else text[len(opening) :])
                return
        if last or not any(opening.startswith(text) for opening in openings):
            self._state = "text"

    def _enter(self, state: Kind | Literal["start"], rest: str) -> None:
        self._state, self._held, self._after_marker = state, rest, True

    def _read_text(self, kind: Kind, last: bool) -> Iterator[Part]:
        calls = self._calls
        markers = [calls.opening, *calls.around] if calls and calls.opening else []
        if self._reasoning and kind == "reasoning":
            markers = [self._reasoning.closing]
        marks = [*markers, *self._stop] if kind == "text" else markers
        text, mark, rest = split_at(self._held, marks)
        if mark is None and last:
            text, rest = self._held, ""
        elif mark in markers or (mark is None and markers):
            trimmed = text.rstrip()
            text, rest = trimmed, rest if mark else text[len(trimmed) :] + rest
        if text:
            yield Part(kind, text)
        if mark is None:
            self._held = rest
        elif mark not in markers:
            self.stopped, self.stop_string = True, mark
        elif kind == "reasoning":
            self._reasoning = None
            self._enter("start", rest)
        else:
            self._enter("call" if calls and mark == calls.opening else "text", rest)

    def _read_call(self, last: bool) -> Iterator[Part]:
        assert self._calls
        closing = self._calls.closing
        body, closed, rest = self._held.partition(closing) if closing else (self._held, "", "")
        if not closed and not last:
            return
        try:
            call = self._calls.read(body.strip(), self._tools)
        except ValueError:
            yield Part("text", self._calls.opening + body + closed)
        else:
            yield Part("call", call.text, call)
            self.stopped = self._one_call
        self._enter("text", rest)
