"""Downloads, against a hub of our own on the loopback interface."""

import hashlib
import http.server
import json
import threading

import pytest

from checkpoints import edit_json, random_model
from command import assert_refused, foveal
from gguf_files import write_gguf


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
        if self.path != "/api/models/our/model":
            self.wfile.write(self.do_HEAD())
            return
        self.server.requests.append((self.command, "listing"))
        files = [{"rfilename": path.name} for path in self.server.folder.iterdir()]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            json.dumps({"id": "our/model", "sha": "a" * 40, "siblings": files}).encode()
        )

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(folder, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = folder, []
        server.run = lambda name, command=("run", "-n", 3): foveal(
            *command,
            name,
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


def test_a_tag_picks_the_parts_of_one_gguf_file(hub, folder):
    write_gguf(random_model(), folder / "tiny-F16.gguf", split_max_tensors=12)
    for other in ("tiny-BF16.gguf", "tiny-F16_XL.gguf", "mmproj-F16.gguf"):
        (folder / other).touch()
    assert "architecture: llama" in hub.run("our/model:f16", ["info"]).stdout
    parts = {f"tiny-F16-0000{part}-of-00002.gguf" for part in (1, 2)}
    assert {file for method, file in hub.requests if method == "GET"} == {"listing", *parts}
    hub.requests.clear()
    assert hub.run("our/model:F16", ["info"]).returncode == 0
    assert not hub.requests
    assert_refused(hub.run("our/model:Q4_K_M"), "'Q4_K_M'", "tiny-BF16, tiny-F16")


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
