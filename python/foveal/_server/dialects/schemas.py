"""Reading a tool's schema, for the formats whose arguments are not JSON."""

from typing import Any

from foveal._server.errors import Json
from foveal._server.grammar import Grammar
from foveal._server.requests import Function

_DEFINITIONS = ("$defs", "definitions")
_NARROWING = ("pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "allOf")
_MOST_OPTIONS = 10_000


class Schemas:
    def __init__(self, tool: Function) -> None:
        self.root = tool.parameters
        self._tool = tool

    @staticmethod
    def properties(schema: Json) -> Json:
        found = schema.get("properties")
        return found if isinstance(found, dict) else {}

    @staticmethod
    def requires(schema: Json, key: str) -> bool:
        return isinstance(required := schema.get("required"), list) and key in required

    def options(self, schema: Any) -> list[Json]:
        """With references followed, so that each has one type or constant at most."""
        found: list[Json] = []
        waiting = [schema]
        for _ in range(_MOST_OPTIONS):
            if not waiting:
                return found
            each = waiting.pop()
            if not isinstance(each, dict):
                found.append({})
            elif "$ref" in each:
                waiting.append(self._follow(str(each["$ref"])))
            elif isinstance(many := each.get("anyOf") or each.get("oneOf"), list):
                waiting += many
            elif isinstance(
                many := each.get("enum") or ("const" in each and [each["const"]]), list
            ):
                found += [
                    {"const": value} | ({"type": "string"} if isinstance(value, str) else {})
                    for value in many
                ]
            elif isinstance(each.get("type"), list):
                waiting += [each | {"type": kind} for kind in each["type"]]
            else:
                found.append(each)
        raise ValueError(f"the schema of {self._tool.name} has over {_MOST_OPTIONS} options")

    def types(self, schema: Any) -> set[str | None]:
        kinds = (option.get("type") for option in self.options(schema))
        return {kind if isinstance(kind, str) else None for kind in kinds}

    def as_json(self, grammar: Grammar, schema: Json) -> str:
        definitions = {key: self.root[key] for key in _DEFINITIONS if key in self.root}
        return grammar.json(definitions | schema, lenient=not self._tool.strict)

    def check_plain(self, schema: Json) -> None:
        for keyword in _NARROWING:
            if self._tool.strict and keyword in schema:
                raise ValueError(
                    f"{self._tool.name} is strict, but this model's calls cannot keep to {keyword}"
                )

    def _follow(self, reference: str) -> Any:
        target: Any = self.root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target
