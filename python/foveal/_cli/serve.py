"""`foveal serve`."""

import gc
import logging
import socket
import sys
from typing import Annotated

from typer import Option

from foveal._cli import options, ranks
from foveal._cli.display import describe, note
from foveal._cli.loading import Loading
from foveal._cli.replying import Generating


def serve(
    model: options.ModelName = options.DEFAULT_MODEL,
    host: Annotated[str, Option(help="0.0.0.0 listens on every network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8080,
    api_key: Annotated[
        str | None, Option(envvar="FOVEAL_API_KEY", help="That clients must send.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(help="Lets pages of this origin, or of *, call it. Repeatable.")
    ] = None,
    max_requests: Annotated[int, Option(min=1, help="Replies, running or waiting.")] = 256,
    max_body_bytes: Annotated[int, Option(min=1, help="Of one request.")] = 16 << 20,
    *,
    generating: Generating,
    loading: Loading,
) -> None:
    """Answer clients of OpenAI's and Anthropic's interfaces. Flags of sampling set its defaults."""
    from foveal._server.app import Settings, make_app  # the other commands start sooner without
    from foveal._server.listener import Listener
    from foveal._server.log import logger
    from foveal._server.model import ServedModel
    from foveal._server.worker import Worker

    if api_key is not None and not api_key.strip():
        raise ValueError("--api-key is empty")
    origins = [origin.rstrip("/") for origin in cors_origin or []]
    settings = Settings(api_key, origins, max_requests, max_body_bytes)
    defaults = generating.options()
    with _bind(host, port) as listener:  # first, since loading may take minutes
        llm = generating.load(model, loading)
        worker = Worker(llm.engine)

        def is_broken() -> bool:
            """A step that fails leaves the ranks out of step for good."""
            return ranks.launched() and worker.failure is not None

        server = Listener(make_app(ServedModel(llm, model, defaults), worker, settings), is_broken)
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
        logger.setLevel(logging.INFO)
        describe(model, llm.info)
        listener.listen()
        name = f"[{host}]" if ":" in host else host
        gc.freeze()  # or each full collection would hold up every thread, to walk all modules
        sys.setswitchinterval(0.001)  # for which the engine may wait between steps
        note(f"listening on http://{name}:{listener.getsockname()[1]}")
        server.run([listener])
    if is_broken():
        raise RuntimeError("a step across the ranks failed")


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener
