"""What a reply is divided into: reasoning, text for the user, and calls of tools."""

import itertools
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from foveal._text.detokenizer import Markers
from foveal._text.scanner import Marks

Kind: TypeAlias = Literal["reasoning", "text", "call"]


@dataclass(frozen=True)
class Part:
    kind: Kind
    text: str
    """Of a call, the next piece of its arguments as JSON. Its first part has none."""
    name: str = ""
    call_id: str = ""

    @property
    def run(self) -> tuple[Kind, str]:
        """Neighbours that agree in this belong together."""
        return self.kind, self.call_id


def joined(parts: Iterable[Part]) -> list[Part]:
    runs = (list(run) for _, run in itertools.groupby(parts, lambda part: part.run))
    return [replace(run[0], text="".join(part.text for part in run)) for run in runs]


def text_in(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


class Parts:
    """Collects what parsers find. It ends the text at a stop string, and trims it at markers."""

    def __init__(self, markers: Markers, stop: Sequence[str] = (), trims: bool = False) -> None:
        """With `trims`, a marker may follow the text, so space at its end has to wait."""
        self._markers = markers
        self._stops = {form: text for text in stop for form in (text, markers.fold(text))}
        self._stop_marks = Marks(self._stops)
        self._trims = trims
        self._ready: list[Part] = []
        self._unsure = ""  # may begin a stop string
        self._space: list[str] = []
        self._spaced: Kind = "text"  # what that space ends
        self._after_marker = False
        self._begun: set[Kind] = set()
        self._call: Part | None = None
        self.heeds_stops = True
        self.stop_string: str | None = None
        self.calls = 0
        self.is_cut = False
        """The reply ran out of tokens, so a call that is still open must not be made whole."""

    def take(self) -> list[Part]:
        ready, self._ready = self._ready, []
        return ready

    def reasoning(self, text: str) -> None:
        self._write("reasoning", text)

    def text(self, text: str) -> None:
        if self._stops and self.heeds_stops:
            text = self._unsure + text
            end, stop = self._stop_marks.find(text)
            text, self._unsure = text[:end], "" if stop else text[end:]
            if stop and not self.stop_string:
                self._write("text", text)
                self.flush()
                self.stop_string = self._stops[stop]
        self._write("text", text)

    def flush(self) -> None:
        """At the end of the reply."""
        self._write("text", self._unsure)
        if self._space and not self._after_marker:
            self._add(Part(self._spaced, "".join(self._space)))
        self._unsure, self._space = "", []

    def marker(self, text: str = "") -> None:
        self._write("text", self._unsure)
        if self.heeds_stops and text in self._stops:
            self.stop_string = self.stop_string or text
        self._unsure, self._space, self._after_marker = "", [], True

    def call(self, name: str) -> None:
        self.marker()
        self.calls += 1
        self._call = Part("call", "", self.spell(name), f"call_{uuid.uuid4().hex[:24]}")
        self._add(self._call)

    def arguments(self, text: str) -> None:
        assert self._call
        if text and not self.is_cut:
            self._add(replace(self._call, text=text))

    def spell(self, text: str) -> str:
        """Within a call, a marker is text like any other."""
        return text.translate(self._markers.spelled)

    def _write(self, kind: Kind, text: str) -> None:
        if self._markers.shown:
            text = text.translate(self._markers.shown)
        if self._after_marker and (text := text.lstrip()):
            self._after_marker = False
            text = "\n\n" * (kind in self._begun) + text
        body = text.rstrip() if self._trims or kind == "reasoning" else text
        if body:
            self._add(Part(kind, "".join(self._space) + body))
            self._begun.add(kind)
            self._space = []
        if len(body) < len(text):
            self._space.append(text[len(body) :])
            self._spaced = kind

    def _add(self, part: Part) -> None:
        if not self.stop_string:
            self._ready.append(part)
