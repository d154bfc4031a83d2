"""One generation in flight."""

import weakref
from typing import TYPE_CHECKING, Any, Literal

from foveal._engine import SharedEngine, checked
from foveal._native import Finish, Generation
from foveal._reply import Completion, Logprob, Piece
from foveal._text.messages import read_arguments

if TYPE_CHECKING:
    from foveal._text.constraint import Constraint
    from foveal._text.parser import Parser
    from foveal._text.parts import Part


class Request:
    def __init__(
        self,
        engine: SharedEngine,
        generation: Generation,
        prompt_tokens: int,
        parser: "Parser | None",
        constraint: "Constraint | None" = None,
    ) -> None:
        self._engine = engine
        self._generation = generation
        self._tickets: list[int] = []  # one, once it is submitted
        self._parser = parser
        self._constraint = constraint
        self._calls: dict[str, list[Part]] = {}
        self._pieces: list[Piece] = []
        self._unsent = 0  # where the tokens that are in no piece yet begin
        self._logprobs: list[Logprob] | None = None if generation.scores is None else []
        weakref.finalize(self, _close, engine, self._tickets)
        self.is_closed = False
        self.prompt_tokens = prompt_tokens
        self.prefilled = 0
        self.cached_tokens = self.draft_tokens = self.accepted_draft_tokens = 0
        self.steps = 0  # which give several tokens when draft tokens are accepted
        self.token_ids: list[int] = []
        self.reasoning: list[str] = []
        self.finish_reason: Literal["stop", "length"] | None = None

    def submit(self) -> None:
        self._engine.submit(self._generation, self._tickets)
        del self._generation  # which has a copy of the prompt

    def close(self) -> None:
        self.is_closed = True
        _close(self._engine, self._tickets)

    def advance(self, wait: bool = True) -> list[Piece]:
        """Takes in what the engine has done, running it first if need be. Returns new pieces."""
        known = len(self._pieces)
        self.steps += wait
        for progress in self._engine.receive(self._tickets[0], wait):
            if progress.finish == Finish.NOT_FINITE and self._constraint:
                self._constraint.check()
            self.prefilled = checked(progress).prefilled
            if not self.token_ids:
                self.cached_tokens = progress.cached
            if progress.token is not None:
                self.draft_tokens = progress.draft_tokens
                self.accepted_draft_tokens = progress.accepted_draft_tokens
                if self._logprobs is not None:
                    (score,) = progress.scores
                    top = dict(score.likeliest)
                    self._logprobs.append(Logprob(progress.token, score.logprob, top))
            self._take(progress.token, progress.finish)
            if self.finish_reason:
                self.close()
                break
        return self._pieces[known:]

    def text(self) -> str:
        return "".join(self._pieces)

    def complete(self) -> Completion:
        while not self.finish_reason:
            self.advance()
        reasoning, calls = "".join(self.reasoning), list(map(_tool_call, self._calls.values()))
        return Completion(
            self.text(),
            self.token_ids,
            self.finish_reason,
            self.prompt_tokens,
            reasoning,
            calls,
            self.cached_tokens,
            self.draft_tokens,
            self.accepted_draft_tokens,
            self._logprobs,
        )

    def _take(self, token: int | None, finish: Finish) -> None:
        parser, text = self._parser, ""
        if token is not None:
            self.token_ids.append(token)
        for part in parser.take(token, finish) if parser else ():
            if part.kind == "text":
                text += part.text
            elif part.kind == "reasoning":
                self.reasoning.append(part.text)
            else:
                self._calls.setdefault(part.call_id, []).append(part)
        if finish == Finish.STOP or (parser and parser.stopped):
            self.finish_reason = "stop"
        elif finish == Finish.LENGTH:
            self.finish_reason = "length"
        has_unsent = self._unsent < len(self.token_ids)
        if text or (has_unsent and (self.finish_reason or not parser)):
            self._pieces.append(Piece(text, self.token_ids[self._unsent :]))
            self._unsent = len(self.token_ids)


def _close(engine: SharedEngine, tickets: list[int]) -> None:
    engine.close(*tickets)


def _tool_call(parts: "list[Part]") -> dict[str, Any]:
    text = "".join(part.text for part in parts)
    arguments = read_arguments(text)
    function = {"name": parts[0].name, "arguments": text if arguments is None else arguments}
    return {"id": parts[0].call_id, "type": "function", "function": function}
