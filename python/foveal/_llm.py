"""Language models: prompts in, text out."""

import contextlib
import inspect
from collections.abc import Generator, Iterable, Sequence
from typing import Annotated, Any, Unpack, get_origin

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._engine import OnProgress, engine_options
from foveal._generation import GenerationOptions, checked_tokens
from foveal._hub import Location
from foveal._model import Model, Prompt
from foveal._reply import Completion, Piece


class LLM:
    """A model from a hub name, a folder or a GGUF file. Threads may share it, and so its steps.

    A prompt is a string (taken raw), a list of token ids, or a list of chat messages. `progress`
    is called as the weights load, with their bytes so far and in all.
    """

    def __init__(
        self,
        model: Location,
        *,
        device: Annotated[str, "cpu, cuda or webgpu. auto is the CPU."] = "auto",
        quantize: Annotated[
            str | None, "int8, q8_0 or q4_k, for weights not yet quantized."
        ] = None,
        kv_dtype: Annotated[str | None, "float32, float16, bfloat16 or int8 KV cache."] = None,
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

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Completion:
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[GenerationOptions]
    ) -> list[Completion]:
        """Runs the prompts together, which is faster than one by one."""
        if isinstance(prompts, str):
            raise TypeError("prompts is a string, but must be a list of prompts")
        with contextlib.ExitStack() as cleanup:
            requests = []
            for prompt in prompts:
                requests.append(self._model.start(prompt, options))
                cleanup.callback(requests[-1].close)
            for index, oldest in enumerate(requests):
                while not oldest.finish_reason:
                    oldest.advance()
                    # The others in this step may have reached a stop string.
                    for request in requests[index + 1 : index + _native.MAX_STEP_SEQUENCES]:
                        if not request.finish_reason:
                            request.advance(wait=False)
        return [request.complete() for request in requests]

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> Generator[Piece, None, None]:
        """Pieces that join to the text of `generate`. Closing or dropping it stops the work."""
        if options.get("tools"):
            raise ValueError("stream gives only text, and would lose the calls; use generate")
        return self._model.start(prompt, options).pieces()

    def logits(self, token_ids: Sequence[int] | NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        """The logits after each token: [tokens, vocabulary]."""
        return self._model.engine.logits(checked_tokens(token_ids))


ENGINE_OPTIONS = [
    parameter
    for parameter in inspect.signature(LLM).parameters.values()
    if get_origin(parameter.annotation) is Annotated
]
"""Each goes to the engine by its name, and is a flag of the commands, with its text as help."""
