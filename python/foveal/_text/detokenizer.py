"""Turning a reply's tokens into text as they arrive."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def split_at(text: str, marks: Sequence[str]) -> tuple[str, str | None, str]:
    """What is before the first mark, that mark, and what is after it.

    With no mark, the last is the end of the text that more text might make into one.
    """
    if found := [mark for mark in marks if mark in text]:
        return text.partition(min(found, key=text.index))
    first = max(len(text) - max(map(len, marks), default=0), 0)
    for start in range(first, len(text)):
        if any(mark.startswith(text[start:]) for mark in marks):
            return text[:start], None, text[start:]
    return text, None, ""


class TextStream:
    """Holds back what may be part of a character, or of a stop string."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], before: Sequence[int], stop: Sequence[str]
    ) -> None:
        self._decode = decode
        self._stop = stop
        # A token's text can depend on the one before it, as a word's leading space does.
        self._window = list(before) if not decode(before).endswith(_INCOMPLETE) else []
        self._settled = len(self._window)  # tokens of the window whose text is all given out
        self._given = len(decode(self._window))  # characters of the window's text
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        fresh = text.rstrip(_INCOMPLETE)[self._given :]
        self._given += len(fresh)
        if fresh and not text.endswith(_INCOMPLETE):
            del self._window[: self._settled]
            self._settled = len(self._window)
            self._given = len(self._decode(self._window))
        return self._release(self._held + fresh)

    def finish(self) -> str:
        """What was held for a stop string that never came. Half a character is dropped."""
        return self._held

    def _release(self, text: str) -> str:
        released, stop, rest = split_at(text, self._stop)
        self.stopped = stop is not None
        self._held = "" if self.stopped else rest
        return released
