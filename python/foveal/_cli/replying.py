"""The flags that shape a reply."""

import json
from dataclasses import asdict, dataclass
from typing import Annotated, Any, cast

from typer import Option

from foveal._generation import GenerationOptions

_OWN = "Default: the model's."
_Setting = Annotated[float | None, Option(help=_OWN)]


@dataclass(frozen=True)
class Replying:
    """The options of a generation, and the system prompt."""

    system: Annotated[str | None, Option(help="The system prompt.")] = None
    template_arguments: Annotated[
        list[str] | None,
        Option("--template-arg", metavar="NAME=VALUE", help="Such as enable_thinking=false."),
    ] = None
    max_tokens: Annotated[
        int | None, Option("--max-tokens", "-n", help="Default: until the reply ends.")
    ] = None
    temperature: Annotated[float | None, Option(help=f"0 is greedy. {_OWN}")] = None
    top_k: Annotated[int | None, Option(help=f"0 keeps all. {_OWN}")] = None
    top_p: _Setting = None
    min_p: _Setting = None
    repetition_penalty: _Setting = None
    presence_penalty: _Setting = None
    frequency_penalty: _Setting = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    stop: Annotated[
        list[str] | None, Option(help="Ends the reply before this text. Repeatable.")
    ] = None

    def options(self) -> GenerationOptions:
        settings = asdict(self)
        del settings["system"]
        settings["template_arguments"] = dict(
            map(_template_argument, self.template_arguments or [])
        )
        return cast(GenerationOptions, settings)


def _template_argument(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not name or not equals:
        raise ValueError(f"--template-arg is {text!r}, but must be NAME=VALUE")
    try:
        return name, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except json.JSONDecodeError:
        return name, value
