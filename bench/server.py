"""Many clients at once: foveal's server, its bare engine, and llama-server.

Each engine has one core. HTTP and the clients share another.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

import foveal
from bench.llama_tools import float_caches
from bench.report import markdown

CLIENTS, PROMPT, REPLY, LONG_PROMPT = 16, 256, 128, 4000
# Greedy replies repeat themselves, and foveal would then draft them.
SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 40, "top_p": 1.0, "min_p": 0.0}
ENGINE_CORE, OTHER_CORE = sorted(os.sched_getaffinity(0))[:2]


def fresh_prompt(length: int) -> list[int]:
    return [random.randrange(100, 30_000) for _ in range(length)]


async def stream(url: str, prompt: int, reply: int, arrivals: list[float], **more: Any) -> None:
    body = (
        SAMPLING | more | {"prompt": fresh_prompt(prompt), "max_tokens": reply, "ignore_eos": True}
    )
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    counted = False
    async with aiohttp.request("POST", f"{url}/v1/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                counted |= f'"completion_tokens":{reply}'.encode() in line
    assert counted, "a reply was cut short"


async def throughput(url: str) -> float:
    start = time.perf_counter()
    await asyncio.gather(*(stream(url, PROMPT, REPLY, []) for _ in range(CLIENTS)))
    return CLIENTS * REPLY / (time.perf_counter() - start)


def silent_tokens(llm: foveal.LLM) -> list[int]:
    """Special tokens and parts of characters, for which a server sends no event."""
    decode = llm._model.require_tokenizer("this benchmark").decode
    texts = (decode([token]) for token in range(llm._model.engine.info.vocabulary))
    return [token for token, text in enumerate(texts) if not text or "\ufffd" in text]


async def longest_wait(url: str, silent: list[int]) -> float:
    """Of the other clients, between two tokens, while a long prompt is read."""
    arrivals: list[list[float]] = [[] for _ in range(CLIENTS - 1)]
    bias = dict.fromkeys(silent, -100)
    others = [
        asyncio.create_task(stream(url, PROMPT, 700, own, logit_bias=bias)) for own in arrivals
    ]
    while not all(len(own) > 2 for own in arrivals):
        await asyncio.sleep(0.05)
    start = time.perf_counter()
    await stream(url, LONG_PROMPT, 1, [])
    await asyncio.sleep(0.5)
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    pairs = (pair for own in arrivals for pair in itertools.pairwise(own))
    return max(later - earlier for earlier, later in pairs if later > start)


def bare_throughput(llm: foveal.LLM) -> float:
    os.sched_setaffinity(0, {ENGINE_CORE})
    prompts = [fresh_prompt(PROMPT) for _ in range(CLIENTS)]
    start = time.perf_counter()
    llm.generate_batch(prompts, max_tokens=REPLY, end_tokens=[], **SAMPLING)
    seconds = time.perf_counter() - start
    os.sched_setaffinity(0, {OTHER_CORE})
    return CLIENTS * REPLY / seconds


def _ticks(pid: int) -> dict[int, int]:
    return {
        int(task.name): int((task / "stat").read_text().rpartition(")")[2].split()[11])
        for task in Path(f"/proc/{pid}/task").iterdir()
    }


@contextlib.contextmanager
def running(command: list[object]) -> Iterator[str]:
    """The thread that works most on a first request is the engine, and moves to its core."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    words = [str(word) for word in (*command, "--port", port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            while server.poll() is None:
                before = _ticks(server.pid)
                with contextlib.suppress(aiohttp.ClientError):
                    asyncio.run(stream(url, PROMPT, REPLY, []))
                    break
                time.sleep(0.2)
            else:
                sys.exit(f"{' '.join(words)} has ended")
            after = _ticks(server.pid)
            os.sched_setaffinity(
                max(after, key=lambda t: after[t] - before.get(t, 0)), {ENGINE_CORE}
            )
            yield url
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--llama", type=Path, help="the folder of llama-server")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    os.sched_setaffinity(0, {OTHER_CORE})
    foveal.set_threads(1)
    llm = foveal.LLM(flags.model)
    commands: dict[str, list[object]] = {
        "foveal serve": [sys.executable, "-m", "foveal", "serve", flags.model, "--threads", 1]
    }
    for cache in float_caches() if flags.llama else []:
        commands[f"llama-server, {cache} cache"] = [
            *(flags.llama / "llama-server", "-m", flags.model, "-t", 1, "-fa", "on"),
            *("-ctk", cache, "-ctv", cache, "-np", CLIENTS, "-c", CLIENTS * 4096, "--cache-ram", 0),
        ]
    with contextlib.ExitStack() as servers:
        urls = {name: servers.enter_context(running(each)) for name, each in commands.items()}
        rates: dict[str, list[float]] = {name: [] for name in ("foveal's bare engine", *urls)}
        for _ in range(flags.rounds):
            rates["foveal's bare engine"].append(bare_throughput(llm))
            for name, url in urls.items():
                rates[name].append(asyncio.run(throughput(url)))
        silent = silent_tokens(llm)
        waits = {
            name: f"{asyncio.run(longest_wait(url, silent)) * 1e3:.0f}"
            for name, url in urls.items()
        }
    lines = [
        [name, f"{statistics.median(own):.0f}", waits.get(name, "")] for name, own in rates.items()
    ]
    print(markdown([["", "Tokens/s", "Longest wait, ms"], *lines]))


if __name__ == "__main__":
    main()
