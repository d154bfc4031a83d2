"""Messages and tools, read from the shape that OpenAI and transformers give them."""

import itertools
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from foveal._images.parts import MARK, ImageParts, Unseen

Json: TypeAlias = dict[str, Any]
T = TypeVar("T")

_ROLES = {"developer": "system", "function": "tool"}
_KEYS = {"role", "content", "reasoning_content", "reasoning", "tool_calls", "tool_call_id"}
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_MEDIUM = re.compile(r"image|audio|video|document|file(?!_search)")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str = ""
    """Of the call that a tool's message answers."""
    extra: Json = field(default_factory=dict)
    """Other keys, such as a name, which go to the template as they are."""
    parts: Sequence[Json] = ()
    """If there are any, the template gets them in place of the content."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json
    strict: bool = False

    def declaration(self) -> Json:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


Tools: TypeAlias = Mapping[str, Tool]


def read_messages(given: Sequence[Any], images: ImageParts | None = None) -> list[Message]:
    """Images go to `images`, and leave marks in the text."""
    messages = []
    for index, each in enumerate(given):
        if not isinstance(each, Mapping) or not isinstance(each.get("role"), str):
            raise TypeError(f"message {index} must be a mapping with a 'role' and a 'content'")
        if each["role"] != "assistant" and "content" not in each:
            raise TypeError(f"message {index} has no 'content'")
        try:
            messages.append(_message(each, index == len(given) - 1, images))
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"in message {index}, {error}"
            ) from None
    return messages


def _message(given: Mapping[str, Any], is_last: bool, images: ImageParts | None) -> Message:
    role = _ROLES.get(given["role"], given["role"])
    calls = _field(given, "tool_calls", list, [])
    if older := given.get("function_call"):
        calls = [*calls, older]
    content = given.get("content")
    if role == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False)
    return Message(
        role,
        text_of(
            content or given.get("refusal"),
            is_last and role == "user",
            None if role == "assistant" else images,
        ),
        text_of(given.get("reasoning_content") or given.get("reasoning")),
        [_call(each) for each in calls],
        _field(given, "tool_call_id", str, ""),
        {key: value for key, value in given.items() if key not in _KEYS and value is not None},
    )


def _is_data(content: Any) -> bool:
    """A function's result as it returned it: neither text nor typed parts."""
    parts = content if isinstance(content, list | tuple) else [content]
    is_parts = all(isinstance(it, Mapping) and isinstance(it.get("type"), str) for it in parts)
    return not is_parts and not isinstance(content, str | None)


def text_of(content: Any, is_question: bool = False, images: ImageParts | None = None) -> str:
    """Joins content that is given as parts.

    A question about an image is better refused than answered blind. But refusing one in the history
    would end the conversation for good, so there the model is told what it cannot see.
    """
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list | tuple) else [content]
    texts = [_text_of_part(part, is_question, images) for part in parts]
    runs = itertools.groupby(texts, lambda text: bool(MARK.fullmatch(text)))
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)


def _text_of_part(part: Any, is_question: bool, images: ImageParts | None) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise TypeError("the content must be text, or a list of parts")
    kind = _field(part, "type", str, "text")
    if kind in _TEXT_PARTS:
        return _field(part, "refusal" if kind == "refusal" else "text", str)
    if kind in ("document", "search_result") and (body := _body_of(part)) is not None:
        about = [part.get(key) for key in ("title", "source", "context")]
        return text_of([*(each for each in about if isinstance(each, str)), text_of(body)])
    if not _MEDIUM.search(kind):
        # Such as the record of a tool that another provider ran, which is all text.
        shown = {key: value for key, value in part.items() if key != "cache_control"}
        return json.dumps(shown, ensure_ascii=False)
    reason = "the model reads only text and, if it has a vision tower, images"
    if images and kind in _IMAGE_PARTS:
        try:
            return images.mark(part)
        except Unseen as error:
            reason = str(error)
    if is_question:
        raise ValueError(f"a part has the type {reprlib.repr(kind)}, but {reason}")
    return f"[{kind} left out: this model cannot read it]"


def _body_of(document: Mapping[str, Any]) -> Any:
    """None unless it is text."""
    if not isinstance(source := document.get("source"), Mapping):
        return document.get("content")
    return source.get("data" if source.get("type") == "text" else "content")


def _call(given: Any) -> Call:
    function = _function(given, "a tool call")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = arguments_as_object(arguments)
    elif not isinstance(arguments, Mapping):
        arguments = {"malformed_arguments": arguments}
    return Call(_field(function, "name", str), dict(arguments), _field(given, "id", str, ""))


def arguments_as_object(text: str) -> Json:
    """A model's text may not be well-formed, but templates and some clients need a mapping."""
    parsed = read_arguments(text)
    return {"malformed_arguments": text} if parsed is None else parsed


def read_arguments(text: str, partial: bool = False) -> Json | None:
    """None unless it is an object that can be written again as JSON in UTF-8."""
    from pydantic_core import from_json  # which, unlike json, limits depth and checks surrogates

    try:
        value = from_json(text, allow_partial=partial)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def read_tools(given: Sequence[Any]) -> Tools:
    tools = {}
    for each in given:
        function = _function(each, "a tool")
        name = _field(function, "name", str)
        if not _TOOL_NAME.fullmatch(name):
            raise ValueError(
                f"a tool's name is {reprlib.repr(name)},"
                " but must be 1 to 256 letters, digits or any of _ . : / -"
            )
        tools[name] = Tool(
            name,
            _field(function, "description", str, ""),
            _field(function, "parameters", dict, {}) or {"type": "object", "properties": {}},
            _field(function, "strict", bool, False),
        )
    return tools


def _function(given: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a mapping")
    if (kind := given.get("type") or "function") != "function":
        raise ValueError(f"{what} has the type {reprlib.repr(kind)}, but must be a function")
    return _field(given, "function", dict, dict(given))


def _field(given: Mapping[str, Any], key: str, kind: type[T], default: T | None = None) -> T:
    value = default if given.get(key) is None else given[key]
    if not isinstance(value, kind):
        raise TypeError(f"{key!r} must be a {kind.__name__}")
    return value
