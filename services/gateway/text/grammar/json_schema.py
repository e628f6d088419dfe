"""Rewrites a JSON schema for generation: objects hold only the keys that are declared for them.

JSON Schema allows any further key unless `additionalProperties` says otherwise. That suits a
validator, but a model that may invent keys does. So, as in vLLM, an object that lists its
properties and is silent on others is closed.

Several schemas may describe one value: the members of an `allOf`, a `$ref` and its siblings, a
branch of an `anyOf` and its parent. These are peers, and each is closed over the keys of all. A
definition is therefore written anew for each set of peers that it is used with.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from sluice.services.gateway.text.grammar.schema_keywords import Schema, with_supported_keywords

UNIONS = ("anyOf", "oneOf")
IN_PLACE = ("allOf", *UNIONS)
PROPERTY_MAPS = ("properties", "patternProperties")
OTHER_KEYS = ("additionalProperties", "unevaluatedProperties")
ITEMS = ("items", "prefixItems", "additionalItems")
STRUCTURE = (*PROPERTY_MAPS, *OTHER_KEYS, *ITEMS, "required", "minProperties", "const", "enum")
DEFINITIONS = ("$defs", "definitions")
DATA = ("const", "enum", "default", "examples")
ROOT = "https://schema.invalid/root"  # only a base for relative ids: nothing is fetched


def closed_schema(schema: Schema) -> Schema:
    closer = SchemaCloser(schema)
    result = closer.rewrite(schema, [])
    result = result if isinstance(result, dict) else {"allOf": [result]}
    definitions = closer.definitions()
    return result | {"$defs": definitions} if definitions else result


class SchemaCloser:
    """Copies one JSON schema with its objects closed, resolving $refs on the way."""

    def __init__(self, root: Schema) -> None:
        self._by_uri: dict[str, Schema] = {ROOT: root}
        self._bases: dict[int, str] = {}  # of each schema with a $ref, by id()
        self._names: dict[tuple[object, ...], str] = {}
        self._unwritten: list[tuple[str, Any, list[Schema], str | None]] = []
        self._index(root, ROOT)

    def rewrite(self, node: Any, peers: list[Schema], tag: str | None = None) -> Any:
        """A closed copy of the schema. `tag` is a discriminator, which becomes required."""
        if not isinstance(node, dict):
            return node
        around = [*peers, node]
        group = _distinct([*peers, *self._parts(node)])
        result: Schema = {}
        for keyword, value in node.items():
            if keyword in (*DEFINITIONS, "$id", "id", "$anchor"):
                continue
            if keyword in PROPERTY_MAPS and isinstance(value, dict):
                others = [part for part in group if part is not node]
                value = {
                    name: self.rewrite(child, self._property_peers(others, name))
                    for name, child in value.items()
                }
            elif keyword in OTHER_KEYS:
                value = self.rewrite(value, self._child_peers(group, node, OTHER_KEYS))
            elif keyword in ITEMS:
                others = self._child_peers(group, node, ITEMS)
                if isinstance(value, list):
                    value = [self.rewrite(child, others) for child in value]
                else:
                    value = self.rewrite(value, others)
            elif keyword == "propertyNames" and isinstance(value, dict) and "$ref" in value:
                value = self._target(value)
            elif keyword == "$ref":
                value = self._define(node, [*around, *self._parts(node, but=keyword)], tag)
            elif keyword in IN_PLACE and isinstance(value, list):
                keyword, value = self._rewrite_members(node, keyword, around, tag)
            result[keyword] = value
        if tag and tag in _properties(node):
            result["required"] = [*dict.fromkeys([*_names(node.get("required")), tag])]
        if any(key in node for key in PROPERTY_MAPS) or not _applies_others(node):
            _close(result, group)
        return with_supported_keywords(result)

    def definitions(self) -> Schema:
        written = {}
        while self._unwritten:
            name, target, peers, tag = self._unwritten.pop()
            written[name] = self.rewrite(target, peers, tag)
        return written

    def _rewrite_members(
        self, node: Schema, keyword: str, around: list[Schema], tag: str | None
    ) -> tuple[str, list[Any]]:
        members, peers = node[keyword], [*around, *self._parts(node, but=keyword)]
        if keyword == "allOf":
            parts = [list(self._parts(member)) for member in members]
            return keyword, [
                self.rewrite(member, peers + _without(parts, index), tag)
                for index, member in enumerate(members)
            ]
        if keyword == "oneOf" and "anyOf" not in node and (own := self._discriminator(node)):
            keyword, tag = "anyOf", own  # once that is required, no two branches overlap
        peers = _distinct(peers)
        return keyword, [self.rewrite(member, peers, tag) for member in members]

    def _discriminator(self, union: Schema) -> str | None:
        """The property that tells a oneOf's branches apart: as stated, or by its values."""
        stated = union.get("discriminator")
        if isinstance(stated, dict) and isinstance(stated.get("propertyName"), str):
            return str(stated["propertyName"])
        values: dict[str, list[set[str]]] = {}
        for branch in union["oneOf"]:
            if isinstance(branch, dict) and "$ref" in branch:
                branch = self._target(branch)
            if not isinstance(branch, dict) or branch.get("type", union.get("type")) != "object":
                return None
            for name, field in _properties(branch).items():
                if isinstance(field, dict) and ("const" in field or "enum" in field):
                    own = [field["const"]] if "const" in field else field["enum"]
                    values.setdefault(name, []).append(set(map(repr, own)))
        for name, sets in values.items():
            if len(sets) == len(union["oneOf"]) > 1 and len(set().union(*sets)) == sum(
                map(len, sets)
            ):
                return name
        return None

    def _define(self, node: Schema, peers: list[Schema], tag: str | None) -> str:
        target, peers = self._target(node), _distinct(peers)
        key = (id(target), tag, *map(id, peers))
        if key not in self._names:
            self._names[key] = name = f"def_{len(self._names)}"
            self._unwritten.append((name, target, peers, tag))
        return f"#/$defs/{self._names[key]}"

    def _parts(self, node: Any, but: str = "", seen: set[int] | None = None) -> Iterator[Schema]:
        """The schema, and all that it may apply to the same value, except by one keyword."""
        seen = set() if seen is None else seen
        if not isinstance(node, dict) or id(node) in seen:
            return
        seen.add(id(node))
        yield node
        for keyword, value in node.items():
            if keyword == "$ref" != but:
                yield from self._parts(self._target(node), seen=seen)
            elif keyword in IN_PLACE and keyword != but and isinstance(value, list):
                for member in value:
                    yield from self._parts(member, seen=seen)

    def _property_peers(self, others: list[Schema], name: str) -> list[Schema]:
        children = [_properties(o).get(name, o.get("additionalProperties")) for o in others]
        return _distinct([part for child in children for part in self._parts(child)])

    def _child_peers(
        self, group: list[Schema], node: Schema, keywords: tuple[str, ...]
    ) -> list[Schema]:
        children: list[Any] = []
        for other in group:
            if other is not node:
                for value in map(other.get, keywords):
                    children += value if isinstance(value, list) else [value]
                if keywords is OTHER_KEYS:
                    children += _properties(other).values()
        return _distinct([part for child in children for part in self._parts(child)])

    def _index(self, node: Any, base: str) -> None:
        """Note each $id and $anchor, and the base of each $ref."""
        if isinstance(node, list):
            for item in node:
                self._index(item, base)
        if not isinstance(node, dict):
            return
        if isinstance(own := node.get("$id", node.get("id")), str):
            self._by_uri.setdefault(urljoin(base, own).removesuffix("#"), node)
            base = urldefrag(urljoin(base, own)).url
        if isinstance(anchor := node.get("$anchor"), str):
            self._by_uri[f"{base}#{anchor}"] = node
        if "$ref" in node:
            self._bases[id(node)] = base
        for keyword, value in node.items():
            if keyword in (*PROPERTY_MAPS, *DEFINITIONS) and isinstance(value, dict):
                self._index(list(value.values()), base)
            elif keyword not in DATA:
                self._index(value, base)

    def _target(self, node: Schema) -> Any:
        reference, base = str(node["$ref"]), self._bases.get(id(node), ROOT)
        document, _, fragment = reference.partition("#")
        document = urljoin(base, document) if document else base
        try:
            if fragment and not fragment.startswith("/"):
                return self._by_uri[f"{document}#{fragment}"]
            target: Any = self._by_uri[document]
            for step in unquote(fragment).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
            return target
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the $ref {reference} points to nothing in the schema") from None


