"""Anthropic's /v1/messages, as a chat."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from foveal._server.conversation import Conversation
from foveal._server.errors import Json
from foveal._server.model import ServedModel
from foveal._server.parser import Part
from foveal._server.protocols.writer import BlockWriter, Events, Writer
from foveal._server.requests import Body, Chat, Fields, text_of


class _Text(Fields):
    type: Literal["text"]
    text: str


class _Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str = ""
    is_error: bool = False

    _join = field_validator("content", mode="before")(text_of)


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: list[
        Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]
    ]

    @field_validator("content", mode="before")
    @classmethod
    def _as_blocks(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def as_chat(self) -> Iterable[Json]:
        texts, thoughts, calls, results = [], [], [], 0
        for block in self.content:
            if isinstance(block, _Text):
                texts.append(block.text)
            elif isinstance(block, _Thinking):
                thoughts.append(block.thinking)
            elif isinstance(block, _ToolUse):
                calls.append(
                    {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                )
            else:
                results += 1
                content = "Error: " * block.is_error + block.content
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        if texts or not results:
            reasoning = "\n".join(thoughts) or None
            own = {"role": self.role, "content": "\n".join(texts), "tool_calls": calls}
            yield own | {"reasoning_content": reasoning}


class _Tool(Fields):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    strict: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingSettings(Fields):
    type: str = "disabled"


class _OutputSettings(Fields):
    effort: str = "medium"
    format: Json | None = None


class Request(Body):
    messages: list[_Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=0)
    system: str = ""
    stop_sequences: list[str] = []
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingSettings = _ThinkingSettings()
    output_config: _OutputSettings = _OutputSettings()

    _join = field_validator("system", mode="before")(text_of)

    def as_chat(self) -> Chat:
        system = [{"role": "system", "content": self.system}] if self.system else []
        choice = self.tool_choice
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        thinks = self.thinking.type != "disabled"
        own = {
            "messages": system + [each for message in self.messages for each in message.as_chat()],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [{"function": vars(t) | {"parameters": t.input_schema}} for t in self.tools],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort if thinks else "none",
            "response_format": self.output_config.format,
            "continue_final_message": self.messages[-1].role == "assistant",
        }
        return Chat.model_validate(self.shared() | own)


def start(model: ServedModel, request: Request) -> Writer:
    return _Writer(model, request, Conversation(model, request.as_chat()).choices())


def count_tokens(model: ServedModel, request: Request) -> int:
    return len(Conversation(model, request.as_chat()).prompt)


_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Writer(BlockWriter):
    def opening(self) -> Events:
        yield {"type": "message_start", "message": self.result()}

    def closing(self) -> Events:
        yield from self._close_last()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def result(self) -> Json:
        return self._ending() | {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._name,
            "content": [_block(block) for block in self._all_blocks()],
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
            "output_tokens": choice.tokens,
        }

    def _open(self, index: int, block: Part) -> Iterable[Json]:
        yield {"type": "content_block_start", "index": index, "content_block": _block(block)}

    def _extend(self, index: int, part: Part) -> Iterable[Json]:
        kind, field = _DELTAS[part.kind]
        delta = {"type": kind, field: part.text}
        yield {"type": "content_block_delta", "index": index, "delta": delta}

    def _close(self, index: int, block: Part) -> Iterable[Json]:
        yield {"type": "content_block_stop", "index": index}


def _block(block: Part) -> Json:
    if call := block.call:
        arguments = call.arguments if block.text else {}
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
