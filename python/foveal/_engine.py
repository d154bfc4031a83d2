"""One native engine, shared by any number of threads and unfinished streams."""

import collections
import contextlib
import operator
import os
import sys
import threading
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._arrays import dtype_name
from foveal._device import checked_device
from foveal._hub import find_adapter, find_model

OnProgress: TypeAlias = Callable[[int, int], object]

_SHORT_DTYPE_NAMES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "q8_0": "int8",
    "q4_0": "int4",
}

# One lock for all engines, which share the CPU's threads anyway. Holding it over a fork means that
# the child never sees half a step.
step_lock = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(
        before=step_lock.acquire,
        after_in_parent=step_lock.release,
        after_in_child=step_lock.release,
    )


class SharedEngine:
    """Whoever needs a token runs a step, and the step serves everyone."""

    def __init__(
        self, model: Path, options: _native.EngineOptions, progress: OnProgress | None
    ) -> None:
        self._loaded: _native.Engine | None = _native.Engine(model, options, progress)  # type: ignore[arg-type]
        self._inboxes: dict[int, list[_native.Progress]] = {}
        self._cancelled: collections.deque[int] = collections.deque()
        self.info = self._engine.info
        self.footprint = self._engine.footprint

    @property
    def _engine(self) -> _native.Engine:
        if self._loaded is None:
            raise ValueError("the model is closed")
        return self._loaded

    def unload(self) -> None:
        """Gives back the weights and the KV cache, once the step under way has ended."""
        with step_lock:
            self._loaded = None

    def check(self, generation: _native.Generation) -> None:
        """Raises what `submit` would, with no wait for a step."""
        self._engine.check(generation)

    def image_settings(self) -> str:
        """Opens the vision tower's files, with no wait for a step."""
        return self._engine.image_settings()

    def profile(self, onward: bool, time_tasks: bool = False) -> list[_native.OpRecord]:
        return self._engine.profile(onward, time_tasks)

    def submit(self, generation: _native.Generation, tickets: list[int] | None = None) -> int:
        """The ticket is also added to `tickets`, where an interrupt cannot lose it."""
        tickets = [] if tickets is None else tickets
        with step_lock:
            tickets.extend(map(self._engine.submit, [generation]))  # no bytecode runs in between
            self._inboxes[tickets[-1]] = []
            return tickets[-1]

    def step(self) -> None:
        with step_lock:
            self._cancel_closed()
            self._engine.step(self._inboxes)

    def receive(self, ticket: int, wait: bool = True) -> list[_native.Progress]:
        """What has happened to an unfinished generation since the last call."""
        inbox = self._inboxes.get(ticket, [])
        while wait and not inbox and ticket in self._inboxes:  # another thread may close it
            with step_lock:
                if not inbox:  # another thread's step may have filled it
                    self.step()
        received = inbox[:]
        del inbox[: len(received)]
        return received

    def close(self, *tickets: int) -> None:
        """Takes effect before the next step, since the garbage collector may call it during one."""
        self._cancelled.extend(tickets)
        for ticket in tickets:
            self._inboxes.pop(ticket, None)

    def load(self) -> _native.Load:
        with step_lock:
            self._cancel_closed()
            return self._engine.load()

    def logits(self, token_ids: list[int]) -> NDArray[np.float32]:
        with step_lock:
            self._cancel_closed()
            return self._engine.logits(token_ids).reshape(-1, self.info.vocabulary)

    def run(self, generation: _native.Generation) -> Generator[_native.Progress, None, None]:
        """All that happens to a generation. Closing this cancels it."""
        tickets: list[int] = []
        try:
            ticket = self.submit(generation, tickets)
            while True:
                for progress in self.receive(ticket):
                    yield checked(progress)
                    if progress.finish != _native.Finish.NONE:
                        return
        finally:
            self.close(*tickets)

    def _cancel_closed(self) -> None:
        while self._cancelled:
            self._engine.cancel(self._cancelled[0])
            self._cancelled.popleft()


def checked(progress: _native.Progress) -> _native.Progress:
    if progress.finish == _native.Finish.NOT_FINITE:
        raise FloatingPointError(
            "the model's logits are not finite: its weights are damaged, or they overflow"
            " the type of the cache"
        )
    if progress.finish == _native.Finish.OUT_OF_MEMORY:
        raise MemoryError("memory ran out during this generation")
    return progress


def engine_options(given: Mapping[str, Any]) -> _native.EngineOptions:
    """From arguments of LLM, which the engine reads as text."""
    values = {**given, "device": checked_device(given.get("device", "auto"))}
    if (dtype := given.get("kv_dtype")) is not None:
        values["kv_dtype"] = _SHORT_DTYPE_NAMES.get(dtype) or dtype_name(dtype)
    # Any other word is for the engine to know or refuse.
    if isinstance(draft := given.get("draft"), os.PathLike) or {"/", os.sep} & set(str(draft)):
        values["draft"] = find_model(given["draft"]).absolute()
    if adapter := given.get("lora"):
        values["lora"] = find_adapter(adapter)
    if given.get("cpu_experts") is True:
        values["cpu_experts"] = -1
    if mmproj := given.get("mmproj"):
        values["mmproj"] = Path(mmproj).expanduser().resolve(strict=True)
    if folder := given.get("cache_dir"):
        values["cache_dir"] = Path(folder).expanduser()
    return _native.engine_options({name: _text(value) for name, value in values.items()})


def _text(value: Any) -> str:
    with contextlib.suppress(TypeError):
        return str(operator.index(value))
    return "" if value is None else str(value)
