"""Takes in requests, each at a cost in proportion to its size, and none in another's way."""

import asyncio
import codecs
import contextlib
import ctypes
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from foveal._server.errors import Refusal, refusal_of
from foveal._server.requests import Fields

BodyT = TypeVar("BodyT", bound=Fields)
ResultT = TypeVar("ResultT")

UPLOAD_SECONDS = 30
SLOWEST_UPLOAD = 100_000  # bytes that earn another second
BODIES_IN_MEMORY = 16  # of the largest size
MOST_STRUCTURES = 200_000  # in Python, two bytes of JSON can become a hundred

_SMALL_BODY = 64 << 10
_HUGE_BODY = 512 << 10
# glibc keeps what a huge body has freed, in a heap for each thread, until it is asked for it.
_trim_heaps = getattr(ctypes.CDLL(None), "malloc_trim", None) if os.name == "posix" else None


class Intake:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._uploads: set[Upload] = set()
        # Large bodies have threads of their own, so a small one never queues behind them.
        self._small = ThreadPoolExecutor(4, "small requests")
        self._large = ThreadPoolExecutor(2, "large requests")

    @contextlib.asynccontextmanager
    async def upload(self, request: Request) -> AsyncIterator["Upload"]:
        upload = Upload(self._small)
        self._uploads.add(upload)
        try:
            await self._read(request, upload)
            yield upload
        finally:
            self._uploads.remove(upload)
            upload.body.clear()
            if _trim_heaps and upload.size > _HUGE_BODY:
                self._large.submit(_trim_heaps, 0)

    async def _read(self, request: Request, upload: "Upload") -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        deadline = asyncio.get_running_loop().time() + UPLOAD_SECONDS
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for chunk in request.stream():
                    upload.body += chunk
                    upload.size = size = len(upload.body)
                    if size > _SMALL_BODY:
                        upload.threads = self._large
                        timeout.reschedule(deadline + size / SLOWEST_UPLOAD)
                    self._check_size(size)
        except ClientDisconnect:
            raise Refusal(400, "the body was cut short") from None
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive within {UPLOAD_SECONDS} seconds") from None

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise Refusal(413, f"a request's body may have at most {self._most_bytes} bytes")
        most = BODIES_IN_MEMORY * self._most_bytes
        if size > _SMALL_BODY and sum(len(each.body) for each in self._uploads) > most:
            raise Refusal(429, "the server is taking in too many large requests")


class Upload:
    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self.body = bytearray()
        self.size = 0
        self.threads = threads

    async def parsed(self, kind: type[BodyT]) -> BodyT:
        return await self.run(_parse, kind, self.body)

    async def run(self, work: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """In a thread, unless cancelled before its turn. What goes wrong is the request's fault."""
        result = await asyncio.wrap_future(self.threads.submit(_caught, work, *arguments))
        if isinstance(result, Refusal):
            raise result
        return result


def _caught(work: Callable[..., ResultT], *arguments: Any) -> ResultT | Refusal:
    """A traceback would keep the parsed request alive until the next garbage collection."""
    try:
        return work(*arguments)
    except Refusal as refusal:
        return refusal.with_traceback(None)
    except (ValueError, TypeError, RecursionError) as error:
        return refusal_of(error)


def _parse(kind: type[BodyT], body: bytearray) -> BodyT:
    text = bytes(body).removeprefix(codecs.BOM_UTF8)
    if len(text) > MOST_STRUCTURES:
        Allowance(kind.MOST_VALUES).spend(text)
    try:
        value = from_json(text, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(400, "the body must be a JSON object")
    return kind.model_validate(value)


class Allowance:
    """Counts what JSON holds, before it is parsed."""

    def __init__(self, most_values: int) -> None:
        self._most_values = most_values
        self._structures = self._values = 0

    def spend(self, text: bytes) -> None:
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        strings = unescaped.count(b'"') // 2
        between = b"".join(unescaped.split(b'"')[::2]) if strings <= MOST_STRUCTURES else b""
        self._structures += strings + between.count(b"{") + between.count(b"[")
        self._values += between.count(b",")
        if self._structures > MOST_STRUCTURES:
            message = f"a request may have at most {MOST_STRUCTURES} strings, objects and arrays"
            raise Refusal(413, message)
        if self._values > self._most_values:
            raise Refusal(413, f"a request may have at most {self._most_values} values")
