"""Language models: prompts in, text out."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, Unpack, get_origin, overload

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._engine import OnProgress, engine_options
from foveal._generation import GenerationOptions, checked_tokens
from foveal._hub import Location
from foveal._model import Model, Prompt
from foveal._reply import Completion
from foveal._request import Request
from foveal._scalars import integer
from foveal._streams import AsyncStream, Stream

MOST_CHOICES = 4096


class LLM:
    """A model from a hub name, a folder or a GGUF file. Threads may share it, and so its steps.

    A prompt is a string (taken raw), a list of token ids, or a list of chat messages, whose
    content may be parts: {"type": "text", "text": ...} and {"type": "image", "image": a path or a
    PIL image}. `progress` is called as the weights load, with their bytes so far and in all.
    """

    def __init__(
        self,
        model: Location,
        *,
        device: Annotated[str, "cpu, cuda or webgpu. auto is the CPU."] = "auto",
        quantize: Annotated[
            str | None, "int8, q8_0 or q4_k, for weights not yet quantized."
        ] = None,
        kv_dtype: Annotated[
            str | None, "float32, float16, bfloat16, int8 or int4 KV cache."
        ] = None,
        context: Annotated[int | None, "Tokens. Default: the model's, or what fits."] = None,
        cache_bytes: Annotated[int | None, "Of the KV cache. Default: most free memory."] = None,
        ring: Annotated[int | None, "Go on without end, seeing this many tokens."] = None,
        keep: Annotated[int, "First tokens that stay in the ring."] = 4,
        deterministic: Annotated[bool, "The same logits whatever the batch or the cache."] = False,
        lock: Annotated[bool, "Keep the weights from being swapped out."] = False,
        draft: Annotated[
            Location | None, "For speculative decoding: auto, ngram, mtp, none or a model."
        ] = "auto",
        lora: Annotated[
            Location | None, "An adapter from PEFT or in GGUF: path or hub name."
        ] = None,
        cache_dir: Annotated[
            Location | None, "A folder that keeps prompts, so that later runs need not read them."
        ] = None,
        cache_dir_bytes: Annotated[int | None, "Its limit. Default: 16G."] = None,
        mmproj: Annotated[
            Location | None, "A GGUF model's vision tower. Default: the one beside it."
        ] = None,
        gpu_layers: Annotated[
            int | None, "The last so many run on the GPU; -1 for all. Default: what fits."
        ] = None,
        cpu_experts: Annotated[
            int | None, "Keep the experts of the first so many layers on the CPU; -1 for all."
        ] = None,
        gpu_bytes: Annotated[int | None, "Of the GPU's memory. Default: all that is free."] = None,
        progress: OnProgress | None = None,
    ) -> None:
        deterministic, lock = bool(deterministic), bool(lock)
        arguments = locals()
        options = engine_options({each.name: arguments[each.name] for each in ENGINE_OPTIONS})
        self._model = Model(model, options, progress)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._model.context

    def close(self) -> None:
        """Gives back the memory. Replies that are unfinished then raise ValueError."""
        self._model.engine.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @overload
    def generate(
        self, prompt: Prompt, *, n: Literal[1] = 1, **options: Unpack[GenerationOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Prompt, *, n: int, **options: Unpack[GenerationOptions]
    ) -> Completion | list[Completion]: ...
    def generate(
        self, prompt: Prompt, *, n: int = 1, **options: Unpack[GenerationOptions]
    ) -> Completion | list[Completion]:
        """With `n` above 1, a list of that many replies, which read the prompt once."""
        requests = self._model.prepare(prompt, options, integer("n", n, 1, MOST_CHOICES))
        replies = _complete(requests, have_one_prompt=True)
        return replies if n > 1 else replies[0]

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        each: Iterable[GenerationOptions] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Completion]:
        """Runs the prompts together, which is faster than one by one.

        `each` has options for each prompt, which go before those that all share.
        """
        if isinstance(prompts, str):
            raise TypeError("prompts is a string, but must be a list of prompts")
        prompts = list(prompts)
        owns = [options] * len(prompts) if each is None else list(each)
        if len(owns) != len(prompts) or not all(isinstance(own, Mapping) for own in owns):
            raise ValueError(f"each must be a list of {len(prompts)} mappings, one for each prompt")
        pairs = zip(prompts, owns, strict=True)
        return _complete([self._model.prepare(prompt, options | own)[0] for prompt, own in pairs])

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Stream:
        """Pieces that join to the text of `generate`. The rest is in its `.result` at the end."""
        return Stream(self._model.start(prompt, options))

    def astream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> AsyncStream:
        """The same for `async for`. It never holds up the event loop."""
        return AsyncStream(lambda: self._model.start(prompt, options))

    def tokenize(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> list[int]:
        """The tokens that `generate` would read, whether or not they fit the context."""
        return self._model.tokenize(prompt, options)

    def detokenize(self, token_ids: Sequence[int] | NDArray[np.integer[Any]]) -> str:
        """With the special tokens spelled out."""
        return self._model.require_tokenizer("text").spell_out(checked_tokens(token_ids))

    def logits(self, token_ids: Sequence[int] | NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        """The logits after each token: [tokens, vocabulary]."""
        return self._model.engine.logits(checked_tokens(token_ids))


def _complete(requests: list[Request], have_one_prompt: bool = False) -> list[Completion]:
    try:
        for request in requests:
            request.submit()
            while have_one_prompt and not (requests[0].token_ids or requests[0].finish_reason):
                request.advance()  # so that the others find it in the prefix cache
        for index, oldest in enumerate(requests):
            while not oldest.finish_reason:
                oldest.advance()
                # The others in this step may have reached a stop string.
                for request in requests[index + 1 : index + _native.MAX_STEP_SEQUENCES]:
                    if not request.finish_reason:
                        request.advance(wait=False)
    finally:
        for request in requests:
            request.close()
    return [request.complete() for request in requests]


ENGINE_OPTIONS = [
    parameter
    for parameter in inspect.signature(LLM).parameters.values()
    if get_origin(parameter.annotation) is Annotated
]
"""Each goes to the engine by its name, and is a flag of the commands, with its text as help."""
