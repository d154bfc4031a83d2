"""The options of a generation, as the engine takes them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from foveal import _native
from foveal._scalars import integer, number


class GenerationOptions(TypedDict, total=False):
    """None, or leaving one out, takes what the model's own files say."""

    max_tokens: int | None
    """Default: until an end token, or the context is full."""
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    end_tokens: Sequence[int] | None
    template_arguments: Mapping[str, Any] | None
    """For the chat template, such as {"enable_thinking": False}."""
    tools: Sequence[Mapping[str, Any]] | None
    """Functions that the model may call in a chat, as OpenAI's interface describes them."""
    json_schema: Mapping[str, Any] | None
    """Holds the text to JSON that fits it."""
    logprobs: int | None
    """Asks for each token's log-probability, and for those of this many likeliest tokens."""
    logit_bias: Mapping[int, float] | None
    """Added to the logits of these tokens. Minus infinity forbids one."""


def checked_tokens(values: Any) -> list[int]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"expected a list of token ids, but got a {type(values).__name__}")
    return [integer("a token id", value) for value in values]


def stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(s, str) and s for s in strings):
        raise ValueError(f"stop is {stop!r}, but must be one or more strings that are not empty")
    return list(strings)


def logit_biases(given: Mapping[int, float] | None) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"logit_bias is a {type(given).__name__}, but must map token ids to biases")
    return {
        integer("a token id", token): number("a bias", bias)
        for token, bias in (given or {}).items()
    }


def sampling_of(defaults: _native.Sampling, options: Mapping[str, Any]) -> _native.Sampling:
    sampling = _native.Sampling(defaults)
    for name, value in options.items():
        if value is None or not hasattr(sampling, name):
            continue
        if name == "seed":
            sampling.seed = integer(name, value, 0, 2**64 - 1)
        else:
            setattr(
                sampling, name, integer(name, value) if name == "top_k" else number(name, value)
            )
    return sampling
