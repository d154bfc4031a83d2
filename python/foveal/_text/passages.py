"""Tokens for embedding and reranking, cut to length as sentence-transformers cuts them."""

from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from foveal._native import EncoderText
from foveal._text.tokenizer import Tokenizer

_CHARACTERS_FOR_A_TOKEN = 8  # a first guess
_SPARE_TOKENS = 128  # more than cutting a text within a word changes

# What Qwen3's rerankers were trained on.
_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and"
    ' the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class Passage(NamedTuple):
    tokens: EncoderText
    is_cut: bool


class PassageTokenizer:
    def __init__(self, tokenizer: Tokenizer, length: int, lowers: bool) -> None:
        self._tokenizer = tokenizer
        self._length = length
        self._lowers = lowers
        self._cutting = tokenizer.copy()
        if length <= self._cutting.num_special_tokens_to_add(False):
            raise ValueError(f"a length of {length} tokens leaves no room for a text")
        self._cutting.enable_truncation(length)

    def singles(self, texts: Sequence[str], prompt: str) -> list[Passage]:
        opening = self._encode([self._start_of(prompt)])[0].ids if prompt else []
        if opening and opening[-1] in self._tokenizer.special_ids:
            opening.pop()
        return [
            Passage(EncoderText(each.ids, 0, min(len(opening), len(each))), bool(each.overflowing))
            for each in self._encode([self._start_of(prompt + text) for text in texts])
        ]

    def pairs(self, query: str, documents: Sequence[str]) -> list[Passage]:
        """The longer of the two is cut first."""
        query = self._start_of(query)
        return [
            Passage(EncoderText(each.ids, sum(each.type_ids)), bool(each.overflowing))
            for each in self._encode([(query, self._start_of(each)) for each in documents])
        ]

    def questions(self, query: str, documents: Sequence[str], instruction: str) -> list[Passage]:
        """For a language model to answer. Special tokens in the texts stay text."""
        opening, closing = map(self._tokenizer.encode_rendered, (_OPENING, _CLOSING))
        room = max(self._length - len(opening) - len(closing), 0)
        lead = f"<Instruct>: {instruction or _INSTRUCTION}\n<Query>: {self._start_of(query)}\n"
        bodies = (
            self._tokenizer.encode_literally(f"{lead}<Document>: {self._start_of(each)}")
            for each in documents
        )
        return [
            Passage(EncoderText(opening + body[:room] + closing), len(body) > room)
            for body in bodies
        ]

    def _start_of(self, text: str) -> str:
        """Enough to overflow the length if the whole does, so that a huge text costs little."""
        wanted = self._length + _SPARE_TOKENS
        size = _CHARACTERS_FOR_A_TOKEN * wanted
        while size < len(text) and len(self._tokenizer.encode_rendered(text[:size])) < wanted:
            size *= 4
        start = text[:size].lower() if self._lowers else text[:size]
        try:
            start.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"a text is not valid Unicode at character {error.start}") from None
        return start

    def _encode(self, inputs: Sequence[str | tuple[str, str]]) -> list[tokenizers.Encoding]:
        if len(inputs) == 1 and isinstance(inputs[0], str):  # which wakes no threads
            return [self._cutting.encode(inputs[0])]
        return list(self._cutting.encode_batch_fast(list(inputs)))
