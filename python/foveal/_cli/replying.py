"""The flags that shape a reply."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

from foveal._files import read_text
from foveal._generation import GenerationOptions
from foveal._images.parts import read_file

_OWN = "Default: the model's."
_Setting = Annotated[float | None, Option(help=_OWN)]


@dataclass(frozen=True)
class Generating:
    """What a server takes as its defaults."""

    chat_template: Annotated[
        Path | None, Option(help="A Jinja file, in place of the model's own template.")
    ] = None
    template_arguments: Annotated[
        list[str] | None,
        Option("--template-arg", metavar="NAME=VALUE", help="Such as enable_thinking=false."),
    ] = None
    max_tokens: Annotated[
        int | None,
        Option("--max-tokens", "-n", "--n-predict", help="Default, or -1: until the reply ends."),
    ] = None
    temperature: Annotated[
        float | None, Option("--temperature", "--temp", help=f"0 is greedy. {_OWN}")
    ] = None
    top_k: Annotated[int | None, Option(help=f"0 keeps all. {_OWN}")] = None
    top_p: _Setting = None
    min_p: _Setting = None
    repetition_penalty: Annotated[
        float | None, Option("--repetition-penalty", "--repeat-penalty", help=_OWN)
    ] = None
    presence_penalty: _Setting = None
    frequency_penalty: _Setting = None

    def options(self) -> GenerationOptions:
        settings = {k: v for k, v in vars(self).items() if k in GenerationOptions.__annotations__}
        if self.max_tokens == -1:
            settings["max_tokens"] = None
        settings["template_arguments"] = dict(
            map(_template_argument, self.template_arguments or [])
        )
        return cast(GenerationOptions, settings)

    def template(self) -> str | None:
        return None if self.chat_template is None else _read_template(self.chat_template)


@dataclass(frozen=True)
class Replying(Generating):
    """With what belongs to one conversation."""

    system: Annotated[
        str | None, Option("--system", "--system-prompt", help="The system prompt.")
    ] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    stop: Annotated[
        list[str] | None, Option(help="Ends the reply before this text. Repeatable.")
    ] = None

    def opening(self) -> list[dict[str, Any]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]


def checked_image(path: Path) -> bytes:
    """So that an error names the file, and comes before the model is loaded."""
    from foveal._images.decoding import decode

    data = read_file(path)
    try:
        decode(data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return data


def user_message(text: str, images: Sequence[bytes]) -> dict[str, Any]:
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, text] if parts else text}


def _read_template(path: Path) -> str:
    from foveal._text.template import compile_template

    source = read_text(path)
    if path.suffix == ".json" or "messages" not in source:
        raise ValueError(f"{path} is no chat template, which is Jinja text that reads `messages`")
    try:
        compile_template(source)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return source


def _template_argument(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not name or not equals:
        raise ValueError(f"--template-arg is {text!r}, but must be NAME=VALUE")
    try:
        return name, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except json.JSONDecodeError:
        return name, value
