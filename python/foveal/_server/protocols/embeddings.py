"""Embeddings as OpenAI and Ollama give them, and reranking as Cohere, Jina and vLLM do."""

import base64
import uuid
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, Field

from foveal._encoder import Encoder, Vectors, chunks_of
from foveal._native import EncoderText
from foveal._server.errors import Refusal
from foveal._server.requests import Fields, Many, Token
from foveal._text.messages import Json
from foveal._text.passages import Passage

MOST_TEXTS = 4096

Positive = Annotated[int, Field(ge=1)]


class Encoding(Fields):
    RERANKS: ClassVar = False

    model: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | None = None
    """vLLM's way to ask for that."""

    def texts(self, encoder: Encoder) -> list[EncoderText]:
        passages = self._passages(encoder)
        flags = [each.is_cut for each in passages]
        if any(flags) and not (self.truncate or self.truncate_prompt_tokens):
            message = f"{encoder.too_long(flags.index(True))}; set truncate to true to cut it"
            raise Refusal(400, message, code="context_length_exceeded")
        return [each.tokens for each in passages]

    @abstractmethod
    def _passages(self, encoder: Encoder) -> list[Passage]: ...

    @abstractmethod
    def answer(self, encoder: Encoder, name: str, vectors: Vectors, tokens: int) -> Json: ...


def _tokenized(encoder: Encoder, texts: list[str], lead: str) -> list[Passage]:
    return [each for chunk in chunks_of(texts) for each in encoder.tokenize(chunk, lead)]


def _check_count(name: str, items: list[Any]) -> None:
    if len(items) > MOST_TEXTS:
        raise Refusal(400, f"{name} has {len(items)} texts, but the limit is {MOST_TEXTS}", name)


class Embeddings(Encoding):
    input: str | Many[Token] | Many[str] | Many[Many[Token]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    prompt_name: str | None = None

    def _passages(self, encoder: Encoder) -> list[Passage]:
        size, context = encoder.info.size, encoder.info.context
        if (self.dimensions or size) > size:
            raise Refusal(400, f"dimensions is over the model's {size}", "dimensions")
        if self.input == []:
            raise Refusal(400, "input is an empty list", "input")
        is_one = isinstance(self.input, str) or isinstance(self.input[0], int)
        items: Any = [self.input] if is_one else self.input
        _check_count("input", items)
        if isinstance(items[0], str):
            return _tokenized(encoder, items, encoder.prompt(self.prompt_name))
        if (largest := max(max(each, default=0) for each in items)) >= encoder.info.vocabulary:
            message = (
                f"token {largest} is not one of this model's; LangChain sends OpenAI's tokens"
                " unless check_embedding_ctx_length is False"
            )
            raise Refusal(400, message, "input")
        return [Passage(EncoderText(each[:context]), len(each) > context) for each in items]

    def answer(self, encoder: Encoder, name: str, vectors: Vectors, tokens: int) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._spelled(vector)}
            for index, vector in enumerate(self._shortened(encoder, vectors))
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": name, "usage": usage}

    def _spelled(self, vector: Vectors) -> Any:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.tobytes()).decode()
        return vector.tolist()

    def _shortened(self, encoder: Encoder, vectors: Vectors) -> Vectors:
        kept = vectors[:, : self.dimensions]
        return _unit(kept) if kept.shape != vectors.shape and encoder.info.normalizes else kept


class OllamaEmbed(Embeddings):
    """Ollama cuts unless told not to, and always normalizes."""

    truncate: bool = True

    def answer(self, encoder: Encoder, name: str, vectors: Vectors, tokens: int) -> Json:
        embeddings = _unit(vectors[:, : self.dimensions]).tolist()
        return {"model": name, "embeddings": embeddings, "prompt_eval_count": tokens}


def _unit(vectors: Vectors) -> Vectors:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / lengths.clip(1e-12), np.float32)


class _Document(Fields):
    text: str


class Rerank(Encoding):
    RERANKS: ClassVar = True

    query: str
    documents: Many[str | _Document] = Field(validation_alias=AliasChoices("documents", "texts"))
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True

    def _text(self, index: int) -> str:
        document = self.documents[index]
        return document if isinstance(document, str) else document.text

    def _passages(self, encoder: Encoder) -> list[Passage]:
        _check_count("documents", self.documents)
        if encoder.info.size != 1:
            raise Refusal(400, f"the model has {encoder.info.size} labels, but ranking takes one")
        return _tokenized(encoder, list(map(self._text, range(len(self.documents)))), self.query)

    def answer(self, encoder: Encoder, name: str, vectors: Vectors, tokens: int) -> Json:
        logits = vectors[:, 0].astype(np.float64)
        scores = np.exp(-np.logaddexp(0, -logits))
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": self._text(index)}} if self.return_documents else {})
            for index in np.argsort(-logits, kind="stable")[: self.top_n or None].tolist()
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {
            "id": f"rerank-{uuid.uuid4().hex}",
            "model": name,
            "results": results,
            "usage": usage,
        }
