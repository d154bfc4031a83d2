import json

import numpy as np
import pytest

import command
import foveal
from encoders import save_encoder

LINES = ["one", "", "naïve \u2028 two"] * 100


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save_encoder("bert", folder)
    return folder


def test_lines_from_windows_into_an_array(model, tmp_path):
    (tmp_path / "in.txt").write_bytes(
        "\r\n".join([*LINES, "x" * 300, " ", "", ""]).encode("utf-8-sig")
    )
    result = command.foveal("embed", model, "-f", tmp_path / "in.txt", "-o", tmp_path / "out.npy")
    assert "1 of 301 texts were cut" in result.stderr
    wanted = foveal.Embedder(model).embed([*LINES, "x" * 198])
    assert np.array_equal(np.load(tmp_path / "out.npy"), wanted)


def test_json_lines_keep_their_fields(model):
    piped = b'{"id": 7, "body": "one\\ntwo"}\n\n"three"\n'
    result = command.foveal("embed", model, "--field", "body", stdin=piped)
    records = list(map(json.loads, result.stdout.splitlines()))
    vectors = np.float32([each.pop("embedding") for each in records])
    assert records == [{"id": 7, "body": "one\ntwo"}, {"body": "three"}]
    assert np.array_equal(vectors, foveal.Embedder(model).embed(["one\ntwo", "three"]))


@pytest.mark.parametrize(
    ("last", "words"),
    [(b"{", "line 601, is not valid JSON"), (b"{}", "no string as 'text'"), (b"\xff", "not UTF-8")],
)
def test_a_bad_line_leaves_the_earlier_output(model, tmp_path, last, words):
    source, out = tmp_path / "in.jsonl", tmp_path / "out.npy"
    source.write_bytes(b'"a"\n' * 600 + last)
    out.write_text("earlier")
    command.assert_refused(command.foveal("embed", model, "-f", source, "-o", out), words)
    assert out.read_text() == "earlier"
    assert sorted(tmp_path.iterdir()) == [source, out]
