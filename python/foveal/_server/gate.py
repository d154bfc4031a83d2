"""What a request must pass before any work is done for it."""

import codecs
import hmac
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import ClientDisconnect, Request

from foveal._server.errors import Refusal


def check_key(request: Request, key: str | None) -> None:
    if key is None:
        return
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offered = [request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
    wanted = key.strip().encode()
    if not any(hmac.compare_digest(each.strip().encode("latin-1"), wanted) for each in offered):
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")


async def read_body(request: Request, most: int) -> bytes:
    too_large = Refusal(413, f"a request's body may have at most {most} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise too_large
    except ClientDisconnect:
        raise Refusal(400, "the body was cut short") from None
    return bytes(body).removeprefix(codecs.BOM_UTF8)


class Places:
    """Counts the replies that are running, waiting, or being prepared."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.taken = 0

    @contextmanager
    def hold(self, count: int) -> Iterator[None]:
        if count > self.most:
            raise Refusal(400, f"this asks for {count} replies, but the limit is {self.most}", "n")
        if self.taken + count > self.most:
            raise Refusal(429, f"the server is full, with {self.taken} replies under way")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count
