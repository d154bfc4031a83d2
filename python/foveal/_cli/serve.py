"""`foveal serve`."""

import gc
import logging
import socket
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from foveal import _native
from foveal._cli import options, ranks
from foveal._cli.display import describe, note
from foveal._cli.loading import Loading
from foveal._cli.replying import Generating
from foveal._hub import find_model
from foveal._images.files import has_tower
from foveal._scalars import integer

if TYPE_CHECKING:
    from foveal._server.catalog import Catalog
    from foveal._server.worker import Worker


def serve(
    model: options.ModelName = options.DEFAULT_MODEL,
    others: Annotated[
        list[str] | None, Argument(metavar="MODEL", help="More, each loaded on demand.")
    ] = None,
    host: Annotated[str, Option(help="0.0.0.0 listens on every network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8080,
    api_key: Annotated[
        str | None, Option(envvar="FOVEAL_API_KEY", help="That clients must send.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(help="Lets pages of this origin, or of *, call it. Repeatable.")
    ] = None,
    max_requests: Annotated[int, Option(min=1, help="Replies, running or waiting.")] = 256,
    max_body_bytes: Annotated[
        int, Option(parser=options.size, metavar="SIZE", help="Of one request.")
    ] = 16 << 20,
    max_models: Annotated[int, Option(min=1, help="In memory at once.")] = 3,
    *,
    generating: Generating,
    loading: Loading,
) -> None:
    """Answer clients of OpenAI, Anthropic and Ollama, and serve a chat page.

    Flags hold for every language model, and those of sampling set the defaults. Embedding models
    and rerankers may be among the models.
    """
    from foveal._server.app import Settings, make_app  # the other commands start sooner without
    from foveal._server.encoders import Encoders
    from foveal._server.listener import Listener
    from foveal._server.log import logger
    from foveal._server.worker import Worker

    if api_key is not None and not api_key.strip():
        raise ValueError("--api-key is empty")
    origins = [origin.rstrip("/") for origin in cors_origin or []]
    most_bytes = integer("--max-body-bytes", max_body_bytes, 1)
    settings = Settings(api_key, origins, max_requests, most_bytes)
    names = list(dict.fromkeys([model, *(others or [])]))
    if len(names) > 1 and ranks.launched():
        raise ValueError("several ranks can serve only one model")
    with _bind(host, port) as listener:  # first, since loading may take minutes
        worker = Worker()
        purposes = {name: _native.purpose_of(find_model(name)) for name in names}
        chatting = [name for name in names if purposes[name] == _native.Purpose.GENERATE]
        if ranks.launched() and not chatting:
            raise ValueError("several ranks can serve only a language model")
        encoders = {  # first, since the KV cache takes most of the memory that is left
            name: loading.load_encoder(name, purposes[name] == _native.Purpose.RERANK)
            for name in names
            if name not in chatting
        }
        catalog = _catalog(chatting, generating, loading, worker, max_models)

        def is_broken() -> bool:
            """A step that fails leaves the ranks out of step for good."""
            return ranks.launched() and worker.failure is not None

        server = Listener(make_app(catalog, Encoders(encoders), worker, settings), is_broken)
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
        logger.setLevel(logging.INFO)
        listener.listen()
        name = f"[{host}]" if ":" in host else host
        gc.freeze()  # or each full collection would hold up every thread, to walk all modules
        sys.setswitchinterval(0.001)  # for which the engine may wait between steps
        note(f"listening on http://{name}:{listener.getsockname()[1]}")
        server.run([listener])
    if is_broken():
        raise RuntimeError("a step across the ranks failed")


def _catalog(
    names: list[str], generating: Generating, loading: Loading, worker: "Worker", most_loaded: int
) -> "Catalog":
    """Every model is fetched and checked now, so that no request downloads one."""
    from foveal._server.catalog import Card, Catalog
    from foveal._server.model import ServedModel
    from foveal._server.store import Store
    from foveal._text.tokenizer import load_tokenizer

    defaults, store, template = generating.options(), Store(), generating.template()

    def card_of(name: str) -> Card:
        path = find_model(name)
        dry_run = loading.dry_run(path)
        if (tokenizer := load_tokenizer(path)) is None:
            raise ValueError(f"{path} has no tokenizer, which a server needs")
        if template is not None:
            tokenizer.use_template(template)
        return Card.of(name, path, dry_run.info, dry_run.footprint, tokenizer, has_tower(path))

    def load(card: Card) -> ServedModel:
        return ServedModel(loading.load(card.path, template), card.name, defaults, store)

    if not names:
        return Catalog([], None, load, worker, most_loaded)
    others = list(map(card_of, names[1:]))
    llm = loading.load(names[0], template)
    first = ServedModel(llm, names[0], defaults, store)
    describe(names[0], llm)
    card = Card.of(
        names[0], llm.path, llm.info, llm.engine.footprint, first.tokenizer, llm.has_tower
    )
    return Catalog([card, *others], first, load, worker, most_loaded)


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    if sys.platform != "win32":  # where it would let two servers share the port
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener
