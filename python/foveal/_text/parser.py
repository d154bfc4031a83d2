"""Divides a reply, as its tokens arrive, into reasoning, text for the user, and calls of tools."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from foveal._native import Finish
from foveal._text.detokenizer import Detokenizer, Markers
from foveal._text.dialects.calls import CallFormat, CallReader, Harmony
from foveal._text.dialects.reasoning import HARMONY, ReasoningFormat
from foveal._text.messages import Tools
from foveal._text.parts import Part, Parts, joined
from foveal._text.scanner import Malformed, Reading, Scanner, Sink
from foveal._text.tokenizer import Tokenizer

_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:/-]+)")
_AFTER_CHANNEL = re.compile(r"<\|channel\|>(analysis|commentary|final)(.*?)(?:<\||$)", re.DOTALL)


@dataclass(frozen=True)
class Syntax:
    """What a reply may hold. By default, only text."""

    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None
    tools: Tools = field(default_factory=dict)
    one_call: bool = False
    begins_in: Literal["reasoning", "text"] | None = None
    """What the prompt has already opened."""
    follows_text: bool = False
    """The reply goes on from text in the prompt, so space at its start counts."""
    exact: bool = False
    """A grammar holds the reply, so there are no slips to allow for."""
    formal_answer: bool = False
    """The grammar also holds the answer, so nothing within that is a marker."""

    def markers(self) -> list[str]:
        return [text for way in (self.reasoning, self.calls) if way for text in way.markers()]


def continuing(tokenizer: Tokenizer, prompt: Sequence[int]) -> Syntax:
    """Of plain text that goes on from a raw prompt."""
    last = (token for token in prompt[-4:] if 0 <= token < tokenizer.size)
    return Syntax(follows_text=any(token not in tokenizer.special_ids for token in last))


class Parser:
    """Space beside a marker is dropped. What fails before a call's arguments stays text."""

    def __init__(
        self, tokenizer: Tokenizer, syntax: Syntax, stop: Sequence[str] = (), min_tokens: int = 0
    ) -> None:
        self._syntax = syntax
        self._markers = Markers(tokenizer, [*syntax.markers(), *stop], not syntax.exact)
        self._detokenizer = Detokenizer(tokenizer, self._markers, syntax.follows_text)
        self._scanner = Scanner(self._markers.fold)
        self._parts = Parts(self._markers, stop, trims=syntax.calls is not None)
        self._tokens_owed = min_tokens
        self._has_ended = False
        self.is_reasoning = syntax.begins_in == "reasoning"
        self._reading = self._read_channels() if syntax.reasoning is HARMONY else self._read()

    @property
    def stop_string(self) -> str | None:
        return self._parts.stop_string

    @property
    def stopped(self) -> bool:
        """At a stop string, or after the only call that is wanted."""
        return self._has_ended or self.stop_string is not None

    @property
    def has_calls(self) -> bool:
        return self._parts.calls > 0

    def take(self, token: int | None, finish: Finish = Finish.NONE) -> list[Part]:
        """The parts that a step's token, and the end of the reply if it has come, make certain."""
        if token is not None and finish != Finish.STOP:
            self._tokens_owed -= 1
            self._parts.heeds_stops = self._tokens_owed < 0
            if text := self._detokenizer.push(token):
                self._scanner.feed(text)
                self._has_ended = next(self._reading, True) is True
        if finish != Finish.NONE and not self.stopped:
            self._parts.is_cut = finish != Finish.STOP
            self._scanner.feed("", last=True)
            next(self._reading, None)
            self._parts.flush()
        return self._parts.take()

    def _read(self) -> Reading[None]:
        syntax, scanner, parts = self._syntax, self._scanner, self._parts
        if (way := syntax.reasoning) and not syntax.follows_text:
            # A model may repeat the marker that its prompt ends in.
            spare = way.opening if self.is_reasoning else way.closing
            marks = [way.opening] * (not syntax.begins_in) + [spare] * (not syntax.exact)
            space = yield from scanner.space()
            mark = yield from scanner.skip(*marks)
            self.is_reasoning |= mark == way.opening
            if mark or self.is_reasoning:
                parts.marker()
            else:
                parts.text(space)
        if way and self.is_reasoning:
            yield from self._read_reasoning(way.closing)
            self.is_reasoning = False
            if not syntax.exact:  # SmolLM3 may close it twice
                parts.text((yield from scanner.space()))
                yield from scanner.skip(way.closing)
        if syntax.calls:
            yield from self._read_answer(syntax.calls)
        else:
            yield from scanner.copy(parts.text)

    def _read_reasoning(self, closing: str) -> Reading[None]:
        """Some models call from within it. But a call that more thought follows is a draft."""
        scanner, parts, calls = self._scanner, self._parts, self._syntax.calls
        openings = calls.openings(exact=False) if calls and not self._syntax.exact else ()
        while (yield from scanner.copy(parts.reasoning, closing, *openings)) in openings:
            assert calls
            drafted = Parts(self._markers)
            with scanner.recording() as read:
                is_call = yield from self._read_call(calls, drafted, known_only=True)
                yield from scanner.space()
                is_last = yield from scanner.ends_or_has(closing, *openings)
            if is_call and is_last and not parts.is_cut:
                for call in joined(drafted.take()):
                    if self._wants_calls():
                        parts.call(call.name)
                        parts.arguments(call.text)
            else:
                parts.reasoning(parts.spell("".join(read)))
        if (yield from scanner.skip(closing)):
            parts.marker(closing)

    def _read_answer(self, calls: CallFormat) -> Reading[None]:
        syntax, scanner, parts = self._syntax, self._scanner, self._parts
        openings = calls.openings(syntax.exact)
        if not syntax.follows_text or syntax.begins_in != "text":
            parts.text((yield from scanner.space()))
            if (not syntax.exact or not openings) and (yield from scanner.peek("{", "[")):
                yield from self._read_call_or_text(calls, known_only=True)
        if syntax.formal_answer and not (yield from scanner.peek(*openings)):
            openings = ()
        while self._wants_calls() and (yield from scanner.copy(parts.text, *openings)):
            yield from self._read_call_or_text(calls, known_only=False)
            if parts.calls:
                openings = (*calls.openings(syntax.exact), calls.opening)

    def _wants_calls(self) -> bool:
        return not (self._syntax.one_call and self._parts.calls)

    def _read_call_or_text(self, calls: CallFormat, known_only: bool) -> Reading[None]:
        before = self._parts.calls
        with self._scanner.recording() as read:
            yield from self._read_call(calls, self._parts, known_only)
        if self._parts.calls == before:
            self._parts.text("".join(read))

    def _read_call(self, calls: CallFormat, parts: Parts, known_only: bool) -> Reading[bool]:
        syntax = self._syntax
        reader = CallReader(
            self._scanner, parts, syntax.tools, syntax.exact, known_only, syntax.one_call
        )
        with contextlib.suppress(Malformed):
            yield from calls.read(reader)
            return True
        return False

    def _read_channels(self) -> Reading[None]:
        """gpt-oss writes a series of messages, and the header of each says whom it is for."""
        syntax, scanner, parts = self._syntax, self._scanner, self._parts
        openings = "<|start|>", "<|channel|>"
        ends = *openings, "<|end|>", "<|call|>", "<|return|>"
        sink: Sink = parts.reasoning if self.is_reasoning else parts.text
        if not syntax.begins_in:
            yield from scanner.space()
        has_header = not syntax.begins_in and bool((yield from scanner.peek(*openings, "to=")))
        while self._wants_calls():
            if has_header:
                header = parts.spell((yield from scanner.until("<|message|>")))
                if not (yield from scanner.skip("<|message|>")):
                    if not parts.is_cut and (found := _AFTER_CHANNEL.search(header)):
                        parts.marker()
                        (parts.reasoning if found[1] == "analysis" else parts.text)(found[2])
                    return
                parts.marker()
                recipient = _RECIPIENT.search(header)
                if recipient and syntax.calls and self._is_function(recipient):
                    reader = CallReader(scanner, parts, syntax.tools, syntax.exact)
                    with contextlib.suppress(Malformed):
                        yield from reader.call(recipient[1], Harmony.ends)
                    if not self._wants_calls():
                        return
                self.is_reasoning = bool(recipient) or "<|channel|>analysis" in header
                sink = parts.reasoning if self.is_reasoning else parts.text
            is_formal = syntax.formal_answer and not self.is_reasoning
            watched = () if is_formal else [HARMONY.closing] if syntax.exact else ends
            if not (yield from scanner.copy(sink, *watched)):
                return
            has_header = True

    def _is_function(self, recipient: re.Match[str]) -> bool:
        """Other recipients are tools that the model was trained with, but that nobody offered."""
        return recipient[1] in self._syntax.tools or recipient[0].startswith("to=functions.")
