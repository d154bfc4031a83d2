"""/v1/completions"""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field, field_validator

from foveal._native import Score
from foveal._server.choice import Choice, Delta
from foveal._server.model import ServedModel, finite
from foveal._server.protocols.writer import ChoiceWriter, Events, Writer
from foveal._server.requests import MOST_LOGPROBS, Limit, Many, Sampled, Token
from foveal._text.grammar import grammar_of
from foveal._text.messages import Json
from foveal._text.parser import continuing


class Request(Sampled):
    MOST_VALUES: ClassVar = 1 << 22  # for prompts of token ids

    prompt: Many[str | Many[Token]]
    max_tokens: Limit | None = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_many(cls, prompt: Any) -> Any:
        is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if is_many else [prompt]

    def replies(self) -> int:
        return self.n * len(self.prompt)


def start(model: ServedModel, request: Request) -> Writer:
    tokenizer, answer = model.tokenizer, request.answer()
    matcher = model.compile(None if answer is None else grammar_of(tokenizer, answer))
    choices: list[Choice] = []
    echoes: list[str] = []
    for prompt in request.prompt:
        tokens = tokenizer.encode(prompt, model.text_context) if isinstance(prompt, str) else prompt
        choices += model.choices(
            request,
            tokens,
            continuing(tokenizer, tokens),
            matcher,
            request.logprobs,
            first_index=len(choices),
            echo=request.echo,
        )
        if request.echo:
            echoes += [prompt if isinstance(prompt, str) else tokenizer.decode(prompt)] * request.n
    return _Writer(model, request, choices, echoes)


class _Writer(ChoiceWriter):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: ServedModel, request: Request, choices: list[Choice], echoes: list[str]
    ) -> None:
        super().__init__(model, request, choices)
        self._scored = request.logprobs is not None
        self._echoes = dict(enumerate(echoes))  # that are still to be sent
        self._offsets = [0] * len(choices)

    def opening(self) -> Events:
        return []

    def events(self, delta: Delta) -> Events:
        if delta.parts or delta.scores or delta.finish:
            yield self._chunk([self._whole(delta)])

    def _whole(self, delta: Delta) -> Json:
        choice = delta.choice
        echo = self._echoes.pop(choice.index, None)
        first = [] if echo is None else [(choice.prompt[0], None)]
        return {
            "index": choice.index,
            "text": (echo or "") + "".join(part.text for part in delta.parts),
            "logprobs": self._logprobs(choice, [*first, *delta.scores]) if self._scored else None,
            "finish_reason": delta.finish,
        }

    def _logprobs(self, choice: Choice, scores: Sequence[tuple[int, Score | None]]) -> Json:
        offsets = []
        for token, _ in scores:
            offsets.append(self._offsets[choice.index])
            own = self._model.tokenizer.bytes_of(token)
            self._offsets[choice.index] += sum(byte & 0xC0 != 0x80 for byte in own)  # characters
        return {
            "tokens": [self._model.spell(token) for token, _ in scores],
            "token_logprobs": [score and finite(score.logprob) for _, score in scores],
            "top_logprobs": [score and self._likeliest(token, score) for token, score in scores],
            "text_offset": offsets,
        }

    def _likeliest(self, token: int, score: Score) -> dict[str, float]:
        found: dict[str, float] = {}
        for each, logprob in [*score.likeliest, (token, score.logprob)]:
            found.setdefault(self._model.spell(each), finite(logprob))
        return found
