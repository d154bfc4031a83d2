"""Who may make requests, and how many."""

import contextlib
import hmac
import ipaddress
from collections.abc import Collection, Iterator
from urllib.parse import urlsplit

from starlette.requests import Request

from foveal._server.errors import Refusal


def check_key(request: Request, key: str | None) -> None:
    if key is None:
        return
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offered = [request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
    wanted = key.strip().encode()
    if not any(hmac.compare_digest(each.strip().encode("latin-1"), wanted) for each in offered):
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")


def check_origin(request: Request, allowed: Collection[str]) -> None:
    """CORS only keeps a page from reading the reply. The work would still be done."""
    origin = request.headers.get("origin")
    if origin is None or origin in allowed or "*" in allowed or _is_local(origin, request):
        return
    raise Refusal(403, f"pages of {origin[:256]!r} may not call this server; see --cors-origin")


def _is_local(origin: str, request: Request) -> bool:
    """Or our own page, at an address. A name will not do, since any site can point its own here."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(origin)
        host = parts.hostname or ""
        is_own = parts.netloc == request.headers.get("host")
        if f".{host}".endswith(".localhost"):
            return True
        address = ipaddress.ip_address(host)
        return address.is_loopback or is_own
    return False


class Places:
    """Counts the replies that are running, waiting, or being prepared."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.taken = 0

    @contextlib.contextmanager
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
