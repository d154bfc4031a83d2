"""Image parts, in the shapes that transformers, OpenAI and Anthropic give them."""

import base64
import os
import re
import sys
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from PIL.Image import Image

Source: TypeAlias = "bytes | Image"

MOST_IMAGES = 1024
MOST_FILE_BYTES = 1 << 30

_SECRET = uuid.uuid4().hex
MARK = re.compile(f"\0{_SECRET}([0-9]+)\0")
"""Stands for an image in a message's text, through all that reshapes a conversation."""

_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)


class Unseen(ValueError):
    """The image may be sound, but is not shown to the model."""


class ImageParts:
    """Those of one conversation."""

    def __init__(self, check_model: Callable[[], object], reads_files: bool) -> None:
        """`check_model` raises Unseen for a model with no vision tower."""
        self._check_model = check_model
        self._reads_files = reads_files
        self.sources: list[Source] = []

    def mark(self, part: Mapping[str, Any]) -> str:
        self._check_model()
        if len(self.sources) == MOST_IMAGES:
            raise ValueError(f"a conversation may have at most {MOST_IMAGES} images")
        self.sources.append(self._source(_given_in(part)))
        return f"\0{_SECRET}{len(self.sources) - 1}\0"

    def _source(self, given: Any) -> Source:
        if isinstance(given, str) and (found := _DATA_URL.match(given)):
            return _from_base64(given[found.end() :])
        if isinstance(given, bytes | bytearray):
            return bytes(given)
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(given, pillow.Image):
            return given  # type: ignore[no-any-return]
        if not self._reads_files or (isinstance(given, str) and _URL.match(given)):
            lacked = "fetches no URL" if self._reads_files else "reads no URL, path or file id"
            raise Unseen(f"foveal {lacked}; send the image's bytes, as a data: URL in base64")
        if isinstance(given, str | os.PathLike):
            return read_file(Path(given))
        raise TypeError("an image part needs an 'image': a path, a PIL image or a file's bytes")


def read_file(path: Path) -> bytes:
    with path.expanduser().open("rb") as file:
        if os.fstat(file.fileno()).st_size > MOST_FILE_BYTES:
            raise ValueError(f"{path} has over {MOST_FILE_BYTES} bytes, too many for an image")
        return file.read()


def _given_in(part: Mapping[str, Any]) -> Any:
    keys = ("image", "image_url", "source", "path", "url")
    given = next((part[key] for key in keys if part.get(key) is not None), None)
    if not isinstance(given, Mapping):
        return given
    data = given.get("data")
    return _from_base64(data) if isinstance(data, str) else given.get("url")


def _from_base64(text: str) -> bytes:
    """With any line breaks, with or without its padding, and in either alphabet."""
    try:
        return base64.b64decode("".join(text.split()).rstrip("=") + "==", "-_")
    except ValueError:
        raise ValueError("an image's data is not base64") from None
