import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

from foveal._server.choice import Choice, Delta
from foveal._server.errors import Refusal
from foveal._server.model import ServedModel
from foveal._server.requests import Body, Sampled
from foveal._text.messages import Json
from foveal._text.parts import Part, joined

Events: TypeAlias = Iterable[Json | str]

# ASCII, since some clients also end a line at characters such as U+2028.
ENCODER = json.JSONEncoder(separators=(",", ":"))


class Writer(ABC):
    """A request's replies, as events or as one result."""

    stream_type = b"text/event-stream; charset=utf-8"
    keep_alive = ": keep-alive\n\n"

    def __init__(self, model: ServedModel, request: Body, choices: list[Choice]) -> None:
        self.choices = choices
        self.streams = request.stream
        self.engine = model.engine
        self._model = model
        self._id = uuid.uuid4().hex
        self._created = int(time.time())

    @abstractmethod
    def opening(self) -> Events: ...
    @abstractmethod
    def events(self, delta: Delta) -> Events: ...
    @abstractmethod
    def closing(self) -> Events: ...
    @abstractmethod
    def result(self, wholes: list[Delta]) -> Json: ...

    def failure(self, refusal: Refusal) -> Events:
        return [refusal.body]

    def encode(self, events: Events) -> str:
        lines = []
        for event in events:
            if isinstance(event, dict) and "type" in event:
                lines.append(f"event: {event['type']}\n")
            data = event if isinstance(event, str) else ENCODER.encode(event)
            lines.append(f"data: {data}\n\n")
        return "".join(lines)


class ChoiceWriter(Writer):
    """For the two kinds of completion."""

    prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, model: ServedModel, request: Sampled, choices: list[Choice]) -> None:
        super().__init__(model, request, choices)
        self._request = request

    @abstractmethod
    def _whole(self, delta: Delta) -> Json: ...

    def result(self, wholes: list[Delta]) -> Json:
        choices = list(map(self._whole, wholes))
        return self._chunk(choices) | {"object": self.kind, "usage": self._usage()}

    def closing(self) -> Events:
        if self._request.stream_options.include_usage:
            yield self._chunk([]) | {"usage": self._usage()}
        yield "[DONE]"

    def _chunk(self, choices: list[Json]) -> Json:
        return {
            "id": f"{self.prefix}-{self._id}",
            "object": self.chunk_kind,
            "created": self._created,
            "model": self._model.name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        firsts = self.choices[:: self._request.n]
        prompt = sum(len(choice.prompt) for choice in firsts)
        completion = sum(len(choice.token_ids) for choice in self.choices)
        reasoning = sum(choice.reasoning_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


class BlockWriter(Writer):
    """For one reply that is a list of blocks: runs of reasoning, runs of text, and calls."""

    def __init__(self, model: ServedModel, request: Body, choices: list[Choice]) -> None:
        super().__init__(model, request, choices)
        (self._choice,) = choices
        self._blocks: list[Part] = []  # that a stream has closed
        self._open_block: list[Part] = []

    @abstractmethod
    def _open(self, index: int, block: Part) -> Iterable[Json]: ...
    @abstractmethod
    def _extend(self, index: int, part: Part) -> Iterable[Json]: ...
    @abstractmethod
    def _close(self, index: int, block: Part) -> Iterable[Json]: ...

    def events(self, delta: Delta) -> Iterator[Json]:
        for part in joined(delta.parts):
            if self._open_block and self._open_block[0].run != part.run:
                yield from self._close_block()
            if not self._open_block:
                yield from self._open(len(self._blocks), replace(part, text=""))
            self._open_block.append(part)
            if part.text:
                yield from self._extend(len(self._blocks), part)

    def _close_block(self) -> Iterator[Json]:
        for block in joined(self._open_block):
            yield from self._close(len(self._blocks), block)
            self._blocks.append(block)
        self._open_block = []
