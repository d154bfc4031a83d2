"""`foveal bench`: a model's speed on random token ids, against this machine's limit."""

import json
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated

from typer import Option

import foveal
from foveal import _ceilings, _native
from foveal._cli import options
from foveal._cli.display import describe, note
from foveal._reply import Reply
from foveal._scalars import integer


@dataclass(frozen=True)
class Result:
    test: str
    tokens: int
    depth: int
    batch: int
    tokens_per_second: float
    share_of_limit: float


class Bench:
    def __init__(self, llm: foveal.LLM, repeat: int) -> None:
        self._llm = llm
        self._info = llm._engine.info
        self._repeat = repeat
        self._random = random.Random(0)
        self.peak = _ceilings.peak(self._info.weight_dtype)
        self.attention_peak = _ceilings.peak(self._info.kv_dtype)
        self.bandwidth = _ceilings.bandwidth()
        self._start(1, 1, 1)[0].advance()

    def prefill(self, tokens: int, batch: int) -> Result:
        def measure() -> float:
            replies = self._start(tokens, 1, batch)
            start = time.perf_counter()
            _advance(replies, 1)
            return time.perf_counter() - start

        limit = self._limit(batch * tokens, keys=(tokens + 1) / 2, cached=batch * tokens)
        return self._result("prefill", tokens, 0, batch, measure, limit)

    def decode(self, tokens: int, depth: int, batch: int) -> Result:
        prompt = max(depth, 1)
        if batch * (prompt + tokens + 1) > self._info.cache_tokens:
            raise ValueError(
                f"{batch} sequences of {prompt + tokens + 1} tokens do not fit the cache, which"
                f" holds {self._info.cache_tokens}"
            )

        def measure() -> float:
            replies = self._start(prompt, None, batch)
            _advance(replies, 1)
            start = time.perf_counter()
            _advance(replies, 1 + tokens)
            seconds = time.perf_counter() - start
            if len(replies[0].token_ids) < 1 + tokens or replies[0].finish_reason:
                raise ValueError(f"depth {depth} and {tokens} more tokens do not fit the context")
            return seconds

        keys = prompt + tokens / 2
        limit = tokens * self._limit(batch, keys, cached=batch * keys)
        return self._result("decode", tokens, depth, batch, measure, limit)

    def _start(self, length: int, max_tokens: int | None, batch: int) -> list[Reply]:
        prompts = (
            self._random.choices(range(self._info.vocabulary), k=length) for _ in range(batch)
        )
        return [
            self._llm._start(prompt, {"max_tokens": max_tokens, "temperature": 0, "end_tokens": []})
            for prompt in prompts
        ]

    def _limit(self, tokens: int, keys: float, cached: float) -> float:
        """The least seconds for `tokens` that each see `keys`, reading `cached` tokens once."""
        info = self._info
        arithmetic = info.layer_operations / self.peak
        arithmetic += keys * info.attention_operations / self.attention_peak
        return max(
            tokens * arithmetic, (info.weight_bytes + cached * info.kv_bytes) / self.bandwidth
        )

    def _result(
        self,
        test: str,
        tokens: int,
        depth: int,
        batch: int,
        measure: Callable[[], float],
        limit: float,
    ) -> Result:
        seconds = statistics.median(measure() for _ in range(self._repeat))
        return Result(test, tokens, depth, batch, batch * tokens / seconds, limit / seconds)


def _advance(replies: list[Reply], tokens: int) -> None:
    """Until the youngest reply, and so every one, has this many tokens."""
    youngest = replies[-1]
    while len(youngest.token_ids) < tokens and not youngest.finish_reason:
        youngest.advance()
    if len(youngest.token_ids) < tokens:
        raise ValueError("this test does not fit the model's context")
    for reply in replies:
        if not reply.finish_reason:
            reply.advance(wait=False)


def _numbers(flag: str, text: str, least: int, most: int) -> list[int]:
    try:
        values = [int(part) for part in text.split(",") if part.strip()]
    except ValueError:
        raise ValueError(f"{flag} is {text!r}, but must be integers between commas") from None
    return [integer(flag, value, least, most) for value in values]


def bench(
    model: options.Model = options.DEFAULT_MODEL,
    prompt: Annotated[str, Option(help="Prompt lengths to prefill; 0 for none.")] = "512",
    generate: Annotated[str, Option(help="Numbers of tokens to decode; 0 for none.")] = "32",
    depth: Annotated[str, Option(help="Tokens in the cache before decoding.")] = "0",
    batch: Annotated[str, Option(help="Numbers of sequences at once.")] = "1",
    repeat: Annotated[int, Option(min=1, help="Runs of each test; the median counts.")] = 3,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    kv_dtype: options.KvDtype = None,
    context: options.Context = None,
    cache_bytes: options.CacheBytes = None,
    threads: options.Threads = None,
) -> None:
    """Measure prefill and decode. Lists take commas: --prompt 512,4096."""
    batches = _numbers("--batch", batch, 1, _native.MAX_STEP_SEQUENCES)
    llm = options.load(model, device, kv_dtype, context, cache_bytes, threads)
    prompts = _numbers("--prompt", prompt, 0, llm.context - 1)
    lengths = _numbers("--generate", generate, 0, llm.context - 1)
    depths = _numbers("--depth", depth, 0, llm.context - 1)
    describe(model, llm._engine.info)
    runner = Bench(llm, repeat)
    note(f"ceilings: {runner.peak / 1e9:.0f} GFLOP/s, {runner.bandwidth / 1e9:.1f} GB/s")

    results = [runner.prefill(tokens, size) for tokens in prompts if tokens for size in batches]
    results += [
        runner.decode(tokens, start, size)
        for tokens in lengths
        if tokens
        for start in depths
        for size in batches
    ]
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2))
        return
    print(f"{'test':8}{'tokens':>8}{'depth':>8}{'batch':>8}{'tokens/s':>11}{'of limit':>10}")
    for row in results:
        print(
            f"{row.test:8}{row.tokens:8}{row.depth:8}{row.batch:8}"
            f"{row.tokens_per_second:11.1f}{row.share_of_limit:10.0%}"
        )
