"""Ollama's /api/chat and /api/generate, and how it describes models."""

import hashlib
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field

from foveal._server.catalog import Card
from foveal._server.choice import Choice, Delta
from foveal._server.errors import Refusal
from foveal._server.model import ServedModel
from foveal._server.protocols import completions
from foveal._server.protocols.writer import ENCODER, Events, Writer
from foveal._server.requests import MOST_LOGPROBS, MOST_MESSAGES, Body, ChatBody, Many
from foveal._text.messages import Json, arguments_as_object, text_of
from foveal._text.parts import Part, joined, text_in

VERSION = "0.12.11"
"""Of the Ollama whose interface this is. Clients tell by it what they may ask."""

# How a model is loaded is the server's to say.
_OF_LOADING = frozenset({
    "f16_kv", "low_vram", "main_gpu", "num_batch", "num_ctx", "num_gpu", "num_keep", "num_thread",
    "numa", "use_mlock", "use_mmap",
})  # fmt: skip


class _Request(Body):
    stream: bool = True
    options: Json = {}
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)

    def sampled(self) -> Json:
        """As the fields of a completion."""
        options = {name: value for name, value in self.options.items() if name not in _OF_LOADING}
        limit = options.pop("num_predict", None)
        schema = {"type": "object"} if self.format == "json" else self.format or None
        own = {"n_predict": -1 if limit == -2 else limit, "json_schema": schema, "n": 1}
        return self.shared() | options | own

    def chat(self, messages: list[Json], **more: Any) -> ChatBody:
        thinking = "reasoning_effort" if isinstance(self.think, str) else "thinking"
        own = {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs, thinking: self.think}
        given = {"messages": list(map(_message, messages))}
        return ChatBody.model_validate(self.sampled() | own | given | more)


class Chat(_Request):
    messages: Many[Json] = Field([], max_length=MOST_MESSAGES)
    tools: Many[Json] = []


class Generate(_Request):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Many[str] = []
    raw: bool = False
    template: Literal[""] = ""
    context: Many[int] = Field([], max_length=0)


class Show(Body):
    name: str | None = None
    verbose: bool = False


def _message(given: Json) -> Json:
    renamed = {"thinking": "reasoning_content", "tool_name": "name"}
    message = {renamed.get(key, key): value for key, value in given.items()}
    if images := message.pop("images", None):
        if not isinstance(images, list):
            raise TypeError("images must be a list of files in base64")
        parts = [{"type": "image", "source": {"data": data}} for data in images]
        message["content"] = [*parts, {"type": "text", "text": text_of(message.get("content"))}]
    return message


def chat(model: ServedModel, request: Chat) -> Writer:
    """With no messages, it only loads the model."""
    if not request.messages:
        return _Writer(model, request, [])
    last = request.messages[-1]
    prefills = last.get("role") == "assistant" and not last.get("tool_calls")
    body = request.chat(request.messages, tools=request.tools, continue_final_message=prefills)
    return _Writer(model, request, model.chat_choices(body))


def generate(model: ServedModel, request: Generate) -> Writer:
    if not (request.prompt or request.suffix or request.images):
        return _Writer(model, request, [])
    is_raw = request.raw or request.suffix or model.tokenizer.template is None
    if is_raw and not request.images:
        scores = request.top_logprobs if request.logprobs else None
        own = {"prompt": request.prompt, "suffix": request.suffix, "logprobs": scores}
        body = completions.Request.model_validate(request.sampled() | own)
        if body.n_predict is None:
            body.max_tokens = None  # and not a completion's 16
        return _Writer(model, request, completions.choices_of(model, body))
    messages: list[Json] = [{"role": "system", "content": request.system}] if request.system else []
    messages.append({"role": "user", "content": request.prompt, "images": request.images})
    return _Writer(model, request, model.chat_choices(request.chat(messages)))


class _Writer(Writer):
    stream_type = b"application/x-ndjson"
    keep_alive = ""  # its clients parse every line

    def __init__(self, model: ServedModel, request: _Request, choices: list[Choice]) -> None:
        super().__init__(model, request, choices)
        self._is_chat = isinstance(request, Chat)
        self._calls: list[Part] = []  # which go out whole

    def encode(self, events: Events) -> str:
        return "".join(f"{ENCODER.encode(event)}\n" for event in events)

    def opening(self) -> Events:
        return []

    def events(self, delta: Delta) -> Events:
        self._calls += (part for part in delta.parts if part.kind == "call")
        parts = [part for part in delta.parts if part.kind != "call"]
        if (parts := parts + self._calls if delta.finish else parts) or delta.scores:
            yield self._line(parts, self._model.logprobs(delta))

    def closing(self) -> Events:
        yield self._line([], []) | self._ending()

    def result(self, wholes: list[Delta]) -> Json:
        parts, logprobs = (wholes[0].parts, self._model.logprobs(wholes[0])) if wholes else ([], [])
        return self._line(parts, logprobs) | self._ending()

    def failure(self, refusal: Refusal) -> Events:
        return [{"error": refusal.message}]

    def _line(self, parts: list[Part], logprobs: list[Json]) -> Json:
        calls = joined(part for part in parts if part.kind == "call")
        more = _filled(
            thinking=text_in(parts, "reasoning"),
            tool_calls=[_call(index, call) for index, call in enumerate(calls)],
        )
        text = text_in(parts, "text")
        own: Json = {"response": text} | more
        if self._is_chat:
            own = {"message": {"role": "assistant", "content": text} | more}
        head = {"model": self._model.name, "created_at": datetime.now(UTC).isoformat()}
        return head | own | _filled(logprobs=logprobs) | {"done": False}

    def _ending(self) -> Json:
        if not self.choices:
            return {"done": True, "done_reason": "load"}
        (choice,) = self.choices
        prefill, decode = (
            round(1e9 * it) for it in (choice.prefill_seconds, choice.decode_seconds)
        )
        return {
            "done": True,
            "done_reason": "length" if choice.finish == "length" else "stop",
            "total_duration": prefill + decode,
            "load_duration": 0,
            "prompt_eval_count": len(choice.prompt),
            "prompt_eval_duration": prefill,
            "eval_count": len(choice.token_ids),
            "eval_duration": max(decode, 1),  # which clients divide by
        }


def _filled(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _call(index: int, call: Part) -> Json:
    function = {"index": index, "name": call.name, "arguments": arguments_as_object(call.text)}
    return {"id": call.call_id, "function": function}


def tag(card: Card, since: int) -> Json:
    """The digest only tells one model from another."""
    count = card.parameters
    return {
        "name": card.name,
        "model": card.name,
        "modified_at": datetime.fromtimestamp(since, UTC).isoformat(),
        "size": card.weight_bytes,
        "digest": hashlib.sha256(ascii(card.name).encode()).hexdigest(),
        "details": {
            "format": "gguf" if card.path.suffix.lower() == ".gguf" else "safetensors",
            "family": card.architecture,
            "families": [card.architecture],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": card.quantization.upper(),
        },
    }


def show(card: Card, context: int, since: int) -> Json:
    listed = tag(card, since)
    able = {"tools": card.template is not None, "thinking": card.reasons, "insert": card.infills}
    able["vision"] = card.sees
    return {
        "modified_at": listed["modified_at"],
        "template": card.template or "",
        "details": listed["details"],
        "capabilities": [card.task, *_filled(**able)],
        "model_info": {
            "general.architecture": card.architecture,
            "general.parameter_count": card.parameters,
            f"{card.architecture}.context_length": context,
        },
    }
