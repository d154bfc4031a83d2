"""/v1/chat/completions"""

from collections import Counter
from collections.abc import Sequence

from foveal._native import Score
from foveal._server.choice import Choice, Delta
from foveal._server.conversation import Conversation
from foveal._server.errors import Json
from foveal._server.model import ServedModel
from foveal._server.parser import Part
from foveal._server.protocols.writer import ChoiceWriter, Events, Writer
from foveal._server.requests import Chat
from foveal._server.vocabulary import finite

Request = Chat


def start(model: ServedModel, request: Chat) -> Writer:
    return _Writer(model, request, Conversation(model, request).choices())


class _Writer(ChoiceWriter):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ServedModel, request: Chat, choices: list[Choice]) -> None:
        super().__init__(model, request, choices)
        self._calls_sent: Counter[int] = Counter()

    def opening(self) -> Events:
        for choice in self.choices:
            delta = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": choice.index, "delta": delta, "finish_reason": None}])

    def events(self, delta: Delta) -> Events:
        choice, fields = delta.choice, _fields(delta.parts)
        for call in fields.get("tool_calls", []):
            call["index"] = self._calls_sent[choice.index]
            self._calls_sent[choice.index] += 1
        if fields or delta.scores or choice.finish:
            yield self._chunk([self._ending(choice, delta.scores) | {"delta": fields}])

    def _whole(self, choice: Choice) -> Json:
        fields = _fields(choice.parts)
        message = {"role": "assistant", "content": None if "tool_calls" in fields else ""} | fields
        return self._ending(choice, choice.scores) | {"message": message}

    def _ending(self, choice: Choice, scores: Sequence[tuple[int, Score]]) -> Json:
        content = [
            self._entry(token, score.logprob)
            | {"top_logprobs": [self._entry(*each) for each in score.likeliest]}
            for token, score in (scores[:-1] if choice.has_end_token else scores)
        ]
        logprobs = {"content": content} if scores else None
        return {"index": choice.index, "logprobs": logprobs, "finish_reason": choice.finish}

    def _entry(self, token: int, logprob: float) -> Json:
        text, own = self._vocabulary.text_of(token), self._vocabulary.bytes_of(token)
        return {"token": text, "logprob": finite(logprob), "bytes": list(own)}


def _fields(parts: list[Part]) -> Json:
    def joined(kind: str) -> str:
        return "".join(part.text for part in parts if part.kind == kind)

    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": part.text}}
        for part in parts
        if (call := part.call)
    ]
    fields = {
        "content": joined("text"),
        "reasoning_content": joined("reasoning"),
        "tool_calls": calls,
    }
    return {name: value for name, value in fields.items() if value}
