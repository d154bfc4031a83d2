"""`foveal serve`."""

import signal
import socket
import sys
from typing import Annotated

from typer import Option

from foveal._cli import options, ranks
from foveal._cli.display import describe, note
from foveal._cli.loading import Loading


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
    loading: Loading,
) -> None:
    """Answer clients of OpenAI's and Anthropic's interfaces."""
    import uvicorn  # the other commands start sooner without these

    from foveal._server.app import Settings, make_app
    from foveal._server.worker import Worker

    if api_key is not None and not api_key.strip():
        raise ValueError("--api-key is empty")
    settings = Settings(model, api_key, cors_origin or [], max_requests, max_body_bytes)
    with _bind(host, port) as listener:  # first, since loading may take minutes
        llm = loading.load(model)
        worker = Worker(llm.engine)

        def is_broken() -> bool:
            """A step that fails leaves the ranks out of step for good."""
            return ranks.launched() and worker.failure is not None

        async def watch() -> None:
            server.should_exit |= is_broken()

        app = make_app(llm, worker, settings)
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="warning", callback_notify=watch, timeout_notify=0)
        )
        describe(model, llm.info)
        listener.listen()
        name = f"[{host}]" if ":" in host else host
        # uvicorn takes these over while it runs, and raises them again once it has drained.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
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
