"""Downloads, against a hub of our own on the loopback interface."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import gguf
import numpy as np
import pytest

from checkpoints import edit_json, random_model
from command import assert_refused, foveal
from foveal._gguf_names import pick
from foveal._hub import find_model
from gguf_files import write_gguf


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name, _, rest = self.path[1:].partition("/resolve/")
        path = self.server.folder / rest.partition("/")[2]
        self.server.requests.append(
            ("RANGE" if "Range" in self.headers else self.command, path.name)
        )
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
        if self.path.partition("/revision/")[0] != "/api/models/our/model":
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
    for other in ("tiny-BF16.gguf", "tiny-F16_XL.gguf", "mmproj-other-F16.gguf"):
        (folder / other).touch()
    assert "architecture: llama" in hub.run("our/model:f16", ["info"]).stdout
    parts = {f"tiny-F16-0000{part}-of-00002.gguf" for part in (1, 2)}
    assert {file for method, file in hub.requests if method == "GET"} == {"listing", *parts}
    hub.requests.clear()
    assert hub.run("our/model:F16", ["info"]).returncode == 0
    assert not hub.requests
    assert_refused(hub.run("our/model:Q4_K_M"), "'Q4_K_M'", "tiny-BF16, tiny-F16")


def test_an_mmproj_comes_and_goes_with_its_model(hub, folder, tmp_path):
    write_gguf(random_model(), folder / "tiny-F32.gguf")
    path = Path(hub.run("our/model:F32", ["pull"]).stdout.strip())
    for name in ("mmproj-F16.gguf", "mmproj-Q8_0.gguf"):
        (folder / name).write_text(name)
    hub.run("our/model:F32", ["pull"])
    assert {each.name for each in path.parent.iterdir()} == {path.name, "mmproj-F16.gguf"}
    hub.run("our/model:F32", ["rm"])
    assert not (tmp_path / "cache" / "models--our--model").exists()


def test_a_model_that_sees_comes_with_its_processor(hub, seeing):
    hub.folder = seeing("gemma3").folder
    processor = Path(hub.run("our/model", ["pull"]).stdout.strip(), "processor_config.json")
    processor.unlink()  # as an earlier release left it
    hub.run("our/model", ["pull"])
    assert processor.exists()


def test_pull_list_and_remove(hub, folder, tmp_path):
    def listed():
        return [each["name"] for each in json.loads(hub.run("--json", ["models"]).stdout)]

    assert listed() == []
    write_gguf(random_model(), folder / "tiny-F16.gguf", split_max_tensors=12)
    write_gguf(random_model(), folder / "tiny-F32.gguf")
    names = ["our/model", "our/model:F16", "our/model:F32"]
    paths = [Path(hub.run(name, ["pull"]).stdout.strip()) for name in names]
    assert all(path.is_absolute() and path.exists() for path in paths)
    assert listed() == names
    assert_refused(hub.run(folder, ["rm"]), "not among the downloads")
    assert hub.run("our/model:f16", ["rm"]).returncode == 0
    assert listed() == ["our/model", "our/model:F32"]
    hub.run("our/model", ["rm"])
    assert listed() == ["our/model:F32"]
    hub.run("our/model:F32", ["rm"])
    assert not (tmp_path / "cache" / "models--our--model").exists()


def test_unknown_architecture_is_refused_before_its_weights(hub, folder):
    edit_json(folder / "config.json", model_type="mamba")
    assert_refused(hub.run("our/model"), "'mamba' is not supported")
    assert {file for _, file in hub.requests} == {"config.json"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"encode": lambda *_: (np.zeros((2, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)},
            "has type Q8_K",
        ),
        ({"extra": lambda out: out.add_string("general.architecture", "mamba")}, "'mamba' is not"),
        (
            {
                "extra": lambda out: (
                    out.add_token_list(["a" * 99] * 9999),
                    out.add_tokenizer_model("rwkv"),
                )
            },
            "tokenizer 'rwkv'",
        ),
    ],
)
def test_gguf_that_would_not_run_is_refused_by_its_header(changes, cause, hub, folder):
    write_gguf(random_model(), folder / "tiny-F16.gguf", **changes)
    assert_refused(hub.run("our/model:F16"), "our/model/tiny-F16.gguf", cause)
    assert ("GET", "tiny-F16.gguf") not in hub.requests


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("https://huggingface.co/our/model", ("", None)),
        ("huggingface.co/our/model/", ("", None)),
        ("hf.co/our/model:Q4_K_M", ("Q4_K_M", None)),
        ("https://hf.co/our/model/tree/main", ("", "main")),
        ("https://huggingface.co/our/model/tree/main/Q8_0", ("Q8_0", "main")),
        ("https://huggingface.co/our/model/blob/refs%2Fpr%2F1/config.json", ("", "refs/pr/1")),
        (
            "https://huggingface.co/our/model/resolve/v2/a/b%2B.gguf?download=true",
            ("a/b+.gguf", "v2"),
        ),
    ],
)
def test_pasted_address(name, wanted, monkeypatch):
    monkeypatch.setattr("foveal._hub._from_hub", lambda *arguments: Path(str(arguments[:3])))
    assert find_model(name) == Path(str(("our/model", *wanted)))


STEMS = [
    "m-Q8_0",
    "mtp-m-Q8_0",
    "MTP/m-Q8_0-MTP",
    "mmproj-m-F16",
    "m-BF16",
    "m-Q4_K_M",
    "m-UD-Q4_K_M",
    "m-UD-Q2_K_XL",
    "imatrix",
    "Q6_K/m-Q6_K-00001-of-00002",
    "Q6_K/m-Q6_K-00002-of-00002",
    "m-q5_0",
    "m-q5_0-00001-of-00002",
    "m-q5_0-00002-of-00002",
    "m-Q3_K_S-imat",
    "m.IQ4_XS",
    "draft-m-Q4_0",
    "a-Q5_1",
    "b-Q5_1",
]
FILES = [f"{stem}.gguf" for stem in STEMS]


@pytest.mark.parametrize(
    ("tag", "stem"),
    [
        ("Q8_0", "m-Q8_0"),
        ("m-Q8_0.gguf", "m-Q8_0"),
        ("mtp-m-Q8_0", "mtp-m-Q8_0"),
        ("q4_k_m", "m-Q4_K_M"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M"),
        ("Q2_K_XL", "m-UD-Q2_K_XL"),
        ("Q6_K", "Q6_K/m-Q6_K-00001-of-00002"),
        ("Q6_K/m-Q6_K-00002-of-00002.gguf", "Q6_K/m-Q6_K-00001-of-00002"),
        ("Q5_0", "m-q5_0"),
        ("Q3_K_S", "m-Q3_K_S-imat"),
        ("IQ4_XS", "m.IQ4_XS"),
    ],
)
def test_a_tag_picks_the_model_among_its_companions(tag, stem):
    assert pick("our/model", FILES, tag)[0] == f"{stem}.gguf"


@pytest.mark.parametrize("tag", ["F16", "Q4_K", "Q2_K", "Q4_0", "Q5_1"])
def test_a_tag_that_names_no_one_model_is_told_the_choices(tag):
    with pytest.raises((FileNotFoundError, ValueError), match="a-Q5_1, b-Q5_1"):
        pick("our/model", FILES, tag)


def test_a_folder_takes_a_tag(tmp_path):
    for file in FILES:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    assert find_model(f"{tmp_path}:Q6_K") == tmp_path / "Q6_K/m-Q6_K-00001-of-00002.gguf"


def test_mistyped_gated_and_unreachable(hub):
    assert_refused(hub.run("our/modle"), "our/modle", "spelling")
    assert_refused(hub.run("our/gated"), "our/gated", "is gated")
    assert_refused(hub.run("not a name"), "not a name", "valid hub name")
    hub.shutdown()
    hub.server_close()
    assert_refused(hub.run("our/model"), "our/model", "cannot download")
