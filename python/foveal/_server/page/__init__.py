"""The chat page's files, and the Markdown that it shows."""

from collections.abc import Awaitable, Callable
from importlib import resources

from fastapi import APIRouter
from markdown_it import MarkdownIt
from pydantic import Field
from starlette.responses import Response

from foveal._server.requests import Body
from foveal._text.messages import Json

MARKDOWN_ROUTE = "/page/markdown"
MOST_CHARACTERS = 1 << 18

_FILES = {
    "/": ("index.html", "text/html"),
    "/page/chat.js": ("chat.js", "text/javascript"),
    "/page/chat.css": ("chat.css", "text/css"),
}
_HEADERS = {
    # A second guard, behind a renderer that writes no HTML of the model's and no image.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-DNS-Prefetch-Control": "off",
    "Cache-Control": "no-cache",
}
_RENDERER = MarkdownIt("js-default", {"breaks": True, "maxNesting": 20}).disable("image")


class Markdown(Body):
    text: str = Field(max_length=MOST_CHARACTERS)


def render(request: Markdown) -> Json:
    return {"html": _RENDERER.render(request.text)}


def router() -> APIRouter:
    """These need no key, since the page is where one is typed."""
    routes = APIRouter()
    for route, (name, kind) in _FILES.items():
        routes.add_api_route(route, _serving(name, kind), methods=["GET", "HEAD"])
    return routes


def _serving(name: str, kind: str) -> Callable[[], Awaitable[Response]]:
    content = resources.files(__package__).joinpath(name).read_bytes()

    async def endpoint() -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)

    return endpoint
