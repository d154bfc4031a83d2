"""Images as people save them and send them."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

import foveal
from command import assert_refused
from command import foveal as command
from foveal._gguf_names import pick_mmproj
from foveal._images.decoding import FORMATS, decode
from foveal._images.files import find_mmproj
from vision import ask, data_url, drawing, file_of, in_base64, noise

PICTURE = drawing("triangle", "red", (60, 40))
SHORT = {"max_tokens": 8, "temperature": 0}


def difference(file, wanted):
    return np.abs(np.int32(decode(file)) - np.int32(wanted.convert("RGB"))).mean()


@pytest.fixture(scope="module")
def llm(seeing):
    return foveal.LLM(seeing("qwen3_vl").folder)


def shown(llm, *messages):
    return llm.detokenize(llm.tokenize(list(messages)))


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format(kind):
    assert difference(file_of(PICTURE, kind), PICTURE) < 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(("orientation", "degrees"), [(3, 180), (6, 90), (8, 270)])
def test_a_photo_is_turned_upright(kind, orientation, degrees):
    (exif := Image.Exif())[0x0112] = orientation
    file = file_of(PICTURE.rotate(degrees, expand=True), kind, exif=exif)
    assert difference(file, PICTURE) < 4
    assert difference(Image.open(io.BytesIO(file)), PICTURE) < 4


def test_what_is_transparent_is_white():
    cut = Image.new("RGBA", PICTURE.size, (0, 0, 0, 0))
    cut.paste(PICTURE, mask=PICTURE.convert("L").point(lambda level: 255 * (level < 255)))
    assert difference(file_of(cut), PICTURE) == 0
    assert difference(file_of(cut, "GIF"), PICTURE) == 0
    assert difference(file_of(cut.convert("LA")), PICTURE.convert("L")) == 0
    assert decode(Image.new("RGBA", (1, 1), (0, 0, 0, 102))).getpixel((0, 0)) == (153,) * 3
    keyed = file_of(Image.new("RGB", (1, 1), "blue"), transparency=(0, 0, 255))
    assert decode(keyed).getpixel((0, 0)) == (255,) * 3


def test_palettes_grey_and_cmyk():
    grey = PICTURE.convert("L")
    assert difference(file_of(PICTURE.convert("P")), PICTURE) == 0
    assert difference(file_of(grey), grey) == 0
    assert difference(file_of(grey.convert("1")), grey.convert("1")) == 0
    assert difference(file_of(PICTURE.convert("CMYK"), "JPEG"), PICTURE) < 4
    for kind in ("PNG", "TIFF"):
        assert difference(file_of(Image.fromarray(np.uint16(grey) * 257), kind), grey) == 0


@given(st.sampled_from(FORMATS), st.data())
def test_damage_gives_an_image_or_a_value_error(kind, data):
    file = bytearray(file_of(noise(20, 12), kind))
    file[data.draw(st.integers(0, len(file) - 1))] = data.draw(st.integers(0, 255))
    try:
        image = decode(bytes(file[: data.draw(st.sampled_from([None, len(file) // 2]))]))
    except ValueError as error:
        image = error
    assert str(image).startswith("an image") or image.mode == "RGB"


@pytest.mark.parametrize("side", [9000, 11000, 20000])
def test_too_many_pixels_are_refused_by_the_header(side, monkeypatch):
    file = file_of(Image.new("1", (side, side)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(ValueError, match="at most 80,000,000 pixels"):
        decode(file)


def test_each_way_to_give_an_image(llm, tmp_path):
    (path := tmp_path / "a picture.png").write_bytes(file_of(PICTURE))
    wrapped = "\n".join(in_base64(PICTURE).rstrip("=")[at : at + 76] for at in range(0, 999, 76))
    parts = [
        *({"type": "image", "image": each} for each in (path, str(path), path.read_bytes())),
        {"type": "image", "path": str(path)},
        {"type": "image_url", "image_url": {"url": data_url(PICTURE), "detail": "low"}},
        {"type": "input_image", "image_url": f"DATA:image/jpeg;charset=x;base64,{wrapped}"},
        {"type": "image", "source": {"type": "base64", "data": in_base64(PICTURE)}},
    ]
    wanted = llm.generate([ask(PICTURE)], logprobs=0, **SHORT)
    for part in parts:
        assert llm.generate([{"role": "user", "content": [part]}], logprobs=0, **SHORT) == wanted


@pytest.mark.parametrize(
    ("image", "kind", "words"),
    [
        ("https://example.com/a.png", ValueError, "fetches no URL"),
        ("no such file.png", FileNotFoundError, "no such file.png"),
        (b"%!PS-Adobe-3.0", ValueError, "none of JPEG"),
        (None, TypeError, "needs an 'image'"),
        (np.zeros((4, 4, 3)), TypeError, "a PIL image"),
        (Image.new("RGB", (0, 5)), ValueError, "no pixels"),
        (Image.new("RGB", (1, 500)), ValueError, "200 times"),
    ],
    ids=range(7),
)
def test_what_is_no_image(llm, image, kind, words):
    with pytest.raises(kind, match=words):
        llm.generate([{"role": "user", "content": [{"type": "image", "image": image}]}])


def test_a_model_with_no_tower_says_so(tiny_model):
    with pytest.raises(ValueError, match="reads only text"):
        foveal.LLM(tiny_model).generate([ask(PICTURE)])


def test_too_many_images_are_refused(llm):
    with pytest.raises(ValueError, match="context holds only"):
        llm.generate([ask(*[PICTURE] * 100)])
    with pytest.raises(ValueError, match="at most 1024 images"):
        llm.generate([ask(*[PICTURE] * 1025)])


def test_typed_placeholders_stay_text(llm):
    typed = "<|vision_start|><|image_pad|> {} \0"
    tokens = llm.tokenize([ask(PICTURE, typed)])
    assert typed in llm.detokenize(tokens)
    assert len(tokens) == len(llm.tokenize([ask(PICTURE, "x")])) + len(typed) - 1


def test_images_of_any_role_and_under_any_template(seeing):
    llm = foveal.LLM(seeing("qwen3_vl").folder)
    small, pad = noise(32, 32), "<|image_pad|>"
    call = {"role": "assistant", "tool_calls": [{"id": "1", "name": "look", "arguments": {}}]}
    chat = [ask(PICTURE) | {"role": "system"}, ask("A", small, "B"), call]
    chat.append(ask(small, small) | {"role": "tool", "tool_call_id": "1"})
    for template in (
        None,
        "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}",
    ):
        if template:
            llm._model.tokenizer.use_template(template)
            del llm._model.dialect
        text = shown(llm, *chat)
        runs = [part.count(pad) for part in text.split("<|vision_start|>")[1:]]
        assert runs == [40, 16, 16, 16]
        assert "'type'" not in text


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        ("gemma-3-4b-it-Q4_K_M", "mmproj-model-f16-4B"),
        ("SmolVLM-256M-Instruct-Q8_0", "mmproj-SmolVLM-256M-Instruct-Q8_0"),
        ("SmolVLM-256M-Instruct-Q4_K_M", "mmproj-SmolVLM-256M-Instruct-f16"),
        ("Other-2B.IQ4_XS", "Other-2B.mmproj-Q8_0"),
        ("Qwen3.5-9B-UD-Q4_K_XL-00001-of-00002", "mmproj-BF16"),
    ],
)
def test_which_mmproj_is_a_models(model, wanted):
    stems = ["mmproj-F32", "mmproj-BF16", "mmproj-model-f16-4B", "Other-2B.mmproj-Q8_0", model]
    stems += [f"mmproj-SmolVLM-256M-Instruct-{kind}" for kind in ("Q8_0", "f16")]
    found = pick_mmproj(Path(f"{model}.gguf"), [Path(f"{stem}.gguf") for stem in stems])
    assert found.stem == wanted


def test_where_an_mmproj_is_looked_for(tmp_path):
    for name in ("mmproj-F16.gguf", "Q8_0/m.gguf", "other/m.gguf", "other/mmproj-n-F16.gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_mmproj(tmp_path / "Q8_0/m.gguf") == tmp_path / "mmproj-F16.gguf"
    assert find_mmproj(tmp_path / "other/m.gguf") is None


def test_whole_numbers_may_have_a_point_in_the_processors_file(llm, tmp_path):
    folder = shutil.copytree(llm._model.path, tmp_path / "model")
    file = folder / "processor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text(), parse_int=float)))
    got, wanted = (each.generate([ask(PICTURE)], **SHORT) for each in (foveal.LLM(folder), llm))
    assert (got.prompt_tokens, got.token_ids) == (wanted.prompt_tokens, wanted.token_ids)


def test_run_and_chat(llm, tmp_path):
    model, flags = llm._model.path, ("-n", 8, "--temp", 0)
    (first := tmp_path / "it's mine.png").write_bytes(file_of(PICTURE))
    (second := tmp_path / "b.png").write_bytes(file_of(noise(40, 40)))
    wanted = llm.generate([ask(first, second, "Why?")], **SHORT).text + "\n"
    assert (
        command("run", model, "--image", first, "--image", second, "Why?", *flags).stdout == wanted
    )
    dropped = os.fspath(first).replace("'", "\\'").replace(" ", "\\ ")
    for name in (first, dropped):
        typed = f"/image {second}\n/clear\n/image {name}\n/image '{second}' \nWhy?\n"
        assert command("chat", model, *flags, stdin=typed.encode()).stdout == wanted
    second.write_bytes(b"text")
    assert_refused(command("run", model, "--image", second), "b.png", "damaged")
    assert_refused(command("run", model, "--image", tmp_path / "c.png"), "c.png")
    assert_refused(command("run", model, "--image", first, "--raw"), "--image")
