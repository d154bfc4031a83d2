"""The model, as requests use it."""

import functools
from collections.abc import Callable, Sequence, Set

from llguidance import LLMatcher

from foveal._generation import sampling_of
from foveal._model import Model
from foveal._native import Generation
from foveal._server.choice import Choice
from foveal._server.dialects import Dialect
from foveal._server.errors import Refusal
from foveal._server.grammar import Constraint
from foveal._server.parser import Parser
from foveal._server.requests import Sampled
from foveal._server.vocabulary import Vocabulary
from foveal._text.detokenizer import TextStream


class ServedModel:
    def __init__(self, llm: Model, name: str) -> None:
        self.name = name
        self.context = llm.context
        self.engine = llm.engine
        self.check_characters = llm.check_characters
        self.tokenizer = llm.require_tokenizer("requests to a server")
        self.dialect = Dialect(self.tokenizer.template_source or "")
        added = self.tokenizer.added_tokens
        self._end_tokens = llm.end_tokens + [added[e] for e in self.dialect.ends if e in added]
        self._info = llm.info
        self.vocabulary = Vocabulary(self.tokenizer, self._info.vocabulary, self._end_tokens)

    def choices(
        self,
        request: Sampled,
        prompt: list[int],
        parser: Callable[[], Parser],
        *,
        first_index: int = 0,
        continues: bool = False,
        shown: Set[int] = frozenset(),
        scores: int | None = None,
        echo: bool = False,
        matcher: LLMatcher | None = None,
    ) -> list[Choice]:
        """`shown` are the special tokens that the parser reads."""
        if len(prompt) > self.context:
            message = f"the prompt has {len(prompt)} tokens, but the context holds {self.context}"
            raise Refusal(400, message, code="context_length_exceeded")
        decode = functools.partial(self.tokenizer.decode, shown=shown)
        before: Sequence[int] = prompt[-4:] if continues else []
        choices = []
        for index in range(request.n):
            generation = self._generation(request, prompt, index, matcher is not None)
            generation.scores, generation.score_prompt = scores, echo
            self.engine.check(generation)
            constraint = None if matcher is None else Constraint(matcher)
            if constraint:
                generation.constrain(constraint)
            stream = TextStream(decode, before, [])
            choices.append(
                Choice(first_index + index, prompt, generation, stream, parser(), constraint)
            )
        return choices

    def _generation(
        self, request: Sampled, prompt: list[int], index: int, ends: bool
    ) -> Generation:
        # -1 asks llama-server for a random seed.
        seed = None if request.seed in (None, -1) else ((request.seed or 0) + index) % 2**64
        generation = Generation(
            prompt,
            sampling_of(self._info.sampling, vars(request) | {"seed": seed}),
            None if request.max_tokens == -1 else request.max_tokens,
            self._end_tokens if ends or not request.ignore_eos else [],
        )
        generation.logit_bias = request.logit_bias
        return generation
