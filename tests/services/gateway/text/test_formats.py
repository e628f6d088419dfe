"""Each family's calls, from its template through its grammar and back through the parser.

With CHAT_TEMPLATES set to a folder of published templates, the same is checked for each of those
in which a format is detected. FORMAT_ROUNDS multiplies the number of random cases.
"""

import itertools
import json
import os
import re
from pathlib import Path
from random import Random

import jsonschema
import numpy as np
import pytest

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.text.parsers import formats
from sluice.services.gateway.text.parsers.chat import ChatParser
from tests.services.gateway.text.families import (
    EOS,
    FORMS,
    TEMPLATES,
    TOKENS,
    Family,
    assistant,
    conversation,
    parsed,
    tool,
)

ROUNDS = int(os.environ.get("FORMAT_ROUNDS", "1"))
USER = {"role": "user", "content": "Hi"}
STRINGS = ["", " ", "\n", "\n\n", "12", "true", "None", '"', "'", "\\", "\\n", "{", "}", "[1]", ","]
STRINGS += ["<", ">", "</", "a < b", "🦊", "é", "\t", ")", "]", "=", ":", "```", "Oslo", "x" * 40]
CLOSING_TAGS = [
    "</tool_call> x",
    "</parameter> x",
    "</function> x",
    "</arg_value> x",
    "</invoke> x",
]
NAMES = ["f", "f_2", "get-weather", "mcp.files.read"]


def random_value(dice, depth=2, strings=STRINGS):
    """A schema, and a value that fits it."""
    kinds = ["string", "string", "integer", "number", "boolean", "optional", "enum"]
    match dice.choice(kinds + ["object", "array"] * depth):
        case "string":
            return {"type": "string"}, "".join(dice.choices(strings, k=dice.randrange(4)))
        case "integer":
            return {"type": "integer", "maximum": 999}, dice.randrange(-999, 999)
        case "number":
            return {"type": "number"}, dice.choice([0.5, -12.25, 3])
        case "boolean":
            return {"type": "boolean"}, dice.random() < 0.5
        case "optional":
            value = dice.choice([None, "12", "a b", "x" * 40])
            return {"anyOf": [{"type": "string"}, {"type": "null"}]}, value
        case "enum":
            return {"enum": ["1", "10", "true", ""]}, dice.choice(["1", "10", "true", ""])
        case "array":
            schema, item = random_value(dice, depth - 1, strings)
            return {"type": "array", "items": schema, "maxItems": 3}, [item] * dice.randrange(3)
    return random_object(dice, depth - 1, strings)


def random_object(dice, depth=2, strings=STRINGS):
    keys = dice.sample(["a", "ab", "B", "name", "type", "x_1"], dice.randrange(4))
    members = {key: random_value(dice, depth, strings) for key in keys}
    value = {key: value for key, (_, value) in members.items() if dice.random() < 0.8}
    properties = {key: schema for key, (schema, _) in members.items()}
    required = [key for key in value if dice.random() < 0.5]
    return {"type": "object", "properties": properties, "required": required}, value


def random_calls(dice, most, strings=STRINGS):
    functions = {name: random_object(dice, 2, strings) for name in dice.sample(NAMES, 3)}
    tools = [tool(name, schema, strict=True) for name, (schema, _) in functions.items()]
    names = dice.choices(list(functions), k=dice.randint(1, most))
    return tools, [(name, functions[name][1]) for name in names]


def cut_anywhere(dice, text):
    cuts = sorted(dice.choices(range(len(text) + 1), k=dice.choice([1, 8, len(text)])))
    return [text[a:b] for a, b in itertools.pairwise([0, *cuts, None])]


def as_json(calls):
    """In which, unlike in Python, true is not 1."""
    loaded = [(name, json.loads(a) if isinstance(a, str) else a) for name, a in calls]
    return json.dumps(loaded, sort_keys=True)


def reply_in(family, tools, message, **fields):
    """What a model would write for a message: its turn in the template, less the prompt."""
    prompt = family.prompt(USER, tools=tools, **fields)
    text = family.prompt(USER, message, tools=tools, add_generation_prompt=False, **fields)
    assert text.startswith(prompt)
    return text.removeprefix(prompt).removesuffix(EOS).removesuffix("<｜end▁of▁sentence｜>")


def most_calls(form):
    return 1 if form.between is None else 3


