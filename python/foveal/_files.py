"""Reading the text files that users and model authors write."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO


def read_text(path: Path) -> str:
    """A file, or standard input for -."""
    with _opened(path) as file:
        return file.read()


def read_lines(path: Path) -> Iterator[str]:
    """Likewise, without their endings, and without the blank ones that end the file."""
    held = []
    with _opened(path) as file:
        for line in file:
            held.append(line.removesuffix("\n"))
            if line.strip():
                yield from held
                held.clear()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    piped = path == Path("-")
    try:
        source = sys.stdin.fileno() if piped else path
        with open(source, encoding="utf-8-sig", closefd=not piped) as file:
            yield file
    except UnicodeDecodeError as error:
        name = "standard input" if piped else path
        raise ValueError(f"{name} is not UTF-8 text ({error.reason}); save it as UTF-8") from None


def read_any_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    value = read_any_json(path)
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}, but needs a JSON object")
    return value
