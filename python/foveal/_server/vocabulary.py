"""The bytes of each token."""

import math

from llguidance import LLTokenizer

from foveal._text.tokenizer import Tokenizer, any_of


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: list[int]) -> None:
        self.added = tokenizer.added_tokens
        size = max(size, tokenizer.size)
        ends = [token for token in end_tokens if token < size]
        self.guidance = LLTokenizer(tokenizer.definition, size, ends or None)
        self.markers = any_of(
            text for text, token in self.added.items() if self.guidance.is_special_token(token)
        )
        """The tokens that a grammar must name, since no text in it stands for them."""

    def bytes_of(self, token: int) -> bytes:
        return self.guidance.decode_bytes([token])

    def text_of(self, token: int) -> str:
        """Part of a character is spelled as OpenAI spells it."""
        own = self.bytes_of(token)
        try:
            return own.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if math.isfinite(logprob) else -9999.0
