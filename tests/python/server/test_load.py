"""Limits, keys, clients that leave, the log, and stopping."""

import asyncio
import json
import re
import signal
import socket

import openai
import pytest
from starlette.requests import Request

import command
from foveal._server import intake
from foveal._server.errors import Refusal
from serving import serve, until

PATH = "/v1/completions"
ENDLESS = {"prompt": "x", "max_tokens": -1, "ignore_eos": True}


@pytest.fixture(scope="module")
def endless(tiny_model):
    with serve(tiny_model, "--ring", 512, "--max-requests", 3, "--max-body-bytes", 10**7) as server:
        yield server


def wait_until_idle(server):
    until(lambda: server.metric("foveal_sequences") == 0)
    assert server.metric("foveal_pages", state="used") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_refuses_and_clients_that_leave_make_room(endless, stream):
    long = ENDLESS | {"prompt": [1, 2, 3] * 500_000, "stream": stream}
    clients = [endless.send(PATH, body) for body in (ENDLESS | {"stream": stream}, long, long)]
    until(lambda: endless.metric("foveal_sequences") == 3)
    with pytest.raises(openai.RateLimitError):
        endless.openai.completions.create(model="", prompt="x")
    for client in clients:
        client.close()
    wait_until_idle(endless)
    assert endless.call(PATH, {"prompt": "x"}).status == 200


def test_a_long_prefill_is_kept_alive_and_lets_others_decode(endless):
    short = endless.send(PATH, ENDLESS | {"stream": True})
    decoding = short.getresponse()
    long = endless.send(PATH, {"prompt": [1, 2, 3] * 1_000_000, "stream": True})
    assert long.getresponse().readline() == b": keep-alive\n"
    before = endless.metric("foveal_generated_tokens_total")
    until(lambda: endless.metric("foveal_generated_tokens_total") > before + 10)
    assert decoding.readline().startswith(b"data: ")
    short.close(), long.close()
    wait_until_idle(endless)


def test_bodies_that_are_large_or_no_json(endless):
    announced = endless.call(PATH, b"", {"content-length": str(10**7 + 1)})
    assert announced.status == 413
    assert endless.call(PATH, iter([b" " * 10**7, b" "])).status == 413
    for body in (b"", b"[]", b"{", b"[" * 10**5, b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}'):
        response = endless.call(PATH, body)
        assert (response.status, json.loads(response.text)["error"]["code"]) == (400, None)
    assert endless.call(PATH, b'\xef\xbb\xbf{"prompt": "x"}\r\n').status == 200
    assert "/v2/x" in json.loads(endless.call("/v2/x").text)["error"]["message"]


def test_a_body_of_very_many_things_is_refused_before_it_is_parsed(endless):
    for item in ({}, ""):
        response = endless.call(PATH, {"prompt": "x", "user": [item] * intake.MOST_STRUCTURES})
        assert (response.status, "strings, objects and arrays" in response.text) == (413, True)
    assert endless.call(PATH, {"prompt": "x", "user": '{"[\\' * 10**6}).status == 200
    assert "prompt.0.0" in endless.call(PATH, {"prompt": [-1] * 10**6}).text


