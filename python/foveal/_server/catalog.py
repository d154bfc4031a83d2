"""The models that the server was started with, and which of them are in memory."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from foveal import _native
from foveal._encoder import Encoder
from foveal._gguf_names import type_in_name
from foveal._model import quantization_of
from foveal._server.errors import Refusal
from foveal._server.log import logger
from foveal._server.model import ServedModel
from foveal._server.worker import Worker
from foveal._text import infill
from foveal._text.dialects import Dialect
from foveal._text.tokenizer import Tokenizer

_USEFUL_CONTEXT = 4096  # tokens of KV cache for which a model makes room


@dataclass(frozen=True)
class Card:
    """What is known of a model while it is not loaded."""

    name: str
    path: Path
    architecture: str
    parameters: int
    quantization: str
    context: int
    weight_bytes: int
    needed_bytes: int
    template: str | None
    reasons: bool
    infills: bool
    task: str = "completion"  # or embedding, or rerank
    sees: bool = False

    @classmethod
    def of_encoder(cls, name: str, encoder: Encoder) -> Self:
        info = encoder.info
        kind = type_in_name(encoder.path) or info.weight_format
        facts = info.architecture, info.parameters, kind, info.context, info.bytes, info.bytes
        task = "rerank" if encoder.reranks else "embedding"
        return cls(name, encoder.path, *facts, None, reasons=False, infills=False, task=task)

    @classmethod
    def of(
        cls,
        name: str,
        path: Path,
        info: _native.ModelInfo,
        footprint: _native.Footprint,
        tokenizer: Tokenizer,
        sees: bool,
    ) -> Self:
        cache = footprint.cache_bytes(min(info.context, _USEFUL_CONTEXT))
        return cls(
            name,
            path,
            info.architecture,
            info.parameters,
            quantization_of(path, info),
            info.context,
            footprint.weight_bytes,
            footprint.weight_bytes + footprint.working_bytes + cache,
            tokenizer.template_source,
            Dialect(tokenizer).reasoning is not None,
            infill.markers_of(tokenizer) is not None,
            sees=sees,
        )


@dataclass(eq=False)
class _Residence:
    """One stay of a model in memory, from the request that asks for it."""

    card: Card
    model: ServedModel | None = None
    loading: asyncio.Task[Refusal | None] | None = None
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)


class Catalog:
    """A client's name for a model only ever chooses among the cards."""

    def __init__(
        self,
        cards: Sequence[Card],
        first: ServedModel | None,
        load: Callable[[Card], ServedModel],
        worker: Worker,
        most_loaded: int,
    ) -> None:
        self.cards = cards
        self._load = load
        self._worker = worker
        self._most_loaded = most_loaded
        self._residences = {cards[0]: _Residence(cards[0], first)} if first else {}
        self._loading_one = asyncio.Lock()
        self._has_less_use = asyncio.Event()
        if first:
            worker.add(first.engine)

    def find(self, name: str | None) -> Card:
        return find_among(self.cards, name, "language model")

    def loaded(self, card: Card) -> ServedModel | None:
        return self._residences[card].model if card in self._residences else None

    @contextlib.asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[ServedModel]:
        card = self.find(name)
        if (residence := self._residences.get(card)) is None:
            residence = self._residences[card] = _Residence(card)
            residence.loading = asyncio.create_task(self._bring_in(residence))
        residence.users += 1
        try:
            if residence.loading and (refusal := await asyncio.shield(residence.loading)):
                raise refusal
            assert residence.model
            yield residence.model
        finally:
            residence.users -= 1
            residence.last_used = time.monotonic()
            self._has_less_use.set()

    async def _bring_in(self, residence: _Residence) -> Refusal | None:
        card = residence.card
        async with self._loading_one:
            try:
                await self._make_room(card)
                logger.info(f"loading {card.name}")
                residence.model = await asyncio.to_thread(self._load, card)
            except Exception as error:  # its files may have changed in any way
                del self._residences[card]
                return Refusal(503, f"{card.name} could not be loaded: {error}")
            self._worker.add(residence.model.engine)
            return None

    async def _make_room(self, card: Card) -> None:
        """The idle go first. A busy one finishes its replies, and later requests wait for it."""
        while others := [each for each in self._residences.values() if each.model]:
            if len(others) < self._most_loaded and _native.available_memory() >= card.needed_bytes:
                return
            leaving = min(others, key=lambda each: (each.users > 0, each.last_used))
            del self._residences[leaving.card]
            while leaving.users:
                self._has_less_use.clear()
                await self._has_less_use.wait()
            assert leaving.model
            logger.info(f"unloading {leaving.card.name}")
            await self._worker.unload(leaving.model.engine)


def find_among(cards: Sequence[Card], name: str | None, kind: str) -> Card:
    """By its whole name or, if no other shares it, the last part of that."""
    if not cards:
        raise Refusal(400, f"no {kind} is served; name one after `foveal serve`", "model")
    if not name or len(cards) == 1:
        return cards[0]
    found = [card for card in cards if card.name == name] or [
        card for card in cards if _short(card.name) == _short(name)
    ]
    if len(found) != 1:
        names = ", ".join(card.name for card in cards)
        message = f"the model {name[:256]!r} is not one of those served: {names}"
        raise Refusal(404, message, "model", "model_not_found", cause="no such model")
    return found[0]


def _short(name: str) -> str:
    last = name.rstrip("/").rpartition("/")[2].lower()
    return last.removesuffix(":latest").removesuffix(".gguf")
