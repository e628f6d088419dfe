"""Calls as models really write them: untidy, cut short, or among text that looks like one."""

import json
import sys

import pytest

from sluice.services.gateway.text.parsers import formats
from sluice.services.gateway.text.parsers.chat import ChatParser
from tests.services.gateway.text.families import FORMS, parsed

PARAMETERS = {
    "properties": {
        "s": {"type": "string"},
        "n": {"$ref": "#/$defs/count"},
        "b": {"type": "boolean"},
        "o": {"type": "object"},
        "maybe": {"type": ["string", "null"]},
        "either": {"anyOf": [{"type": "string"}, {"type": "array"}]},
        "level": {"enum": [1, 2]},
    },
    "$defs": {"count": {"allOf": [{"type": "integer"}]}},
}


def parse(form, text, reasoning=None, *, cut=False):
    def new():
        return ChatParser(reasoning, "possible", FORMS.get(form), {"f": PARAMETERS, "now": {}})

    whole = parsed(new(), [text], cut=cut)
    assert parsed(new(), list(text), cut=cut) == whole
    return whole


def qwen(inner):
    return f"<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "007", "007"),
        ("s", '{"a": 1}', '{"a": 1}'),
        ("s", "  indented\n", "  indented\n"),
        ("s", "null", "null"),
        ("n", " 7 ", 7),
        ("n", "12345678901234567890123", 12345678901234567890123),
        ("n", "seven", "seven"),
        ("n", "NaN", "NaN"),
        ("b", "False", False),
        ("o", "{'a': (1, None), 'b': 'it\\'s',}", {"a": [1, None], "b": "it's"}),
        ("o", '{"a": 1} and so on', '{"a": 1} and so on'),
        ("maybe", "null", None),
        ("maybe", "none", "none"),
        ("maybe", "12", "12"),
        ("either", '["a"]', ["a"]),
        ("either", "[see above]", "[see above]"),
        ("level", "2", 2),
        ("undeclared", "2", 2),
        ("undeclared", "02", "02"),
    ],
)
def test_a_value_gets_the_type_that_its_schema_asks_for(key, text, value):
    [(_, arguments)] = parse("QWEN3_CODER", qwen(f"<parameter={key}>\n{text}\n</parameter>\n"))[2]
    assert repr(json.loads(arguments)) == repr({key: value})


@pytest.mark.parametrize(
    ("form", "text", "content"),
    [
        ("QWEN3_CODER", qwen("<parameter=s>\nx\n<parameter=n>\n1\n"), ""),
        ("QWEN3_CODER", qwen('{"s": "x", "n": 1}\n'), ""),
        ("QWEN3_CODER", "So.\n<function=f><parameter=s>x</parameter><parameter=n>1", "So."),
        ("GLM45", "<tool_call>f<arg_key>s</arg_key> <arg_value>x<arg_key>n</arg_key>1", ""),
        (
            "MINIMAX_M2",
            "<invoke name=f><parameter name='s'>x</parameter><parameter name=n>1</invoke>",
            "",
        ),
        ("GEMMA4", '<|tool_call>call:f{"s": "x", n: 1,}<tool_call|>Done.', "Done."),
        ("PYTHONIC", "<|python_start|>[ f(s='''x''', n='1') ]<|python_end|>", ""),
        ("PYTHONIC", "See [1]. [f(s=x, n=+1)]", "See [1]."),
        ("MISTRAL", '[TOOL_CALLS]f{"s": "x", "n": 1}', ""),
        ("MISTRAL", 'So.[TOOL_CALLS] [{"arguments": {"s": "x", "n": 1}, "name": "f"}]', "So."),
        ("KIMI", '<|tool_call_begin|> f:3 <|tool_call_argument_begin|> {"s": "x", "n": 1}', ""),
        ("HERMES", '<tool_call>[{"name": "f", "arguments": {"s": "x", "n": 1}}]</tool_call>', ""),
        ("LLAMA3_JSON", 'So. {"name": "f", "parameters": {"s": "x", "n": 1}}', "So."),
        ("LLAMA3_JSON", 'A {b}.<|python_tag|>{ "name":"f","parameters":{"s":"x","n":1}}', "A {b}."),
        ("HARMONY", '<|channel|>analysis to=functions.f code<|message|>{"s": "x", "n": 1}', ""),
    ],
)
def test_an_untidy_call_is_read(form, text, content):
    _, found, [(name, arguments)] = parse(form, text)
    assert (found, name, json.loads(arguments)) == (content, "f", {"s": "x", "n": 1})


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("QWEN3_CODER", "Write <tool_call> and then <function=NAME>."),
        ("GLM47", "Use the <tool_call> tag, or <tool_call>so"),
        ("GEMMA4", "<|tool_call>call:f"),
        ("MISTRAL", "[TOOL_CALLS] comes first"),
        ("PYTHONIC", "[g(a=1)] or [f(x) for x in xs] or [now](https://example.com) or [f"),
        ("XLAM", '[{"name": "Alice", "arguments": {}}, 2]'),
    ],
)
def test_text_that_only_looks_like_a_call_stays_as_it_is(form, text):
    assert parse(form, text) == ("", text, [])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("QWEN3_CODER", qwen("With x.<parameter=s>\nx\n</parameter>\n")),
        ("MINIMAX_M2", '<invoke name="f">With x.<parameter name="s">x</parameter></invoke>'),
    ],
)
def test_text_inside_a_call_follows_its_arguments(form, text):
    """A stream of Responses or Messages has one item open, so nothing may interrupt a call."""
    parser = ChatParser(None, "over", FORMS[form], {"f": PARAMETERS})
    deltas = [parser.add(character, last=False) for character in text]
    streamed = ("".join(c.function.arguments for c in d.calls) + d.content for d in deltas)
    assert "".join(streamed) == '{"s": "x"}With x.'


