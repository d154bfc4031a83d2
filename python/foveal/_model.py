"""A model's tokenizer beside its engine: what LLM, the commands and the server all work on."""

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._engine import OnProgress, SharedEngine
from foveal._generation import (
    GenerationOptions,
    checked_tokens,
    logit_biases,
    sampling_of,
    stop_strings,
)
from foveal._gguf_names import type_in_name
from foveal._hub import find_model
from foveal._images.files import PROCESSOR_FILES, find_mmproj, has_tower
from foveal._images.parts import ImageParts, Unseen
from foveal._request import Request
from foveal._scalars import optional_integer
from foveal._text.messages import Json, read_messages, read_tools

# Attention alone needs none of these, and a reply with no grammar does not need llguidance.
if TYPE_CHECKING:
    from foveal._images.prompting import ImagePrompter
    from foveal._text.constraint import GrammarCompiler
    from foveal._text.conversation import Chat, Conversation
    from foveal._text.dialects import Dialect
    from foveal._text.grammar import Grammar
    from foveal._text.parser import Syntax
    from foveal._text.tokenizer import Tokenizer

    _Reading: TypeAlias = tuple[list[int], Syntax, Grammar | None, dict[int, _native.Image]]

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer[Any]] | Sequence[Mapping[str, Any]]


