"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal._server import page
from foveal._server.catalog import Card, Catalog, find_among
from foveal._server.encoders import Encoders
from foveal._server.errors import Refusal
from foveal._server.exchange import Exchange, Shares
from foveal._server.gate import Places, check_key, check_origin
from foveal._server.intake import Intake, Upload
from foveal._server.log import AccessLog, Record
from foveal._server.metrics import Metrics
from foveal._server.model import ServedModel
from foveal._server.protocols import (
    chat,
    completions,
    embeddings,
    llama,
    messages,
    ollama,
    responses,
)
from foveal._server.protocols.writer import ENCODER, Writer
from foveal._server.requests import Body
from foveal._server.worker import Worker
from foveal._text.messages import Json

Start = Callable[[ServedModel, Any], Writer]
Endpoint = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Settings:
    api_key: str | None
    cors_origins: Sequence[str]
    max_requests: int
    max_body_bytes: int


class Server:
    def __init__(
        self, catalog: Catalog, encoders: Encoders, worker: Worker, settings: Settings
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._encoders = encoders
        self._cards = [*catalog.cards, *encoders.cards]
        self._worker = worker
        self._intake = Intake(settings.max_body_bytes)
        self._places = Places(settings.max_requests)
        self._shares = Shares()
        self._metrics = Metrics()
        self._started = int(time.time())

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._worker.start()
        yield
        self._worker.stop()

    async def check_origin(self, request: Request) -> None:
        check_origin(request, self._settings.cors_origins)

    async def check_key(self, request: Request) -> None:
        check_key(request, self._settings.api_key)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            route = f"{request.method} {request.url.path}"
            error = Refusal(error.status_code, f"{error.detail}: {route}", cause=error.detail)
        assert isinstance(error, Refusal)
        self._metrics.refusals.labels(error.status).inc()
        request.scope["record"].cause = error.cause
        return error.with_traceback(None).response(for_ollama=request.url.path.startswith("/api/"))

    async def health(self) -> Json:
        if self._worker.failure:
            raise Refusal(503, f"the engine failed: {self._worker.failure}")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        self._metrics.observe(self._worker.loads, self._places.taken)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def model(self, name: str) -> Json:
        own = {"id": name, "object": "model", "created": self._started, "owned_by": "foveal"}
        card = find_among(self._cards, name, "model")
        return own | {"max_model_len": self._context(card), "task": card.task}

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(it.name) for it in self._cards]}

    async def properties(self, model: str | None = None) -> Json:
        with self._places.hold(1):
            async with self._catalog.use(model) as served:
                return llama.properties(served, self._catalog.find(model), self._places.most)

    async def version(self) -> Json:
        return {"version": ollama.VERSION}

    async def tags(self) -> Json:
        return {"models": [ollama.tag(card, self._started) for card in self._cards]}

    async def running(self) -> Json:
        loaded = [*filter(self._catalog.loaded, self._catalog.cards), *self._encoders.cards]
        return {"models": [ollama.tag(card, self._started) for card in loaded]}

    async def show(self, request: Request) -> Json:
        async with self._intake.upload(request) as upload:
            body = await upload.parsed(ollama.Show)
        card = find_among(self._cards, body.model or body.name, "model")
        return ollama.show(card, self._context(card), self._started)

    async def markdown(self, request: Request) -> Json:
        async with self._intake.upload(request) as upload:
            with self._places.hold(1):
                return await upload.run(page.render, await upload.parsed(page.Markdown))

    def _context(self, card: Card) -> int:
        """It follows the memory that is free when the model loads."""
        return (self._catalog.loaded(card) or card).context

    def answering(self, kind: type[Body], work: Callable[[ServedModel, Any], Json]) -> Endpoint:
        """For what needs a model's tokenizer, but no step."""

        def encoded(model: ServedModel, body: Body) -> str:
            return "".join(ENCODER.iterencode(work(model, body)))  # which lets other threads run

        async def endpoint(request: Request) -> Response:
            async with self._intake.upload(request) as upload:
                with self._places.hold(1):
                    body = await upload.parsed(kind)
                    async with self._catalog.use(body.model) as model:
                        text = await upload.run(encoded, model, body)
            return Response(text, media_type=JSONResponse.media_type)

        return endpoint

    def encoding(self, kind: type[embeddings.Encoding]) -> Endpoint:
        async def answer(upload: Upload, scope: Scope, receive: Receive, send: Send) -> None:
            with self._places.hold(1):
                body = await upload.parsed(kind)
                name, encoder = self._encoders.find(body.model, kind.RERANKS)
                texts = await upload.run(body.texts, encoder)
                vectors = await self._encoders.run(encoder, texts)
                result = await upload.run(body.answer, encoder, name, vectors, sum(map(len, texts)))
                text = await upload.run(to_json, result)
            await Response(text, media_type=JSONResponse.media_type)(scope, receive, send)

        return self._cancellable(answer)

    def replying(self, kind: type[Body], start: Start) -> Endpoint:
        return self._cancellable(
            lambda upload, scope, _, send: self._reply(upload, kind, start, scope["record"], send)
        )

    def _cancellable(
        self, work: Callable[[Upload, Scope, Receive, Send], Coroutine[Any, Any, None]]
    ) -> Endpoint:
        async def run(scope: Scope, receive: Receive, send: Send) -> None:
            async with self._intake.upload(Request(scope, receive)) as upload:
                await _while_client_stays(work(upload, scope, receive, send), receive)

        async def endpoint(request: Request) -> Response:
            return _Deferred(run)

        return endpoint

    async def _reply(
        self, upload: Upload, kind: type[Body], start: Start, record: Record, send: Send
    ) -> None:
        with self._places.hold(1):
            body = await upload.parsed(kind)
        with self._places.hold(body.replies()):
            async with self._catalog.use(body.model) as model:
                writer = await upload.run(start, model, body)
                upload.body.clear()
                await Exchange(writer, self._worker, self._shares, self._metrics, record).run(send)


