"""Flattens a closed JSON schema into shapes: alternatives that each have one type, and no $ref."""

import itertools
from typing import Any

from sluice.services.gateway.text.grammar.schema_keywords import Schema
from sluice.services.gateway.text.parsers.values import JSON_TYPES

COUNTS = ("minProperties", "maxProperties")
KEYWORDS = {
    "object": ("properties", "required", "additionalProperties", "patternProperties", *COUNTS),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "boolean": (),
    "null": (),
}
KEYWORDS["integer"] = KEYWORDS["number"]
UNENFORCED = (
    "not", "if", "uniqueItems", "contains", "propertyNames",
    "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems",
    "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
)  # fmt: skip
MAX_SHAPES = 4096


class SchemaShapes:
    """The shapes of the parts of one schema. Unless `lenient`, it refuses what they cannot hold."""

    def __init__(self, root: Schema, lenient: bool) -> None:
        self._definitions = root.get("$defs", {})
        self._lenient = lenient

    def of(self, schema: Any) -> list[Schema]:
        """A value fits the schema if it fits one of these. Their children are schemas still."""
        if not isinstance(schema, dict):
            return self.of({}) if schema else []
        for keyword in UNENFORCED:
            if keyword in schema:
                self.cannot_enforce(keyword)
        factors = [self.of(member) for member in schema.get("allOf", [])]
        if "$ref" in schema:
            factors.append(self.of(self._definitions[schema["$ref"].rpartition("/")[2]]))
        for union in ("anyOf", "oneOf"):
            if union in schema:
                branches = [self.of(member) for member in schema[union]]
                if union == "oneOf" and _may_overlap(branches):
                    self.cannot_enforce("a oneOf whose branches may overlap")
                factors.append([shape for branch in branches for shape in branch])
        if "const" in schema or "enum" in schema:
            factors.append(_listed([schema["const"]] if "const" in schema else schema["enum"]))
        shapes = _own_shapes(schema)
        for factor in factors:
            if len(shapes) * len(factor) > MAX_SHAPES:
                raise ValueError(f"the schema has over {MAX_SHAPES} alternatives")
            shapes = [both for a in shapes for b in factor if (both := self._both(a, b))]
        return shapes

    def _both(self, first: Schema, second: Schema) -> Schema | None:
        """The shape of the values that fit two shapes, if there are any."""
        types = {first["type"], second["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        both = first | second | {"type": min(types)}
        for key in (first.keys() & second.keys()) - {"type"}:
            a, b = first[key], second[key]
            if a == b:
                continue
            if key == "enum":
                both[key] = [value for value in a if value in b]
            elif key == "required":
                both[key] = [*a, *b]
            elif key in ("items", "additionalProperties"):
                both[key] = a and b and {"allOf": [a, b]}
            elif key.startswith(("min", "exclusiveMin", "max", "exclusiveMax")):
                both[key] = max(a, b) if "min" in key.lower() else min(a, b)
            elif key == "pattern":
                both["allOf"] = [*first.get("allOf", []), {key: a}, *second.get("allOf", [])]
            elif key == "allOf":  # which in a shape holds only a string's further patterns
                both[key] = [*a, *b, *both[key]]
            elif key != "properties":
                self.cannot_enforce(f"two values of {key} at once")
        if names := [*first.get("properties", {}), *second.get("properties", {})]:
            both["properties"] = {name: _property(name, first, second) for name in names}
        return None if both.get("enum") == [] else both

    def cannot_enforce(self, what: str) -> None:
        if not self._lenient:
            raise ValueError(f"{what} cannot be enforced in this model's format of tool calls")


def _own_shapes(schema: Schema) -> list[Schema]:
    stated = schema.get("type", [kind for kind in KEYWORDS if kind != "integer"])
    if isinstance(schema.get("items"), list):  # a tuple, as older drafts write it
        schema = schema | {"prefixItems": schema["items"]}
        schema["items"] = schema.get("additionalItems", True)
    kinds = stated if isinstance(stated, list) else [stated]
    if unknown := [kind for kind in kinds if kind not in KEYWORDS]:
        raise ValueError(f"{unknown[0]} is not a type")
    return [{"type": k} | {key: schema[key] for key in KEYWORDS[k] if key in schema} for k in kinds]


def _listed(values: list[Any]) -> list[Schema]:
    """The shapes of an enum: one for each type of scalar, and one for each object or list."""
    shapes: list[Schema] = []
    scalars: dict[str, list[Any]] = {}
    for value in values:
        if isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            keys = {"properties": properties, "required": [*value], "additionalProperties": False}
            shapes.append({"type": "object"} | keys)
        elif isinstance(value, list):
            items = {"prefixItems": [{"const": item} for item in value], "items": False}
            shapes.append({"type": "array", "minItems": len(value)} | items)
        else:
            scalars.setdefault(JSON_TYPES[type(value)], []).append(value)
    return shapes + [{"type": kind, "enum": each} for kind, each in scalars.items()]


def _property(name: str, *shapes: Schema) -> Any:
    rules = [s.get("properties", {}).get(name, s.get("additionalProperties", True)) for s in shapes]
    rules = [rule for rule in rules if rule is not True]
    return rules[0] if len(rules) == 1 else {"allOf": rules} if rules else True


def _may_overlap(branches: list[list[Schema]]) -> bool:
    for one, other in itertools.combinations(branches, 2):
        for a, b in itertools.product(one, other):
            is_alike = a["type"] == b["type"] or {a["type"], b["type"]} == {"integer", "number"}
            are_listed = "enum" in a and "enum" in b
            if is_alike and (not are_listed or any(value in b["enum"] for value in a["enum"])):
                return True
    return False