class Model:
    def __init__(
        self,
        name: str | os.PathLike[str],
        options: _native.EngineOptions,
        progress: OnProgress | None = None,
    ) -> None:
        from foveal._text.tokenizer import load_tokenizer

        self.path = find_model(name)
        self.tokenizer = load_tokenizer(self.path)
        draft = Path(options.draft_model)
        if (
            self.tokenizer
            and options.draft_model
            and draft.exists()
            and (other := load_tokenizer(draft))
        ):
            self.tokenizer.check_vocabulary_of_draft(other)
        options = _native.EngineOptions(options)
        options.mmproj = self._mmproj = options.mmproj or str(find_mmproj(self.path) or "")
        self.engine = SharedEngine(self.path, options, progress)
        self.info = self.engine.info
        if self.info.warning:
            warnings.warn(self.info.warning, stacklevel=3)
        self.quantization = quantization_of(self.path, self.info)
        self.context = self.info.context
        self.end_tokens = self.info.end_tokens
        if self.tokenizer is not None:
            self.end_tokens += self.tokenizer.end_tokens

    @functools.cached_property
    def dialect(self) -> "Dialect":
        from foveal._text.dialects import Dialect

        return Dialect(self.require_tokenizer("chat messages"))

    @functools.cached_property
    def compiler(self) -> "GrammarCompiler":
        from foveal._text.constraint import GrammarCompiler

        tokenizer = self.require_tokenizer("json_schema")
        ends = self.end_tokens + self.dialect.end_tokens
        return GrammarCompiler(tokenizer, self.info.vocabulary, ends)

    @functools.cached_property
    def has_tower(self) -> bool:
        return bool(self._mmproj) or has_tower(self.path)

    @functools.cached_property
    def prompter(self) -> "ImagePrompter":
        from foveal._images.prompting import ImagePrompter

        if not self.has_tower:
            lack = "" if self.path.is_dir() else ", or its mmproj file is not beside it"
            raise Unseen(f"the model reads only text{lack}")
        if not self._mmproj and not any((self.path / file).exists() for file in PROCESSOR_FILES):
            raise Unseen(
                f"the model has no {PROCESSOR_FILES[0]};"
                " if it is from the hub, `foveal pull` gets that"
            )
        try:
            settings = self.engine.image_settings()
        except (MemoryError, ValueError) as error:
            raise Unseen(f"the model's vision tower cannot be used: {error}") from None
        return ImagePrompter(self.require_tokenizer("images"), settings, self.info.vocabulary)

    def check_sight(self) -> None:
        """Raises Unseen, with the reason, unless it takes images."""
        _ = self.prompter

    def image_parts(self, reads_files: bool) -> ImageParts:
        return ImageParts(self.check_sight, reads_files)

    def conversation(self, chat: "Chat", context: int) -> "Conversation":
        from foveal._text.conversation import Conversation

        tokenizer = self.require_tokenizer("chat messages")
        prompter = self.prompter if chat.images else None
        return Conversation(tokenizer, self.dialect, chat, context, prompter)

    def start(self, prompt: Prompt, options: GenerationOptions) -> Request:
        (request,) = self.prepare(prompt, options)
        request.submit()
        return request

    def tokenize(self, prompt: Prompt, options: GenerationOptions) -> list[int]:
        return self._read(prompt, options, context=_native.ENDLESS)[0]

    def prepare(self, prompt: Prompt, options: GenerationOptions, count: int = 1) -> list[Request]:
        """Checked, but not submitted. As in the server, each has the seed after the one before."""
        from foveal._text.parser import Parser

        token_ids, syntax, grammar, images = self._read(prompt, options, self.context)
        stop = stop_strings(options.get("stop"))
        if stop:
            self.require_tokenizer("stop strings")
        own_ends = self.end_tokens + (
            self.dialect.end_tokens if _is_chat(prompt) or grammar else []
        )
        ends = own_ends if (given := options.get("end_tokens")) is None else checked_tokens(given)
        sampling = sampling_of(self.info.sampling, options)
        matcher = self.compiler.compile(grammar) if grammar else None
        requests = []
        for _ in range(count):
            generation = _native.Generation(
                token_ids,
                sampling,
                optional_integer("max_tokens", options.get("max_tokens")),
                ends + own_ends if grammar else ends,
            )
            generation.scores = optional_integer("logprobs", options.get("logprobs"))
            generation.logit_bias = logit_biases(options.get("logit_bias"))
            for first_token, image in images.items():
                generation.add_image(first_token, image)
            self.engine.check(generation)
            constraint = None
            if matcher:
                from foveal._text.constraint import Constraint

                constraint = Constraint(self.info.vocabulary, matcher)
                generation.constrain(constraint)
            parser = Parser(self.tokenizer, syntax, stop) if self.tokenizer else None
            requests.append(Request(self.engine, generation, len(token_ids), parser, constraint))
            if sampling.seed is not None:
                sampling.seed = (sampling.seed + 1) % 2**64
        return requests

    def _read(self, prompt: Prompt, options: GenerationOptions, context: int) -> "_Reading":
        if unknown := options.keys() - GenerationOptions.__annotations__:
            known = ", ".join(GenerationOptions.__annotations__)
            raise TypeError(f"{min(unknown)!r} is not an option; the options are {known}")
        if not isinstance(schema := options.get("json_schema"), Mapping | None):
            raise TypeError(f"json_schema is a {type(schema).__name__}, but must be a mapping")
        read = self._read_chat if _is_chat(prompt) else self._read_text
        return read(prompt, options, None if schema is None else {**schema}, context)

    def _read_chat(
        self, prompt: Any, options: GenerationOptions, schema: Json | None, context: int
    ) -> "_Reading":
        from foveal._text.conversation import Chat

        images = self.image_parts(reads_files=True)
        chat = Chat(
            read_messages(prompt, images),
            read_tools(options.get("tools") or []),
            answer=schema,
            variables=dict(options.get("template_arguments") or {}),
            images=images.sources,
        )
        conversation = self.conversation(chat, context)
        return conversation.prompt, conversation.syntax, conversation.grammar(), conversation.images

    def _read_text(
        self, prompt: Any, options: GenerationOptions, schema: Json | None, context: int
    ) -> "_Reading":
        from foveal._text.grammar import grammar_of
        from foveal._text.parser import Syntax, continuing

        for name in ("template_arguments", "tools"):
            if options.get(name):
                raise ValueError(f"{name} needs a prompt of chat messages")
        if not isinstance(prompt, str):
            token_ids = checked_tokens(prompt)
        else:
            token_ids = self.require_tokenizer("text").encode(prompt, context) if prompt else []
        syntax = continuing(self.tokenizer, token_ids) if self.tokenizer else Syntax()
        if schema is None:
            return token_ids, syntax, None, {}
        return token_ids, syntax, grammar_of(self.require_tokenizer("json_schema"), schema), {}

    def require_tokenizer(self, feature: str) -> "Tokenizer":
        if self.tokenizer is None:
            lacked = "tokenizer.json" if self.path.is_dir() else "tokenizer"
            raise ValueError(f"{self.path} has no {lacked}, so it takes token ids but no {feature}")
        return self.tokenizer


def quantization_of(path: Path, info: _native.ModelInfo) -> str:
    """A file that was quantized beforehand goes by its own name for that."""
    named = type_in_name(path)
    return named if named and named not in ("F16", "BF16", "F32") else info.weight_format


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
