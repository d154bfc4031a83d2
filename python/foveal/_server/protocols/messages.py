"""Anthropic's /v1/messages, as a chat."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import Field, field_validator

from foveal._server.choice import Delta
from foveal._server.log import remark_once
from foveal._server.model import ServedModel
from foveal._server.protocols.writer import BlockWriter, Events, Writer
from foveal._server.requests import (
    MOST_MESSAGES,
    MOST_TOOLS,
    Body,
    ChatBody,
    Count,
    Fields,
    Many,
    Thinking,
)
from foveal._text.messages import Json, read_arguments, text_of
from foveal._text.parts import Part, joined


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Many[Json]

    @field_validator("content", mode="before")
    @classmethod
    def _as_blocks(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def as_chat(self) -> Iterator[Json]:
        parts, thoughts, calls, results = [], [], [], 0
        for block in self.content:
            match block.get("type"):
                case "thinking" | "redacted_thinking":  # only Anthropic can read the second
                    thoughts.append(block.get("thinking") or "")
                case "tool_use":
                    function = {"name": block.get("name"), "arguments": block.get("input")}
                    calls.append({"id": block.get("id"), "function": function})
                case "tool_result":
                    results += 1
                    yield {
                        "role": "tool",
                        "tool_call_id": block.get("tool_use_id"),
                        "content": _result(block.get("content"), bool(block.get("is_error"))),
                    }
                case _:
                    parts.append(block)
        if parts or calls or not results:
            yield {"role": self.role, "content": parts, "reasoning": thoughts, "tool_calls": calls}


def _result(content: Any, is_error: bool) -> list[Json]:
    """As parts: its images, and the text of all else."""
    blocks = content if isinstance(content, list) else [content]
    parts: list[Json] = []
    for are_images, run in itertools.groupby(
        blocks, lambda block: isinstance(block, dict) and block.get("type") == "image"
    ):
        own = [block for block in run if block is not None]
        parts += own if are_images else [{"type": "text", "text": text_of(own)}]
    if is_error:
        first = parts.pop(0)["text"] if parts and parts[0]["type"] == "text" else ""
        parts.insert(0, {"type": "text", "text": f"Error: {first}"})
    return parts


class _Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = {}
    strict: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputSettings(Fields):
    effort: str = "medium"
    format: Json | None = None


class Request(Body):
    messages: Many[_Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_tokens: Count | None = None
    system: str | Many[Json] = ""
    stop_sequences: Many[str] = []
    tools: Many[_Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: Thinking = Thinking()
    output_config: _OutputSettings = _OutputSettings()
    output_format: Json | None = None

    def as_chat(self) -> ChatBody:
        system = [{"role": "system", "content": self.system}] if self.system else []
        choice = self.tool_choice
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        own = {
            "messages": system + [each for message in self.messages for each in message.as_chat()],
            "max_tokens": self.max_tokens,
            "tools": list(self._functions()),
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking": self.thinking,
            "reasoning_effort": self.output_config.effort,
            "response_format": self.output_config.format or self.output_format,
            "continue_final_message": self.messages[-1].role == "assistant",
        }
        return ChatBody.model_validate({"stop": self.stop_sequences} | self.shared() | own)

    def _functions(self) -> Iterator[Json]:
        for tool in self.tools:
            if tool.type == "custom":
                yield {"function": vars(tool) | {"parameters": tool.input_schema}}
            else:
                remark_once(
                    f"tools of the type {tool.type[:64]!r} are Anthropic's own, and skipped"
                )


def start(model: ServedModel, request: Request) -> Writer:
    return _Writer(model, request, model.chat_choices(request.as_chat()))


def count_tokens(model: ServedModel, request: Request) -> Json:
    return {"input_tokens": len(model.conversation(request.as_chat(), counting=True).prompt)}


_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Writer(BlockWriter):
    _has_started = False

    def opening(self) -> Events:
        return []

    def events(self, delta: Delta) -> Iterator[Json]:
        # Not before the prompt is read, since its usage must tell how much the cache held.
        if not self._has_started and (self._choice.token_ids or delta.finish):
            self._has_started = True
            unfinished = {"stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": self._message([]) | unfinished}
        yield from super().events(delta)

    def closing(self) -> Events:
        yield from self._close_block()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def result(self, wholes: list[Delta]) -> Json:
        return self._message(joined(wholes[0].parts)) | self._ending()

    def _message(self, blocks: list[Part]) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model.name,
            "content": [_block(block, self._choice.finish == "length") for block in blocks],
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        stop = self._choice.parser.stop_string
        reason = "stop_sequence" if stop else _REASONS[self._choice.finish]
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        choice = self._choice
        return {
            "input_tokens": len(choice.prompt) - choice.cached_tokens,
            "cache_read_input_tokens": choice.cached_tokens,
            "output_tokens": len(choice.token_ids),
        }

    def _open(self, index: int, block: Part) -> Iterable[Json]:
        yield {"type": "content_block_start", "index": index, "content_block": _block(block)}

    def _extend(self, index: int, part: Part) -> Iterable[Json]:
        kind, field = _DELTAS[part.kind]
        delta = {"type": kind, field: part.text}
        yield {"type": "content_block_delta", "index": index, "delta": delta}

    def _close(self, index: int, block: Part) -> Iterable[Json]:
        yield {"type": "content_block_stop", "index": index}


def _block(block: Part, is_cut: bool = False) -> Json:
    if block.kind == "call":
        # The part before a slip must not pass for the whole: an agent would act on it.
        if (arguments := read_arguments(block.text or "{}", partial=is_cut)) is None:
            arguments = {"malformed_arguments": block.text}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
