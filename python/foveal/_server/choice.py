"""One reply of a request, from the engine's tokens to what a protocol sends."""

from dataclasses import dataclass, field
from typing import Literal

from foveal._native import Finish, Generation, Progress, Score
from foveal._server.errors import Refusal
from foveal._server.grammar import Constraint
from foveal._server.parser import Parser, Part
from foveal._text.detokenizer import TextStream


@dataclass
class Delta:
    choice: "Choice"
    parts: list[Part] = field(default_factory=list)
    scores: list[tuple[int, Score]] = field(default_factory=list)


@dataclass(eq=False)
class Choice:
    index: int
    prompt: list[int]
    generation: Generation
    stream: TextStream
    parser: Parser
    constraint: Constraint | None = None

    parts: list[Part] = field(default_factory=list)
    scores: list[tuple[int, Score]] = field(default_factory=list)
    tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    finish: Literal["stop", "length", "tool_calls"] | None = None
    has_end_token: bool = False

    def take(self, news: list[Progress]) -> Delta:
        delta = Delta(self)
        for progress in news:
            self._check(progress.finish)
            self.cached_tokens = progress.cached
            self._take_scores(progress, delta)
            text = ""
            self.has_end_token = progress.finish == Finish.STOP
            if progress.token is not None:
                self.tokens += 1
                self.reasoning_tokens += self.parser.is_reasoning
                text = "" if self.has_end_token else self.stream.push(progress.token)
            parts = list(self.parser.push(text, last=progress.finish != Finish.NONE))
            self.parts += parts
            delta.parts += parts
            if self.parser.stopped or self.has_end_token:
                self.finish = "tool_calls" if any(part.call for part in self.parts) else "stop"
            elif progress.finish == Finish.LENGTH:
                self.finish = "length"
            if self.finish:
                break
        return delta

    def _check(self, finish: Finish) -> None:
        if finish == Finish.OUT_OF_MEMORY:
            raise Refusal(503, "memory ran out during this reply")
        if finish != Finish.NOT_FINITE:
            return
        if self.constraint and (cause := self.constraint.error()):
            raise Refusal(400, f"the schema cannot be followed: {cause}")
        raise Refusal(500, "the model's logits are not finite")

    def _take_scores(self, progress: Progress, delta: Delta) -> None:
        if not (scores := progress.scores):
            return
        first = 1 + len(self.scores)
        new = [] if progress.token is None else [progress.token]
        tokens = self.prompt[first : first + len(scores) - len(new)] + new
        pairs = list(zip(tokens, scores, strict=True))
        self.scores += pairs
        delta.scores += pairs