def test_uploads_that_stall_take_no_place(endless):
    head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{"
    stalled = [socket.create_connection(("127.0.0.1", endless.port)) for _ in range(4)]
    for each in stalled:
        each.sendall(head.encode())
    assert endless.call(PATH, {"prompt": "x"}).status == 200
    for each in stalled:
        each.close()


def test_an_upload_that_stalls_is_timed_out(monkeypatch):
    async def upload():
        request = Request({"type": "http", "headers": []}, asyncio.Event().wait)
        async with intake.Intake(100).upload(request):
            pass

    monkeypatch.setattr(intake, "UPLOAD_SECONDS", 0)
    with pytest.raises(Refusal) as caught:
        asyncio.run(upload())
    assert caught.value.status == 408


def test_a_stream_that_nobody_reads_is_held_back_and_then_goes_on_unchanged(endless):
    sampling = {"seed": 1, "temperature": 1, "frequency_penalty": 0.01, "max_tokens": 20_000}
    body = ENDLESS | sampling
    before = endless.metric("foveal_generated_tokens_total")
    client = endless.send(PATH, body | {"stream": True, "logprobs": 20})
    until(lambda: endless.metric("foveal_generated_tokens_total") > before)
    until(lambda: endless.metric("foveal_sequences", state="running") == 0)
    assert endless.metric("foveal_generated_tokens_total") - before < 20_000
    events = [json.loads(line[6:]) for line in client.getresponse() if line.startswith(b"data: {")]
    text = "".join(event["choices"][0]["text"] for event in events)
    assert text == json.loads(endless.call(PATH, body).text)["choices"][0]["text"]


def test_a_request_of_many_choices_leaves_room_for_others(tiny_model):
    with serve(tiny_model, "--ring", 64) as server:
        greedy = server.send(PATH, ENDLESS | {"n": 200})
        until(lambda: server.metric("foveal_generated_tokens_total"))
        reply = json.loads(server.call(PATH, {"prompt": "x", "n": 3}).text)
        assert [choice["finish_reason"] for choice in reply["choices"]] == ["length"] * 3
        greedy.close()
        wait_until_idle(server)
        assert len(json.loads(server.call(PATH, {"prompt": "x", "n": 200}).text)["choices"]) == 200


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("http://localhost:3000", 200),
        ("http://127.0.0.1", 200),
        ("http://[::1]:80", 200),
        ("null", 403),
        ("http://[", 403),
        ("http://localhost.page.test", 403),
        ("http://127.0.0.1.page.test", 403),
    ],
)
def test_only_pages_of_this_machine_are_served(server, origin, status):
    assert server.call(PATH, {"prompt": "x"}, {"origin": origin}).status == status


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(server):
    server.call("/health")  # by its answer, the lines of earlier requests are written
    before = len(server.log.read_text())
    for _ in range(2):
        server.call(PATH, {"prompt": "walrus " * 20, "max_tokens": 5, "odd\nfield": 1})
    server.call("/health")
    server.call(PATH, {"prompt": "walrus", "json_schema": {"type": "walrus"}})
    until(lambda: " 400 " in server.log.read_text()[before:])
    remark, _, cached, refused = server.log.read_text()[before:].splitlines()
    assert r"'odd\nfield' is not known" in remark
    assert re.search(r"200 in .* 141 prompt tokens \(128 cached\), 5 generated.*tokens/s", cached)
    assert refused.endswith("the schema or grammar cannot be followed")
    assert "walrus" not in server.log.read_text()


def test_keys_and_origins_are_only_as_asked(server, tiny_model):
    origin = {"origin": "http://page.test", "access-control-request-method": "POST"}
    assert not server.call("/v1/models", headers=origin).getheader("access-control-allow-origin")
    with serve(tiny_model, "--api-key", "secret", "--cors-origin", "http://page.test") as guarded:
        preflight = guarded.call(PATH, headers=origin, method="OPTIONS")
        assert preflight.getheader("access-control-allow-origin") == "http://page.test"
        assert guarded.call("/health", headers=origin).status == 200
        assert guarded.call("/health").status == 200
        assert guarded.call("/metrics").status == guarded.call(PATH, ENDLESS).status == 401
        with pytest.raises(openai.AuthenticationError):
            guarded.openai.with_options(api_key="guess").models.list()
        assert guarded.openai.models.list().data
        asked = {"model": "", "messages": [{"role": "user", "content": "x"}]}
        assert guarded.anthropic.messages.count_tokens(**asked).input_tokens
        result = command.foveal("serve", tiny_model, "--port", guarded.port)
        command.assert_refused(result, "cannot listen", "in use")


def test_sigterm_lets_running_replies_finish(tiny_model):
    with serve(tiny_model, "--ring", 512) as server:
        client = server.send(PATH, ENDLESS | {"max_tokens": 5000})
        until(lambda: server.metric("foveal_generated_tokens_total"))
        server.process.send_signal(signal.SIGTERM)
        assert json.load(client.getresponse())["usage"]["completion_tokens"] == 5000
        assert server.process.wait(60) == 0


def test_ctrl_c_drains_and_a_second_one_exits_quietly(tiny_model):
    with serve(tiny_model, "--ring", 512) as server:
        client = server.send(PATH, ENDLESS)
        until(lambda: server.metric("foveal_generated_tokens_total"))
        server.process.send_signal(signal.SIGINT)
        until(lambda: "draining" in server.log.read_text())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130
        client.close()
