"""How a model reasons and calls tools, as its chat template shows."""

import hashlib
import itertools
import json
from collections.abc import Sequence

from foveal._text.dialects import calls, reasoning
from foveal._text.dialects.gemma_calls import Gemma
from foveal._text.dialects.python_calls import Pythonic
from foveal._text.dialects.tagged_calls import Glm, Tagged
from foveal._text.messages import Call, Json, Message, Tool
from foveal._text.tokenizer import Tokenizer

CALL_FORMATS: Sequence[calls.CallFormat] = (
    Tagged(),
    Glm(),
    calls.Qwen(),
    Gemma(),
    calls.Harmony(),
    calls.FencedDeepSeek(),
    calls.DeepSeek(),
    calls.Mistral(),
    calls.ListingMistral(),
    Pythonic(),
    calls.Granite(),
    calls.Phi(),
    calls.Llama(),
)
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": ""}}}
PROBE_TOOL = Tool("probe_tool", "Probes.", _PARAMETERS | {"required": ["probe_key"]})
_PROBE_CALL = Call("probe_call", {"probe_key": "probe_value"}, "probe0001")


class Dialect:
    """Found by rendering a call. A template that gives no sign of one gets Qwen's way."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.template_source or ""
        self.reasoning = next((way for way in reasoning.FORMATS if way.sign in source), None)
        key = (self.reasoning or reasoning.THINK).key
        self._reasoning_key = "thinking" if key not in source and ".thinking" in source else key
        self.calls: calls.CallFormat = calls.Qwen()
        self._quotes_arguments = False
        self._no_content: str | None = ""
        self._needs_parts = False
        if not self._shows("probe_text", Message("user", "probe_text")):  # as SmolVLM's
            parts = [{"type": "text", "text": "probe_text"}]
            self._needs_parts = self._shows("probe_text", Message("user", parts=parts))
        self.writes_calls = "tool_calls" in source and self._find_calls()
        if not self.writes_calls:
            hinted = (way for way in CALL_FORMATS if way.hint and way.hint in source)
            self.calls = next(hinted, self.calls)
        if self.reasoning is reasoning.HARMONY:
            self.calls = calls.Harmony()
        listing = self.probe([Message("user", "?")], {"tools": listed([PROBE_TOOL])}) or ""
        explains = bool(self.calls.hint) or (
            self.calls.opening in listing and '"arguments"' in listing
        )
        self.lists_tools = PROBE_TOOL.name in listing and (self.writes_calls or explains)
        added = tokenizer.added_tokens
        ends = dict.fromkeys((*self.calls.ends, self._end_of_turn()))
        self.end_tokens = [added[text] for text in ends if text in added]

    def _shows(self, text: str, message: Message) -> bool:
        """Once, and not as part of Python's spelling of a list."""
        shown = self.probe([message], {}) or ""
        return shown.count(text) == 1 and "'type'" not in shown

    def writes_images(self, placeholder: str) -> bool:
        return self._shows(placeholder, Message("user", parts=[{"type": "image"}]))

    def _end_of_turn(self) -> str:
        """The special token that follows an answer, which configs often leave out."""
        question = Message("user", "?")
        thought = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "probe_thought")
        answer = Message("assistant", "probe_answer", extra=thought)
        after = (self.probe([question, answer, question], {}) or "").partition("probe_answer")[2]
        found = self._tokenizer.special_pattern.match(after.lstrip())
        # In gpt-oss's templates and some others, that token also ends the reasoning.
        last = self.probe([question, answer], {"add_generation_prompt": False}) or ""
        between = last.partition("probe_thought")[2].partition("probe_answer")[0]
        return found[0] if found and found[0] not in between else ""

    def _find_calls(self) -> bool:
        """DeepSeek's templates join arguments as text, or show calls only with no content."""
        result = Message("tool", "?", call_id=_PROBE_CALL.id)
        sample = [Message("user", "?"), Message("assistant", calls=[_PROBE_CALL]), result]
        for quotes, no_content in itertools.product((False, True), ("", None)):
            self._quotes_arguments, self._no_content = quotes, no_content
            text = _squeezed(self.probe(sample, {"tools": listed([PROBE_TOOL])}) or "")
            if "'probe_key'" in text or '\\"probe_value' in text:
                continue  # written as Python's dict, or quoted twice
            for way in CALL_FORMATS:
                if _squeezed(way.sign(_PROBE_CALL.name)) in text:
                    self.calls = way
                    return True
        self._quotes_arguments, self._no_content = False, ""
        return False

    def render(self, messages: Sequence[Message], variables: Json) -> str:
        names: dict[str, str] = {}
        entries = []
        for message in messages:
            names |= {call.id: call.name for call in message.calls}
            entries.append(self._entry(message, names))
        return self._tokenizer.render(entries, variables)

    def probe(self, messages: Sequence[Message], variables: Json) -> str | None:
        try:
            return self.render(messages, variables)
        except ValueError:
            return None

    def copies_replies(self, variables: Json) -> bool:
        """The template takes a message's content as the whole reply, reasoning and all."""
        question, answer = Message("user", "?"), Message("assistant", "probe_answer", reasoning="?")
        prompt = self.probe([question], variables)
        if not (self.reasoning and prompt) or prompt.rstrip().endswith(self.reasoning.closing):
            return False
        return (self.probe([question, answer], variables) or "").startswith(prompt + answer.content)

    def write_calls(self, made: Sequence[Call]) -> str:
        """As text, for a template that cannot."""
        way = self.calls
        if not isinstance(way, calls.JsonFormat) or isinstance(way, calls.Harmony):
            way = calls.Qwen()
        return way.write(made)

    def _entry(self, message: Message, names: dict[str, str]) -> Json:
        whole = (
            [{"type": "text", "text": message.content}] if self._needs_parts else message.content
        )
        entry = message.extra | {"role": message.role, "content": message.parts or whole}
        if message.reasoning:
            entry[self._reasoning_key] = message.reasoning
        if message.calls:
            entry["content"] = message.content or self._no_content
            entry["tool_calls"] = [self._call_entry(call) for call in message.calls]
        if message.role == "tool":
            entry["tool_call_id"] = self._id(message.call_id)
            if message.call_id in names:
                entry.setdefault("name", names[message.call_id])
        return entry

    def _call_entry(self, call: Call) -> Json:
        quoted = self._quotes_arguments and json.dumps(call.arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": quoted or call.arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, given: str) -> str:
        length = self.calls.id_length
        if length is None or (len(given) == length and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:length]


def listed(tools: Sequence[Tool]) -> list[Json]:
    return [{"type": "function", "function": tool.declaration()} for tool in tools]


def _squeezed(text: str) -> str:
    return "".join(text.split())
