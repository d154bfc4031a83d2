"""A model's speed on fresh random token ids, with no speculation, beside its limit."""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from foveal import _ceilings, _native
from foveal._engine import checked
from foveal._model import Model

_PLAIN = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")

_PROJECTED_CORES = (16, 64)

_Run = tuple[float, list[_native.OpRecord]]  # seconds, and any profile


@dataclass(frozen=True)
class OpTime:
    name: str
    seconds: float
    share_of_limit: float | None
    """None for an op too small to have a limit worth stating."""
    serial_seconds: float
    largest_item_seconds: float
    """Both with the work divided for the most cores that are projected."""


@dataclass(frozen=True)
class Projection:
    """From the time of each work item on one core, as if memory kept up with any number."""

    cores: int
    efficiency: float


@dataclass(frozen=True)
class Speed:
    test: str
    tokens: int
    depth: int
    batch: int
    tokens_per_second: float
    gigabytes_per_second: float
    share_of_limit: float | None
    """None on a GPU, whose ceilings are not measured."""
    profile: list[OpTime]
    projections: list[Projection]


class _Ceilings:
    """Measured anew for each test, since a shared machine drifts."""

    def __init__(self) -> None:
        self._peak = functools.cache(_ceilings.peak)
        self._bandwidth = _ceilings.bandwidth()

    def limit(self, operations: list[tuple[str, float]], read: float) -> float:
        arithmetic = sum(count / self._peak(dtype) for dtype, count in operations)
        return max(arithmetic, read / self._bandwidth)


