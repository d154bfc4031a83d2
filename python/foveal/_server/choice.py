"""One reply of a request, from the engine's tokens to what a protocol sends."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from foveal._native import Finish, Generation, Progress, Score
from foveal._server.errors import Refusal, refusal_of
from foveal._text.constraint import Constraint
from foveal._text.parser import Parser
from foveal._text.parts import Part

Reason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass
class Delta:
    choice: "Choice"
    parts: list[Part] = field(default_factory=list)
    scores: list[tuple[int, Score]] = field(default_factory=list)
    finish: Reason | None = None
    has_end_token: bool = False

    def extend(self, later: "Delta") -> None:
        self.parts += later.parts
        self.scores += later.scores
        self.finish, self.has_end_token = later.finish, later.has_end_token


class Choice:
    def __init__(
        self,
        index: int,
        prompt: list[int],
        begin: Callable[[list[int]], tuple[Generation, Constraint | None]],
        parser: Parser,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.parser = parser
        self.token_ids: list[int] = []
        self.reasoning_tokens = 0
        self.cached_tokens = self.draft_tokens = self.accepted_draft_tokens = 0
        self.finish: Reason | None = None
        self.prefill_seconds = self.decode_seconds = 0.0
        self._made = time.perf_counter()
        self._begin = begin
        self._constraint: Constraint | None = None
        self._scored = 1  # tokens of the prompt, whose first has no score
        self._replaying = 0
        self._counted = 0, 0  # draft tokens of the latest generation, and those accepted

    def generation(self) -> Generation:
        """One that was held back is first forced through its tokens so far.

        Putting those in the prompt would be quicker, but would reset its seed and its penalties.
        """
        self._replaying, self._counted = len(self.token_ids), (0, 0)
        generation, self._constraint = self._begin(self.token_ids.copy())
        return generation

    def take(self, news: list[Progress]) -> Delta:
        delta, elapsed = Delta(self), time.perf_counter() - self._made
        if not self.token_ids:
            self.prefill_seconds = elapsed
        self.decode_seconds = elapsed - self.prefill_seconds
        for progress in news:
            token, finish = progress.token, progress.finish
            self._check(finish)
            if self._replaying:
                self._replaying -= token is not None
                continue
            if not self.token_ids:
                self.cached_tokens = progress.cached
            self._take_scores(progress, delta)
            if token is not None:
                self.token_ids.append(token)
                self.draft_tokens += progress.draft_tokens - self._counted[0]
                self.accepted_draft_tokens += progress.accepted_draft_tokens - self._counted[1]
                self._counted = progress.draft_tokens, progress.accepted_draft_tokens
                self.reasoning_tokens += self.parser.is_reasoning
            delta.parts += self.parser.take(token, finish)
            delta.has_end_token = finish == Finish.STOP
            if self.parser.stopped or delta.has_end_token:
                self.finish = "tool_calls" if self.parser.has_calls else "stop"
            elif finish == Finish.LENGTH:
                self.finish = "length"
            if self.finish:
                break
        delta.finish = self.finish
        return delta

    def _check(self, finish: Finish) -> None:
        if finish == Finish.OUT_OF_MEMORY:
            raise Refusal(503, "memory ran out during this reply")
        if finish != Finish.NOT_FINITE:
            return
        try:
            if self._constraint:
                self._constraint.check()
        except ValueError as error:
            raise refusal_of(error) from None
        raise Refusal(500, "the model's logits are not finite, or every token is forbidden")

    def _take_scores(self, progress: Progress, delta: Delta) -> None:
        if not (scores := progress.scores):
            return
        new = [] if progress.token is None else [progress.token]
        first, self._scored = self._scored, self._scored + len(scores) - len(new)
        delta.scores += zip(self.prompt[first : self._scored] + new, scores, strict=True)
