"""One native engine, shared by any number of threads and unfinished streams."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._arrays import dtype_name
from foveal._device import checked_device
from foveal._scalars import integer, optional_integer

OnProgress: TypeAlias = Callable[[int, int], object]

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
        self, model: Path, options: _native.EngineOptions, progress: OnProgress | None
    ) -> None:
        self._engine = _native.Engine(model, options, progress)  # type: ignore[arg-type]
        self._inboxes: dict[int, list[_native.Progress]] = {}
        self._cancelled: collections.deque[int] = collections.deque()
        self.info = self._engine.info
        self.footprint = self._engine.footprint
        self.check = self._engine.check
        """Raises what `submit` would, with no wait for a step."""

    def submit(self, generation: _native.Generation) -> int:
        with _lock:
            ticket = self._engine.submit(generation)
            self._inboxes[ticket] = []
            return ticket

    def step(self) -> None:
        with _lock:
            self._cancel_closed()
            self._engine.step(self._inboxes)

    def receive(self, ticket: int, wait: bool = True) -> list[_native.Progress]:
        """What has happened to an unfinished generation since the last call."""
        inbox = self._inboxes[ticket]
        while wait and not inbox:
            with _lock:
                if not inbox:  # another thread's step may have filled it
                    self.step()
        received = inbox[:]
        del inbox[: len(received)]
        return received

    def close(self, ticket: int) -> None:
        """Takes effect before the next step, since the garbage collector may call it during one."""
        if self._inboxes.pop(ticket, None) is not None:
            self._cancelled.append(ticket)

    def load(self) -> _native.Load:
        with _lock:
            self._cancel_closed()
            return self._engine.load()

    def logits(self, token_ids: list[int]) -> NDArray[np.float32]:
        with _lock:
            return self._engine.logits(token_ids)

    def _cancel_closed(self) -> None:
        while self._cancelled:
            self._engine.cancel(self._cancelled.popleft())

    @contextlib.contextmanager
    def tapes(self, count: int = 1) -> Iterator[tuple[_native.Engine, list[int]]]:
        with _lock:
            tapes = [self._engine.open_tape() for _ in range(count)]
            try:
                yield self._engine, tapes
            finally:
                for tape in tapes:
                    self._engine.close_tape(tape)


def engine_options(given: Mapping[str, Any]) -> _native.EngineOptions:
    """From arguments of LLM."""
    values = {**given, "device": checked_device(given.get("device", "auto"))}
    if (dtype := given.get("kv_dtype")) is not None:
        values["kv_dtype"] = _SHORT_DTYPE_NAMES.get(dtype) or dtype_name(dtype)
    return _native.engine_options(
        values.get("quantize") and str(values["quantize"]).lower(),
        values.get("kv_dtype"),
        *(optional_integer(name, values.get(name)) for name in ("context", "cache_bytes", "ring")),
        integer("keep", values.get("keep", 4)),
        *(bool(values.get(name)) for name in ("deterministic", "lock")),
        values["device"],
    )
