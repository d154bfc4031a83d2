"""llama.cpp's server, as a peer."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import foveal


@contextlib.contextmanager
def llama_server(
    program: Path | str, flags: Sequence[object], route: str = "v1/chat/completions"
) -> Iterator[Callable[[dict[str, Any]], Any]]:
    """Gives a function that posts a body to the route."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-t", foveal.threads(), "--port", port, *flags]

    def post(body: dict[str, Any]) -> Any:
        url = f"http://127.0.0.1:{port}/{route}"
        with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
            return json.load(reply)

    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.2)
            yield post
        finally:
            server.terminate()
