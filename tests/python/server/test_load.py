"""Limits, keys, clients that leave, stopping, and a soak."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import command
from checkpoints import random_tokens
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
    until(lambda: endless.metric("foveal_sequences", state="running") >= 2)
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


def test_keys_and_origins_are_only_as_asked(server, tiny_model):
    origin = {"origin": "http://page.test", "access-control-request-method": "POST"}
    assert not server.call("/v1/models", headers=origin).getheader("access-control-allow-origin")
    with serve(tiny_model, "--api-key", "secret", "--cors-origin", "http://page.test") as guarded:
        preflight = guarded.call(PATH, headers=origin, method="OPTIONS")
        assert preflight.getheader("access-control-allow-origin") == "http://page.test"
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


def test_soak_through_a_cache_that_is_too_small(tiny_model, llm, record_property):
    stems = [random_tokens(150, seed) for seed in range(6)]
    cases = []
    for number in range(100):
        prompt = stems[number % 6][: 40 + number] + random_tokens(number + 1, number)
        chat = [{"role": "user", "content": str(prompt[:50])}]
        options = {"max_tokens": 4 + number % 20, "seed": number, "temperature": number % 2}
        given = {"messages": chat} if number % 3 == 0 else {"prompt": prompt}
        cases.append((given | options, llm.generate(*given.values(), **options).text))

    def request(number):
        choose = random.Random(number).choice
        body, wanted = choose(cases)
        path = PATH if "prompt" in body else "/v1/chat/completions"
        body = body | {"stream": choose([False, True])}
        if number % 10 == 0:
            client = server.send(path, body | {"max_tokens": 500, "ignore_eos": True})
            if body["stream"] and choose([False, True]):
                client.getresponse().readline()
            return client.close()
        if number % 10 == 1:
            wrong = choose(
                [{"n": -1}, {"stop": 5}, {"top_p": 7}, {"messages": [{}], "prompt": [999]}]
            )
            return same(server.call(path, choose([body | wrong, b"{" * 9])).status, 400)
        response = server.call(path, body)
        lines = response.text.split("\n") if body["stream"] else ["data: " + response.text]
        choices = [
            json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")
        ]
        fields = [each.get("delta", each.get("message", each)) for each in choices]
        return same("".join(each.get("content", each.get("text", "")) for each in fields), wanted)

    def same(got, wanted):
        assert got == wanted

    with serve(tiny_model, "--cache-bytes", 300_000) as server, ThreadPoolExecutor(16) as pool:
        memory = []
        for first in range(0, 2000, 500):
            list(pool.map(request, range(first, first + 500)))
            memory.append(server.metric("process_resident_memory_bytes"))
        wait_until_idle(server)
        assert server.metric("foveal_pages") < 16
        assert server.metric("foveal_refusals_total") == 200
    record_property("resident_bytes", memory)
    assert memory[-1] < memory[0] + 4e6
