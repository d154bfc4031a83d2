"""Images, through real clients."""

import http.server
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image

import foveal
from serving import serve, until
from vision import ask, data_url, drawing, file_of, in_base64, noise

FIRST, SECOND = noise(60, 40), noise(40, 60, 1)
SHORT = {"model": "", "temperature": 0}


def chat_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def answer(server, *parts, earlier=(), **options):
    parts = [{"type": "text", "text": it} if isinstance(it, str) else it for it in parts]
    messages = [*earlier, {"role": "user", "content": parts}]
    return server.openai.chat.completions.create(
        messages=messages, **SHORT | {"max_tokens": 12} | options
    )


@pytest.fixture(scope="module")
def server(seeing):
    with serve(seeing("gemma3").folder) as running:
        yield running


def test_every_protocol_gives_the_reply_of_llm(server, seeing):
    llm = foveal.LLM(seeing("gemma3").folder)
    wanted = llm.generate([ask(FIRST, SECOND, "Why?")], max_tokens=12, temperature=0)
    images, question = (FIRST, SECOND), {"type": "text", "text": "Why?"}

    reply = answer(server, *(chat_part(data_url(each)) for each in images), question, n=2)
    assert [each.message.content for each in reply.choices] == [wanted.text] * 2
    assert reply.usage.prompt_tokens == wanted.prompt_tokens

    parts = [{"type": "input_image", "image_url": data_url(each)} for each in images]
    message = {"role": "user", "content": [*parts, question | {"type": "input_text"}]}
    response = server.openai.responses.create(input=[message], max_output_tokens=12, **SHORT)
    assert response.output_text == wanted.text
    later = server.openai.responses.create(
        input="More.", previous_response_id=response.id, max_output_tokens=1, **SHORT
    )
    assert later.usage.input_tokens_details.cached_tokens >= 64

    sources = [
        {"type": "base64", "media_type": "image/png", "data": in_base64(it)} for it in images
    ]
    parts = [{"type": "image", "source": source} for source in sources]
    request = {"model": "", "messages": [{"role": "user", "content": [*parts, question]}]}
    reply = server.anthropic.messages.create(max_tokens=12, extra_body=SHORT, **request)
    assert reply.content[0].text == wanted.text
    assert server.anthropic.messages.count_tokens(**request).input_tokens == wanted.prompt_tokens

    files, options = list(map(file_of, images)), {"num_predict": 12, "temperature": 0}
    message = {"role": "user", "content": "Why?", "images": files}
    assert server.ollama.chat("m", [message], options=options).message.content == wanted.text
    assert (
        server.ollama.generate("m", "Why?", images=files, options=options).response == wanted.text
    )
    assert server.metric("foveal_encoded_images") == 2
    assert "vision" in server.ollama.show("m").capabilities
    assert server.json("/props")["modalities"]["vision"]


def test_a_screenshot_in_a_tools_result_is_seen(server):
    def count(*content):
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        turns = [("user", "Look."), ("assistant", [call]), ("user", [result])]
        messages = [{"role": role, "content": content} for role, content in turns]
        return server.anthropic.messages.count_tokens(model="", messages=messages).input_tokens

    text = {"type": "text", "text": "Here."}
    image = {"type": "image", "source": {"type": "base64", "data": in_base64(FIRST)}}
    assert 36 < count(text, image) - count(text) < 50  # its own 36, and some markup


def test_no_url_is_fetched_and_no_path_is_read(server, tmp_path):
    (path := tmp_path / "own.png").write_bytes(file_of(FIRST))
    visits = []

    class Host(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Host) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        for name in (f"http://127.0.0.1:{host.server_port}/a.png", str(path), path.as_uri()):
            parts = [chat_part(name), {"type": "image", "source": {"type": "url", "url": name}}]
            for part in parts + [{"type": "image", key: name} for key in ("image", "path", "url")]:
                with pytest.raises(openai.BadRequestError, match="reads no URL, path"):
                    answer(server, part)
            earlier = [{"role": "user", "content": parts}, {"role": "assistant", "content": "?"}]
            assert answer(server, "Go on.", earlier=earlier).usage.prompt_tokens < 150
            message = {"role": "user", "images": [name]}
            assert server.call("/api/chat", {"messages": [message]}).status == 400
        host.shutdown()
    assert not visits


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (data_url(file_of(FIRST)[:-99]), "damaged"),
        (data_url(b""), "damaged"),
        ("data:image/png;base64,a", "not base64"),
        ("data:image/png;base64,\N{EURO SIGN}", "not base64"),
        (data_url(file_of(Image.new("1", (9000, 9000)))), "at most 80,000,000 pixels"),
    ],
    ids=range(5),
)
def test_a_bad_image_is_a_400(server, url, words):
    with pytest.raises(openai.BadRequestError, match=words):
        answer(server, chat_part(url))


@pytest.fixture(scope="module")
def real(smolvlm):
    with serve(smolvlm, "--threads", 2) as running:
        yield running


@pytest.mark.parametrize(("shape", "colour"), [("circle", "red"), ("triangle", "blue")])
def test_smolvlm_answers_about_drawings(real, shape, colour):
    image = chat_part(data_url(drawing(shape, colour, (800, 200))))
    assert shape in answer(real, image, "What shape is this?").choices[0].message.content.lower()
    tiles = real.metric("foveal_encoded_images")
    second = answer(real, image, "What colour is the shape?")
    assert colour in second.choices[0].message.content.lower()
    assert second.usage.prompt_tokens_details.cached_tokens >= 320
    assert real.metric("foveal_encoded_images") == tiles


def test_others_get_tokens_while_an_image_is_read(real):
    """Counted, not timed: a tile has 25 pieces, and a step may follow any of them."""
    endless = {"stream": True, "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
    tiles = real.metric("foveal_encoded_images")
    with answer(real, "Count.", **endless) as stream, ThreadPoolExecutor() as pool:
        next(stream)
        reading = pool.submit(answer, real, chat_part(data_url(noise(800, 200))), max_tokens=1)
        until(lambda: real.metric("foveal_encoded_images") > tiles)
        counts = set()
        while real.metric("foveal_encoded_images") < tiles + 5:
            counts.add(real.metric("foveal_generated_tokens_total"))
            time.sleep(0.01)
        assert reading.result().choices
    assert len(counts) > 2