def _close(result: Schema, group: list[Schema]) -> None:
    """Forbid the keys that none of the group declares, unless one of them asks for more."""
    if not any(key in part for part in group for key in PROPERTY_MAPS):
        return  # a free-form object, or no object
    if "additionalProperties" in result or any(map(_asks_for_other_keys, group)):
        return
    if not all(isinstance(result.get(key, {}), dict) for key in PROPERTY_MAPS):
        return  # llguidance names the fault
    declared = {key: dict(result.get(key, {})) for key in PROPERTY_MAPS}
    for part in group:
        for key in PROPERTY_MAPS:
            declared[key] |= {n: declared[key].get(n, True) for n in _names(part.get(key))}
    for part in group:
        for name in _names(part.get("required")):
            declared["properties"].setdefault(name, True)
    least = max(n if isinstance(n := part.get("minProperties"), int) else 0 for part in group)
    if least <= len(declared["properties"]) or declared["patternProperties"]:
        result |= {key: names for key, names in declared.items() if names}
        result["additionalProperties"] = False


def _asks_for_other_keys(part: Schema) -> bool:
    values = [part.get("const"), *(part["enum"] if isinstance(part.get("enum"), list) else [])]
    return any(part.get(key, False) is not False for key in OTHER_KEYS) or any(
        isinstance(value, dict) for value in values
    )


def _applies_others(node: Schema) -> bool:
    return any(key in node for key in ("$ref", *IN_PLACE))


def _properties(node: Schema) -> Schema:
    return properties if isinstance(properties := node.get("properties"), dict) else {}


def _names(value: Any) -> list[str]:
    return (
        [name for name in value if isinstance(name, str)] if isinstance(value, dict | list) else []
    )


def _distinct(parts: list[Schema]) -> list[Schema]:
    """Deduplicate schemas, and keep those that constrain an object or an array."""
    return list({id(p): p for p in parts if any(key in p for key in STRUCTURE)}.values())


def _without(parts: list[list[Schema]], index: int) -> list[Schema]:
    return [part for at, member in enumerate(parts) if at != index for part in member]
