"""One native engine, shared by any number of threads and unfinished streams."""

import collections
import os
import threading
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._native import Progress

# One lock for all engines, which share the CPU's threads anyway. Holding it over a fork means that
# the child never sees half a step.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class SharedEngine:
    """Whoever needs a token runs a step, and the step serves everyone."""

    def __init__(
        self, folder: Path, kv_dtype: str | None, context: int | None, cache_bytes: int | None
    ) -> None:
        self._engine = _native.Engine(folder, kv_dtype, context, cache_bytes)
        self._inboxes: dict[int, list[Progress]] = {}
        self._cancelled: collections.deque[int] = collections.deque()
        self.info = self._engine.info

    def submit(
        self,
        prompt: list[int],
        sampling: _native.Sampling,
        max_tokens: int | None,
        end_tokens: list[int],
    ) -> int:
        with _lock:
            ticket = self._engine.submit(prompt, sampling, max_tokens, end_tokens)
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
