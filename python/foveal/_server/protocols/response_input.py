"""A request to /v1/responses, as a chat."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, TypeAdapter, field_validator
from pydantic_core import from_json

from foveal._server.errors import Refusal
from foveal._server.intake import Allowance
from foveal._server.log import remark_once
from foveal._server.requests import (
    MOST_MESSAGES,
    MOST_TOOLS,
    Body,
    ChatBody,
    Count,
    Fields,
    Many,
    Reasoning,
)
from foveal._server.store import Store
from foveal._text.messages import Json, text_of

MOST_RECALLED_BYTES = 16 << 20
MOST_NAMESPACE_CHARACTERS = 4 << 20  # of names and descriptions, which each of their tools repeats

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it. To the model, each is a function with a name of its own."""

    name: str
    namespace: str = ""
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class _Tool(Fields):
    type: str = "function"
    name: str = ""
    namespace: str = ""
    description: str = ""
    parameters: Json = {}
    strict: bool = False
    format: Json = {}
    tools: "Many[_Tool]" = []
    mode: Literal["auto", "required"] = "auto"
    """Of a choice among `tools`, which has a tool's shape."""

    def function(self, name: str, preamble: str) -> Json:
        grammar = self.format.get("definition")
        about = [preamble, self.description, grammar and f"The input's grammar:\n{grammar}"]
        return {
            "name": name,
            "description": "\n\n".join(filter(None, about)),
            "parameters": _FREE_TEXT if self.type == "custom" else self.parameters,
            "strict": self.strict,
        }

    def as_choice(self) -> Json:
        if self.type == "allowed_tools":
            tools = [each.as_choice() for each in self.tools if each.type in ("function", "custom")]
            return {"allowed_tools": {"mode": self.mode, "tools": tools}}
        if self.type not in ("function", "custom"):
            raise ValueError(f"tool_choice asks for {self.type[:64]!r}, which foveal cannot run")
        return {"function": {"name": Offered(self.name, self.namespace).function_name}}


class _Item(Fields):
    type: str = "message"
    role: str = "assistant"
    content: Any = None
    summary: Any = None
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = None
    input: Any = None
    output: Any = None


class _Text(Fields):
    format: Json | None = None


_TOOLS = TypeAdapter[list[_Tool]](Many[_Tool])
_CHOICE = TypeAdapter[str | _Tool](str | _Tool)


class Request(Body):
    input: Many[Json] = Field([], max_length=MOST_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: Many[Json] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: Reasoning = Reasoning()
    include: Many[str] = []
    metadata: Json | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("logprobs are given only by chat completions and completions")
        return include

    def history(self, store: Store) -> list[Json]:
        """All its items, with those that it only refers to."""
        allowance, recalled = Allowance(self.MOST_VALUES), 0

        def recall(field: str, key: Any) -> Any:
            nonlocal recalled
            if (found := store.get(str(key))) is None:
                message = f"{field} names what is not stored, or no longer; send the whole history"
                raise Refusal(400, message, field, "previous_response_not_found")
            if (recalled := recalled + len(found)) > MOST_RECALLED_BYTES:
                raise Refusal(413, f"a request may recall at most {MOST_RECALLED_BYTES} bytes")
            allowance.spend(found)
            return from_json(found)

        previous = self.previous_response_id
        items: list[Json] = recall("previous_response_id", previous) if previous else []
        for item in self.input:
            is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
            items += recall("item_reference", item.get("id")) if is_reference else [item]
        if not items:
            raise ValueError("input is empty")
        return items

    def functions(self) -> Iterator[tuple[Offered, Json]]:
        tools = _TOOLS.validate_python(self.tools)
        if sum(len(each.tools) or 1 for each in tools) > MOST_TOOLS:
            raise ValueError(f"a request may have at most {MOST_TOOLS} tools")
        repeated = sum(len(each.tools) * len(each.name + each.description) for each in tools)
        if repeated > MOST_NAMESPACE_CHARACTERS:
            raise ValueError(
                "the descriptions of namespaces, once for each of their tools, may come to at most"
                f" {MOST_NAMESPACE_CHARACTERS} characters"
            )
        for outer in tools:
            is_group = outer.type == "namespace"
            for tool in outer.tools if is_group else [outer]:
                if tool.type in ("function", "custom"):
                    offered = Offered(tool.name, outer.name * is_group, tool.type == "custom")
                    yield (
                        offered,
                        tool.function(offered.function_name, outer.description * is_group),
                    )
                else:
                    remark_once(
                        f"tools of the type {tool.type[:64]!r} are OpenAI's own, and skipped"
                    )

    def as_chat(self, history: list[Json], functions: list[Json]) -> ChatBody:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = _CHOICE.validate_python(self.tool_choice)
        own = {
            "messages": system + _messages(history),
            "max_tokens": self.max_output_tokens,
            "tools": functions,
            "tool_choice": choice if isinstance(choice, str) else choice.as_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": self.reasoning,
            "response_format": self.text.format,
        }
        return ChatBody.model_validate(self.shared() | own)


def _messages(items: Iterable[Json]) -> list[Json]:
    """The reasoning, text and calls of one turn are items apart, and become one message."""
    messages: list[Json] = []

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
        return messages[-1]

    for given in items:
        match item := _Item.model_validate(given):
            case _Item(type="message", role="assistant"):
                turn()["content"].append(text_of(item.content))
            case _Item(type="message"):
                messages.append({"role": item.role, "content": item.content})
            case _Item(type="reasoning"):
                turn()["reasoning"].append(text_of(item.content or item.summary))
            case _Item(type="function_call" | "custom_tool_call"):
                name = Offered(item.name, item.namespace).function_name
                arguments = item.arguments if item.input is None else {"input": item.input}
                turn()["tool_calls"].append(
                    {"id": item.call_id, "name": name, "arguments": arguments}
                )
            case _Item(type="function_call_output" | "custom_tool_call_output"):
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
                )
            case _:  # the record of a hosted tool
                text = text_of({k: v for k, v in given.items() if k != "encrypted_content"})
                if item.type.endswith("_call"):
                    turn()["content"].append(text)
                else:
                    messages.append({"role": "user", "content": text})
    return messages
