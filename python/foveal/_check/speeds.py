"""Times a device of any speed within a given time, by trying ever larger sizes."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import foveal
from foveal._check.reference import Llama
from foveal._engine import engine_options
from foveal._model import Model
from foveal._speed import SpeedTest

Rates = list[tuple[str, str]]


def measure(device: str, folder: Path, deadline: float) -> Iterator[tuple[str, str]]:
    """Titles and rates. Each size is about eight times the work of the one before."""
    tests: list[tuple[Callable[[int], Rates], list[int]]] = [
        (lambda tokens: _attention(device, tokens, tokens), [64, 192, 512, 1536, 4096]),
        (lambda keys: _attention(device, 1, keys), [256, 2048, 16384, 131072]),
        (lambda width: _model(device, folder, width), [256, 768, 2048]),
    ]
    for index, (test, sizes) in enumerate(tests):
        now = time.monotonic()
        end = now + (deadline - now) / (len(tests) - index)
        for size in sizes:
            rates = test(size)
            start, now = now, time.monotonic()
            if now + 8 * (now - start) > end:
                break
        yield from rates


def _attention(device: str, queries: int, keys: int) -> Rates:
    """As in Llama 3 8B: 32 heads of 128, and 8 KV heads."""
    some = np.random.default_rng(0).standard_normal(200_003).astype(np.float16)
    arrays: list[Any] = [
        np.resize(some, (1, heads, tokens, 128))
        for heads, tokens in ((32, queries), (8, keys), (8, keys), (32, queries))
    ]
    if device != "cpu":
        arrays = [foveal.DeviceArray(each, device) for each in arrays]
    q, k, v, out = arrays

    def run(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            foveal.attention(q, k, v, causal=True, out=out)
        foveal.synchronize(device)
        return (time.perf_counter() - start) / count

    run(1)  # which compiles shaders
    seconds = run(1)
    if seconds < 0.1:
        seconds = run(round(0.2 / seconds))
    if queries == 1:
        rate = 2 * 8 * keys * 128 * 2 / seconds / 1e9
        return [(f"Attention: decode over {keys} keys", f"{rate:9.1f} GB/s")]
    rate = 32 * queries * (queries + 1) * 2 * 128 / seconds / 1e9
    return [(f"Attention: prefill of {queries} tokens", f"{rate:9.1f} GFLOP/s")]


def _model(device: str, folder: Path, width: int) -> Rates:
    path = Llama(width, max(width // 256, 1), 2048, np.float16).save(folder / f"wide{width}")
    options = {"device": device, "quantize": "q4_k", "context": 1024, "draft": None}
    model = Model(path, engine_options(options), None)
    test, tokens = SpeedTest(model, repeat=3), width // 4
    name = f"Model of {model.info.parameters / 1e6:.0f}M in q4_k"
    return [
        (f"{name}: prefill of {tokens}", f"{test.prefill(tokens).tokens_per_second:9.1f} tokens/s"),
        (f"{name}: decode", f"{test.decode(width // 32, 0).tokens_per_second:9.1f} tokens/s"),
    ]
