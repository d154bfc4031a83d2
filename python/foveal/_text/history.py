"""Reshapes a conversation until its template shows all of it.

Templates refuse some shapes that clients send, and pass over others in silence. So a conversation
is first rendered in outline, with a label for each text. While a label is missing, the next remedy
is applied, from the mildest to those that leave only turns of plain text.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from foveal._text.dialects import PROBE_TOOL, Dialect, listed
from foveal._text.messages import Json, Message

Messages: TypeAlias = Sequence[Message]

_LABEL = re.compile(r"label[0-9]+x")


def fitted(messages: Messages, dialect: Dialect, variables: Json) -> Messages:
    remedies: list[Callable[[Messages], Iterator[Message]]] = [
        _one_system_message,
        _no_stray_results,
        _alternating,
        _one_call_a_turn,
        _text_before_calls,
        _reply_after_results,
        lambda each: _alternating(list(calls_as_text(each, dialect))),
        lambda each: _alternating(list(_no_system_message(each))),
    ]
    shows_all = partial(_shows_all, dialect=dialect, variables=variables)
    if shows_all(messages):
        return messages
    shaped = messages
    for remedy in remedies:
        before, shaped = shaped, list(remedy(shaped))
        if shaped != before and shows_all(shaped):
            return shaped
    dialect.render(shaped, variables)  # which raises the template's own reason, if it has one
    raise ValueError("the chat template leaves out part of this conversation")


def _shows_all(messages: Messages, dialect: Dialect, variables: Json) -> bool:
    """Reasoning is exempt, since templates drop that of earlier turns on purpose."""
    labels: set[str] = set()

    def label() -> str:
        labels.add(text := f"label{len(labels)}x")
        return text

    if variables.get("tools") and dialect.lists_tools:
        variables = variables | {"tools": listed([replace(PROBE_TOOL, name=label())])}
    outline = [
        replace(
            message,
            content=message.content and label(),
            reasoning=message.reasoning and "Hm.",
            calls=[replace(call, arguments={"key": label()}) for call in message.calls],
        )
        for message in messages
    ]
    text = dialect.probe(outline, variables)
    return text is not None and labels <= set(_LABEL.findall(text))


def _merged(run: Messages) -> Message:
    return replace(
        run[0],
        content="\n\n".join(each.content for each in run if each.content),
        reasoning="\n\n".join(each.reasoning for each in run if each.reasoning),
        calls=[call for each in run for call in each.calls],
    )


def _one_system_message(messages: Messages) -> Iterator[Message]:
    """A later one stays in its place, as the user's, so the prefix cache keeps what precedes it."""
    first = list(itertools.takewhile(lambda each: each.role == "system", messages))
    yield from [_merged(first)] if first else []
    yield from _no_system_message(messages[len(first) :])


def _no_system_message(messages: Messages) -> Iterator[Message]:
    return (replace(each, role="user") if each.role == "system" else each for each in messages)


def _no_stray_results(messages: Messages) -> Iterator[Message]:
    awaited: set[str] = set()
    for message in messages:
        if message.role != "tool":
            awaited = {call.id for call in message.calls}
        elif message.call_id not in awaited:
            # Not in tags, or Qwen's templates may find no turn that is really the user's.
            message, awaited = Message("user", f"A tool's result:\n{message.content}"), set()
        yield message


def _alternating(messages: Messages) -> Iterator[Message]:
    """Beginning with the user, who may have to say nothing."""
    has_begun = False
    for role, run in itertools.groupby(messages, lambda each: each.role):
        if not has_begun and role == "assistant":
            yield Message("user")
        has_begun |= role != "system"
        alike = list(run)
        yield from alike if role == "tool" else [_merged(alike)]
    if not has_begun:
        yield Message("user")


def _one_call_a_turn(messages: Messages) -> Iterator[Message]:
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(message.calls) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while index < len(messages) and messages[index].role == "tool":
            results.setdefault(messages[index].call_id, []).append(messages[index])
            index += 1
        for call in message.calls:
            yield replace(message, calls=[call])
            message = Message("assistant")
            if results.get(call.id):
                yield results[call.id].pop(0)
        yield from itertools.chain.from_iterable(results.values())


def _text_before_calls(messages: Messages) -> Iterator[Message]:
    for message in messages:
        if message.content and message.calls:
            yield Message(message.role, message.content)
            message = replace(message, content="")
        yield message


def _reply_after_results(messages: Messages) -> Iterator[Message]:
    for before, message in itertools.pairwise([Message(""), *messages]):
        if before.role == "tool" and message.role == "user":
            yield Message("assistant", "...")  # Mistral's templates refuse an empty one
        yield message


def reasoning_as_text(messages: Messages, dialect: Dialect, variables: Json) -> Iterator[Message]:
    """Since the user last spoke. A model that cannot see why it called a tool may never answer."""
    latest = list(itertools.takewhile(lambda each: each.role != "user", reversed(messages)))[::-1]
    yield from messages[: len(messages) - len(latest)]
    has_reasoned = any(each.reasoning for each in latest)
    way = dialect.reasoning if has_reasoned and dialect.copies_replies(variables) else None
    for message in latest:
        if way and message.reasoning:
            # Without the usual padding, as SmolLM3 writes it before a call.
            text = f"{way.opening}{message.reasoning}{way.closing}\n{message.content}"
            message = replace(message, content=text.rstrip(), reasoning="")
        yield message


def calls_as_text(messages: Messages, dialect: Dialect, results: bool = True) -> Iterator[Message]:
    for is_result, run in itertools.groupby(messages, lambda each: results and each.role == "tool"):
        texts = [_result_as_text(m) if is_result else _call_as_text(m, dialect) for m in run]
        yield from [_merged(texts)] if is_result else texts


def _call_as_text(message: Message, dialect: Dialect) -> Message:
    if not message.calls:
        return message
    text = f"{message.content}\n{dialect.write_calls(message.calls)}"
    return replace(message, content=text.lstrip(), calls=())


def _result_as_text(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.content}\n</tool_response>")
