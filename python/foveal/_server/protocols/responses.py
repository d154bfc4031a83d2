"""/v1/responses"""

import itertools
from collections.abc import Iterable
from typing import Any

from pydantic_core import to_json

from foveal._server.choice import Delta
from foveal._server.errors import Refusal
from foveal._server.model import ServedModel
from foveal._server.protocols import response_input
from foveal._server.protocols.response_input import Offered
from foveal._server.protocols.writer import BlockWriter, Events, Writer
from foveal._text.messages import Json, read_arguments
from foveal._text.parts import Part, joined

Request = response_input.Request

_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id",
    "store", "temperature", "tool_choice", "tools", "top_p",
}  # fmt: skip


def start(model: ServedModel, request: Request) -> Writer:
    return _Writer(model, request)


class _Writer(BlockWriter):
    def __init__(self, model: ServedModel, request: Request) -> None:
        history, functions = request.history(model.store), dict(request.functions())
        chat = request.as_chat(history, list(functions.values()))
        super().__init__(model, request, model.chat_choices(chat))
        self._offered = {each.function_name: each for each in functions}
        self._history = history if request.store else None
        self._echoed = request.model_dump(include=_ECHOED)
        self._numbers = itertools.count()
        self._closes_as = "completed"  # all but the last block do

    def opening(self) -> Events:
        yield self._event("created", response=self._response([]))
        yield self._event("in_progress", response=self._response([]))

    def closing(self) -> Events:
        self._closes_as = self._status()
        yield from self._close_block()
        yield self._event(self._status(), response=self._stored(self._blocks))

    def failure(self, refusal: Refusal) -> Events:
        failed = {"status": "failed", "error": {"code": "server_error", "message": refusal.message}}
        yield self._event("failed", response=self._response(self._blocks) | failed)

    def result(self, wholes: list[Delta]) -> Json:
        return self._stored(joined(wholes[0].parts))

    def _stored(self, blocks: list[Part]) -> Json:
        response = self._response(blocks)
        if self._history is not None:
            for item in response["output"]:
                self._model.store.put(item["id"], to_json([item]))
            self._model.store.put(response["id"], to_json(self._history + response["output"]))
        return response

    def _response(self, blocks: list[Part]) -> Json:
        status = self._status()
        reason = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._echoed | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model.name,
            "status": status,
            "error": None,
            "incomplete_details": reason,
            "output": [
                self._item(index, block, status if reason and block is blocks[-1] else "completed")
                for index, block in enumerate(blocks)
            ],
            "usage": self._usage() if self._choice.finish else None,
        }

    def _status(self) -> str:
        return {None: "in_progress", "length": "incomplete"}.get(self._choice.finish, "completed")

    def _usage(self) -> Json:
        choice = self._choice
        return {
            "input_tokens": len(choice.prompt),
            "input_tokens_details": {
                "cached_tokens": choice.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": len(choice.token_ids),
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": len(choice.prompt) + len(choice.token_ids),
        }

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_id(self, index: int, block: Part) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}{index}"

    def _tool(self, block: Part) -> Offered:
        return self._offered.get(block.name) or Offered(block.name)

    def _item(self, index: int, block: Part, status: str) -> Json:
        item: Json = {"id": self._item_id(index, block), "status": status}
        if block.kind == "call":
            tool = self._tool(block)
            item |= {"call_id": block.call_id, "name": tool.name}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.is_custom:
                return item | {"type": "custom_tool_call", "input": _free_text(block)}
            return item | {"type": "function_call", "arguments": block.text}
        item["content"] = [_content(block)] if block.text else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _of_block(self, kind: str, index: int, block: Part, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=self._item_id(index, block), output_index=index, **fields)

    def _open(self, index: int, block: Part) -> Iterable[Json]:
        item = self._item(index, block, "in_progress")
        yield self._event("output_item.added", output_index=index, item=item)
        if block.kind != "call":
            yield self._of_block("content_part.added", index, block, part=_content(block))

    def _extend(self, index: int, part: Part) -> Iterable[Json]:
        if not self._tool(part).is_custom:  # whose input is known only once its JSON is whole
            yield self._of_block(f"{_STREAMS[part.kind]}.delta", index, part, delta=part.text)

    def _close(self, index: int, block: Part) -> Iterable[Json]:
        done, tool = f"{_STREAMS[block.kind]}.done", self._tool(block)
        if tool.is_custom:
            text = _free_text(block)
            yield self._of_block("custom_tool_call_input.delta", index, block, delta=text)
            yield self._of_block("custom_tool_call_input.done", index, block, input=text)
        elif block.kind == "call":
            yield self._of_block(done, index, block, name=tool.name, arguments=block.text)
        else:
            yield self._of_block(done, index, block, text=block.text)
            yield self._of_block("content_part.done", index, block, part=_content(block))
        item = self._item(index, block, self._closes_as)
        yield self._event("output_item.done", output_index=index, item=item)


def _content(block: Part) -> Json:
    content: Json = {"type": _STREAMS[block.kind], "text": block.text}
    return content | {"annotations": []} if block.kind == "text" else content


def _free_text(call: Part) -> str:
    """Models may give the one argument another name, or not write JSON at all."""
    values = list((read_arguments(call.text) or {}).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else call.text
