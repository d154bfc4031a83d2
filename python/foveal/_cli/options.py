"""Flags that several commands share."""

import re
from decimal import Decimal
from typing import Annotated

from typer import Argument, BadParameter, Option

from foveal._scalars import integer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

MODEL_HELP = "A folder, a GGUF file, a hub name, or NAME:Q4_K_M for a GGUF file on the hub."

ModelName = Annotated[str, Argument(help=MODEL_HELP)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Threads = Annotated[
    int | None, Option("--threads", "-t", help="Default: the physical performance cores.")
]

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(?:i?B)?\s*", re.IGNORECASE)


def size(text: str | int) -> int:
    """Of bytes or tokens: 4096, 4k or 1.5G, in powers of 1,024."""
    if found := _SIZE.fullmatch(str(text)):
        return int(Decimal(found[1]) * 1024 ** ("KMGT".index(found[2].upper()) + 1))
    try:
        return int(text)
    except ValueError:
        raise BadParameter(f"{text!r} is no size, such as 4096, 32k or 1.5G") from None


def numbers(flag: str, text: str, least: int, most: int) -> list[int]:
    try:
        values = [size(part) for part in text.split(",") if part.strip()]
    except BadParameter:
        raise ValueError(f"{flag} is {text!r}, but must be integers between commas") from None
    return [integer(flag, value, least, most) for value in values]
