"""/v1/completions"""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field, field_validator

from foveal._native import Score
from foveal._server.choice import Choice, Delta
from foveal._server.model import ServedModel, finite
from foveal._server.protocols.writer import ChoiceWriter, Events, Writer
from foveal._server.requests import MOST_LOGPROBS, Limit, Many, Sampled, Token
from foveal._text import infill
from foveal._text.grammar import grammar_of
from foveal._text.messages import Json
from foveal._text.parser import Syntax, continuing


class Request(Sampled):
    MOST_VALUES: ClassVar = 1 << 22  # for prompts of token ids

    prompt: Many[str | Many[Token]]
    max_tokens: Limit | None = 16
    suffix: str = ""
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
    choices, decode = choices_of(model, request), model.tokenizer.decode
    texts = (each if isinstance(each, str) else decode(each) for each in request.prompt)
    echoes = [text for text in texts for _ in range(request.n)] if request.echo else []
    return _Writer(model, request, choices, echoes)


def choices_of(
    model: ServedModel, request: Request, files: Sequence[tuple[str, str]] | None = None
) -> list[Choice]:
    """With a suffix, or any list of other `files`, it fills in the middle."""
    tokenizer, answer = model.tokenizer, request.answer()
    matcher = model.compile(None if answer is None else grammar_of(tokenizer, answer))
    if fills := bool(request.suffix) or files is not None:
        request.stop_token_ids += infill.end_tokens(tokenizer)
    choices: list[Choice] = []
    for prompt in request.prompt:
        if not fills:
            tokens = (
                tokenizer.encode(prompt, model.text_context) if isinstance(prompt, str) else prompt
            )
        elif isinstance(prompt, str) and not request.echo:
            tokens = infill.infill_prompt(
                tokenizer, prompt, request.suffix, model.text_context, files or ()
            )
        else:
            raise ValueError("suffix needs a prompt of text, and no echo")
        choices += model.choices(
            request,
            tokens,
            Syntax(follows_text=True) if fills else continuing(tokenizer, tokens),
            matcher,
            request.logprobs,
            first_index=len(choices),
            echo=request.echo,
        )
    return choices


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
