"""/v1/chat/completions"""

from collections import Counter

from foveal._server.choice import Choice, Delta
from foveal._server.model import ServedModel
from foveal._server.protocols.writer import ChoiceWriter, Events, Writer
from foveal._server.requests import ChatBody
from foveal._text.messages import Json
from foveal._text.parts import Part, joined, text_in

Request = ChatBody


def start(model: ServedModel, request: Request) -> Writer:
    return _Writer(model, request, model.chat_choices(request))


class _Writer(ChoiceWriter):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ServedModel, request: Request, choices: list[Choice]) -> None:
        super().__init__(model, request, choices)
        self._calls_begun: Counter[int] = Counter()
        self._call_indices: dict[str, int] = {}

    def opening(self) -> Events:
        for choice in self.choices:
            delta = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": choice.index, "delta": delta, "finish_reason": None}])

    def events(self, delta: Delta) -> Events:
        calls = [self._call_delta(delta.choice, call) for call in _calls(delta)]
        if (fields := _fields(delta, calls)) or delta.scores or delta.finish:
            yield self._chunk([self._ending(delta) | {"delta": fields}])

    def _call_delta(self, choice: Choice, part: Part) -> Json:
        """Clients join every field that comes twice, so the id and the name come once."""
        if part.call_id in self._call_indices:
            return {"index": self._call_indices[part.call_id], "function": {"arguments": part.text}}
        self._call_indices[part.call_id] = self._calls_begun[choice.index]
        self._calls_begun[choice.index] += 1
        return {"index": self._call_indices[part.call_id]} | _call(part)

    def _whole(self, delta: Delta) -> Json:
        calls = list(map(_call, _calls(delta)))
        message = {"role": "assistant", "content": None if calls else ""} | _fields(delta, calls)
        return self._ending(delta) | {"message": message}

    def _ending(self, delta: Delta) -> Json:
        logprobs = {"content": self._model.logprobs(delta)} if delta.scores else None
        return {"index": delta.choice.index, "logprobs": logprobs, "finish_reason": delta.finish}


def _calls(delta: Delta) -> list[Part]:
    return joined(part for part in delta.parts if part.kind == "call")


def _call(part: Part) -> Json:
    function = {"name": part.name, "arguments": part.text}
    return {"id": part.call_id, "type": "function", "function": function}


def _fields(delta: Delta, calls: list[Json]) -> Json:
    fields = {
        "content": text_in(delta.parts, "text"),
        "reasoning_content": text_in(delta.parts, "reasoning"),
        "tool_calls": calls,
    }
    return {name: value for name, value in fields.items() if value}
