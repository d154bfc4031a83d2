"""One native engine, shared by any number of threads and unfinished streams."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._arrays import dtype_name
from foveal._device import checked_device
from foveal._native import Progress
from foveal._scalars import integer, optional_integer

_SHORT_DTYPE_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}

# One lock for all engines, which share the CPU's threads anyway. Holding it over a fork means that
# the child never sees half a step.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class SharedEngine:
    """Whoever needs a token runs a step, and the step serves everyone."""

    def __init__(
        self,
        model: Path,
        options: _native.EngineOptions,
        progress: Callable[[int, int], object] | None,
    ) -> None:
        self._engine = _native.Engine(model, options, progress)  # type: ignore[arg-type]
        self._inboxes: dict[int, list[Progress]] = {}
        self._cancelled: collections.deque[int] = collections.deque()
        self.info = self._engine.info
        self.footprint = self._engine.footprint

    def submit(self, generation: _native.Generation) -> int:
        with _lock:
            ticket = self._engine.submit(generation)
            self._inboxes[ticket] = []
            return ticket

    def receive(self, ticket: int, wait: bool = True) -> list[Progress]:
        """What has happened to an unfinished generation since the last call."""
        inbox = self._inboxes[ticket]
        while wait and not inbox:
            with _lock:
                while self._cancelled:
                    self._engine.cancel(self._cancelled.popleft())
                if not inbox:
                    self._engine.step(self._inboxes)
        received = inbox[:]
        del inbox[: len(received)]
        return received

    def close(self, ticket: int) -> None:
        """Takes effect before the next step, since the garbage collector may call it during one."""
        if self._inboxes.pop(ticket, None) is not None:
            self._cancelled.append(ticket)

    def logits(self, token_ids: list[int]) -> NDArray[np.float32]:
        with _lock:
            return self._engine.logits(token_ids)

    @contextlib.contextmanager
    def tapes(self, count: int = 1) -> Iterator[tuple[_native.Engine, list[int]]]:
        """The engine alone, and sequences in it whose tokens the caller feeds."""
        with _lock:
            tapes = [self._engine.open_tape() for _ in range(count)]
            try:
                yield self._engine, tapes
            finally:
                for tape in tapes:
                    self._engine.close_tape(tape)


def engine_options(
    quantize: str | None,
    kv_dtype: str | None,
    context: int | None,
    cache_bytes: int | None,
    ring: int | None,
    keep: int,
    deterministic: bool,
    lock: bool,
    device: str,
) -> _native.EngineOptions:
    if kv_dtype is not None:
        kv_dtype = _SHORT_DTYPE_NAMES.get(kv_dtype) or dtype_name(kv_dtype)
    return _native.engine_options(
        None if quantize is None else str(quantize).lower(),
        kv_dtype,
        optional_integer("context", context),
        optional_integer("cache_bytes", cache_bytes),
        optional_integer("ring", ring),
        integer("keep", keep),
        bool(deterministic),
        bool(lock),
        checked_device(device),
    )
