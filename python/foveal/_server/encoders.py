"""The server's embedding models and rerankers, which stay in memory."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from foveal._encoder import Encoder, Vectors, chunks_of
from foveal._native import EncoderText
from foveal._server.catalog import Card, find_among
from foveal._server.errors import Refusal

_TURN_TOKENS = 512  # after which other requests, and replies, get a turn


class Encoders:
    def __init__(self, by_name: Mapping[str, Encoder]) -> None:
        self._by_card = {Card.of_encoder(name, each): each for name, each in by_name.items()}
        self.cards = list(self._by_card)
        self._thread = ThreadPoolExecutor(1, "encoder")

    def find(self, name: str | None, reranks: bool) -> tuple[str, Encoder]:
        able = [card for card, each in self._by_card.items() if each.reranks == reranks]
        card = find_among(able, name, "reranker" if reranks else "embedding model")
        return card.name, self._by_card[card]

    async def run(self, encoder: Encoder, texts: Sequence[EncoderText]) -> Vectors:
        parts = [np.empty((0, encoder.info.size), np.float32)]
        for turn in chunks_of(texts, _TURN_TOKENS):
            try:
                parts.append(await asyncio.wrap_future(self._thread.submit(encoder.run, turn)))
            except (FloatingPointError, MemoryError, RuntimeError) as error:
                raise Refusal(500, f"the model failed: {error}") from None
        return np.concatenate(parts)
