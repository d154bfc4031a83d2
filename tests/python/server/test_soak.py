"""Ordinary, abandoned, malformed and oversized requests at once, through too small a cache."""

import collections
import contextlib
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpoints import random_tokens
from serving import serve, until

FULL_SIZE = "FOVEAL_SOAK_REQUESTS" in os.environ
REQUESTS = int(os.environ.get("FOVEAL_SOAK_REQUESTS", 2000))
ROUNDS = 10
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
SCHEMA = {"properties": {"a": {"enum": ["x", "é"]}}, "required": ["a"], "type": "object"}
MALFORMED = [
    b"{" * 9,
    b"\xff",
    HI | {"n": -1},
    HI | {"stop": 5},
    HI | {"top_p": 7},
    HI | {"mirostat": 2},
    HI | {"json_schema": {"type": "pear"}},
    HI | {"tools": [{"function": {"name": " "}}]},
    {"messages": [{}]},
]


def oversized():
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(2000)}
    bodies = [
        {"messages": [{"role": "user", "content": "word " * 600_000}]},
        {"messages": [{}] * 500_000},
        HI | {"json_schema": {"$ref": "#/$defs/d0", "$defs": links}},
        HI | {"json_schema": {"properties": {f"p{i}": {} for i in range(10_000)}}},
        HI | {"stop_token_ids": [-1] * 500_000},
        HI | {"user": "x" * 2**24},
    ]
    return [json.dumps(body).encode() for body in bodies]


def ordinary(llm):
    """Each with the text that it gets alone, from the library."""
    stems = [random_tokens(150, seed) for seed in range(6)]
    for number in range(100):
        prompt = stems[number % 6][: 40 + number] + random_tokens(number + 1, number)
        chat = [{"role": "user", "content": str(prompt[:50])}]
        most = 4 + number % 20
        options = {"max_tokens": most, "seed": number, "temperature": number % 2}
        path, body = [
            (TEXT, {"prompt": prompt} | options),
            (CHAT, {"messages": chat} | options),
            (CHAT, {"messages": chat, "json_schema": SCHEMA} | options),
            ("/v1/messages", {"messages": chat, "max_tokens": most}),
            ("/v1/responses", {"input": chat, "max_output_tokens": most}),
        ][number % 5]
        own = {key: body[key] for key in body.keys() & {"seed", "temperature", "json_schema"}}
        if path == "/v1/messages":
            own["template_arguments"] = {"enable_thinking": False}
        yield path, body, llm.generate(body.get("prompt", chat), max_tokens=most, **own).text


def text_in(value):
    """Of a result or an event, in any protocol."""
    if isinstance(value, list):
        return "".join(map(text_in, value))
    if not isinstance(value, dict):
        return value or ""
    keys = "choices", "output", "message", "delta", "content", "text"
    is_summary = value.get("type", "").endswith(".done")
    return "" if is_summary else "".join(text_in(value.get(key)) for key in keys)


POLL = """
import http.client, select, sys, time
while not select.select([sys.stdin], [], [], 0.02)[0]:
    start, connection = time.perf_counter(), http.client.HTTPConnection("127.0.0.1", sys.argv[1])
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200
    print(time.perf_counter() - start)
    connection.close()
"""


@contextlib.contextmanager
def polling_health(server):
    """From a process of its own, so that the pauses of this one do not count as the server's."""
    waits, command = [], [sys.executable, "-c", POLL, str(server.port)]
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output) as poller:
            yield waits
        assert poller.returncode == 0
        output.seek(0)
        waits += map(float, output)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_soak(tiny_model, llm):
    cases, too_large = list(ordinary(llm)), oversized()

    def request(number):
        choose = random.Random(number).choice
        path, body, wanted = choose(cases)
        body = body | {"stream": choose([False, True])}
        if number % 10 == 0:
            endless = {key: 500 for key in body if key.startswith("max_")} | {"ignore_eos": True}
            with contextlib.closing(server.send(path, body | endless)) as client:
                if body["stream"] and choose([False, True]):
                    client.getresponse().readline()
            return "abandoned"
        if number % 10 == 1:
            assert server.call(CHAT, choose(MALFORMED)).status == 400
            return "malformed"
        # The allocator takes thousands of requests to settle after these, so a short run has
        # them only in the rounds that set its level of memory.
        if number % 50 == 2 and (FULL_SIZE or number < 3 * REQUESTS // ROUNDS):
            assert server.call(CHAT, too_large[number // 50 % len(too_large)]).status in (400, 413)
            return "oversized"
        response = server.call(path, body)
        lines = response.text.split("\n") if body["stream"] else ["data: " + response.text]
        assert text_in([json.loads(x[6:]) for x in lines if x.startswith("data: {")]) == wanted
        return "ordinary"

    kinds, megabytes = collections.Counter(), []
    with serve(tiny_model, "--cache-bytes", 300_000) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (4 * 10**9,) * 2)
        with polling_health(server) as waits, ThreadPoolExecutor(16) as pool:
            for first in range(0, REQUESTS, REQUESTS // ROUNDS):
                kinds.update(pool.map(request, range(first, first + REQUESTS // ROUNDS)))
                megabytes.append(round(server.metric("process_resident_memory_bytes") / 1e6))
        until(lambda: server.metric("foveal_sequences") == 0)
        assert server.metric("foveal_pages", state="used") == 0
        assert server.metric("foveal_pages") < 16
        assert server.metric("foveal_refusals_total") == kinds["malformed"] + kinds["oversized"]
    print(f"{dict(kinds)}; MB {megabytes}; slowest of {len(waits)} /health {max(waits):.3f} s")
    assert min(megabytes[-3:]) < max(megabytes[:3]) + 4
    assert not FULL_SIZE or max(waits) < 0.5  # a time is judged only outside CI
