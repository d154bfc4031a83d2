"""Which tokens may come next."""

from collections.abc import Sequence

from llguidance import LLMatcher, LLTokenizer

from foveal._text.grammar import Grammar
from foveal._text.tokenizer import Tokenizer


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Sequence[int]) -> None:
        size = max(size, tokenizer.size)
        ends = [token for token in end_tokens if token < size]
        self._tokenizer = LLTokenizer(tokenizer.definition, size, ends or None)

    def compile(self, grammar: Grammar) -> LLMatcher:
        matcher = LLMatcher(
            self._tokenizer, LLMatcher.grammar_from_lark(grammar.lark()), log_level=0
        )
        matcher.compute_bitmask()  # which is where some mistakes show
        _check(matcher)
        if not matcher.consume_tokens(self._tokenizer.greedy_tokenize(grammar.written)):
            raise ValueError("the message to be continued does not begin as the schema demands")
        return matcher


class Constraint:
    """The engine calls it before each token of one reply, for a bit for each token allowed."""

    def __init__(
        self,
        size: int,
        matcher: LLMatcher | None = None,
        min_tokens: int = 0,
        end_tokens: Sequence[int] = (),
        replayed: Sequence[int] = (),
    ) -> None:
        """The reply begins with the `replayed` tokens, and does not end before `min_tokens`."""
        self._all = b"\xff" * (size // 8 + 1)
        self._matcher = matcher and matcher.deep_copy()
        self._min_tokens = min_tokens
        self._end_tokens = [token for token in end_tokens if token < size]
        self._replayed = replayed
        self._tokens = 0

    def __call__(self, last: int | None) -> bytes:
        matcher = self._matcher
        if last is not None:
            self._tokens += 1
            if matcher:
                matcher.consume_token(last)
        if self._tokens < len(self._replayed):
            byte, bit = divmod(self._replayed[self._tokens], 8)
            return bytes(byte) + bytes([1 << bit])
        allowed = matcher.compute_bitmask() if matcher else self._all
        if matcher and matcher.is_error():
            return b""
        if self._tokens >= self._min_tokens:
            return allowed
        others = bytearray(allowed)
        for token in self._end_tokens:
            others[token // 8] &= ~(1 << token % 8)
        return bytes(others) if others.count(0) < len(others) else allowed  # a grammar may be done

    def check(self) -> None:
        """Raises if the grammar is why no token was allowed."""
        if self._matcher:
            _check(self._matcher)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise ValueError(f"the schema or grammar cannot be followed: {cause}")