def test_a_python_string_has_its_escapes_undone():
    written = r"""[f(s='\x41\u00e9\U0001f98a\ud83e\udd8a\n\'\\ \d \u12')]"""
    [(_, arguments)] = parse("PYTHONIC", written)[2]
    assert json.loads(arguments.encode()) == {"s": "Aé🦊🦊\n'\\ \\d \\u12"}


@pytest.mark.parametrize("ending", ["<parameter=n>\n12", "<parameter=n>\n12\n</parameter>\n"])
def test_arguments_that_were_cut_are_not_closed(ending):
    [(_, arguments)] = parse("QWEN3_CODER", "<tool_call>\n<function=f>\n" + ending, cut=True)[2]
    assert arguments == '{"n": 12'


@pytest.mark.parametrize(
    ("form", "text", "reasoning", "content"),
    [
        (formats.R1, "Hmm.</think>Four.", "Hmm.", "Four."),
        (formats.R1, "<think>\nHmm.\n</think>\n\nFour.", "Hmm.", "Four."),
        (formats.R1, " Four.\n", "", " Four.\n"),
        (formats.R1, "Write <think> and </think>.", "", "Write <think> and </think>."),
        (formats.GEMMA_THOUGHT, "<|channel>thought\nHmm.\n<channel|>Four.", "Hmm.", "Four."),
        (formats.MISTRAL_THINK, "[THINK]Hmm.[/THINK]Four.", "Hmm.", "Four."),
        (formats.REASONING_FORMATS["minimax_m2_append_think"], "<think>a</think>b", "", None),
        (
            formats.CHANNELS,
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>analysis to=python"
            "<|message|>1+1<|end|><|start|>assistant<|channel|>commentary<|message|>B<|end|>"
            "<|start|>assistant<|channel|>final<|message|>C\n",
            "A\nto=python\n1+1",
            "B\nC\n",
        ),
        (formats.CHANNELS, "No header at all.", "", "No header at all."),
    ],
)
def test_each_familys_reasoning_is_told_from_its_answer(form, text, reasoning, content):
    assert parse(None, text, form) == (reasoning, text if content is None else content, [])


def steps_to_parse(form, text):
    """Count the calls of Python functions, and the characters that the scanner holds."""
    parser, steps = ChatParser(formats.R1, "open", FORMS[form], {"f": PARAMETERS}), 0

    def count(*_):
        nonlocal steps
        steps += 1

    sys.setprofile(count)
    try:
        for at in range(0, len(text), 3):
            parser.add(text[at : at + 3], last=False)
            steps += len(parser._scanner._text)
        parser.add("", last=True)
    finally:
        sys.setprofile(None)
    return steps


@pytest.mark.parametrize(
    ("form", "start", "repeated"),
    [
        ("QWEN3_CODER", "</think><tool_call><function=f><parameter=s>", "</parameter> \n x"),
        ("QWEN3_CODER", "</think><tool_call><function=f><parameter=o></parameter>", " "),
        ("QWEN3_CODER", "", "<tool_call><function=f><parameter=o>["),
        ("GLM47", "</think>", "<tool_call>f"),
        ("GEMMA4", "</think><|tool_call>call:f{", "a:[{"),
        ("PYTHONIC", "</think>", "[[f"),
        ("LLAMA3_JSON", "</think>", '{"name": "f", "type": '),
        ("HARMONY", "<|channel|>", "json  to="),
    ],
)
def test_parsing_is_linear_in_the_text(form, start, repeated):
    short, long = (steps_to_parse(form, start + repeated * count) for count in (200, 800))
    assert long < 4.5 * short
