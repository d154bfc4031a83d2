"""The fields that requests share, and the chat that every kind of conversation becomes."""

import math
import re
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from foveal._images.parts import ImageParts
from foveal._server.log import remark_once
from foveal._text.conversation import Chat
from foveal._text.grammar import Answer
from foveal._text.messages import Json, read_messages, read_tools

MOST_LOGPROBS = 20
MOST_MESSAGES = 4096
MOST_TOOLS = 1024

# Settings of other servers that foveal lacks, with the values at which each does nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,), "dry_multiplier": (), "dynatemp_range": (), "length_penalty": (1,),
    "mirostat": (), "n_indent": (), "n_probs": (), "tfs_z": (1,), "top_a": (), "top_n_sigma": (-1,),
    "typical_p": (1,), "use_beam_search": (), "xtc_probability": (),
    "allowed_token_ids": (), "bad_words": (), "echo": (), "include_stop_str_in_output": (),
    "prompt_logprobs": (), "suffix": (), "truncate_prompt_tokens": (),
    "truncation": ("disabled",), "reasoning_format": ("auto", "deepseek"),
    "grammar_lazy": (), "guided_choice": (), "guided_grammar": (), "guided_json": (),
    "guided_regex": (), "structured_outputs": (), "chat_template": (), "documents": (), "lora": (),
    "audio": (), "background": (), "conversation": (), "function_call": ("none", "auto"),
    "functions": (), "mcp_servers": (), "modalities": (["text"],), "prompt": (),
}  # fmt: skip
# These cannot change the result, or only tune one of the above.
_HARMLESS = frozenset({
    "cache_control", "cache_prompt", "client_metadata", "context_management", "diagnostics",
    "dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers",
    "dynatemp_exponent", "id_slot", "include", "inference_geo", "keep_alive", "metadata",
    "mirostat_eta", "mirostat_tau", "prediction", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "return_progress", "safety_identifier", "service_tier", "speed",
    "store", "stream_options", "response_fields", "t_max_predict_ms", "t_max_prompt_ms",
    "timings_per_token", "user", "verbosity", "xtc_threshold",
})  # fmt: skip
# The other protocols have no names for these, so they take those of a chat completion.
_OF_EVERY_CHAT = frozenset({
    "chat_template_kwargs", "frequency_penalty", "grammar", "ignore_eos", "logit_bias", "min_p",
    "min_tokens", "presence_penalty", "repetition_penalty", "seed", "stop", "stop_token_ids",
})  # fmt: skip
# Claude Code opens its system prompt with this line, and a checksum in it changes each time.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
"""Without that, each bad item of a long list would get an error of its own."""
Token = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Limit = Annotated[int, Field(ge=-1, lt=2**63)]
"""-1 is none, as for llama-server."""


