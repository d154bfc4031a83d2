"""Language models: prompts in, text out."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._decoding import TextStream
from foveal._engine import SharedEngine, engine_options
from foveal._hub import find_model
from foveal._reply import Completion, Piece, Reply
from foveal._scalars import integer, number, optional_integer

if TYPE_CHECKING:
    from foveal._tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer[Any]] | Sequence[Mapping[str, Any]]

_LONGEST_TOKEN = 1024  # characters; lets a huge prompt be refused before it is tokenized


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


class LLM:
    """A model from a hub name, a folder or a GGUF file. Threads may share it, and so its steps.

    A prompt is a string (taken raw), a list of token ids, or a list of chat messages.

    Args:
        device: "cpu", "cuda" or "webgpu". "auto" is the CPU: no GPU has been measured to beat it.
        quantize: "q8_0" or "q4_k", for the weights that are not yet quantized.
        kv_dtype: "float32", "float16", "bfloat16" or "int8". Default: by the weights.
        context: Tokens in one sequence. Default: the model's, or what the cache holds if less.
        cache_bytes: For all sequences. Default: most of the free memory, taken only as it fills.
        ring: Sequences have no end: a token sees the first `keep` and the latest `ring - keep`.
        deterministic: The same logits whatever the batch, chunks, threads or cache hits. Only
            latent attention and GPUs need to be told.
        lock: Keeps the weights from being swapped out.
        progress: Called as the weights load, with their bytes so far and in all.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        quantize: str | None = None,
        kv_dtype: str | None = None,
        context: int | None = None,
        cache_bytes: int | None = None,
        ring: int | None = None,
        keep: int = 4,
        deterministic: bool = False,
        lock: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        from foveal._tokenizer import load_tokenizer  # attention alone needs none of its imports

        options = engine_options(
            quantize, kv_dtype, context, cache_bytes, ring, keep, deterministic, lock, device
        )
        self._path = find_model(model)
        self._tokenizer = load_tokenizer(self._path)
        self._engine = SharedEngine(self._path, options, progress)
        self._end_tokens = self._engine.info.end_tokens
        if self._tokenizer is not None:
            self._end_tokens += self._tokenizer.end_tokens

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._engine.info.context

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Completion:
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[GenerationOptions]
    ) -> list[Completion]:
        """Runs the prompts together, which is faster than one by one."""
        if isinstance(prompts, str):
            raise TypeError("prompts is a string, but must be a list of prompts")
        with contextlib.ExitStack() as cleanup:
            replies = []
            for prompt in prompts:
                replies.append(self._start(prompt, options))
                cleanup.callback(replies[-1].close)
            for index, oldest in enumerate(replies):
                while not oldest.finish_reason:
                    oldest.advance()
                    # The others in this step may have reached a stop string.
                    for reply in replies[index + 1 : index + _native.MAX_STEP_SEQUENCES]:
                        if not reply.finish_reason:
                            reply.advance(wait=False)
        return [reply.completion() for reply in replies]

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> Generator[Piece, None, None]:
        """Pieces that join to the text of `generate`. Closing or dropping it stops the work."""
        return self._start(prompt, options).pieces()

    def logits(self, token_ids: Sequence[int] | NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        """The logits after each token: [tokens, vocabulary]."""
        return self._engine.logits(_token_ids(token_ids))

    def _start(self, prompt: Prompt, options: GenerationOptions) -> Reply:
        if unknown := options.keys() - GenerationOptions.__annotations__:
            known = ", ".join(GenerationOptions.__annotations__)
            raise TypeError(f"{min(unknown)!r} is not an option; the options are {known}")
        stop = _stop_strings(options.get("stop"))
        if stop:
            self._require_tokenizer("stop strings")
        is_chat = (
            isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
        )
        token_ids = self._encode(prompt, is_chat, options.get("template_arguments"))
        end_tokens = options.get("end_tokens")
        generation = _native.Generation(
            token_ids,
            sampling_of(self._engine.info.sampling, options),
            optional_integer("max_tokens", options.get("max_tokens")),
            self._end_tokens if end_tokens is None else _token_ids(end_tokens),
        )
        ticket = self._engine.submit(generation)
        before = [] if is_chat else token_ids[-4:]
        text = TextStream(self._tokenizer.decode, before, stop) if self._tokenizer else None
        return Reply(self._engine, ticket, len(token_ids), text)

    def _encode(self, prompt: Any, is_chat: bool, arguments: Mapping[str, Any] | None) -> list[int]:
        if is_chat:
            tokenizer = self._require_tokenizer("chat messages")
            self._check_characters(sum(len(str(message)) for message in prompt))
            return tokenizer.encode_chat(prompt, arguments or {})
        if arguments:
            raise ValueError("template_arguments needs a prompt of chat messages")
        if not isinstance(prompt, str):
            return _token_ids(prompt)
        self._check_characters(len(prompt))
        return self._require_tokenizer("text").encode(prompt) if prompt else []

    def _check_characters(self, count: int) -> None:
        if count > _LONGEST_TOKEN * self.context:
            raise ValueError(
                f"the prompt has {count} characters, but the context holds {self.context} tokens"
            )

    def _require_tokenizer(self, feature: str) -> "Tokenizer":
        if self._tokenizer is None:
            lacked = "tokenizer.json" if self._path.is_dir() else "tokenizer"
            raise ValueError(
                f"{self._path} has no {lacked}, so it takes token ids but no {feature}"
            )
        return self._tokenizer


def _token_ids(values: Any) -> list[int]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"expected a list of token ids, but got a {type(values).__name__}")
    return [integer("a token id", value) for value in values]


def _stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(s, str) and s for s in strings):
        raise ValueError(f"stop is {stop!r}, but must be one or more strings that are not empty")
    return list(strings)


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
