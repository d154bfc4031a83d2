"""Runs a request's replies, in its share of the engine and no faster than its client reads."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from starlette.types import Send

from foveal._server.choice import Choice, Delta
from foveal._server.errors import Refusal
from foveal._server.log import Record
from foveal._server.metrics import Metrics
from foveal._server.protocols.writer import ENCODER, Writer
from foveal._server.worker import News, Order, Worker

KEEP_ALIVE_SECONDS = 2.0
MOST_UNSENT_TOKENS = 4096
MOST_UNSTREAMED_LOGPROBS = 1 << 20

_SHARED_SEQUENCES = 64  # half of a step, so the other half is there for each request's first choice
_NEWS_AT_ONCE = 32  # after which other requests get a turn of the event loop
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


@dataclass
class Shares:
    """The engine serves its oldest sequences first, so a request may not give it all its own."""

    requests: int = 0
    sequences: int = 0

    def allow_another(self, own: int) -> bool:
        has_room = self.sequences < _SHARED_SEQUENCES
        return own == 0 or (has_room and own < _SHARED_SEQUENCES // self.requests)


class Exchange:
    def __init__(
        self, writer: Writer, worker: Worker, shares: Shares, metrics: Metrics, record: Record
    ) -> None:
        self._writer = writer
        self._worker = worker
        self._shares = shares
        self._metrics = metrics
        self._record = record
        record.choices = writer.choices
        self._latest = dict.fromkeys(writer.choices, record.arrival)  # of those not yet ended
        self._waiting = deque(writer.choices)
        self._orders: dict[Choice, Order] = {}
        self._news: deque[tuple[Choice, News]] = deque()
        self._has_news = asyncio.Event()
        self._taken = self._unsent = 0  # reports of progress
        self._is_held = False

    async def run(self, send: Send) -> None:
        self._shares.requests += 1
        try:
            await (self._stream(send) if self._writer.streams else self._whole(send))
        finally:
            self._shares.requests -= 1
            for choice in list(self._latest):
                self._end(choice, "cancelled")

    def _submit_waiting(self) -> None:
        self._is_held &= bool(self._news)
        while self._waiting and not self._is_held and self._shares.allow_another(len(self._orders)):
            choice = self._waiting.popleft()
            if not choice.finish:
                self._orders[choice] = Order(
                    self._writer.engine, choice.generation, partial(self._deliver, choice)
                )
                self._shares.sequences += 1
                self._worker.submit(self._orders[choice])

    def _withdraw(self, choice: Choice) -> None:
        if order := self._orders.pop(choice, None):
            self._shares.sequences -= 1
            self._worker.cancel(order)

    def _end(self, choice: Choice, reason: str) -> None:
        self._withdraw(choice)
        del self._latest[choice]
        self._metrics.replies.labels(reason).inc()
        self._metrics.draft_tokens.inc(choice.draft_tokens)
        self._metrics.accepted_draft_tokens.inc(choice.accepted_draft_tokens)

    def _deliver(self, choice: Choice, news: News) -> None:
        self._news.append((choice, news))
        self._has_news.set()
        if isinstance(news, Exception):
            return
        self._unsent += len(news)
        # Going on means replaying, so the allowance grows with the reply to keep that linear.
        if self._unsent > max(MOST_UNSENT_TOKENS, self._taken) and news[-1].token is not None:
            self._withdraw(choice)
            self._waiting.appendleft(choice)
            self._is_held = True

    async def _deltas(self) -> AsyncIterator[list[Delta]]:
        """Gives an empty list now and then, when nothing has happened."""
        loop = asyncio.get_running_loop()
        while self._latest:
            self._submit_waiting()
            if self._news:
                await asyncio.sleep(0)
            else:
                self._has_news.clear()
                timer = loop.call_later(KEEP_ALIVE_SECONDS / 2, self._has_news.set)
                try:
                    await self._has_news.wait()
                finally:
                    timer.cancel()
            batch = (self._news.popleft() for _ in range(min(len(self._news), _NEWS_AT_ONCE)))
            yield [delta for each in batch if (delta := self._take(*each))]

    def _take(self, choice: Choice, news: News) -> Delta | None:
        if isinstance(news, Exception):
            raise Refusal(500, f"the engine failed: {news}")
        self._unsent -= len(news)
        if choice.finish:
            return None
        before = len(choice.token_ids)
        delta = choice.take(news)
        self._taken += len(choice.token_ids) - before
        self._measure(choice, before)
        if choice.finish:
            self._end(choice, choice.finish)
        return delta

    def _measure(self, choice: Choice, before: int) -> None:
        metrics, now, tokens = self._metrics, time.perf_counter(), len(choice.token_ids)
        metrics.generated_tokens.inc(tokens - before)
        for token in range(before, tokens):
            latency = metrics.between_tokens if token else metrics.first_token
            latency.observe(now - self._latest[choice])
            self._latest[choice] = now
        if before == 0 < tokens:
            self._record.first_token = self._record.first_token or now
            metrics.prompt_tokens.inc(len(choice.prompt))
            metrics.cached_tokens.inc(choice.cached_tokens)

    async def _whole(self, send: Send) -> None:
        wholes, logprobs = [Delta(choice) for choice in self._writer.choices], 0
        async for deltas in self._deltas():
            for delta in deltas:
                wholes[delta.choice.index].extend(delta)
                logprobs += sum(1 + len(score.likeliest) for _, score in delta.scores)
            if logprobs > MOST_UNSTREAMED_LOGPROBS:
                raise Refusal(400, f"over {MOST_UNSTREAMED_LOGPROBS} logprobs need a stream")
        if logprobs:  # which can take seconds to write out
            body = await asyncio.to_thread(_encode_slowly, self._writer, wholes)
        else:
            body = ENCODER.encode(self._writer.result(wholes)).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, send: Send) -> None:
        async def write(text: str, more: bool = True) -> float:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            return time.perf_counter()

        encode, keep_alive = self._writer.encode, self._writer.keep_alive
        headers = [(b"content-type", self._writer.stream_type), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        written = await write(encode(self._writer.opening()))
        try:
            async for deltas in self._deltas():
                if text := "".join(encode(self._writer.events(delta)) for delta in deltas):
                    written = await write(text)
                elif keep_alive and time.perf_counter() - written > KEEP_ALIVE_SECONDS / 2:
                    written = await write(keep_alive)
            closing = self._writer.closing()
        except Refusal as refusal:
            self._metrics.refusals.labels(refusal.status).inc()
            self._record.cause = refusal.cause
            closing = self._writer.failure(refusal)
        await write(encode(closing), more=False)


def _encode_slowly(writer: Writer, wholes: list[Delta]) -> bytes:
    """In Python, since the encoder in C would keep every other thread waiting."""
    return "".join(ENCODER.iterencode(writer.result(wholes))).encode()
