"""How a model reasons and calls tools, as told by the text of its chat template."""

import re

from foveal._server.dialects import calls, reasoning
from foveal._server.dialects.calls import Call, CallFormat, JsonFormat, read_json
from foveal._server.dialects.gemma_calls import Gemma
from foveal._server.dialects.tagged_calls import Tagged
from foveal._server.errors import Json
from foveal._server.requests import Message, ToolCall

# The first whose signs are all in the template.
_CALLS: list[tuple[CallFormat, *tuple[str, ...]]] = [
    (Tagged(), "<tool_call>", "<function="),
    (calls.Qwen(), "<tool_call>"),
    (Gemma(), "<|tool_call>"),
    (calls.FencedDeepSeek(), calls.DeepSeek.opening, "```json"),
    (calls.DeepSeek(), calls.DeepSeek.opening),
    (calls.Llama(), "<|start_header_id|>", "ipython"),
]
_REASONING = [
    (reasoning.THINK, "</think>"),
    (reasoning.GEMMA, "<channel|>"),
    (reasoning.HARMONY, "<|channel|>final"),
]
_ENDS = ("<|eom_id|>", "<|eot_id|>", "<|tool_response>", "<turn|>")


class Dialect:
    """A template that knows no tools, or none of these ways, is given Qwen's way as plain text."""

    def __init__(self, template: str) -> None:
        own = next((way for way, *signs in _CALLS if all(s in template for s in signs)), None)
        self.calls = own or calls.Qwen()
        self.reasoning = next((way for way, sign in _REASONING if sign in template), None)
        self.ends = _ENDS if own else ()
        """Which GGUF files may leave out of their end tokens."""
        self.lists_tools = own is not None and (
            not isinstance(own, JsonFormat) or bool(re.search(r"\btools\b", template))
        )
        self._writes_calls = own is not None
        # DeepSeek's join the arguments as text, and show only the calls of a message with no text.
        self._joins_arguments = bool(re.search(r"\['arguments'\]\s*\+", template))
        self._no_content = None if "['content'] is none" in template else ""

    def example_call(self) -> str:
        before, after = self.calls.around or ("", "")
        return before + self._write(Call("function_name", {"argument": "value"})) + after

    def add_message(self, history: list[Json], message: Message) -> None:
        entry = message.model_dump(exclude_none=True, exclude={"tool_calls"})
        made = [_read(call) for call in message.tool_calls]
        if made and self._writes_calls:
            entry["tool_calls"] = [self._for_template(call) for call in made]
            entry["content"] = message.content or self._no_content
        elif made:
            entry["content"] = "\n".join([message.content, *map(self._write, made)]).lstrip()
        elif message.role == "tool" and not self._writes_calls:
            text = f"<tool_response>\n{message.content}\n</tool_response>"
            if history and history[-1]["role"] == "user":  # some insist that roles alternate
                text = f"{history.pop()['content']}\n{text}"
            entry = {"role": "user", "content": text}
        history.append(entry)

    def _write(self, call: Call) -> str:
        assert isinstance(self.calls, JsonFormat)
        return self.calls.write(call)

    def _for_template(self, call: Call) -> Json:
        arguments = call.text if self._joins_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}


def _read(call: ToolCall) -> Call:
    name, arguments = call.function.name, call.function.arguments
    try:
        parsed = read_json(arguments or "{}") if isinstance(arguments, str) else arguments
        return Call(name, parsed, call.id)
    except ValueError:
        raise ValueError(f"the arguments of a call of {name} are not a JSON object") from None
