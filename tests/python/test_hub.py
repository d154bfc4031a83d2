"""Downloads, against a hub of our own on the loopback interface."""

import hashlib
import http.server
import threading

import pytest

from checkpoints import edit_json
from command import assert_refused, foveal


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name, _, rest = self.path[1:].partition("/resolve/")
        path = self.server.folder / rest.partition("/")[2]
        self.server.requests.append((self.command, path.name))
        errors = {"our/gated": (403, "GatedRepo"), "our/model": (404, "EntryNotFound")}
        found = name == "our/model" and path.is_file()
        status, code = (200, "") if found else errors.get(name, (401, "RepoNotFound"))
        body = path.read_bytes() if found else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(folder, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = folder, []
        server.run = lambda name: foveal(
            "run",
            name,
            "-n",
            3,
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=str(tmp_path / "home"),
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_OFFLINE="0",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_TOKEN="",
            no_proxy="127.0.0.1",
        )
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_fetches_only_what_it_needs_and_only_once(hub, folder):
    needed = {path.name for path in folder.iterdir()}
    (folder / "pytorch_model.bin").write_bytes(b"unneeded")
    first = hub.run("our/model")
    assert first.returncode == 0, first.stderr
    assert {file for method, file in hub.requests if method == "GET"} == needed
    hub.requests.clear()
    assert hub.run("our/model").stdout == first.stdout
    assert not hub.requests


def test_unknown_architecture_is_refused_before_its_weights(hub, folder):
    edit_json(folder / "config.json", model_type="mamba")
    assert_refused(hub.run("our/model"), "'mamba' is not supported")
    assert {file for _, file in hub.requests} == {"config.json"}


def test_mistyped_gated_and_unreachable(hub):
    assert_refused(hub.run("our/modle"), "our/modle", "spelling")
    assert_refused(hub.run("our/gated"), "our/gated", "is gated")
    assert_refused(hub.run("not a name"), "not a name", "valid hub name")
    hub.shutdown()
    hub.server_close()
    assert_refused(hub.run("our/model"), "our/model", "cannot download")
