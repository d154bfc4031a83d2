"""JSON schemas: their limits, their translation for llguidance, and what they allow."""

import json
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import unquote

from foveal._text.messages import Json, Tools

T = TypeVar("T")

# llguidance takes quadratic time in properties, constants and intersections. On a long chain of
# references it overflows its stack, which no handler can catch.
MOST_SUBSCHEMAS = 5000
MOST_CHARACTERS = 2 << 20
MOST_INTERSECTIONS = 64
MOST_PATTERN_CHARACTERS = 4096
MOST_PROPERTIES = 1000
MOST_NESTING = 64
MOST_REFERENCE_DEPTH = 500

_ANNOTATIONS = {
    "$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description",
    "discriminator", "examples", "readOnly", "title", "writeOnly", "x-guidance",
    "contentEncoding", "contentMediaType", "contentSchema",
}  # fmt: skip
_BEYOND_GRAMMARS = {"uniqueItems"}
_SINGLE = {"items", "additionalItems", "additionalProperties", "propertyNames", "contains", "not"}
_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_MAPPINGS = {"properties", "patternProperties"}
_FORMATS = {
    "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid",
}  # fmt: skip
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"  # llguidance has no lookahead


class Translator:
    """Rewrites schemas, which share its limits."""

    def __init__(self) -> None:
        self._subschemas = 0
        self._intersections = 0
        self._characters = 0
        # Of the schema in hand.
        self._root: Json = {}
        self._names: dict[str, str] = {}
        self._waiting: list[str] = []
        self._deepest_reference = 0

    def translate(self, schema: Json) -> Json:
        """Without annotations, and with every reference pointing into one flat $defs."""
        self._root, self._names, definitions = schema, {}, {}
        translated, depth = self._subschema(schema, 1), 0
        while self._waiting:
            # A chain passes through each definition once at most, so this sum bounds them all.
            depth, self._deepest_reference = depth + self._deepest_reference, 0
            _check(depth, MOST_REFERENCE_DEPTH, "levels of references")
            reference = self._waiting.pop()
            if (target := follow(reference, schema)) is None:
                raise ValueError(f"the schema refers to what it lacks: {reference[:256]}")
            definitions[self._names[reference]] = self._subschema(target, 1)
        return {**translated, "$defs": definitions} if definitions else {**translated}

    def _subschema(self, schema: Any, depth: int) -> Any:
        self._count(depth)
        if not isinstance(schema, dict):
            return self._kept(schema)
        self._kept([schema.get("format"), schema.get("$ref")])
        own: Json = {}
        for key, value in self._with_keys_listed(_rewritten(schema)).items():
            self._check_cost(key, value, depth)
            if key == "$ref":
                own[key] = self._reference(str(value), depth)
            elif key in _MAPPINGS and isinstance(value, dict):
                _check(len(value), MOST_PROPERTIES, "properties in one object")
                self._kept(list(value))
                own[key] = {name: self._subschema(each, depth + 1) for name, each in value.items()}
            elif key in _LISTS and isinstance(value, list):
                own[key] = [self._subschema(each, depth + 1) for each in value]
            elif key in _SINGLE and isinstance(value, dict):
                own[key] = self._subschema(value, depth + 1)
            elif key == "required" and not _is_names(value):
                raise ValueError(f"a schema's required must list at most {MOST_PROPERTIES} names")
            elif key not in _ANNOTATIONS and key not in _BEYOND_GRAMMARS:
                own[self._kept(key)] = self._kept(value)
        return own

    def _kept(self, value: T) -> T:
        """References and propertyNames can repeat a value, so the request's size is no bound."""
        self._characters += len(repr(value))
        _check(self._characters, MOST_CHARACTERS, "characters")
        return value

    def _count(self, depth: int) -> None:
        self._subschemas += 1
        _check(self._subschemas, MOST_SUBSCHEMAS, "subschemas and constants")
        _check(depth, MOST_NESTING, "levels of nesting")

    def _check_cost(self, keyword: str, value: Any, depth: int) -> None:
        if keyword == "pattern":
            _check(len(str(value)), MOST_PATTERN_CHARACTERS, "characters in a pattern")
        elif keyword in ("allOf", "patternProperties") and isinstance(value, list | dict):
            self._intersections += max(len(value) - 1, 0)
            _check(self._intersections, MOST_INTERSECTIONS, "further allOf and patternProperties")
        elif keyword in ("const", "enum") and isinstance(value, list | dict):
            for each in value.values() if isinstance(value, dict) else value:
                self._count(depth)
                self._check_cost("const", each, depth + 1)

    def _with_keys_listed(self, schema: Json) -> Json:
        """llguidance lacks propertyNames, which Pydantic emits for a dict's keys."""
        if "propertyNames" in schema and "properties" not in schema:
            names = list(map(self._kept, options(schema.pop("propertyNames"), self._root)))
            self._subschemas += len(names)
            value = schema.get("additionalProperties", {})
            if all("const" in name for name in names):
                schema["properties"] = {str(name["const"]): value for name in names}
            elif "patternProperties" not in schema:
                schema["patternProperties"] = {"|".join(map(_name_pattern, names)): value}
            schema["additionalProperties"] = False
        return schema

    def _reference(self, reference: str, depth: int) -> str:
        self._deepest_reference = max(self._deepest_reference, depth)
        if reference not in self._names:
            self._names[reference] = str(len(self._names))
            self._waiting.append(reference)
        return f"#/$defs/{self._names[reference]}"