@pytest.fixture(scope="module", params=TEMPLATES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def family(name, tmp_path_factory):
    return Family(tmp_path_factory.mktemp("family"), TEMPLATES[name])


@pytest.fixture(scope="module", params=["markers are tokens", "markers are text"])
def either(request, name, family, tmp_path_factory):
    if request.param == "markers are tokens":
        return family
    return Family(tmp_path_factory.mktemp("family"), TEMPLATES[name], markers_are_tokens=False)


def test_the_format_is_detected_from_the_template(name, family):
    assert family.chat.tool_format(conversation(tools=[tool("f", {})])) == FORMS[name]


def test_rendered_calls_come_back_wherever_the_text_is_cut(name, family):
    dice, thinks = Random(name), {"reasoning_effort": "high"}
    for _ in range(25 * ROUNDS):
        tools, calls = random_calls(dice, most_calls(FORMS[name]), STRINGS + CLOSING_TAGS)
        thought, content = dice.choice(["Hm.", "Is 1 < 2?\n\nYes."]), dice.choice(["", "On it."])
        content = "" if name == "HARMONY" else content  # whose template has no place for it
        text = reply_in(family, tools, assistant(calls, content, reasoning=thought), **thinks)
        new_parser = family.reply_format(tools=tools, **thinks).new_parser
        whole = parsed(new_parser(), [text])
        assert (*whole[:2], as_json(whole[2])) == (thought, content, as_json(calls)), text
        assert parsed(new_parser(), cut_anywhere(dice, text)) == whole, text


def test_a_forced_calls_grammar_takes_what_the_template_renders(name, either):
    dice, thinks = Random(name), {"reasoning_effort": "high"}
    for _ in range(6 * ROUNDS):
        tools, calls = random_calls(dice, most_calls(FORMS[name]))
        choice = dice.choice(["required", "auto", {"function": {"name": calls[0][0]}}])
        calls = calls[:1] if isinstance(choice, dict) else calls
        content = "On it." if choice == "auto" and name not in ("HARMONY", "XLAM") else ""
        text = reply_in(either, tools, assistant(calls, content, reasoning="Hm."), **thinks)
        matcher = either.matcher(either.reply_format(tools=tools, tool_choice=choice, **thinks))
        assert either.allows(matcher, text), (text, tools)
        for wrong in (calls[0][0], {"absent": 1}), ("unknown", {}):
            text = reply_in(either, tools, assistant([wrong], content, reasoning="Hm."), **thinks)
            is_prose = choice == "auto" and wrong[0] == "unknown" and not FORMS[name].start
            assert is_prose or not either.allows(matcher, text), (text, tools)


@pytest.mark.parametrize("answer", [{"name": "Alice"}, [{"name": "f", "a": 1}]])
def test_with_tools_and_a_format_the_reply_is_a_call_or_an_answer(family, answer):
    tools, thinks = [tool("f", {})], {"reasoning_effort": "high"}
    form = family.reply_format(tools=tools, guided_json={}, **thinks)
    matcher, text = family.matcher(form), json.dumps(answer)
    called = reply_in(family, tools, assistant([("f", {})], reasoning="Hm."), **thinks)
    said = {"role": "assistant", "content": text, "reasoning": "Hm."}
    answered = reply_in(family, tools, said, **thinks).removesuffix("<|end|>")
    assert family.allows(matcher, called) and family.allows(matcher, answered)
    assert parsed(form.new_parser(), [answered]) == ("Hm.", text, [])


def test_a_string_that_nothing_fits_is_refused_by_name_and_only_if_strict(family):
    never = {"type": "string", "pattern": "^a$", "minLength": 2}
    schema = {"properties": {"a": never}, "required": ["a"]}
    strict, lax = (
        family.reply_format(tools=[tool("my_f", schema, strict=each)], tool_choice="required")
        for each in (True, False)
    )
    assert "my_f" in family.verdict(strict).problem
    assert not family.verdict(lax).problem


def sampled(family, matcher, dice):
    """The text of tokens drawn under a grammar. Those that close things are the likeliest."""
    token_bytes, matcher, tokens = family.tokenizer.vocabulary.token_bytes, matcher.deep_copy(), []
    weights = np.array(
        [0.02 if piece.isalnum() or not piece.isascii() else 1 for piece in token_bytes]
    )
    weights[-len(TOKENS) :] = 1
    closers = [
        family.encode(tag) for tag in ("</parameter>", "</｜DSML｜parameter>", "\n</parameter>")
    ]
    while not matcher.is_stopped():
        closer = next((c for c in closers if matcher.validate_tokens(c) == len(c)), None)
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
        allowed = np.flatnonzero(bits)
        drawn = dice.choices(allowed.tolist(), weights[allowed].tolist())
        drawn = closer if closer and dice.random() < 0.2 else drawn
        assert matcher.consume_tokens(drawn), matcher.get_error()
        tokens += drawn
    return family.tokenizer.vocabulary.decode(tokens).removesuffix(EOS)


def test_whatever_a_forced_calls_grammar_allows_parses_into_valid_calls(name, family):
    dice = Random(name)
    for _ in range(4 * ROUNDS):
        tools, _ = random_calls(dice, 1)
        schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
        form = family.reply_format(tools=tools, tool_choice="required")
        form.structure.reasoning = None
        matcher = family.matcher(form)
        for _ in range(2):
            text = sampled(family, matcher, dice)
            _, content, calls = parsed(form.new_parser(), cut_anywhere(dice, text))
            assert calls and not content, text
            for function, arguments in calls:
                jsonschema.validate(json.loads(arguments), schemas[function])


def test_no_text_of_a_damaged_or_cut_reply_is_lost(name, family):
    """Each @ becomes a character of its own, which must come back once."""
    dice, tools = Random(name), [tool("f", {"properties": {"a": {"type": "string"}}})]
    calls = [("f", {"a": "@", "@": ["@", {"@": 1}]}), ("f", {"@": "@"})][: most_calls(FORMS[name])]
    text = reply_in(family, tools, assistant(calls, "@", reasoning="@"), reasoning_effort="high")
    parts = re.findall(r"<[^<>]+>|\w+|.", text, re.DOTALL)
    strays = [*parts, *["@", '"@"', "f", " "] * 8, *"\\'<([{"]
    for _ in range(150 * ROUNDS):
        damaged = parts.copy()
        for _ in range(dice.randrange(5)):
            at = dice.randrange(len(damaged) + 1)
            damaged[at : at + dice.choice([0, 0, 1, 3])] = dice.choices(strays, k=dice.randrange(3))
        unique = map(chr, itertools.count(0x4E00))
        text = "".join(next(unique) if each == "@" else each for each in "".join(damaged))
        text = text[: dice.randrange(len(text) + 1)] if (cut := dice.random() < 0.4) else text
        reasoning = dice.choice([family.chat.reasoning, family.chat.reasoning, formats.R1])
        options = reasoning, dice.choice(["open", "possible", "over"]), FORMS[name]
        options += {"f": tools[0]["function"]["parameters"]}, dice.choice([None, 1])
        found = parsed(ChatParser(*options), [text], cut=cut)
        assert parsed(ChatParser(*options), cut_anywhere(dice, text), cut=cut) == found, text
        said = re.findall("[\u4e00-\u9fff]", text)
        assert sorted(re.findall("[\u4e00-\u9fff]", str(found))) == said, (text, found)


def test_a_string_is_sent_as_it_comes_and_stays_open_if_it_is_cut(family):
    tools = [tool("f", {"properties": {"a": {"type": "string"}}})]
    text = reply_in(family, tools, assistant([("f", {"a": "Roses are red"})]))
    parser = family.reply_format(tools=tools).new_parser()
    [call] = parser.add(text.partition(" are")[0], last=False).calls
    assert (call.function.name, call.function.arguments) == ("f", '{"a": "Roses')
    assert parser.add(" are", last=False).calls[0].function.arguments == " are"
    assert parser.add("", last=True, cut=True).calls == []


PUBLISHED = sorted(Path(os.environ.get("CHAT_TEMPLATES", os.devnull)).glob("*.jinja"))
SAMPLE = {"a": 'Say "hi"\n\\', "b": True, "n": 2, "o": {"k": [1.5, "x", None]}, "zip": "0123"}
TYPES = {"a": "string", "b": "boolean", "n": "integer", "o": "object", "zip": "string"}


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_templates_calls_are_read_and_can_be_forced(path, tmp_path):
    family = Family(tmp_path, str(path))
    properties = {key: {"type": kind, "description": ""} for key, kind in TYPES.items()}
    tools = [tool(name, {"type": "object", "properties": properties}) for name in ("f_1", "g_2")]
    asked = conversation(tools=tools, tool_choice="none")
    if (form := family.chat._tools) is None:
        pytest.skip("no format is detected")
    # Python's strings are written with no escapes by some templates, which no reader can undo.
    arguments = SAMPLE | {"a": "Say hi"} if form == formats.PYTHONIC else SAMPLE
    calls = [("f_1", arguments), ("g_2", {})][: most_calls(form)]
    try:
        fields = {"tools": tools, "tool_choice": "none", "add_generation_prompt": False}
        turn = family.prompt(USER, assistant(calls), **fields).rpartition(USER["content"])[2]
    except ApiError as error:
        pytest.skip(f"the template was written for another engine: {error}")
    if "f_1" not in turn:
        pytest.skip("the template writes no calls")
    if '"b=' in turn:
        pytest.skip("the template writes no commas between arguments")
    first = formats.HARMONY_IN_TEMPLATE if form == formats.HARMONY else form
    start = first.opening or first.start or ("[" if form.listed else "{")
    turn = turn[turn.index(start) :]
    offered = {each.function.name: each.function.parameters for each in asked.tools}
    found = parsed(ChatParser(None, "over", form, offered), list(turn))[2]
    assert as_json(found) == as_json(calls), turn
    if form != formats.PYTHONIC and str(SAMPLE["o"]) not in turn:  # there a grammar asks for JSON
        forced = family.reply_format(tools=tools, tool_choice="required")
        forced.structure.reasoning = None
        matcher = family.matcher(forced)
        matcher.try_consume_tokens(family.encode(turn.replace("    ", "")))  # up to the turn's end
        assert matcher.is_accepting(), turn
