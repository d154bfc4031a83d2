"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from foveal._model import Model
from foveal._server.errors import Json, Refusal, refusal_of
from foveal._server.exchange import Exchange
from foveal._server.gate import Places, check_key, read_body
from foveal._server.metrics import Metrics
from foveal._server.model import ServedModel
from foveal._server.protocols import chat, completions, messages, responses
from foveal._server.protocols.writer import Writer
from foveal._server.requests import Body
from foveal._server.worker import Worker

BodyT = TypeVar("BodyT", bound=BaseModel)
ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None
    cors_origins: Sequence[str]
    max_requests: int
    max_body_bytes: int


class Server:
    def __init__(self, llm: Model, worker: Worker, settings: Settings) -> None:
        self._settings = settings
        self._model = ServedModel(llm, settings.name)
        self._worker = worker
        self._places = Places(settings.max_requests)
        self._metrics = Metrics()
        self._started = int(time.time())

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._worker.start()
        yield
        self._worker.stop()

    async def check_key(self, request: Request) -> None:
        check_key(request, self._settings.api_key)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            route = f"{request.method} {request.url.path}"
            error = Refusal(error.status_code, f"{error.detail}: {route}")
        assert isinstance(error, Refusal)
        self._metrics.refusals.labels(error.status).inc()
        return error.response()

    async def health(self) -> Json:
        if self._worker.failure:
            raise Refusal(503, f"the engine failed: {self._worker.failure}")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        load = self._worker.load
        self._metrics.observe(load, max(self._places.taken - load.running - load.waiting, 0))
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def model(self, name: str) -> Json:
        own = {"id": name, "object": "model", "created": self._started, "owned_by": "foveal"}
        return own | {"max_model_len": self._model.context}

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._settings.name)]}

    async def count_tokens(self, request: Request) -> Json:
        with self._places.hold(1):
            body = await self._read(request, messages.Request)
            return {"input_tokens": await _checked(messages.count_tokens, self._model, body)}

    def replying(self, kind: type[Body], start: Callable[[ServedModel, Any], Writer]) -> Any:
        async def endpoint(request: Request) -> Response:
            arrival = time.perf_counter()
            with self._places.hold(1):
                body = await self._read(request, kind)
            return _Deferred(partial(self._reply, body, start, arrival))

        return endpoint

    async def _reply(
        self, body: Body, start: Callable[[ServedModel, Any], Writer], arrival: float, *call: Any
    ) -> None:
        with self._places.hold(body.replies()):
            writer = await _checked(start, self._model, body)
            await Exchange(writer, self._worker, self._metrics, arrival)(*call)

    async def _read(self, request: Request, kind: type[BodyT]) -> BodyT:
        text = await read_body(request, self._settings.max_body_bytes)
        return await _checked(kind.model_validate_json, text)


class _Deferred(Response):
    """Lets one `with` span the preparing of a reply and the sending of it."""

    def __init__(self, run: Callable[[Scope, Receive, Send], Any]) -> None:
        super().__init__()
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._run(scope, receive, send)


async def _checked(work: Callable[..., ResultT], *arguments: Any) -> ResultT:
    """In a thread, since a long prompt takes a while. What goes wrong is the request's fault."""
    try:
        return await asyncio.to_thread(work, *arguments)
    except ValidationError as error:
        raise refusal_of(error) from None
    except (ValueError, TypeError, RecursionError) as error:
        raise Refusal(400, str(error)) from None


def make_app(llm: Model, worker: Worker, settings: Settings) -> FastAPI:
    server = Server(llm, worker, settings)
    app = FastAPI(lifespan=server.lifespan, openapi_url=None)
    app.get("/health")(server.health)
    routes = APIRouter(dependencies=[Depends(server.check_key)])
    routes.get("/metrics")(server.metrics)
    routes.get("/v1/models")(server.models)
    routes.get("/v1/models/{name:path}")(server.model)
    routes.post("/v1/chat/completions")(server.replying(chat.Request, chat.start))
    routes.post("/v1/completions")(server.replying(completions.Request, completions.start))
    routes.post("/v1/responses")(server.replying(responses.Request, responses.start))
    routes.post("/v1/messages")(server.replying(messages.Request, messages.start))
    routes.post("/v1/messages/count_tokens")(server.count_tokens)
    app.include_router(routes)
    for kind in (Refusal, HTTPException):
        app.add_exception_handler(kind, server.refuse)
    if settings.cors_origins:
        origins = [origin.rstrip("/") for origin in settings.cors_origins]
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app
