"""The fields that requests share, and the chat that every kind of conversation becomes."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from foveal._server.errors import Json

MOST_LOGPROBS = 20

_HARMLESS = frozenset({
    "cache_control", "cache_prompt", "client_metadata", "context_management", "diagnostics",
    "id_slot", "include", "inference_geo", "keep_alive", "metadata", "prediction",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "return_progress",
    "safety_identifier", "service_tier", "speed", "store", "stream_options", "timings_per_token",
    "user", "verbosity",
})  # fmt: skip
_NEUTRAL = {"best_of": 1, "modalities": ["text"], "truncation": "disabled", "typical_p": 1}

Stop = Annotated[str, Field(max_length=1024)]
Name = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]


class Fields(BaseModel):
    """Null is the same as absent."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Fields):
    """A field that is not known might change the result, so it is refused if it is set."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name not in _HARMLESS and value != _NEUTRAL.get(name):
                raise ValueError(f"{name} is set, but foveal does not support it")
        return self

    @field_validator("top_k")
    @classmethod
    def _no_limit(cls, top_k: int) -> int:
        return 0 if top_k == -1 else top_k

    def replies(self) -> int:
        return 1

    def shared(self) -> Json:
        return self.model_dump(include=set(Body.model_fields))


class Sampled(Body):
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=-1, lt=2**63)
    """-1 is no limit, as for llama-server."""
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[
        Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=64)
    ignore_eos: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def replies(self) -> int:
        return self.n


def text_of(content: Any) -> Any:
    """Joins content that is given as parts."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text", "reasoning_text", "refusal"):
            raise ValueError(f"a part has the type {kind!r}, but the model reads only text")
        texts.append(part.get("refusal" if kind == "refusal" else "text"))
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a part of the content has no text")
    return "\n".join(texts)


class CalledFunction(Fields):
    name: str
    arguments: str | Json = ""


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    role: str
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    _join = field_validator("content", mode="before")(text_of)


class Function(Fields):
    name: Name
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Schema(Fields):
    definition: Json = Field(default={}, validation_alias="schema")


class ResponseFormat(Schema):
    """llama-server also takes the schema beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def wanted(self) -> Json | None:
        if self.type == "text":
            return None
        return (self.json_schema or self).definition or {"type": "object"}


class Chat(Sampled):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0, lt=2**63)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[Tool] = Field([], max_length=1024)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