class _Deferred(Response):
    """Lets one `with` span the preparing of a reply and the sending of it."""

    def __init__(self, run: ASGIApp) -> None:
        super().__init__()
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._run(scope, receive, send)


async def _while_client_stays(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """With the body read, the only message left is that the client has gone."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: working.cancel())
    try:
        await working
    except asyncio.CancelledError:
        if not leaving.done():
            raise
    finally:
        leaving.cancel()


def make_app(catalog: Catalog, encoders: Encoders, worker: Worker, settings: Settings) -> ASGIApp:
    server = Server(catalog, encoders, worker, settings)
    app = FastAPI(
        lifespan=server.lifespan, openapi_url=None, dependencies=[Depends(server.check_origin)]
    )
    app.get("/health")(server.health)
    app.include_router(page.router())
    routes = APIRouter(dependencies=[Depends(server.check_key)])
    routes.get("/metrics")(server.metrics)
    routes.get("/v1/models")(server.models)
    routes.get("/v1/models/{name:path}")(server.model)
    routes.post("/v1/chat/completions")(server.replying(chat.Request, chat.start))
    routes.post("/v1/completions")(server.replying(completions.Request, completions.start))
    routes.post("/v1/responses")(server.replying(responses.Request, responses.start))
    routes.post("/v1/messages")(server.replying(messages.Request, messages.start))
    routes.post("/v1/messages/count_tokens")(
        server.answering(messages.Request, messages.count_tokens)
    )
    for path in ("/v1/embeddings", "/embeddings"):
        routes.post(path)(server.encoding(embeddings.Embeddings))
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        routes.post(path)(server.encoding(embeddings.Rerank))
    routes.get("/props")(server.properties)
    routes.post("/infill")(server.replying(llama.Infill, llama.infill))
    routes.post("/tokenize")(server.answering(llama.Tokenize, llama.tokenize))
    routes.post("/detokenize")(server.answering(llama.Detokenize, llama.detokenize))
    routes.post("/apply-template")(server.answering(chat.Request, llama.apply_template))
    routes.get("/api/version")(server.version)
    routes.get("/api/tags")(server.tags)
    routes.get("/api/ps")(server.running)
    routes.post("/api/show")(server.show)
    routes.post("/api/chat")(server.replying(ollama.Chat, ollama.chat))
    routes.post("/api/generate")(server.replying(ollama.Generate, ollama.generate))
    routes.post("/api/embed")(server.encoding(embeddings.OllamaEmbed))
    routes.post(page.MARKDOWN_ROUTE)(server.markdown)
    app.include_router(routes)
    for kind in (Refusal, HTTPException):
        app.add_exception_handler(kind, server.refuse)
    if origins := settings.cors_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return AccessLog(app)
