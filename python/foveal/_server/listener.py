"""uvicorn, with deadlines for connections that stall, and our own way to stop."""

import asyncio
import os
import signal
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import HANDLED_SIGNALS

from foveal._server.intake import UPLOAD_SECONDS
from foveal._server.log import logger

UNREAD_SECONDS = 300


class _Connection(H11Protocol):
    """uvicorn would wait for ever, both for a request's headers and for a reply to be read."""

    _head_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def on_response_complete(self) -> None:
        self._await_head()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._head_timer)
        _cancel(self._write_timer)

    def _await_head(self) -> None:
        def close_if_idle() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

        _cancel(self._head_timer)
        self._head_timer = self.loop.call_later(UPLOAD_SECONDS, close_if_idle)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()


class Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp, is_broken: Callable[[], bool]) -> None:
        super().__init__(uvicorn.Config(app, http=_Connection, ws="none", log_level="error"))
        self._is_broken = is_broken
        self._is_signalled = False
        for number in HANDLED_SIGNALS:  # uvicorn hears them only once it runs
            signal.signal(number, self.handle_exit)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT and self._is_signalled:
            os._exit(128 + sig)  # nothing needs saving, and a step may take seconds to end
        self._is_signalled = True

    async def on_tick(self, counter: int) -> bool:
        if self._is_signalled:
            logger.info("draining: replies under way will finish; Ctrl-C again exits at once")
        return self._is_signalled or self._is_broken() or await super().on_tick(counter)
