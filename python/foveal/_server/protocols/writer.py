import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from foveal._server.choice import Choice, Delta
from foveal._server.errors import Json, Refusal
from foveal._server.model import ServedModel
from foveal._server.parser import Part
from foveal._server.requests import Body, Sampled

Events: TypeAlias = Iterable[Json | str]


class Writer(ABC):
    """A request's replies, as events or as one result."""

    def __init__(self, model: ServedModel, request: Body, choices: list[Choice]) -> None:
        self.choices = choices
        self.streams = request.stream
        self._vocabulary = model.vocabulary
        self._name = model.name
        self._id = uuid.uuid4().hex
        self._created = int(time.time())

    @abstractmethod
    def opening(self) -> Events: ...
    @abstractmethod
    def events(self, delta: Delta) -> Events: ...
    @abstractmethod
    def closing(self) -> Events: ...
    @abstractmethod
    def result(self) -> Json: ...

    def failure(self, refusal: Refusal) -> Events:
        return [refusal.body]


class ChoiceWriter(Writer):
    """For the two kinds of completion."""

    prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, model: ServedModel, request: Sampled, choices: list[Choice]) -> None:
        super().__init__(model, request, choices)
        self._request = request

    @abstractmethod
    def _whole(self, choice: Choice) -> Json: ...

    def result(self) -> Json:
        choices = [self._whole(choice) for choice in self.choices]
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
            "model": self._name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        firsts = self.choices[:: self._request.n]
        prompt = sum(len(choice.prompt) for choice in firsts)
        completion = sum(choice.tokens for choice in self.choices)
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
        self._blocks: list[Part] = []

    @abstractmethod
    def _open(self, index: int, block: Part) -> Iterable[Json]: ...
    @abstractmethod
    def _extend(self, index: int, part: Part) -> Iterable[Json]: ...
    @abstractmethod
    def _close(self, index: int, block: Part) -> Iterable[Json]: ...

    def events(self, delta: Delta) -> Iterator[Json]:
        for part in delta.parts:
            if part.call or not self._blocks or self._blocks[-1].kind != part.kind:
                yield from self._close_last()
                self._blocks.append(Part(part.kind, "", part.call))
                yield from self._open(len(self._blocks) - 1, self._blocks[-1])
            self._blocks[-1].text += part.text
            yield from self._extend(len(self._blocks) - 1, part)

    def _close_last(self) -> Iterable[Json]:
        return self._close(len(self._blocks) - 1, self._blocks[-1]) if self._blocks else []

    def _all_blocks(self) -> list[Part]:
        if not self.streams and not self._blocks:
            list(self.events(Delta(self._choice, self._choice.parts)))
        return self._blocks
