"""From a chat to its prompt, its grammar, and the parser of its replies."""

import json
from functools import partial

from llguidance import LLMatcher

from foveal._server.choice import Choice
from foveal._server.errors import Json
from foveal._server.grammar import Grammar
from foveal._server.model import ServedModel
from foveal._server.parser import Parser
from foveal._server.requests import Chat, Message, Tool


class Conversation:
    def __init__(self, model: ServedModel, chat: Chat) -> None:
        self._model = model
        self._dialect = model.dialect
        self._chat = chat
        self._tools = {tool.function.name: tool.function for tool in chat.tools}
        if chat.tool_choice == "none":
            self._tools = {}
        self._callable = self._tools
        if isinstance(chat.tool_choice, Tool):
            name = chat.tool_choice.function.name
            if name not in self._tools:
                raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
            self._callable = {name: self._tools[name]}
        self._must_call = chat.tool_choice not in ("auto", "none")
        if self._must_call and not self._tools:
            raise ValueError("tool_choice asks for a call, but there are no tools")
        self._one_call = not chat.parallel_tool_calls or isinstance(chat.tool_choice, Tool)

        text = self._render()
        model.check_characters(len(text))
        self.prompt = model.tokenizer.encode_rendered(text)
        self._reasoning = reasoning = self._dialect.reasoning
        self._is_reasoning = bool(reasoning and text.rstrip().endswith(reasoning.opening.rstrip()))
        if chat.continue_final_message or (reasoning and text.rstrip().endswith(reasoning.closing)):
            self._reasoning = reasoning if self._is_reasoning else None

    def choices(self) -> list[Choice]:
        chat, calls = self._chat, self._dialect.calls if self._tools else None
        if chat.max_completion_tokens is not None:
            chat.max_tokens = chat.max_completion_tokens
        markers = " ".join(each.markers() for each in (self._reasoning, calls) if each)
        stop = [text for text in chat.stop if text]
        return self._model.choices(
            chat,
            self.prompt,
            partial(
                Parser,
                stop,
                self._reasoning,
                self._is_reasoning,
                calls,
                self._tools,
                self._one_call,
            ),
            continues=chat.continue_final_message,
            shown={t for text, t in self._model.tokenizer.added_tokens.items() if text in markers},
            scores=chat.top_logprobs if chat.logprobs or chat.top_logprobs else None,
            matcher=self._matcher(),
        )

    def _render(self) -> str:
        chat, tokenizer = self._chat, self._model.tokenizer
        messages, beginning = chat.messages, ""
        variables: Json = {}
        if chat.reasoning_effort or chat.continue_final_message:
            thinks = chat.reasoning_effort not in (None, "none", "minimal")
            variables = {"enable_thinking": thinks, "thinking": thinks}
            variables |= {"reasoning_effort": chat.reasoning_effort} if thinks else {}
        if chat.continue_final_message:
            if messages[-1].role != "assistant":
                raise ValueError(
                    "continue_final_message needs the last message to be the assistant's"
                )
            messages, beginning = messages[:-1], messages[-1].content

        system, history = self._history(messages)
        tools = [
            {"type": "function", "function": tool.model_dump(exclude={"strict"})}
            for tool in self._tools.values()
        ]
        example = ""
        if tools and self._dialect.lists_tools:
            variables["tools"] = tools
        elif tools:
            listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            example = self._dialect.example_call()
            system.append("\n".join(["You can call these functions:", *listed]))
            system.append(f"To call one, write:\n{example}")
        if system:
            history.insert(0, {"role": "system", "content": "\n\n".join(system)})
        text = tokenizer.render_chat(history, variables | chat.chat_template_kwargs)
        # The example is our own text, so its markers may be special tokens.
        return text.replace(tokenizer.defuse(example), example, 1) + str(
            tokenizer.defuse(beginning)
        )

    def _history(self, messages: list[Message]) -> tuple[list[str], list[Json]]:
        """Many templates take one system message only, so those at the start are set apart."""
        system: list[str] = []
        history: list[Json] = []
        for message in messages:
            if message.role == "developer":
                message.role = "system"
            if message.role == "system" and not history:
                system.append(message.content)
            else:
                self._dialect.add_message(history, message)
        return system, history

    def _matcher(self) -> LLMatcher | None:
        schema = self._chat.response_format.wanted()
        strict = any(tool.strict for tool in self._tools.values())
        if schema is None and not self._must_call and not strict:
            return None
        grammar, calls = Grammar(self._model.vocabulary), self._dialect.calls
        answers = []
        if not self._must_call:
            answers.append(calls.text_rule(grammar) if schema is None else grammar.json(schema))
        if calls and self._tools:
            after_text = schema is None and not self._must_call
            answers.append(calls.rule(grammar, self._callable, self._one_call, after_text))
        thought = self._reasoning.rule(grammar, self._is_reasoning) if self._reasoning else ""
        return grammar.compile(f"{thought} ({' | '.join(answers)})")
