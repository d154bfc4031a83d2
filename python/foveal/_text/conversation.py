"""From a chat to its prompt, the syntax of its replies, and their grammar."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from foveal._images.parts import MARK, Source
from foveal._text.dialects import Dialect, listed
from foveal._text.grammar import Answer, Grammar
from foveal._text.history import calls_as_text, fitted, reasoning_as_text
from foveal._text.messages import Call, Json, Message, Tools
from foveal._text.parser import Syntax
from foveal._text.schemas import translated_tools
from foveal._text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from foveal._images.prompting import ImagePrompter
    from foveal._native import Image

# It must not name the tags around a result: a small model then writes its calls in those.
_TOOL_PROMPT = (
    "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}\n\n"
    "You will then be given its result. Once you have the results that you need, do not call"
    " again: answer the user in plain words."
)


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Tools = field(default_factory=dict)
    allowed_tools: Sequence[str] | None = None
    """The model is told of all, but can call only these."""
    must_call: bool = False
    one_call: bool = False
    answer: Answer | None = None
    prefills: bool = False
    """The last message is the beginning of the reply."""
    variables: Json = field(default_factory=dict)
    """For the template."""
    images: Sequence[Source] = ()
    """By the numbers of their marks."""


class Conversation:
    def __init__(
        self,
        tokenizer: Tokenizer,
        dialect: Dialect,
        chat: Chat,
        context: int,
        prompter: "ImagePrompter | None" = None,
    ) -> None:
        """A chat with images needs a `prompter`."""
        self._tokenizer = tokenizer
        self._dialect = dialect
        self._chat = chat
        tools = _callable_tools(chat)
        tokenizer.check_length("\n".join(map(self._surely_shown, chat.messages)), context)

        messages, variables = chat.messages, chat.variables
        thought, self._answer_begun, thought_has_ended = "", "", False
        if chat.prefills:
            *messages, last = messages
            thought, self._answer_begun, thought_has_ended = self._read_prefill(last)
            thinks = {"enable_thinking": bool(thought), "thinking": bool(thought)}
            variables = variables | thinks if thought else thinks | variables
        shaped, variables = self._shape(messages, variables)
        order = [int(number) for each in shaped for number in MARK.findall(each.content)]
        if prompter:
            as_parts = dialect.writes_images(prompter.placeholder)
            shaped = [_with_images(each, prompter.markup, as_parts) for each in shaped]
        text, begins_in = self._resume(
            dialect.render(shaped, variables), thought, thought_has_ended
        )
        self.text = tokenizer.restore(text)
        self.images: dict[int, Image] = {}
        """By their first tokens."""
        if prompter:
            sources = [chat.images[number] for number in order]
            self.prompt, self.images = prompter.encode(text, sources, context)
        else:
            self.prompt = tokenizer.encode_rendered(text, context)

        continues_answer = self._answer_begun and not chat.must_call
        restricts = chat.must_call or chat.allowed_tools is not None
        is_strict = any(tool.strict for tool in tools.values())
        exact = restricts or is_strict or chat.answer is not None
        self.syntax = Syntax(
            dialect.reasoning,
            dialect.calls if tools else None,
            translated_tools(tools) if exact else tools,
            chat.one_call or not dialect.calls.parallel,
            begins_in,
            follows_text=bool(continues_answer or (thought and not thought_has_ended)),
            exact=exact,
            formal_answer=chat.answer is not None,
        )

    def grammar(self) -> Grammar | None:
        chat, syntax = self._chat, self.syntax
        if not syntax.exact:
            return None
        grammar, calls, reasoning = Grammar(self._tokenizer), syntax.calls, syntax.reasoning
        answers = []
        if not chat.must_call:
            opening = reasoning.answer if reasoning and syntax.begins_in != "text" else ""
            free = calls.text_rule(grammar) if calls else grammar.TEXT
            text = free if chat.answer is None else grammar.answer(chat.answer)
            answers.append(f"{grammar.literal(opening)} {text}")
        if calls:
            after_text = chat.answer is None and not chat.must_call
            answers.append(calls.rule(grammar, syntax.tools, syntax.one_call, after_text))
        thought = ""
        if reasoning and syntax.begins_in != "text":
            thought = reasoning.rule(grammar, is_open=syntax.begins_in == "reasoning")
        # A call that is demanded follows the prefill. Any other answer includes it.
        written = "" if chat.must_call else self._answer_begun
        return grammar.starting(f"{thought} ({' | '.join(answers)})", written)

    def _surely_shown(self, message: Message) -> str:
        """Templates may leave out earlier reasoning."""
        way = self._dialect.reasoning if message.role == "assistant" else None
        return message.content.rpartition(way.closing)[2] if way else message.content

    def _shape(self, given: Sequence[Message], variables: Json) -> tuple[Sequence[Message], Json]:
        """Users' text is defused first, so that the markers which we add stay special tokens."""
        dialect, defuse = self._dialect, self._tokenizer.defuse
        messages: Sequence[Message] = defuse(given)
        variables, tools = defuse(variables), defuse(list(self._chat.tools.values()))
        if tools and not dialect.writes_calls:
            messages = list(reasoning_as_text(messages, dialect, variables))
            messages = list(calls_as_text(messages, dialect, results=not dialect.calls.hint))
        if tools and dialect.lists_tools:
            variables = {"tools": listed(tools)} | variables
        elif tools and (key := dialect.calls.tools_key):
            declared = json.dumps([tool.declaration() for tool in tools], ensure_ascii=False)
            if not messages or messages[0].role != "system":
                messages = [
                    Message("system", "You are a helpful assistant with some tools."),
                    *messages,
                ]
            messages = [
                replace(messages[0], extra=messages[0].extra | {key: declared}),
                *messages[1:],
            ]
        elif tools:
            prompt = _TOOL_PROMPT.format(
                tools="\n".join(json.dumps(t.declaration(), ensure_ascii=False) for t in tools),
                example=dialect.write_calls([Call("function_name", {"argument": "value"})]),
            )
            messages = _with_instructions(messages, prompt)
        return fitted(messages, dialect, variables), variables

    def _read_prefill(self, message: Message) -> tuple[str, str, bool]:
        """Its reasoning, its answer, and whether the reasoning has ended."""
        if message.role != "assistant" or message.calls:
            raise ValueError("only a message of the assistant's, with no calls, can be continued")
        way, text = self._dialect.reasoning, message.content
        if way is None:
            return "", "\n\n".join(filter(None, [message.reasoning, text])), True
        if text.lstrip().startswith(way.opening):
            thought, closed, answer = text.partition(way.opening)[2].partition(way.closing)
            thought = thought.strip() if closed else thought.lstrip()
            return thought, answer.lstrip(), bool(closed)
        return message.reasoning, text, bool(text)

    def _resume(
        self, text: str, thought: str, thought_has_ended: bool
    ) -> tuple[str, Literal["reasoning", "text"] | None]:
        """Adds any prefill to the prompt, and tells in which part of the reply that ends."""
        way, defuse = self._dialect.reasoning, self._tokenizer.defuse
        if way is None:
            return text + defuse(self._answer_begun), "text" if self._answer_begun else None
        is_open = text.rstrip().endswith(way.opening)
        if thought:
            text += ("" if is_open else way.opening + way.padding[0]) + defuse(thought)
            is_open = True
        if thought_has_ended:
            closing = way.padding[1] + way.closing + way.padding[2] if is_open else ""
            return text + closing + way.answer + defuse(self._answer_begun), "text"
        if is_open:
            return text, "reasoning"
        return text, "text" if text.rstrip().endswith(way.closing) and not way.answer else None


def _callable_tools(chat: Chat) -> Tools:
    names = chat.tools if chat.allowed_tools is None else chat.allowed_tools
    if unknown := set(names) - chat.tools.keys():
        raise ValueError(f"tool_choice names {min(unknown)[:256]!r}, which is not among the tools")
    if chat.must_call and not names:
        raise ValueError("tool_choice asks for a call, but there are no tools")
    return {name: chat.tools[name] for name in names}


def _with_images(message: Message, markup: str, as_parts: bool) -> Message:
    """Templates refuse or drop the images of roles other than the user."""
    pieces = MARK.split(message.content)  # texts, with the number of an image between each two
    if len(pieces) == 1 or not as_parts or message.role != "user":
        return replace(message, content=markup.join(pieces[::2]))
    parts = [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]
    return replace(message, parts=parts)


def _with_instructions(messages: Sequence[Message], text: str) -> list[Message]:
    if messages and messages[0].role == "system":
        return [replace(messages[0], content=f"{messages[0].content}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]