class SpeedTest:
    def __init__(self, llm: Model, repeat: int = 1, profiled: bool = False) -> None:
        self._engine = llm.engine
        self._repeat = repeat
        self._profiled = profiled
        self._times_tasks = False
        self._random = random.Random(0)
        if profiled and self._engine.info.device != "cpu":
            raise ValueError("a GPU runs a step as a whole, so only the CPU has a profile")
        self._prefill(min(llm.context, 64), 1)  # commits memory, and starts the threads

    def prefill(self, tokens: int, batch: int = 1) -> Speed:
        footprint = self._engine.footprint
        cache = batch * footprint.cache_bytes_read(tokens)
        read = footprint.weight_bytes_read(batch * tokens) + cache
        run = functools.partial(self._prefill, tokens, batch)
        return self._measure("prefill", tokens, 0, batch, read, run)

    def decode(self, tokens: int, depth: int, batch: int = 1) -> Speed:
        room = self._engine.info.context - depth - 1  # the last step's token needs a place too
        if tokens > room + 1 or room < 1:
            raise ValueError(f"depth {depth} and {tokens} more tokens do not fit the context")
        tokens = min(tokens, room)
        lengths = range(depth + 1, depth + tokens + 1)
        read = sum(step_bytes(self._engine.footprint, length, batch) for length in lengths)
        run = self._decoder(tokens, depth, batch)
        return self._measure("decode", tokens, depth, batch, read, run)

    def _measure(
        self, test: str, tokens: int, depth: int, batch: int, read: float, run: Callable[[], _Run]
    ) -> Speed:
        ceilings = _Ceilings() if self._engine.info.device == "cpu" else None
        operations = self._operations(tokens, depth, batch, test == "prefill")
        limit = ceilings.limit(operations, read) if ceilings else None

        runs = [run() for _ in range(self._repeat)]
        seconds = statistics.median(taken for taken, _ in runs)
        rates = (batch * tokens / seconds, read / seconds / 1e9, limit and limit / seconds)
        if not (self._profiled and ceilings):
            return Speed(test, tokens, depth, batch, *rates, [], [])
        divided = {cores: self._as_if_on(cores, run) for cores in _PROJECTED_CORES}
        profile = _by_op(runs[-1][1], divided[max(divided)][1], ceilings)
        projections = [_project(cores, *each) for cores, each in divided.items()]
        return Speed(test, tokens, depth, batch, *rates, profile, projections)

    def _as_if_on(self, cores: int, run: Callable[[], _Run]) -> _Run:
        """Divides the work for so many threads, and runs its items one by one."""
        threads = _native.threads()
        _native.set_threads(cores)
        self._times_tasks = True
        try:
            self._engine.profile(True, True)
            return run()
        finally:
            self._times_tasks = False
            _native.set_threads(threads)

    def _operations(
        self, tokens: int, depth: int, batch: int, prompt: bool
    ) -> list[tuple[str, float]]:
        """By the type that is multiplied."""
        info, footprint = self._engine.info, self._engine.footprint
        lengths = range(depth + 1, depth + tokens + 1)
        weights = info.weight_format if info.weight_format in _PLAIN else "int8"
        attention = sum(footprint.attention_operations(each, prompt) for each in lengths)
        skipped = (tokens - 1) * footprint.tail_operations if prompt else 0
        return [
            (weights, batch * (tokens * footprint.layer_operations - skipped)),
            (info.kv_dtype.replace("int4", "int8"), batch * attention),
        ]

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._engine.info.vocabulary), k=count)

    def _generation(self, prompt: list[int], forced: int) -> _native.Generation:
        generation = _native.Generation(prompt, self._engine.info.sampling, forced, [])
        generation.forced_tokens = self._tokens(forced)
        return generation

    def _time(
        self, generations: list[_native.Generation], untimed: int = 0, lockstep: bool = False
    ) -> _Run:
        """Runs them together, to their ends."""
        with contextlib.ExitStack() as cleanup:
            tickets = [self._engine.submit(generation) for generation in generations]
            for ticket in tickets:
                cleanup.callback(self._engine.close, ticket)
            steps = 0
            while tickets:
                if steps == untimed:
                    self._engine.profile(self._profiled, self._times_tasks)
                    start = time.perf_counter()
                self._engine.step()
                steps += 1
                for ticket in tickets[:]:
                    news = [checked(each) for each in self._engine.receive(ticket, wait=False)]
                    if lockstep and not (news and news[0].token is not None):
                        raise MemoryError("the cache is too small for these sequences")
                    if news and news[-1].finish != _native.Finish.NONE:
                        tickets.remove(ticket)
            return time.perf_counter() - start, self._engine.profile(False)

    def _prefill(self, tokens: int, batch: int) -> _Run:
        """With no reply, a prompt stays out of the prefix cache, and its pages are used again."""
        generations = [self._generation(self._tokens(tokens), 0) for _ in range(batch)]
        for generation in generations:
            generation.logits_from = tokens - 1
        return self._time(generations)

    def _decoder(self, tokens: int, depth: int, batch: int) -> Callable[[], _Run]:
        """Each run resumes from whole pages in the prefix cache, so all start in the same step."""
        untimed = depth % _native.PAGE_SIZE
        prompts = [self._tokens(depth - untimed + 1) for _ in range(batch)]
        self._time([self._generation(prompt, 1) for prompt in prompts])
        return lambda: self._time(
            [self._generation(prompt, untimed + tokens) for prompt in prompts], untimed, True
        )


def _project(cores: int, seconds: float, records: list[_native.OpRecord]) -> Projection:
    serial = seconds - sum(record.tasks.elapsed for record in records)
    on_one = serial + sum(record.tasks.work for record in records)
    on_all = serial + sum(record.tasks.projected for record in records)
    return Projection(cores, on_one / (cores * on_all))


def _by_op(
    records: list[_native.OpRecord], divided: list[_native.OpRecord], ceilings: _Ceilings
) -> list[OpTime]:
    times = []
    for name in dict.fromkeys(record.name for record in records):
        own = [record for record in records if record.name == name]
        seconds = sum(record.seconds for record in own)
        operations = [(record.dtype, record.operations) for record in own]
        limit = ceilings.limit(operations, sum(record.bytes for record in own))
        own = [record for record in divided if record.name == name]
        serial = sum(record.seconds - record.tasks.elapsed for record in own)
        largest = max((record.tasks.largest for record in own), default=0.0)
        times.append(OpTime(name, seconds, limit / seconds if limit else None, serial, largest))
    return sorted(times, key=lambda op: -op.seconds)


def step_bytes(footprint: _native.Footprint, length: int, batch: int = 1) -> float:
    """What a step of decoding reads: of the experts, only those that it routes to."""
    return footprint.weight_bytes_read(batch) + batch * footprint.cache_bytes_read(length)
