"""What a generation gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Logprob:
    """Natural, and the model's own: before bias, penalties and temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """Of the likeliest tokens in its place, the likeliest first."""


@dataclass(frozen=True)
class Completion:
    text: str
    """Without reasoning, special tokens or a stop string. Empty if the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, with the end token if there was one."""
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """As a message holds them. Arguments that are cut short or malformed stay a string."""
    cached_tokens: int = field(default=0, compare=False)
    """Of the prompt, which did not need computing."""
    draft_tokens: int = field(default=0, compare=False)
    accepted_draft_tokens: int = field(default=0, compare=False)
    logprobs: list[Logprob] | None = None
    """One for each of `token_ids`, if they were asked for."""


class Piece(str):
    """Whole characters of a reply. Empty only at the end, or if the model has no tokenizer."""

    token_ids: list[int]
    """The tokens generated since the piece before."""

    def __new__(cls, text: str, token_ids: Sequence[int] = ()) -> Self:
        piece = super().__new__(cls, text)
        piece.token_ids = list(token_ids)
        return piece
