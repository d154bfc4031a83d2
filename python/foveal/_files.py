"""Reading the text files that users and model authors write."""

import json
import sys
from pathlib import Path
from typing import Any


def read_text(path: Path) -> str:
    """A file, or standard input for -."""
    piped = path == Path("-")
    try:
        source = sys.stdin.fileno() if piped else path
        with open(source, encoding="utf-8-sig", closefd=not piped) as file:
            return file.read()
    except UnicodeDecodeError as error:
        name = "standard input" if piped else path
        raise ValueError(f"{name} is not UTF-8 text ({error.reason}); save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}, but needs a JSON object")
    return value
