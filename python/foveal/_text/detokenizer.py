"""Turning a reply's tokens into text as they arrive."""

import codecs
from collections.abc import Iterable

from foveal._text.tokenizer import Tokenizer, any_of

_SURROGATES = range(0xD800, 0xE000)


class Markers:
    """The tokens that give a reply its structure.

    While a reply is parsed, each is folded into a lone surrogate. No decoded text holds one, so
    text that only spells a marker is never taken for it.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str], only_special: bool) -> None:
        """Of the tokens that occur in `texts`."""
        pattern = tokenizer.special_pattern if only_special else tokenizer.marker_pattern
        found = dict.fromkeys(token for text in texts for token in pattern.findall(text))
        self._folds = dict(zip(found, map(chr, _SURROGATES), strict=False))
        self._pattern = any_of(self._folds)
        self.of_token = {tokenizer.added_tokens[text]: fold for text, fold in self._folds.items()}
        self.spelled = {ord(fold): text for text, fold in self._folds.items()}
        """For str.translate, as is `shown`."""
        self.shown = {
            fold: "" if tokenizer.added_tokens[text] in tokenizer.special_ids else text
            for fold, text in self.spelled.items()
        }

    def fold(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._folds[found[0]], text)


class Detokenizer:
    """Gives whole characters. Half of one at the end of a reply is dropped."""

    def __init__(self, tokenizer: Tokenizer, markers: Markers, follows_text: bool) -> None:
        self._tokenizer = tokenizer
        self._markers = markers.of_token
        self._follows_text = follows_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        if token in self._markers:
            return self._markers[token]
        if token in self._tokenizer.special_ids:
            return ""
        text = self._decoder.decode(self._tokenizer.bytes_of(token))
        is_whole = not self._decoder.getstate()[0]
        if not self._follows_text and text.startswith(" ") and is_whole:
            text = self._tokenizer.decode([token])  # SentencePiece drops a text's first space
        self._follows_text = True
        return text
