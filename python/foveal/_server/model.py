"""The model, as requests use it."""

import math
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

from llguidance import LLMatcher

from foveal._generation import GenerationOptions, sampling_of
from foveal._model import Model
from foveal._native import ENDLESS, Generation, Image
from foveal._server.choice import Choice, Delta
from foveal._server.requests import ChatBody, Sampled
from foveal._server.store import Store
from foveal._text.constraint import Constraint
from foveal._text.conversation import Conversation
from foveal._text.grammar import Grammar
from foveal._text.messages import Json
from foveal._text.parser import Parser, Syntax
from foveal._text.tokenizer import PromptTooLong

MOST_TOKENS_OF_TEXT = 1 << 20  # where the context sets no limit
MOST_PROMPT_TOKENS = 1 << 25  # of all the choices of one prompt, each of which has a copy


class ServedModel:
    def __init__(self, llm: Model, name: str, defaults: GenerationOptions, store: Store) -> None:
        self.name = name
        self.context = llm.context
        self.text_context = MOST_TOKENS_OF_TEXT if llm.context == ENDLESS else llm.context
        self.tokenizer = llm.require_tokenizer("requests to a server")
        self.store = store
        self.engine = llm.engine
        self._size = llm.info.vocabulary
        self._llm = llm
        self._end_tokens = llm.end_tokens + llm.dialect.end_tokens
        self._compiler = llm.compiler  # now, since building it holds up every thread
        self.sampling = sampling_of(llm.info.sampling, defaults)
        self._max_tokens = defaults.get("max_tokens")
        self._variables = dict(defaults.get("template_arguments") or {})
        self.engine.check(Generation([0], self.sampling, self._max_tokens, []))

    def conversation(self, request: ChatBody, counting: bool = False) -> Conversation:
        """Clients count in order to learn how far over the context they are."""
        chat = request.chat(self._variables, self._llm.image_parts(reads_files=False))
        most = max(self.text_context, MOST_TOKENS_OF_TEXT) if counting else self.text_context
        return self._llm.conversation(chat, most)

    def chat_choices(self, request: ChatBody) -> list[Choice]:
        conversation = self.conversation(request)
        self._check_length(conversation.prompt)
        matcher = self.compile(conversation.grammar())
        scores = request.top_logprobs if request.logprobs or request.top_logprobs else None
        prompt, syntax = conversation.prompt, conversation.syntax
        return self.choices(request, prompt, syntax, matcher, scores, images=conversation.images)

    def compile(self, grammar: Grammar | None) -> LLMatcher | None:
        return None if grammar is None else self._compiler.compile(grammar)

    def choices(
        self,
        request: Sampled,
        prompt: list[int],
        syntax: Syntax,
        matcher: LLMatcher | None,
        scores: int | None,
        *,
        first_index: int = 0,
        echo: bool = False,
        images: Mapping[int, Image] = MappingProxyType({}),
    ) -> list[Choice]:
        self._check_length(prompt)
        if request.n * len(prompt) > MOST_PROMPT_TOKENS:
            raise ValueError(f"n times the prompt's tokens may be at most {MOST_PROMPT_TOKENS}")
        if max(request.stop_token_ids, default=0) >= self._size:
            raise ValueError("stop_token_ids has a token that is outside the vocabulary")
        ends = request.stop_token_ids + self._end_tokens * (bool(matcher) or not request.ignore_eos)
        limit = self._max_tokens if request.max_tokens is None else request.max_tokens

        def begin(index: int, replayed: list[int]) -> tuple[Generation, Constraint | None]:
            # -1 asks llama-server for a random seed.
            seed = None if request.seed in (None, -1) else ((request.seed or 0) + index) % 2**64
            sampling = sampling_of(self.sampling, vars(request) | {"seed": seed})
            generation = Generation(prompt, sampling, None if limit == -1 else limit, ends)
            generation.logit_bias = request.logit_bias
            generation.scores, generation.score_prompt = scores, echo and not replayed
            for first_token, image in images.items():
                generation.add_image(first_token, image)
            if not (matcher or request.min_tokens or replayed):
                return generation, None
            constraint = Constraint(self._size, matcher, request.min_tokens, ends, replayed)
            generation.constrain(constraint)
            return generation, constraint

        self.engine.check(begin(0, [])[0])
        parser = partial(Parser, self.tokenizer, syntax, request.stop, request.min_tokens)
        return [
            Choice(first_index + index, prompt, partial(begin, index), parser())
            for index in range(request.n)
        ]

    def logprobs(self, delta: Delta) -> list[Json]:
        """Of a chat's tokens, as OpenAI and Ollama list them."""

        def entry(token: int, logprob: float) -> Json:
            own = list(self.tokenizer.bytes_of(token))
            return {"token": self.spell(token), "logprob": finite(logprob), "bytes": own}

        return [
            entry(token, score.logprob) | {"top_logprobs": [entry(*it) for it in score.likeliest]}
            for token, score in (delta.scores[:-1] if delta.has_end_token else delta.scores)
        ]

    def spell(self, token: int) -> str:
        """Part of a character is spelled as OpenAI spells it."""
        own = self.tokenizer.bytes_of(token)
        try:
            return own.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)

    def _check_length(self, prompt: list[int]) -> None:
        if len(prompt) > self.context:
            raise PromptTooLong(len(prompt), self.context)


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if math.isfinite(logprob) else -9999.0
