"""A tokenizer beside a native encoder, for Embedder, Reranker, the command and the server."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._engine import engine_options, step_lock
from foveal._files import read_json
from foveal._hub import Location, find_model
from foveal._scalars import integer

if TYPE_CHECKING:
    from foveal._text.passages import Passage

T = TypeVar("T")
SizedT = TypeVar("SizedT", bound=Sized)
Vectors = NDArray[np.float32]

_CHUNK_TEXTS = 256
_CHUNK_CHARACTERS = 1 << 16


class Encoder:
    def __init__(
        self, name: Location, *, reranks: bool, device: str, quantize: str | None, exact: bool
    ) -> None:
        from foveal._text.passages import PassageTokenizer
        from foveal._text.tokenizer import load_tokenizer

        options = engine_options({"device": device, "quantize": quantize})
        self.path = find_model(name, with_modules=not reranks)
        self.reranks = reranks
        if (tokenizer := load_tokenizer(self.path)) is None:
            raise ValueError(f"{self.path} has no tokenizer.json")
        settings = _settings(self.path / "sentence_bert_config.json")
        length = settings.get("max_seq_length") or tokenizer.stated_length
        if length is not None:
            length = integer(f"max_seq_length of {self.path}", length, 1)
        yes, no = map(tokenizer.token_id, ("yes", "no"))
        answers = None if yes is None or no is None else (yes, no)
        self._loaded: _native.Encoder | None = _native.Encoder(
            self.path, options, reranks, answers, bool(exact), length
        )
        self.info = self._loaded.info
        if self.info.warning:
            warnings.warn(self.info.warning, stacklevel=3)
        self._passages = PassageTokenizer(
            tokenizer, self.info.context, bool(settings.get("do_lower_case"))
        )
        settings = _settings(self.path / "config_sentence_transformers.json")
        self._default_prompt = settings.get("default_prompt_name")
        self._prompts = settings.get("prompts") or {}
        if not isinstance(self._prompts, dict):
            raise ValueError(f"the prompts of {self.path} must map names to texts")
        self._asks = self.info.architecture in ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
        if reranks and self._asks and self.info.architecture != "qwen3":
            raise ValueError(f"of language models only Qwen3 reranks, and {name} is not one")

    def close(self) -> None:
        with step_lock:
            self._loaded = None

    def prompt(self, name: str | None) -> str:
        """As in sentence-transformers, every model has those two, which may be empty."""
        name = self._default_prompt if name is None else name
        prompts = {"query": "", "document": ""} | self._prompts
        if name is not None and name not in prompts:
            raise ValueError(f"prompt_name is {name!r}, but must be one of {', '.join(prompts)}")
        return str(prompts.get(name or "") or "")

    def tokenize(self, texts: Sequence[str], lead: str) -> "list[Passage]":
        """`lead` is the prompt or, for a reranker, the query."""
        if not self.reranks:
            return self._passages.singles(texts, lead)
        if self._asks:
            return self._passages.questions(lead, texts, self.prompt(None))
        return self._passages.pairs(self.prompt(None) + lead, texts)

    def run(self, texts: Sequence[_native.EncoderText]) -> Vectors:
        with step_lock:
            if self._loaded is None:
                raise ValueError("the model is closed")
            vectors = self._loaded.encode(texts).reshape(-1, self.info.size)
        if not np.isfinite(vectors).all():
            raise FloatingPointError("the model's outputs are not finite: its weights are damaged")
        return vectors

    def stream(self, texts: Iterable[str], lead: str, truncate: bool) -> Iterator[Vectors]:
        """A chunk at a time, each tokenized while the one before it runs."""
        done = cut = 0
        tokenized = (self.tokenize(chunk, lead) for chunk in chunks_of(texts))
        is_one_chunk = isinstance(texts, list) and next(chunks_of(texts), []) == texts
        for passages in tokenized if is_one_chunk else _one_ahead(tokenized):
            flags = [each.is_cut for each in passages]
            if not truncate and any(flags):
                raise ValueError(self.too_long(done + flags.index(True)))
            done, cut = done + len(flags), cut + sum(flags)
            yield self.run([each.tokens for each in passages])
        if cut:
            message = f"{cut} of {done} texts were cut to the model's {self.info.context} tokens"
            warnings.warn(message, stacklevel=4)

    def too_long(self, index: int) -> str:
        return f"the text at index {index} is longer than the model's {self.info.context} tokens"


def chunks_of(items: Iterable[SizedT], most: int = _CHUNK_CHARACTERS) -> Iterator[list[SizedT]]:
    chunk: list[SizedT] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += len(item)
        if size >= most or len(chunk) == _CHUNK_TEXTS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _one_ahead(items: Iterator[list[T]]) -> Iterator[list[T]]:
    with ThreadPoolExecutor(1, "tokenizer") as thread:
        futures = (thread.submit(lambda: next(items, [])) for _ in itertools.count())
        for future, _ in itertools.pairwise(futures):
            if not (item := future.result()):
                return
            yield item


def _settings(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
