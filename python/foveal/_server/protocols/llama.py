"""llama-server's own routes: /infill, /tokenize, /detokenize, /apply-template and /props."""

from typing import ClassVar

from pydantic import Field

import foveal
from foveal._server.catalog import Card
from foveal._server.choice import Delta
from foveal._server.model import MOST_TOKENS_OF_TEXT, ServedModel
from foveal._server.protocols import completions
from foveal._server.protocols.writer import Events, Writer
from foveal._server.requests import Body, ChatBody, Fields, Many, Sampled, Token
from foveal._text.messages import Json
from foveal._text.parts import text_in


class Tokenize(Body):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body):
    MOST_VALUES: ClassVar = MOST_TOKENS_OF_TEXT

    tokens: Many[Token] = []


def tokenize(model: ServedModel, request: Tokenize) -> Json:
    tokenizer = model.tokenizer
    text = request.content if request.parse_special else tokenizer.defuse(request.content)
    tokens = tokenizer.encode_rendered(text, MOST_TOKENS_OF_TEXT)
    if request.add_special and tokens[: len(opening := tokenizer.encode(""))] != opening:
        tokens = opening + tokens
    if not request.with_pieces:
        return {"tokens": tokens}
    entries = {
        token: {"id": token, "piece": _piece(tokenizer.bytes_of(token))} for token in {*tokens}
    }
    return {"tokens": [entries[token] for token in tokens]}


def _piece(own: bytes) -> str | list[int]:
    try:
        return own.decode()
    except UnicodeDecodeError:
        return list(own)


def detokenize(model: ServedModel, request: Detokenize) -> Json:
    return {"content": model.tokenizer.spell_out(request.tokens)}


def apply_template(model: ServedModel, request: ChatBody) -> Json:
    return {"prompt": model.conversation(request, counting=True).text}


def properties(model: ServedModel, card: Card, slots: int) -> Json:
    sampling, named = model.sampling, model.tokenizer.named_tokens
    names = "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"
    settings = {name: round(getattr(sampling, name), 6) for name in names}
    settings["repeat_penalty"] = round(sampling.repetition_penalty, 6)
    return {
        "default_generation_settings": {"n_ctx": model.text_context, "params": settings},
        "total_slots": slots,
        "model_alias": card.name,
        "model_path": card.name,
        "modalities": {"vision": card.sees, "audio": False},
        "chat_template": card.template or "",
        "bos_token": named.get("bos_token", ""),
        "eos_token": named.get("eos_token", ""),
        "build_info": f"foveal {foveal.__version__}",
    }


class _File(Fields):
    filename: str = "tmp"
    text: str


class Infill(Sampled):
    input_prefix: str
    input_suffix: str
    input_extra: Many[_File] = Field([], max_length=4096)
    prompt: str = ""
    """Follows the prefix."""
    n: int = Field(1, ge=1, le=1)
    n_indent: int = 0
    """Only a hint of where to stop, which editors always send."""


def infill(model: ServedModel, request: Infill) -> Writer:
    shared = {name: getattr(request, name) for name in Sampled.model_fields}
    completion = completions.Request.model_construct(
        **shared, prompt=[request.input_prefix + request.prompt], suffix=request.input_suffix
    )
    files = [(file.filename, file.text) for file in request.input_extra]
    return _Writer(model, request, completions.choices_of(model, completion, files))


class _Writer(Writer):
    def opening(self) -> Events:
        return []

    def events(self, delta: Delta) -> Events:
        if text := text_in(delta.parts, "text"):
            yield {"index": 0, "content": text, "stop": False}

    def closing(self) -> Events:
        yield self._ending("")

    def result(self, wholes: list[Delta]) -> Json:
        return self._ending(text_in(wholes[0].parts, "text"))

    def _ending(self, text: str) -> Json:
        (choice,) = self.choices
        word, generated = choice.parser.stop_string, len(choice.token_ids)
        computed = len(choice.prompt) - choice.cached_tokens
        return {
            "index": 0,
            "content": text,
            "model": self._model.name,
            "stop": True,
            "stop_type": "limit" if choice.finish == "length" else "word" if word else "eos",
            "stopping_word": word or "",
            "truncated": False,
            "tokens_evaluated": len(choice.prompt),
            "tokens_predicted": generated,
            "tokens_cached": choice.cached_tokens,
            "timings": {"cache_n": choice.cached_tokens}
            | _timings("prompt", computed, choice.prefill_seconds)
            | _timings("predicted", generated, choice.decode_seconds),
        }


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    rate = tokens / seconds if seconds else 0
    return {f"{phase}_n": tokens, f"{phase}_ms": 1000 * seconds, f"{phase}_per_second": rate}