def _check(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"a request's schemas may have at most {most} {what}")


def _is_names(value: Any) -> bool:
    is_list = isinstance(value, list) and len(value) <= MOST_PROPERTIES
    return is_list and all(isinstance(name, str) for name in value)


def _rewritten(schema: Json) -> Json:
    """What Pydantic emits and llguidance lacks, in terms that it has."""
    schema = dict(schema)
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
    if str(schema.get("format", "uuid")) not in _FORMATS:
        name = str(schema.pop("format"))  # any other is an annotation, says the standard
        if name.startswith("uuid") and name[4:].isdigit():
            schema.setdefault("pattern", _UUID % name[4:])
    if str(schema.get("pattern")).startswith(_PYDANTIC_DECIMAL):
        schema["pattern"] = r"^-?[0-9]+(\.[0-9]+)?$"
    return schema


def _name_pattern(schema: Json) -> str:
    if (name := str(schema.get("format"))).startswith("uuid"):
        return _UUID % (name[4:] or "[1-8]")
    if name == "date":
        return "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$"
    lengths = f"^.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}$"
    return str(schema.get("pattern", lengths))


def follow(reference: str, root: Json) -> Any:
    """None if it leads nowhere within the schema. Nothing is ever fetched."""
    first, *steps = reference.split("/")
    target: Any = root if first == "#" else None
    for step in steps:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and key.isdecimal() and int(key) < len(target):
            target = target[int(key)]
        else:
            target = target.get(key) if isinstance(target, dict) else None
    return target


def options(schema: Any, root: Json) -> list[Json]:
    """Its alternatives, with references followed, so that each has one type or constant at most."""
    found: list[Json] = []
    waiting, followed = [schema], set()
    while waiting and len(found) < MOST_SUBSCHEMAS:
        each = waiting.pop()
        if not isinstance(each, dict):
            found.append({})
        elif "$ref" in each:
            target = follow(str(each["$ref"]), root)
            if id(target) not in followed:  # a reference has many spellings
                followed.add(id(target))
                waiting.append(target)
        elif isinstance(many := each.get("anyOf") or each.get("oneOf"), list) and (
            "properties" not in each
        ):
            waiting += reversed(many)
        elif isinstance(many := each.get("enum") or ("const" in each and [each["const"]]), list):
            found += [
                {"const": v} | ({"type": "string"} if isinstance(v, str) else {}) for v in many
            ]
        elif isinstance(each.get("type"), list):
            found += [each | {"type": kind} for kind in each["type"][:8]]
        else:
            found.append(each)
    return found or [{}]


def properties(schema: Json) -> Json:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def is_plain_string(option: Json, closing: str) -> bool:
    """Any string, or one given string, that can be written with no escapes up to `closing`."""
    is_string = option.get("type") == "string" and option.keys() <= {"type", "const"}
    return is_string and closing not in option.get("const", "")


def with_definitions(schema: Any, root: Json) -> Json:
    """A part of a translated schema, made to stand alone."""
    own = schema if isinstance(schema, dict) else {}
    return own | {"$defs": root["$defs"]} if "$defs" in root and "$ref" in json.dumps(own) else own


def translated_tools(tools: Tools) -> Tools:
    translate = Translator().translate
    return {
        name: replace(tool, parameters=_closed(translate(tool.parameters)))
        for name, tool in tools.items()
    }


def _closed(parameters: Json) -> Json:
    """A function takes no arguments but those that it lists, unless it says so."""
    listed = "properties" in parameters and not {"allOf", "anyOf", "$ref"} & parameters.keys()
    if listed and set(parameters.get("required", [])) <= properties(parameters).keys():
        parameters = {"additionalProperties": False} | parameters
    return parameters | {"type": "object"}
