"""Runs a request's replies for as long as its client stays."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from foveal._server.choice import Choice, Delta
from foveal._server.errors import Json, Refusal
from foveal._server.metrics import Metrics
from foveal._server.protocols.writer import Writer
from foveal._server.worker import News, Order, Worker

KEEP_ALIVE_SECONDS = 2.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    def __init__(self, writer: Writer, worker: Worker, metrics: Metrics, arrival: float) -> None:
        super().__init__()
        self._writer = writer
        self._worker = worker
        self._metrics = metrics
        self._latest = dict.fromkeys(writer.choices, arrival)  # of the choices that still run
        self._orders: dict[Choice, Order] = {}
        self._news: asyncio.Queue[tuple[Choice, News]] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for choice in self._writer.choices:
            self._orders[choice] = Order(choice.generation, partial(self._deliver, choice))
            self._worker.submit(self._orders[choice])
        replying = self._stream(send) if self._writer.streams else self._whole(scope, receive, send)
        # With the body read, the only message left is that the client has gone.
        tasks = asyncio.ensure_future(replying), asyncio.ensure_future(receive())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if tasks[0].done():
                tasks[0].result()
        finally:
            for task in tasks:
                task.cancel()
            for choice in list(self._orders):
                self._end(choice, "cancelled")

    def _deliver(self, choice: Choice, news: News) -> None:
        self._news.put_nowait((choice, news))

    def _end(self, choice: Choice, reason: str) -> None:
        self._worker.cancel(self._orders.pop(choice))
        self._metrics.replies.labels(reason).inc()

    async def _deltas(self) -> AsyncIterator[Delta | None]:
        """Gives None now and then, when nothing has happened."""
        while self._orders:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS / 2):
                    choice, news = await self._news.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(news, Exception):
                raise Refusal(500, f"the engine failed: {news}")
            if choice not in self._orders:
                continue
            before = choice.tokens
            delta = choice.take(news)
            self._measure(choice, before)
            if choice.finish:
                self._end(choice, choice.finish)
            yield delta

    def _measure(self, choice: Choice, before: int) -> None:
        metrics, now = self._metrics, time.perf_counter()
        metrics.generated_tokens.inc(choice.tokens - before)
        for token in range(before, choice.tokens):
            latency = metrics.between_tokens if token else metrics.first_token
            latency.observe(now - self._latest[choice])
            self._latest[choice] = now
        if before == 0 < choice.tokens:
            metrics.prompt_tokens.inc(len(choice.prompt))
            metrics.cached_tokens.inc(choice.cached_tokens)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._deltas():
                pass
            response = JSONResponse(await asyncio.to_thread(self._writer.result))
        except Refusal as refusal:
            self._metrics.refusals.labels(refusal.status).inc()
            response = refusal.response()
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, more: bool = True) -> float:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            return time.perf_counter()

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        written = await write(_encode(self._writer.opening()))
        try:
            async for delta in self._deltas():
                if delta and (text := _encode(self._writer.events(delta))):
                    written = await write(text)
                elif time.perf_counter() - written > KEEP_ALIVE_SECONDS / 2:
                    written = await write(": keep-alive\n\n")
            closing = self._writer.closing()
        except Refusal as refusal:
            self._metrics.refusals.labels(refusal.status).inc()
            closing = self._writer.failure(refusal)
        await write(_encode(closing), more=False)


def _encode(events: Iterable[Json | str]) -> str:
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        # ASCII, since some clients also end a line at characters such as U+2028.
        data = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))
        lines.append(f"data: {data}\n\n")
    return "".join(lines)
