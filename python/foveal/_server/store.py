"""Recent responses, for requests that refer to one and do not repeat it."""

import threading
from collections import OrderedDict

MOST_ENTRIES = 2048
MOST_BYTES = 64 << 20


class Store:
    """When it is full, what was used longest ago goes."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: str, value: bytes) -> None:
        with self._lock:
            self._bytes += len(value) - len(self._entries.pop(key, b""))
            self._entries[key] = value
            while len(self._entries) > MOST_ENTRIES or self._bytes > MOST_BYTES:
                self._bytes -= len(self._entries.popitem(last=False)[1])
