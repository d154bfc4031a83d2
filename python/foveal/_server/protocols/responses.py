"""/v1/responses, as a chat. Nothing is stored, so each request brings its whole history."""

import itertools
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, field_validator

from foveal._server.choice import Choice
from foveal._server.conversation import Conversation
from foveal._server.errors import Json, Refusal
from foveal._server.model import ServedModel
from foveal._server.parser import Part
from foveal._server.protocols.writer import BlockWriter, Events, Writer
from foveal._server.requests import Body, Chat, Fields, Function, text_of


class _Item(Fields):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: str = "assistant"
    content: str = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str = ""

    _join = field_validator("content", "output", mode="before")(text_of)


class _Tool(Function):
    type: Literal["function"]


class _Text(Fields):
    format: Json | None = None


class _Reasoning(Fields):
    effort: str | None = None


class Request(Body):
    input: list[_Item] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    metadata: Json | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def as_chat(self) -> Chat:
        choice = self.tool_choice
        own = {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": vars(tool)} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": vars(choice)},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format,
        }
        return Chat.model_validate(self.shared() | own)

    def _messages(self) -> list[Json]:
        """The reasoning, text and calls of one turn are items apart, and become one message."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            if item.type == "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
                )
                continue
            if item.role != "assistant" or not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": item.role, "tool_calls": []})
            turn = messages[-1]
            if item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                turn["tool_calls"].append({"id": item.call_id, "function": function})
            else:
                field = "content" if item.type == "message" else "reasoning_content"
                turn[field] = turn.get(field, "") + item.content
        return messages


def start(model: ServedModel, request: Request) -> Writer:
    return _Writer(model, request, Conversation(model, request.as_chat()).choices())


_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature",
    "tool_choice", "tools", "top_p",
}  # fmt: skip


class _Writer(BlockWriter):
    def __init__(self, model: ServedModel, request: Request, choices: list[Choice]) -> None:
        super().__init__(model, request, choices)
        self._echoed = request.model_dump(include=_ECHOED)
        self._numbers = itertools.count()

    def opening(self) -> Events:
        yield self._event("created", response=self.result())
        yield self._event("in_progress", response=self.result())

    def closing(self) -> Events:
        yield from self._close_last()
        yield self._event(self._status(), response=self.result())

    def failure(self, refusal: Refusal) -> Events:
        error = {"code": "server_error", "message": refusal.body["error"]["message"]}
        yield self._event("failed", response=self.result() | {"status": "failed", "error": error})

    def result(self) -> Json:
        status = self._status()
        return self._echoed | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item(*each) for each in enumerate(self._all_blocks())],
            "store": False,
            "usage": self._usage() if self._choice.finish else None,
        }

    def _status(self) -> str:
        return {None: "in_progress", "length": "incomplete"}.get(self._choice.finish, "completed")

    def _usage(self) -> Json:
        choice = self._choice
        return {
            "input_tokens": len(choice.prompt),
            "input_tokens_details": {
                "cached_tokens": choice.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": choice.tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": len(choice.prompt) + choice.tokens,
        }

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_id(self, index: int, block: Part) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}{index}"

    def _item(self, index: int, block: Part) -> Json:
        item: Json = {
            "id": self._item_id(index, block),
            "status": "completed" if block.text else "in_progress",
        }
        if call := block.call:
            own = {"call_id": call.id, "name": call.name, "arguments": block.text}
            return item | {"type": "function_call"} | own
        item["content"] = [_content(block)] if block.text else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _of_block(self, kind: str, index: int, block: Part, **fields: Any) -> Json:
        if not block.call:
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=self._item_id(index, block), output_index=index, **fields)

    def _open(self, index: int, block: Part) -> Iterable[Json]:
        yield self._event("output_item.added", output_index=index, item=self._item(index, block))
        if not block.call:
            yield self._of_block("content_part.added", index, block, part=_content(block))

    def _extend(self, index: int, part: Part) -> Iterable[Json]:
        yield self._of_block(f"{_STREAMS[part.kind]}.delta", index, part, delta=part.text)

    def _close(self, index: int, block: Part) -> Iterable[Json]:
        done = f"{_STREAMS[block.kind]}.done"
        if block.call:
            yield self._of_block(done, index, block, name=block.call.name, arguments=block.text)
        else:
            yield self._of_block(done, index, block, text=block.text)
            yield self._of_block("content_part.done", index, block, part=_content(block))
        yield self._event("output_item.done", output_index=index, item=self._item(index, block))


def _content(block: Part) -> Json:
    content: Json = {"type": _STREAMS[block.kind], "text": block.text}
    return content | {"annotations": []} if block.kind == "text" else content
