"""One line for each request. Nothing of a prompt or a reply is ever in it."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveal._server.choice import Choice

logger = logging.getLogger("foveal")

_POLLED = ("/health", "/metrics", "/page/markdown")
_MOST_REMARKS = 256
_remarked: set[str] = set()


def remark_once(text: str) -> None:
    if text not in _remarked and len(_remarked) < _MOST_REMARKS:
        _remarked.add(text)
        logger.warning(_printable(text))


@dataclass
class Record:
    arrival: float = field(default_factory=time.perf_counter)
    status: int | None = None
    choices: Sequence[Choice] = ()
    first_token: float | None = None
    cause: str = ""

    def line(self) -> str:
        now = time.perf_counter()
        facts = [f"{self.status or 'abandoned'} in {now - self.arrival:.2f} s"]
        if choices := self.choices:
            prompt = sum(len(choice.prompt) for choice in choices)
            cached = sum(choice.cached_tokens for choice in choices)
            tokens = sum(len(choice.token_ids) for choice in choices)
            facts += [f"{prompt} prompt tokens ({cached} cached)", f"{tokens} generated"]
            if self.first_token:
                facts.append(f"first after {self.first_token - self.arrival:.2f} s")
            if self.first_token and tokens > len(choices):
                facts.append(f"{(tokens - 1) / (now - self.first_token):.1f} tokens/s")
            facts += sorted({choice.finish or "cancelled" for choice in choices})
        return ", ".join(facts) + (self.cause and f": {self.cause[:200]}")


class AccessLog:
    """Puts a Record in each request's scope, for the routes to fill in."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["record"] = record = Record()

        async def sending(message: Message) -> None:
            record.status = message.get("status", record.status)
            await send(message)

        try:
            return await self._app(scope, receive, sending)
        finally:
            if record.status != 200 or scope["path"] not in _POLLED:
                logger.info(_printable(f"{scope['method']} {scope['path'][:100]} {record.line()}"))


def _printable(text: str) -> str:
    """So that nothing a client sends can begin a line, or command a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
