"""Reasoning and tool calls in each family's format, whole and split."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.services.gateway.parsers.chat import ChatParser
from sluice.services.gateway.parsers.formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    ERNIE,
    HERMES,
    LLAMA3_JSON,
    THINK,
    choose_reasoning_format,
    choose_tool_format,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
FORMS = [HERMES, LLAMA3_JSON, DEEPSEEK_V3, DEEPSEEK_V31]
NESTED = '{"a": {"b": [1, {"c": "}]\\"</tool_call>"}]}, "name": "🦊"}'
BEGIN, END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEP, CALLED = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


def parse(pieces, tools=None, reasoning=None, thinking="possible", most=None):
    """Join the deltas as a client does."""
    parser = ChatParser(reasoning, thinking, tools, {"f", "g"}, most)
    deltas = [parser.add(piece, last=False) for piece in pieces] + [parser.add("", last=True)]
    calls = []
    for call in (call for delta in deltas for call in delta.calls):
        if call.index == len(calls):
            assert call.id
            calls.append([call.function.name, ""])
        else:
            assert not call.id and not call.function.name
        calls[call.index][1] += call.function.arguments
    thought, content = "".join(d.reasoning for d in deltas), "".join(d.content for d in deltas)
    return thought, content, [tuple(call) for call in calls]


def parse_at_every_split(text, *arguments, **options):
    whole = parse([text], *arguments, **options)
    assert parse(list(text), *arguments, **options) == whole
    for at in range(len(text)):
        assert parse([text[:at], text[at:]], *arguments, **options) == whole
    return whole


def hermes(inner):
    return f"<tool_call>\n{inner}\n</tool_call>"


@pytest.mark.parametrize("arguments", ["{}", NESTED])
@pytest.mark.parametrize(
    ("form", "text", "content"),
    [
        (
            HERMES,
            "On it.\n"
            + hermes('{"name": "f", "arguments": ARGS}')
            + "\n"
            + hermes('{"name": "g", "arguments": ARGS}'),
            "On it.",
        ),
        (
            HERMES,
            '<tool_call>{"arguments":ARGS,"name":"f"}<tool_call>{"name":"g","arguments":ARGS}',
            "",
        ),
        (
            LLAMA3_JSON,
            '<|python_tag|>{"name": "f", "parameters": ARGS}; '
            '{"type": "function", "name": "g", "arguments": ARGS}',
            "",
        ),
        (
            DEEPSEEK_V3,
            f"On it.{BEGIN}{CALL}function{SEP}f\n```json\nARGS\n```{CALLED}\n"
            f"{CALL}function{SEP}g\n```json\nARGS\n```{CALLED}{END}",
            "On it.",
        ),
        (DEEPSEEK_V31, f"{BEGIN}{CALL}f{SEP}ARGS{CALLED}{CALL}g{SEP}ARGS{CALLED}{END}", ""),
    ],
)
def test_calls_split_at_every_offset_equal_the_whole(form, text, content, arguments):
    text = text.replace("ARGS", arguments)
    assert parse_at_every_split(text, form) == ("", content, [("f", arguments), ("g", arguments)])
    assert parse_at_every_split(text, form, most=1)[2] == [("f", arguments)]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (hermes('{"name": "f"}'), "{}"),
        (hermes('{"name": "f", "arguments": null}'), "{}"),
        (hermes('{"name": "f", "arguments": "{\\"a\\": 1}"}'), '{"a": 1}'),
        (hermes('{"name": "f", "id": 7, "arguments": {"a": 1}, "more": [1]}'), '{"a": 1}'),
        (hermes('{"name": "f", "arguments": {"a": [1}'), '{"a": [1}\n'),
        ('<tool_call>{"name": "f", "arguments": {"a": "cut', '{"a": "cut'),
    ],
)
def test_an_untidy_call_is_still_a_call(text, arguments):
    assert parse_at_every_split(text, HERMES) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, " a < b, and <tool_cal \n"),
        (HERMES, "Use the <tool_call> tag."),
        (HERMES, hermes('{"city": "Oslo"}')),
        (HERMES, '<tool_call>{"name": "f'),
        (LLAMA3_JSON, ' {"name": "Alice", "parameters": {}}'),
        (LLAMA3_JSON, '{"name": "f", "age": 3}'),
        (LLAMA3_JSON, 'Send {"name": "f", "parameters": {}}'),
        (DEEPSEEK_V31, f"{CALL}no separator{CALLED}"),
    ],
)
def test_what_is_no_call_stays_content_to_the_character(form, text):
    assert parse_at_every_split(text, form) == ("", text, [])


def test_arguments_are_sent_as_they_come():
    parser = ChatParser(None, "over", HERMES)
    [call] = parser.add('<tool_call>{"name": "f", "arguments": {"a": "lo', last=False).calls
    assert (call.function.name, call.function.arguments) == ("f", '{"a": "lo')
    assert parser.add("ng", last=False).calls[0].function.arguments == "ng"


@pytest.mark.parametrize(
    ("form", "thinking", "text", "reasoning", "content"),
    [
        (THINK, "possible", "<think>\nA\n\nB\n</think>\n\nC\n", "A\n\nB", "C\n"),
        (THINK, "possible", "<think>\n\n</think>\n\nC", "", "C"),
        (THINK, "possible", " C, or <think>D</think>", "", " C, or <think>D</think>"),
        (THINK, "open", "A</think>C</think>", "A", "C</think>"),
        (THINK, "open", "A, cut at </thi", "A, cut at </thi", ""),
        (THINK, "over", "<think>C", "", "<think>C"),
        (ERNIE, "open", "A\n</think>\n\n<response>\nC\n</response>\n", "A", "C"),
        (ERNIE, "open", "A\n</think>\nC", "A", "C"),
    ],
)
def test_reasoning_is_told_from_content(form, thinking, text, reasoning, content):
    assert parse_at_every_split(text, None, form, thinking) == (reasoning, content, [])


@pytest.mark.parametrize("form", [THINK, ERNIE])
def test_only_a_call_after_the_reasoning_counts(form):
    call = hermes('{"name": "f", "arguments": {}}')
    found = parse_at_every_split(f"{call}\n</think>\n\n\n{call}\n", HERMES, form, "open")
    assert found == (call, "", [("f", "{}")])


FRAGMENTS = [
    *{marker for form in [*FORMS, ERNIE] for marker in form.markers},
    *'{}[]":,\\ \n;<`fa',
    *['"name": "f"', '"arguments": ', '{"name": "f", "parameters": {', "function", "\n```json\n"],
]


@seeded
@given(
    st.lists(st.sampled_from(sorted(FRAGMENTS)), max_size=25).map("".join),
    st.sets(st.integers(0, 150)),
    st.sampled_from([None, *FORMS]),
    st.sampled_from([None, THINK, ERNIE]),
    st.sampled_from(["open", "possible", "over"]),
)
def test_any_split_of_any_text_equals_the_whole(text, cuts, tools, reasoning, thinking):
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    whole = parse([text], tools, reasoning, thinking)
    assert parse(pieces, tools, reasoning, thinking) == whole
    assert parse(list(text), tools, reasoning, thinking) == whole


JSON = st.recursive(
    st.none() | st.integers() | st.text() | st.sampled_from(sorted(FRAGMENTS)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(seeded, max_examples=100)
@given(st.dictionaries(st.text(), JSON, max_size=3), st.sampled_from(FORMS))
def test_any_arguments_come_back_as_they_were_written(arguments, form):
    written = json.dumps(arguments, ensure_ascii=False)
    call = f"{form.before_name}f{form.before_arguments}{written}{form.after_arguments}"
    text = form.opening + form.start + call + form.end + form.closing
    assert parse(list(text), form) == ("", "", [("f", written)])


@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        ("<|im_start|>", None, None),
        ('<tool_call>\n{"name": ', HERMES, None),
        ("<tool_call> </think>", HERMES, THINK),
        ("<tool_call> <think> <response>", HERMES, ERNIE),
        ("<tool_call>\n<function=", None, None),
        ('<|start_header_id|> "parameters": ', LLAMA3_JSON, None),
        (f"{CALL}{SEP}```json <think>", DEEPSEEK_V3, THINK),
        (f"{CALL}{SEP}", DEEPSEEK_V31, None),
    ],
)
def test_formats_are_read_from_the_template_unless_a_flag_names_them(template, tools, reasoning):
    assert choose_tool_format("auto", template) == tools
    assert choose_reasoning_format("auto", template) == reasoning
    assert choose_tool_format("llama3_json", template) == LLAMA3_JSON
    assert choose_reasoning_format("none", template) is None
