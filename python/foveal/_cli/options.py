"""Flags that several commands share."""

from typing import Annotated

from typer import Argument, Option

from foveal._scalars import integer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

MODEL_HELP = "A folder, a GGUF file, a hub name, or NAME:Q4_K_M for a GGUF file on the hub."

ModelName = Annotated[str, Argument(help=MODEL_HELP)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def numbers(flag: str, text: str, least: int, most: int) -> list[int]:
    try:
        values = [int(part) for part in text.split(",") if part.strip()]
    except ValueError:
        raise ValueError(f"{flag} is {text!r}, but must be integers between commas") from None
    return [integer(flag, value, least, most) for value in values]
