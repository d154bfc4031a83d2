"""Each check gives a relative error."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import foveal
from foveal._check import reference
from foveal._check.reference import Floats

_PROMPT = 70  # tokens, which fill a page


def checks(device: str, folder: Path) -> Iterator[tuple[str, float, Callable[[], float]]]:
    """Titles, bounds and checks."""
    attention = partial(_attention, device)
    for size in (64, 128, 256):
        yield f"Attention: prefill, heads of {size}", 2e-3, partial(attention, 100, 230, size)
    yield "Attention: prefill in float32", 1e-5, partial(attention, 40, 130, 80, np.float32)
    yield "Attention: decode", 2e-3, partial(attention, 1, 3000, 128)
    yield "Attention: decode, heads of 512", 2e-3, partial(attention, 1, 300, 512)
    yield "Attention: soft cap and mask", 2e-3, partial(attention, 70, 200, 96, softcap=2)
    yield "Gated delta rule", 1e-4, partial(_delta_rule, device)

    model = reference.Llama(256, 2, 500)
    path = model.save(folder / "small")
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=_PROMPT + 1).tolist()

    def logits(peer: bool, **options: Any) -> float:
        llm = foveal.LLM(path, device=device, context=128, **options)
        wanted = foveal.LLM(path, **options).logits(tokens) if peer else model.logits(tokens)
        got = llm.logits(tokens[:1]), llm.logits(tokens[:3]), llm.logits(tokens)
        return max(_error(each, wanted[: len(each)]) for each in got)

    yield "Model: float32", 2e-4, partial(logits, False)
    yield "Model: int8 KV cache", 3e-2, partial(logits, False, kv_dtype="int8")
    yield "Model: q8_0", 5e-2, partial(logits, False, quantize="q8_0")
    if device == "cpu":
        return
    yield "Model: q4_k, beside the CPU's", 5e-2, partial(logits, True, quantize="q4_k")
    yield "Model: a layer on the CPU", 2e-4, partial(logits, False, gpu_layers=1)
    yield "Model: sampled tokens, beside the CPU's", 0, partial(_sampling, device, path, tokens[:9])


def _error(got: Floats, wanted: Floats) -> float:
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def _attention(
    device: str,
    queries: int,
    keys: int,
    size: int,
    dtype: type = np.float16,
    softcap: float | None = None,
) -> float:
    """Causal, with two heads to a KV head. A soft cap comes with a mask."""
    random = np.random.default_rng(0)
    q: Floats = random.standard_normal((4, queries, size)).astype(dtype)
    k, v = random.standard_normal((2, 2, keys, size)).astype(dtype)
    mask = random.random((queries, keys)) < 0.7 if softcap else None
    got = foveal.attention(
        q[None], k[None], v[None], causal=True, mask=mask, softcap=softcap, device=device
    )
    seen = np.tri(queries, keys, keys - queries, dtype=bool) & (True if mask is None else mask)
    return _error(got[0], reference.attention(q, k, v, seen, softcap))


def _delta_rule(device: str) -> float:
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 135, 64), np.float32) / 8
    decay, beta = random.random((2, 135), np.float32)
    given = q, k, v, -decay / 10, beta
    arrays: list[Any] = [each[None, None] for each in (*given, np.zeros((64, 64), np.float32))]
    if device != "cpu":
        arrays = [foveal.DeviceArray(each, device) for each in arrays]
    got = np.asarray(foveal.gated_delta_rule(*arrays, scale=1))
    return _error(got[0, 0], reference.delta_rule(*given))


def _sampling(device: str, path: Path, prompt: list[int]) -> float:
    """The share that differ."""
    own, wanted = (
        foveal.LLM(path, device=each, context=128)
        .generate(prompt, max_tokens=12, temperature=1.5, top_k=100, top_p=0.9, seed=1)
        .token_ids
        for each in (device, "cpu")
    )
    return float(np.not_equal(own, wanted).mean())
