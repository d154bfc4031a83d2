"""A model's speed on fresh random token ids, with no guessing and no reuse, against its limit."""

import functools
import random
import statistics
import time
from dataclasses import dataclass

import foveal
from foveal import _ceilings, _native

_PLAIN = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class OpTime:
    name: str
    seconds: float
    share_of_limit: float | None
    """None for an op too small to have a limit worth stating."""


@dataclass(frozen=True)
class Speed:
    test: str
    tokens: int
    depth: int
    batch: int
    tokens_per_second: float
    gigabytes_per_second: float
    share_of_limit: float
    profile: list[OpTime]


class SpeedTest:
    def __init__(self, llm: foveal.LLM, repeat: int = 1, profiled: bool = False) -> None:
        self._engine = llm._engine
        self._repeat = repeat
        self._profiled = profiled
        self._random = random.Random(0)
        self._run([min(llm.context, 64)], 0, 1)  # commits memory, and starts the threads
        self._measure_ceilings()

    def _measure_ceilings(self) -> None:
        """Before each test, since a shared machine drifts."""
        self._peak = functools.cache(_ceilings.peak)
        weights = self._engine.info.weight_format
        self.peak = self._peak(weights if weights in _PLAIN else "int8")
        self.bandwidth = _ceilings.bandwidth()

    def prefill(self, tokens: int, batch: int = 1) -> Speed:
        footprint = self._engine.footprint
        read = footprint.weight_bytes_read(batch * tokens) + batch * footprint.cache_bytes_read(
            tokens
        )
        return self._measure("prefill", [tokens], 0, batch, read)

    def decode(self, tokens: int, depth: int, batch: int = 1) -> Speed:
        if depth + tokens > self._engine.info.context:
            raise ValueError(f"depth {depth} and {tokens} more tokens do not fit the context")
        lengths = range(depth + 1, depth + tokens + 1)
        read = sum(step_bytes(self._engine.footprint, length, batch) for length in lengths)
        return self._measure("decode", [1] * tokens, depth, batch, read)

    def _measure(self, test: str, steps: list[int], depth: int, batch: int, read: float) -> Speed:
        self._measure_ceilings()
        footprint, tokens = self._engine.footprint, sum(steps)
        lengths = range(depth + 1, depth + tokens + 1)
        attention = sum(footprint.attention_operations(each, test == "prefill") for each in lengths)
        arithmetic = tokens * footprint.layer_operations / self.peak
        arithmetic += attention / self._peak(self._engine.info.kv_dtype)
        limit = max(batch * arithmetic, read / self.bandwidth)

        runs = [self._run(steps, depth, batch) for _ in range(self._repeat)]
        seconds = statistics.median(taken for taken, _ in runs)
        rates = (batch * tokens / seconds, read / seconds / 1e9, limit / seconds)
        return Speed(test, tokens, depth, batch, *rates, self._by_op(runs[-1][1]))

    def _run(
        self, steps: list[int], depth: int, batch: int
    ) -> tuple[float, list[_native.OpRecord]]:
        vocabulary = range(self._engine.info.vocabulary)
        earlier, *feeds = (self._random.choices(vocabulary, k=batch * n) for n in (depth, *steps))
        with self._engine.tapes(batch) as (engine, tapes):
            if earlier:
                engine.time_feed(tapes, earlier, False)
            start = time.perf_counter()
            records = [op for feed in feeds for op in engine.time_feed(tapes, feed, self._profiled)]
            return time.perf_counter() - start, records

    def _by_op(self, records: list[_native.OpRecord]) -> list[OpTime]:
        times = []
        for name in dict.fromkeys(record.name for record in records):
            own = [record for record in records if record.name == name]
            seconds = sum(record.seconds for record in own)
            arithmetic = sum(record.operations for record in own) / self._peak(own[0].dtype)
            limit = max(arithmetic, sum(record.bytes for record in own) / self.bandwidth)
            times.append(OpTime(name, seconds, limit / seconds if limit else None))
        return sorted(times, key=lambda op: -op.seconds)


def step_bytes(footprint: _native.Footprint, length: int, batch: int = 1) -> float:
    """What a step of decoding reads: of the experts, only those that it routes to."""
    return footprint.weight_bytes_read(batch) + batch * footprint.cache_bytes_read(length)
