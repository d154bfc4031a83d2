"""Embedding models and rerankers: texts in, vectors or scores out."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Self

import numpy as np

from foveal._encoder import Encoder, Vectors
from foveal._hub import Location

_LONG_WORK = 1 << 17  # characters


class _Model:
    _RERANKS: ClassVar[bool]

    def __init__(
        self,
        model: Location,
        *,
        device: str = "auto",
        quantize: str | None = None,
        exact: bool = False,
    ) -> None:
        self._encoder = Encoder(
            model, reranks=self._RERANKS, device=device, quantize=quantize, exact=exact
        )

    @property
    def context(self) -> int:
        """The most tokens of a text, or of a query and a document together."""
        return self._encoder.info.context

    def close(self) -> None:
        """Gives back the memory."""
        self._encoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _encode(self, name: str, given: Iterable[str], lead: str, truncate: bool) -> Vectors:
        if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
            raise TypeError(f"{name} is a {type(given).__name__}, but must be a list of strings")
        texts = list(given)
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise TypeError(f"{name}[{index}] is a {type(text).__name__}, but must be a string")
        out = np.empty((len(texts), self._encoder.info.size), np.float32)
        chunks = self._encoder.stream(texts, lead, truncate)
        done = 0
        for vectors in _with_bar(chunks, texts) if sum(map(len, texts)) > _LONG_WORK else chunks:
            out[done : (done := done + len(vectors))] = vectors
        return out


def _with_bar(chunks: Iterable[Vectors], texts: list[str]) -> Iterable[Vectors]:
    from foveal._progress import progress

    with progress("encoding") as update:
        done = 0
        for vectors in chunks:
            update(done := done + len(vectors), len(texts))
            yield vectors


class Embedder(_Model):
    """An embedding model from a hub name, a folder or a GGUF file. Threads may share it.

    `exact` keeps to float32 where 16-bit integers would multiply faster.
    """

    _RERANKS = False

    @property
    def size(self) -> int:
        """Of each vector."""
        return self._encoder.info.size

    def embed(
        self, texts: str | Iterable[str], *, prompt_name: str | None = None, truncate: bool = True
    ) -> Vectors:
        """Gives float32 [texts, size], or [size] for one string.

        A text that is too long is cut, with a warning, or without `truncate` is an error.
        """
        prompt = self._encoder.prompt(prompt_name)
        vectors = self._encode(
            "texts", [texts] if isinstance(texts, str) else texts, prompt, truncate
        )
        return vectors[0] if isinstance(texts, str) else vectors


class Reranker(_Model):
    """A cross-encoder, or a Qwen3 reranker. Its options are as for Embedder."""

    _RERANKS = True

    def score(self, query: str, documents: Iterable[str], *, truncate: bool = True) -> Vectors:
        """Gives float32 logits [documents], or [documents, labels] if the model has several."""
        if not isinstance(query, str):
            raise TypeError(f"query is a {type(query).__name__}, but must be a string")
        logits = self._encode("documents", documents, query, truncate)
        return logits[:, 0] if logits.shape[1] == 1 else logits
