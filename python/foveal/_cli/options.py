"""Flags that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Annotated, Any, cast

from typer import Argument, Option

import foveal
from foveal import _native
from foveal._cli.display import progress
from foveal._engine import engine_options
from foveal._hub import find_model
from foveal._llm import GenerationOptions
from foveal._scalars import integer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

MODEL_HELP = "A folder, a GGUF file, a hub name, or NAME:Q4_K_M for a GGUF file on the hub."
_OWN = "Default: the model's."

Model = Annotated[str, Argument(help=MODEL_HELP)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
_Setting = Annotated[float | None, Option(help=_OWN)]


@dataclass(frozen=True)
class Loading:
    """The options of LLM, and the threads."""

    device: Annotated[str, Option(help="auto, cpu, cuda or webgpu.")] = "auto"
    quantize: Annotated[str | None, Option(help="q8_0 or q4_k, as the weights load.")] = None
    kv_dtype: Annotated[
        str | None, Option(help="float32, float16, bfloat16 or int8. Default: by the weights.")
    ] = None
    context: Annotated[int | None, Option(help="Tokens. Default: the model's, or what fits.")] = (
        None
    )
    cache_bytes: Annotated[int | None, Option(help="Default: most of the free memory.")] = None
    ring: Annotated[int | None, Option(help="Go on without end, seeing this many tokens.")] = None
    keep: Annotated[int, Option(help="First tokens that stay in the ring.")] = 4
    deterministic: Annotated[
        bool, Option("--deterministic", help="The same logits whatever the batch or the cache.")
    ] = False
    lock: Annotated[bool, Option("--lock", help="Keep the weights from being swapped out.")] = False
    threads: Annotated[int | None, Option(help="Default: the physical performance cores.")] = None

    def load(self, model: str) -> foveal.LLM:
        self._checked()
        path = find_model(model)  # which has a progress bar of its own
        with progress("loading") as update:
            return foveal.LLM(path, **self._of_engine(), progress=update)

    def follow(self, model: str) -> None:
        """As a rank other than the first, until that one is done."""
        options = self._checked()
        _native.Engine(find_model(model), options, None).follow()

    def survey(self, model: str) -> _native.Survey:
        options = self._checked()
        return _native.Survey(find_model(model), options)

    def _checked(self) -> _native.EngineOptions:
        foveal.set_threads(self.threads)
        return engine_options(**self._of_engine())

    def _of_engine(self) -> dict[str, Any]:
        return {name: flag for name, flag in asdict(self).items() if name != "threads"}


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


def numbers(flag: str, text: str, least: int, most: int) -> list[int]:
    try:
        values = [int(part) for part in text.split(",") if part.strip()]
    except ValueError:
        raise ValueError(f"{flag} is {text!r}, but must be integers between commas") from None
    return [integer(flag, value, least, most) for value in values]


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer one flag for each field of the command's dataclass parameters."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    parameters = [each for name, each in own.items() if name not in groups]
    for group in groups.values():
        parameters += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def expanded(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in fields(group)})
        command(**flags)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded
