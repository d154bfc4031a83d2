"""A model's tokenizer beside its engine: what LLM, the commands and the server all work on."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._engine import OnProgress, SharedEngine
from foveal._generation import GenerationOptions, checked_tokens, sampling_of, stop_strings
from foveal._hub import find_model
from foveal._request import Request
from foveal._scalars import optional_integer
from foveal._text.detokenizer import TextStream

if TYPE_CHECKING:
    from foveal._text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer[Any]] | Sequence[Mapping[str, Any]]

_LONGEST_TOKEN = 1024  # characters; lets a huge prompt be refused before it is tokenized


class Model:
    def __init__(
        self,
        name: str | os.PathLike[str],
        options: _native.EngineOptions,
        progress: OnProgress | None = None,
    ) -> None:
        from foveal._text.tokenizer import load_tokenizer  # attention alone needs none of it

        self.path = find_model(name)
        self.tokenizer = load_tokenizer(self.path)
        self.engine = SharedEngine(self.path, options, progress)
        self.info = self.engine.info
        self.context = self.info.context
        self.end_tokens = self.info.end_tokens
        if self.tokenizer is not None:
            self.end_tokens += self.tokenizer.end_tokens

    def start(self, prompt: Prompt, options: GenerationOptions) -> Request:
        if unknown := options.keys() - GenerationOptions.__annotations__:
            known = ", ".join(GenerationOptions.__annotations__)
            raise TypeError(f"{min(unknown)!r} is not an option; the options are {known}")
        stop = stop_strings(options.get("stop"))
        if stop:
            self.require_tokenizer("stop strings")
        is_chat = (
            isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
        )
        token_ids = self._encode(prompt, is_chat, options.get("template_arguments"))
        end_tokens = options.get("end_tokens")
        generation = _native.Generation(
            token_ids,
            sampling_of(self.info.sampling, options),
            optional_integer("max_tokens", options.get("max_tokens")),
            self.end_tokens if end_tokens is None else checked_tokens(end_tokens),
        )
        ticket = self.engine.submit(generation)
        before = [] if is_chat else token_ids[-4:]
        text = TextStream(self.tokenizer.decode, before, stop) if self.tokenizer else None
        return Request(self.engine, ticket, len(token_ids), text)

    def _encode(self, prompt: Any, is_chat: bool, arguments: Mapping[str, Any] | None) -> list[int]:
        if is_chat:
            tokenizer = self.require_tokenizer("chat messages")
            self.check_characters(sum(len(str(message)) for message in prompt))
            return tokenizer.encode_chat(prompt, arguments or {})
        if arguments:
            raise ValueError("template_arguments needs a prompt of chat messages")
        if not isinstance(prompt, str):
            return checked_tokens(prompt)
        self.check_characters(len(prompt))
        return self.require_tokenizer("text").encode(prompt) if prompt else []

    def check_characters(self, count: int) -> None:
        if count > _LONGEST_TOKEN * self.context:
            raise ValueError(
                f"the prompt has {count} characters, but the context holds {self.context} tokens"
            )

    def require_tokenizer(self, feature: str) -> "Tokenizer":
        if self.tokenizer is None:
            lacked = "tokenizer.json" if self.path.is_dir() else "tokenizer"
            raise ValueError(f"{self.path} has no {lacked}, so it takes token ids but no {feature}")
        return self.tokenizer
