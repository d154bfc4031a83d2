"""One generation in flight."""

import weakref
from collections.abc import Generator
from typing import Literal

from foveal._engine import SharedEngine, checked
from foveal._native import Finish
from foveal._reply import Completion, Piece
from foveal._text.detokenizer import TextStream


class Request:
    def __init__(
        self, engine: SharedEngine, ticket: int, prompt_tokens: int, text: TextStream | None
    ) -> None:
        self._engine = engine
        self._ticket = ticket
        self._text = text
        self._pieces: list[Piece] = []
        self._unsent = 0  # where the tokens that are in no piece yet begin
        self.close = weakref.finalize(self, engine.close, ticket)
        self.prompt_tokens = prompt_tokens
        self.prefilled = 0
        self.steps = 0  # which give several tokens when draft tokens are accepted
        self.token_ids: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None

    def advance(self, wait: bool = True) -> list[Piece]:
        """Takes in what the engine has done, running it first if need be. Returns new pieces."""
        known = len(self._pieces)
        self.steps += wait
        for progress in map(checked, self._engine.receive(self._ticket, wait)):
            self.prefilled = progress.prefilled
            self._take(progress.token, progress.finish)
            if self.finish_reason:
                self.close()
                break
        return self._pieces[known:]

    def pieces(self) -> Generator[Piece, None, None]:
        try:
            while not self.finish_reason:
                yield from self.advance()
        finally:
            self.close()

    def text(self) -> str:
        return "".join(self._pieces)

    def complete(self) -> Completion:
        while not self.finish_reason:
            self.advance()
        return Completion(self.text(), self.token_ids, self.finish_reason, self.prompt_tokens)

    def _take(self, token: int | None, finish: Finish) -> None:
        text = ""
        if token is not None:
            self.token_ids.append(token)
            if self._text and finish != Finish.STOP:
                text = self._text.push(token)
        if finish == Finish.STOP or (self._text and self._text.stopped):
            self.finish_reason = "stop"
        elif finish == Finish.LENGTH:
            self.finish_reason = "length"
        if self.finish_reason and self._text:
            text += self._text.finish()
        unsent = self.token_ids[self._unsent :]
        if text or (unsent and (self.finish_reason or not self._text)):
            self._pieces.append(Piece(text, unsent))
            self._unsent = len(self.token_ids)
