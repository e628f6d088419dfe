"""Which JSON a schema lets a model write: only declared keys, and what zod and pydantic mean."""

import enum
import json
import pathlib
import random
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from sluice.services.gateway.inputs.options import StructuredOutputs
from sluice.services.gateway.text.grammar.builder import GrammarWriter, ReplyStructure
from sluice.shared.grammar.matcher import compile_grammar, grammar_tokenizer
from tests.services.gateway.api.test_requests import error_of
from tests.services.gateway.stand_in import Scheduler, running_gateway
from tests.services.worker.byte_tokenizer import TOKEN_BYTES, write_byte_tokenizer
from tests.support import DATA, running_redis

INT, NULL = {"type": "integer"}, {"type": "null"}


def obj(*names, **more):
    return {"type": "object", "properties": dict.fromkeys(names, INT)} | more


def holding(**properties):
    return {"type": "object", "properties": properties}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def field_of(kind):
    return pydantic.create_model("Model", v=(kind, ...)).model_json_schema()


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Box(pydantic.BaseModel):
    kind: Literal["box"] = "box"
    inside: "Thing | None" = None


class Side(enum.StrEnum):
    LEFT = "left"


Thing = Annotated[Cat | Box, pydantic.Field(discriminator="kind")]
A, B, AB, AZ = {"a": 1}, {"b": 2}, {"a": 1, "b": 2}, {"a": 1, "z": 0}
ABZ = AB | {"z": 0}
LIKE_A_SCHEMA = {"properties": {"a": {}}}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
# A schema, values that it allows, and values that it does not.
CASES = {
    "plain": (obj("a"), [A, {}], [AZ]),
    "no properties at all": (obj(), [{}], [A]),
    "nested": (holding(v=obj("a")), [{"v": A}], [{"v": AZ}]),
    "items": ({"type": "array", "items": obj("a")}, [[A]], [[AZ]]),
    "a tuple": ({"type": "array", "prefixItems": [obj("a")]}, [[A]], [[AZ]]),
    "a map's values": (field_of(dict[str, Cat]), [{"v": {"x": {}}}], [{"v": {"x": A}}]),
    "$defs": (ref("x") | {"$defs": {"x": obj("a")}}, [A], [AZ]),
    "a $ref elsewhere": ({"$ref": "#/parts/a~1b", "parts": {"a/b": obj("a")}}, [A], [AZ]),
    "an $anchor": ({"$ref": "#x", "$defs": {"x": obj("a") | {"$anchor": "x"}}}, [A], [AZ]),
    "an $id": (
        {"$id": "urn:top", "$ref": "urn:x", "$defs": {"x": obj("a") | {"$id": "urn:x"}}},
        [A],
        [AZ],
    ),
    "recursion": (holding(v={"$ref": "#"}), [{"v": {"v": {}}}], [{"v": {"v": A}}]),
    "anyOf": ({"anyOf": [obj("a"), obj("b"), NULL]}, [A, B, None], [AB, AZ]),
    "anyOf under shared keys": (
        obj("a", anyOf=[obj("b"), obj("c")]),
        [AB, {"a": 1, "c": 3}],
        [ABZ, AB | {"c": 3}],
    ),
    "anyOf of requirements": (
        obj("a", "b", anyOf=[{"required": ["a"]}, {"required": ["b"]}]),
        [A, B, AB],
        [{}, ABZ],
    ),
    "allOf": ({"allOf": [obj("a", required=["a"]), obj("b", required=["b"])]}, [AB], [A, ABZ]),
    "allOf, nested": (
        {"allOf": [holding(v=obj("a", required=["a"])), holding(v=obj("b", required=["b"]))]},
        [{"v": AB}],
        [{"v": ABZ}],
    ),
    "a base, alone and extended": (
        holding(v=ref("x"), w={"allOf": [ref("x"), obj("b")]}) | {"$defs": {"x": obj("a")}},
        [{"v": A, "w": AB}],
        [{"v": AB}, {"w": ABZ}],
    ),
    "a $ref with siblings": (ref("x") | obj("b") | {"$defs": {"x": obj("a")}}, [AB], [ABZ]),
    "required but not described": (obj("a", required=["b"]), [AB], [A, ABZ]),
    "patternProperties": (obj("a", patternProperties={"^b$": INT}), [AB], [ABZ]),
    "more keys than are declared": (obj("a", minProperties=2, required=["a"]), [AZ], [A]),
    "free-form": ({"type": "object"}, [ABZ], [[]]),
    "free-form inside": (field_of(dict[str, Any]), [{"v": ABZ}], [{"v": {}, "z": 0}]),
    "free-form in a union": ({"anyOf": [obj("a"), {"type": "object"}]}, [ABZ], [1]),
    "open": (obj("a", additionalProperties=True), [AZ], [{"a": ""}]),
    "open to numbers": (obj("a", additionalProperties=INT), [AZ], [A | {"z": ""}]),
    "opened by a peer": ({"allOf": [obj("a")], "additionalProperties": True}, [AZ], [1]),
    "unevaluated": ({"allOf": [obj("a"), obj("b")], "unevaluatedProperties": False}, [AB], [ABZ]),
    "const is data": ({"const": LIKE_A_SCHEMA}, [LIKE_A_SCHEMA], [{}]),
    "enum is data": ({"enum": [LIKE_A_SCHEMA, {"$ref": "x"}]}, [LIKE_A_SCHEMA], [{}]),
    "default is data": (obj("a", default={"$ref": "x"}), [A], [AZ]),
    "keywords as names": (
        holding(properties=obj("a"), const=obj("a"), format=INT, id=INT),
        [{"properties": A, "const": A, "format": 1, "id": 2}],
        [{"properties": AZ}, {"const": AZ}, {"additionalProperties": False}],
    ),
    "zod's record": (
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": INT},
        [ABZ],
        [{"a": ""}],
    ),
    "keys of an enum": (field_of(dict[Side, int]), [{"v": {"left": 1}}], [{"v": A}]),
    "keys of a pattern": ({"type": "object", "propertyNames": {"pattern": "^[ab]$"}}, [AB], [AZ]),
    "short keys": ({"type": "object", "propertyNames": {"maxLength": 1}}, [AB], [{"ab": 1}]),
    "keys of a format": (
        {"type": "object", "propertyNames": {"format": "date"}},
        [{"2024-02-29": 1}],
        [{"2023-02-29": 1}, A],
    ),
    "a float32": ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [-1.5], [4e38]),
    "a path": (field_of(pathlib.Path), [{"v": "/a b"}], [{"v": 1}]),
    "a known format": ({"type": "string", "format": "date"}, ["2020-01-02"], ["soon"]),
    "a UUID4": (
        field_of(pydantic.UUID4),
        [{"v": "01234567-89ab-4def-8123-456789abcdef"}],
        [{"v": "01234567-89ab-1def-8123-456789abcdef"}],
    ),
    "a Decimal": (
        {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$"}]},
        [1.5],
        ["x"],
    ),
    "zod's email": (
        {"type": "string", "format": "email", "pattern": ZOD_EMAIL},
        ["a.b@c.de"],
        [".a@c.de", "a..b@c.de", "a@c"],
    ),
    "never": ({"anyOf": [{"not": {}}, INT]}, [1], [None]),
    "tags with defaults": (
        field_of(Thing),
        [{"v": {"kind": "cat"}}, {"v": {"kind": "box", "inside": {"kind": "box"}}}],
        [{"v": {}}, {"v": {"kind": "cat", "inside": None}}, {"v": {"kind": "box", "inside": {}}}],
    ),
    "tags with no discriminator": (
        {"oneOf": [holding(k={"const": "a"}), holding(k={"const": "b"})]},
        [{"k": "a"}, {"k": "b"}],
        [{}],
    ),
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return grammar_tokenizer(folder, folder, len(TOKEN_BYTES))


def matcher_of(tokenizer, schema):
    shape = ReplyStructure(StructuredOutputs(json=schema))
    return compile_grammar(tokenizer, GrammarWriter(tokenizer).write(shape))


def accepts(matcher, tokenizer, text):
    matcher, tokens = matcher.deep_copy(), tokenizer.tokenize_str(text, parse_special=True)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("case", CASES)
def test_a_schema_allows_what_it_declares_and_no_more(small, case):
    schema, right, wrong = CASES[case]
    matcher = matcher_of(small, schema)
    assert [v for v in right + wrong if accepts(matcher, small, json.dumps(v))] == right


def random_schema(dice, depth=2):
    kind = dice.choice(["object", "object", "allOf", "anyOf", "ref"] if depth else ["leaf"])
    if kind == "leaf":
        return obj(*dice.sample("abc", 2))
    if kind == "ref":
        return ref("x") | dice.choice([{}, obj("c", required=["c"])])
    if kind != "object":
        return dice.choice([{}, obj("a")]) | {kind: [random_schema(dice, depth - 1) for _ in "12"]}
    properties = {name: random_schema(dice, depth - 1) for name in dice.sample("uvw", 2)}
    return holding(**properties) | {"required": dice.sample(list(properties), dice.randint(0, 2))}


def test_what_a_random_composition_generates_is_valid_and_has_no_invented_key(small):
    for seed in range(150):
        dice = random.Random(seed)
        schema = random_schema(dice, 3) | {"$defs": {"x": obj("b", required=["b"])}}
        matcher, tokens = matcher_of(small, schema), []
        while not matcher.is_stopped():
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
            tokens.append(dice.choice(np.flatnonzero(bits).tolist()))
            matcher.consume_token(tokens[-1])
        text = b"".join(TOKEN_BYTES[token] for token in tokens).decode()
        jsonschema.validate(json.loads(text), schema)
        # Where two unions meet, a key of a branch that was not taken may hold any value.
        if json.dumps(schema).count("anyOf") < 2:
            assert set(text.split('"')[1::2]) <= set("abcuvw"), seed


def tool(name, parameters, strict):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def called(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


@pytest.fixture(scope="module")
def tool_mesh(smollm2_folder):
    with (
        running_redis() as url,
        Scheduler(url) as scheduler,
        running_gateway(smollm2_folder, url, chat_template=str(DATA / "hermes.jinja")) as gateway,
    ):
        gateway.wait_until("/ready", 200)
        yield gateway, scheduler


def test_keys_are_closed_however_the_schema_arrives(tool_mesh, small):
    (gateway, scheduler), schema = tool_mesh, obj("a")
    scheduler.reset()
    sglang = {"input_ids": [5], "sampling_params": {"json_schema": json.dumps(schema)}}
    gateway.http.post("/generate", json=sglang)
    gateway.complete(guided_json=schema)
    gateway.complete(structured_outputs={"json": schema, "disable_additional_properties": True})
    gateway.chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    gateway.chat(tools=[tool("f", schema, False)], tool_choice="required")
    gateway.chat(tools=[tool("f", schema, True)])
    for submit, write in zip(scheduler.submits, [json.dumps] * 4 + [called] * 2, strict=True):
        matcher = compile_grammar(small, submit.params.grammar)
        assert accepts(matcher, small, write(A)) and not accepts(matcher, small, write(AZ))


def test_only_a_strict_tool_is_refused_for_its_schema_and_by_name(tool_mesh, small):
    gateway, scheduler = tool_mesh
    scheduler.reset()
    unique = holding(v={"type": "array", "items": INT, "uniqueItems": True})
    tools = [tool("f", obj("a"), True), tool("g", unique, False), tool("h", ref("absent"), False)]
    gateway.chat(tools=tools, tool_choice="required").raise_for_status()
    matcher = compile_grammar(small, scheduler.submits[0].params.grammar)
    calls = [(A, "f"), ({"v": [1]}, "g"), (AZ, "h"), (AZ, "f"), ({"v": [""]}, "g")]
    assert [call for call in calls if accepts(matcher, small, called(*call))] == calls[:3]
    huge = obj("a", description="a lengthy description " * 2**16)
    huge_tools = {"tools": [tool("g", huge, False)], "truncate_prompt_tokens": 9}
    gateway.chat(**huge_tools, tool_choice="required").raise_for_status()
    refused = gateway.chat(tools=[*tools, tool("tags", unique, True)], tool_choice="required")
    message = error_of(refused, 400)["message"]
    assert "tags" in message and "uniqueItems" in message
