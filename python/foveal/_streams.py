"""A reply, piece by piece."""

from collections.abc import AsyncIterator, Callable, Generator
from typing import Any, Self

from foveal._reply import Completion, Piece
from foveal._request import Request


class Stream(Generator[Piece, None, None]):
    """Closing or dropping it stops the work."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._pieces = _pieces(request)

    @property
    def result(self) -> Completion:
        """What `generate` would have given, once the stream has ended."""
        return _result(self._request)

    def send(self, value: None) -> Piece:
        return self._pieces.send(value)

    def throw(self, *error: Any) -> Piece:
        self._request.close()
        return self._pieces.throw(*error)


class AsyncStream(AsyncIterator[Piece]):
    """Does its work in threads, from its first turn on. Cancelling a turn stops the work too."""

    def __init__(self, start: Callable[[], Request]) -> None:
        self._start = start
        self._request: Request | None = None
        self._ready: list[Piece] = []
        self._is_closed = False

    @property
    def result(self) -> Completion:
        """What `generate` would have given, once the stream has ended."""
        return _result(self._request)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        import asyncio  # which the commands start sooner without

        try:
            while not self._ready and not self._is_closed:
                if self._request is None:
                    self._request = await asyncio.to_thread(self._start)
                self._ready = await asyncio.to_thread(self._request.advance)
                self._is_closed |= self._request.finish_reason is not None
        except BaseException:
            await self.aclose()
            raise
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.pop(0)

    async def aclose(self) -> None:
        self._is_closed, self._ready = True, []
        if self._request:
            self._request.close()


def _pieces(request: Request) -> Generator[Piece, None, None]:
    try:
        while not request.is_closed:
            yield from request.advance()
    finally:
        request.close()


def _result(request: Request | None) -> Completion:
    if request is None or not request.finish_reason:
        raise RuntimeError("the stream has not reached its end, so it has no result")
    return request.complete()