class Fields(BaseModel):
    """Null is the same as absent."""

    model_config = ConfigDict(allow_inf_nan=False)
    MOST_VALUES: ClassVar = 400_000
    """In the JSON of a whole body."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Body(Fields):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None

    @model_validator(mode="after")
    def _judge_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _HARMLESS or (name in _OF_EVERY_CHAT and not isinstance(self, Sampled)):
                continue
            if name in _UNSUPPORTED or name in ChatBody.model_fields:
                neutral = _UNSUPPORTED.get(name) or _default(name)
                if value and value not in neutral:
                    raise ValueError(f"{name} is set, but foveal does not support it here")
            else:
                remark_once(f"the field {name[:64]!r} is not known here, so it is ignored")
        # As other servers read them.
        if self.top_p == 0:
            self.top_p, self.top_k = 1, 1
        if self.top_k == -1:
            self.top_k = 0
        return self

    def replies(self) -> int:
        return 1

    def shared(self) -> Json:
        """What the chat that it becomes takes over as it is."""
        return self.model_dump(include=Body.model_fields.keys() | _OF_EVERY_CHAT)


def _default(name: str) -> list[Any]:
    return [ChatBody.model_fields[name].default] if name in ChatBody.model_fields else []


class StreamOptions(Fields):
    include_usage: bool = False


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


class Sampled(Body):
    n: int = Field(1, ge=1)
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n_predict: Limit | None = None
    min_tokens: Count = 0
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: int = -1
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: Many[Annotated[str, Field(max_length=1024)]] = Field([], max_length=64)
    stop_token_ids: Many[Token] = Field([], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: Literal[True] = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    json_schema: Json | None = None
    grammar: str = ""
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        stops = [stop] if isinstance(stop, str) else stop
        return [each for each in stops if each != ""] if isinstance(stops, list) else stops

    @field_validator("logit_bias", mode="plain")
    @classmethod
    def _read_biases(cls, given: Any) -> dict[int, float]:
        """llama-server also takes a list of pairs, and false for a token that must never come."""
        biases = {}
        for pair in given.items() if isinstance(given, dict) else _listed(given):
            token, bias = pair if isinstance(pair, list | tuple) and len(pair) == 2 else ("", 0)
            is_token = str(token).isdecimal() and int(token) < 2**31
            if not is_token or not isinstance(bias, int | float) or abs(bias) > 100:
                raise ValueError("must give token ids biases from -100 to 100, or false")
            biases[int(token)] = -math.inf if bias is False else bias
        return biases

    @model_validator(mode="after")
    def _reconcile(self) -> Self:
        penalizes = self.repetition_penalty not in (None, 1) or any(
            (self.presence_penalty, self.frequency_penalty)
        )
        if penalizes and self.repeat_last_n != -1:
            raise ValueError("repeat_last_n is set, but foveal's penalties count all tokens")
        answers = self.response_format.wanted(), self.json_schema, self.grammar or None
        if sum(each is not None for each in answers) > 1:
            raise ValueError("only one of response_format, json_schema and grammar can be set")
        for limit in (self.n_predict, self.max_completion_tokens):
            self.max_tokens = self.max_tokens if limit is None else limit
        return self

    def replies(self) -> int:
        return self.n

    def answer(self) -> Answer | None:
        if self.json_schema is not None:
            return self.json_schema
        return self.grammar or self.response_format.wanted()


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


class Named(Fields):
    name: str


class NamedTool(Fields):
    function: Named


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[NamedTool]


class AllowingChoice(Fields):
    allowed_tools: AllowedTools


class Thinking(Fields):
    """Anthropic's switch, which DeepSeek and others take in a chat too."""

    type: str = "disabled"


class Reasoning(Fields):
    effort: str | None = None


class ChatBody(Sampled):
    messages: Many[Json] = Field(min_length=1, max_length=MOST_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: Many[Json] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowingChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @field_validator("thinking", mode="before")
    @classmethod
    def _switch_thinking(cls, given: Any) -> Any:
        return {"type": "enabled" if given else "disabled"} if isinstance(given, bool) else given

    @field_validator("reasoning", mode="before")
    @classmethod
    def _switch_reasoning(cls, given: Any) -> Any:
        return {"effort": None if given else "none"} if isinstance(given, bool) else given

    def chat(self, default_variables: Json, images: ImageParts) -> Chat:
        choice, allowed = self.tool_choice, None
        if isinstance(choice, NamedTool):
            mode, allowed = "required", [choice.function.name]
        elif isinstance(choice, AllowingChoice):
            mode = choice.allowed_tools.mode
            allowed = [tool.function.name for tool in choice.allowed_tools.tools]
        else:
            mode = choice
        messages = [
            replace(each, content=_BILLING_LINE.sub("", each.content))
            if each.role == "system"
            else each
            for each in read_messages([{"content": ""} | each for each in self.messages], images)
        ]
        return Chat(
            messages,
            {} if mode == "none" else read_tools(self.tools),
            allowed,
            must_call=mode == "required",
            one_call=not self.parallel_tool_calls or isinstance(choice, NamedTool),
            answer=self.answer(),
            prefills=self.continue_final_message,
            variables=default_variables | self._variables() | self.chat_template_kwargs,
            images=images.sources,
        )

    def _variables(self) -> Json:
        # A message is continued from the template's generation prompt, whatever the client says.
        prompts = self.add_generation_prompt or self.continue_final_message
        variables: Json = {"add_generation_prompt": prompts}
        effort = self.reasoning_effort or self.reasoning.effort
        if effort or self.thinking:
            is_off = self.thinking is not None and self.thinking.type == "disabled"
            thinks = not is_off and effort not in ("none", "minimal")
            variables |= {"enable_thinking": thinks, "thinking": thinks}
            variables |= {"reasoning_effort": effort} if thinks and effort else {}
        return variables
