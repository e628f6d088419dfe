"""Gives an argument that was written as bare text the JSON type that its schema asks for."""

import contextlib
import itertools
from typing import Any

import msgspec

from sluice.services.gateway.text.parsers.literals import (
    LiteralReader,
    StringValue,
    quoted,
    scalar,
)
from sluice.services.gateway.text.parsers.scanner import Scanner, Sink

Schema = dict[str, Any]
Types = frozenset[str]

ANY_TYPE = frozenset(["string", "number", "boolean", "null", "object", "array"])
STRING = frozenset(["string"])
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
JSON_TYPES |= {int: "integer", float: "number"}
# A JSON value's first character tells its type.
TYPE_OF = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
LONGEST_SCALAR = 32  # characters. A longer text that may be a string is one
# This runs in the event loop, so only so much of a schema is looked at for one value.
MAX_SCHEMAS, MAX_NAME_LENGTH = 64, 256


def _declared(parameters: Schema) -> Schema:
    """The schema of each of a function's parameters."""
    properties = _followed(parameters, parameters).get("properties")
    return properties if isinstance(properties, dict) else {}


def first_keys(parameters: Schema) -> list[str]:
    """The names of a function's parameters, or of the first ones if it has very many."""
    return [key[:MAX_NAME_LENGTH] for key in itertools.islice(_declared(parameters), MAX_SCHEMAS)]


def types_of_argument(parameters: Schema, key: str) -> Types:
    """The JSON types that a function's schema allows for an argument. All, if it does not say."""
    found: set[str] = set()
    owners = _alternatives(parameters, parameters)
    schemas = [each[key] for each in map(_declared, owners) if key in each]
    schemas = schemas or [owner.get("additionalProperties") for owner in owners]
    for schema in _alternatives({"anyOf": schemas}, parameters):
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if stated := schema.get("type"):
            names = stated[: len(ANY_TYPE) + 1] if isinstance(stated, list) else [stated]
            found.update(name for name in names if isinstance(name, str))
        elif isinstance(values, list):
            found.update(JSON_TYPES[type(value)] for value in values[:MAX_SCHEMAS])
        if found and schema.get("nullable") is True:  # OpenAPI's way
            found.add("null")
    return ANY_TYPE & (found | {"number"} if "integer" in found else found) or ANY_TYPE


def type_of(json_text: str) -> str:
    return TYPE_OF.get(json_text[0], "number")


class TypedValue:
    """Writes a value's text as JSON. A string is written as it comes, and others when whole."""

    def __init__(self, out: Sink, types: Types) -> None:
        self._out = out
        self._types = types
        self._held: list[str] = []
        self._size = 0
        self._first = ""  # character that is no blank
        self._string = StringValue(out) if types == STRING else None

    def add(self, text: str) -> None:
        if self._string:
            return self._string.add(text)
        self._held.append(text)
        self._size += len(text)
        self._first = self._first or text.lstrip()[:1]
        may_nest = self._first in "{[" and TYPE_OF.get(self._first, "string") in self._types
        if self._size > LONGEST_SCALAR and "string" in self._types and not may_nest:
            self._string = StringValue(self._out)
            self._string.add("".join(self._held))

    def end(self, *, cut: bool) -> None:
        if self._string:
            return self._string.end(cut=cut)
        text = "".join(self._held)
        word = text.strip()
        if "string" not in self._types:
            value = word if _is_json(word) else _from_literal(word)
        else:  # it is another type only if it is spelled just so
            value = word if _is_json(word) else PYTHON_CONSTANTS.get(word)
            value = value if value and type_of(value) in self._types - STRING else None
        self._out(value or quoted(text))


def _from_literal(text: str) -> str | None:
    """The JSON for a text that is one Python literal."""
    if not text.startswith(("{", "[", "(")):
        return scalar(text)
    scanner, parts, rest = Scanner(), list[str](), list[str]()
    scanner.feed(text, last=True)
    next(LiteralReader(scanner, parts.append).read(), None)
    next(scanner.until([], rest.append), None)
    value = "".join(parts)
    return value if not rest and _is_json(value) else None


def _is_json(text: str) -> bool:
    with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        msgspec.json.decode(text, type=msgspec.Raw)
        return True
    return False


def _alternatives(schema: Schema, root: Schema) -> list[Schema]:
    """A schema, and those that it refers to or combines."""
    found = [schema]
    for each in found:
        members = [_followed(each, root)] if "$ref" in each else []
        for keyword in ("anyOf", "oneOf", "allOf"):
            members += each[keyword][:MAX_SCHEMAS] if isinstance(each.get(keyword), list) else []
        found += [member for member in members if isinstance(member, dict)]
        del found[MAX_SCHEMAS:]
    return found


def _followed(schema: Schema, root: Schema) -> Schema:
    """What a schema's $ref points to, or the schema itself."""
    if not isinstance(reference := schema.get("$ref"), str):
        return schema
    target: Any = root
    for step in reference[:MAX_NAME_LENGTH].split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else {}
