"""Reasoning and tool calls in each family's format, whole and split."""

import itertools
import json
import re
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.services.gateway.text.parsers.chat import ChatParser
from sluice.services.gateway.text.parsers.formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    ERNIE,
    HERMES,
    LLAMA3_JSON,
    THINK,
)
from tests.services.gateway.text.families import parsed

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
FORMS = [HERMES, LLAMA3_JSON, DEEPSEEK_V3, DEEPSEEK_V31]
OFFERED = {"f": {}, "g": {}}
NESTED = '{"a": {"b": [1, {"c": "}]\\"</tool_call>"}]}, "name": "🦊"}'
BEGIN, END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEP, CALLED = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


def parse(pieces, tools=None, reasoning=None, thinking="possible", most=None):
    return parsed(ChatParser(reasoning, thinking, tools, OFFERED, most), pieces)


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
    _, surplus, calls = parse_at_every_split(text, form, most=1)
    assert calls == [("f", arguments)]
    assert surplus.startswith(content) and "g" in surplus and surplus.count(arguments) == 1


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (hermes('{"name": "f"}'), "{}"),
        (hermes('{"name": "f", "arguments": null}'), "{}"),
        (hermes('{"name": "f", "arguments": "{\\"a\\": 1}"}'), '{"a": 1}'),
        (hermes('{"name": "f", "args": {"a": 1}}'), '{"a": 1}'),
        (hermes('{"input": {"a": 1}, "type": "function", "name": "f"}'), '{"a": 1}'),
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
        (HERMES, hermes('{"name": "f", "city": "Oslo"}')),
        (HERMES, '<tool_call>{"name": "f'),
        (LLAMA3_JSON, ' {"name": "Alice", "parameters": {}}'),
        (LLAMA3_JSON, '{"name": "f", "age": 3}'),
        (LLAMA3_JSON, 'Send {"name": "f"}'),
        (LLAMA3_JSON, '{"example": {"name": "f", "parameters": {}}}'),
        (DEEPSEEK_V31, f"{CALL}no separator{CALLED}"),
    ],
)
def test_what_is_no_call_stays_content_to_the_character(form, text):
    assert parse_at_every_split(text, form) == ("", text, [])


F, G = '{"name": "f", "arguments": {}}', '{"name": "g", "arguments": {}}'


@pytest.mark.parametrize(
    ("form", "text", "content", "names"),
    [
        (HERMES, hermes(f"{F}\n{G}"), "", "fg"),
        (HERMES, hermes(f"{F}, {G}"), "", "fg"),
        (HERMES, hermes(F + '\n{"city": "Oslo"}'), '{"city": "Oslo"}', "f"),
        (HERMES, hermes(f"{F}\nOne moment."), "One moment.", "f"),
        (HERMES, f"<tool_call>\n{F}\nOne moment.", "One moment.", "f"),
        (HERMES, f"On it.<tool_call>{F} Wait.{hermes(G)}", "On it. Wait.", "fg"),
        (HERMES, f'<tool_call>{F[:-1]}\n"Soon" it is.', '"Soon" it is.', "f"),
        (HERMES, hermes('{"id": 7, ' + F[1:-1] + ', "n": [1]}'), '"id": 7, "n": [1]', "f"),
        (HERMES, hermes(F[:-1] + ", " + G[1:]), G[1:-1], "f"),
        (LLAMA3_JSON, '{"name": "f", "args": {}, "why": "so"}', '"why": "so"', "f"),
        (LLAMA3_JSON, f"{F}\n{G}\nOne moment.", "One moment.", "fg"),
        (DEEPSEEK_V3, f"{CALL}function{SEP}f\n```json\n{{}}\n```\nOne moment.", "One moment.", "f"),
        (DEEPSEEK_V31, f'{BEGIN}{CALL}f{SEP}{{}}{{"a": 1}}{CALLED}{END}', '{"a": 1}', "f"),
        (DEEPSEEK_V31, f"So{BEGIN}{CALL}f{SEP}{{}}{CALLED}{END} far", "So far", "f"),
    ],
)
def test_what_stands_beside_a_call_is_another_call_or_content(form, text, content, names):
    assert parse_at_every_split(text, form) == ("", content, [(name, "{}") for name in names])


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


def written_call(form, name="f", arguments="{}"):
    call = f"{form.before_name}{name}{form.before_arguments}{arguments}{form.after_arguments}"
    return form.opening + form.start + call + form.end + form.closing


@pytest.mark.parametrize("form", FORMS)
def test_a_call_in_reasoning_counts_only_if_the_reasoning_never_closes(form):
    call = written_call(form)
    text, called = f"<think>\nI need the clock.\n{call}", [("f", "{}")]
    assert parse_at_every_split(text, form, THINK) == ("I need the clock.", "", called)
    assert parse_at_every_split(f"{text}So.", form, THINK) == ("I need the clock.\nSo.", "", called)
    drafted = parse_at_every_split(f"{text}\nNo.</think>Noon.", form, THINK)
    assert drafted == (f"I need the clock.\n{call}\nNo.", "Noon.", [])


def test_reasoning_that_only_names_the_marker_is_not_held_back():
    text = "I could use <tool_call> tags"
    assert ChatParser(THINK, "open", HERMES).add(text, last=False).reasoning == text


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
    assert parse(list(written_call(form, "f", written)), form) == ("", "", [("f", written)])


def damaged_reply(random, form):
    """Calls and prose, with parts left out and put in. Each @ is then made a unique character."""
    call = written_call(form, random.choice(["f", "f", "@"]), '{"@": "@"}')
    parts = re.findall(r"<[^<>]+>|\w+|.", random.choice(["", "<think>@"]) + call * 2, re.DOTALL)
    strays = [*sorted(FRAGMENTS), *["@", '"@"', ', "@": "@"', ', "args": {"@": 1}', call] * 4]
    for _ in range(random.randrange(6)):
        at = random.randrange(len(parts) + 1)
        parts[at : at + random.choice([0, 0, 1, 3])] = random.choices(strays, k=random.randrange(3))
    unique = map(chr, itertools.count(0x4E00))
    return re.sub("@", lambda _: next(unique), "".join(parts))


@pytest.mark.parametrize("form", FORMS)
def test_no_text_is_dropped_or_repeated_however_the_stream_is_cut(form):
    random = Random(0)
    for _ in range(1500):
        text = damaged_reply(random, form)
        cuts = sorted(random.choices(range(len(text) + 1), k=random.choice([1, 8, 100])))
        thinking = random.choice(["open", "possible", "over"])
        options = (form, random.choice([None, THINK, ERNIE]), thinking, random.choice([None, 1]))
        found = parse([text[a:b] for a, b in itertools.pairwise([0, *cuts, None])], *options)
        assert found == parse([text], *options), text
        said = re.findall("[\u4e00-\u9fff]", text)
        assert sorted(re.findall("[\u4e00-\u9fff]", str(found))) == said, (text, found)


@pytest.mark.parametrize(
    ("members", "calls"),
    [
        ('"input": "Paris"', []),
        ('"args": ["Paris"], "lang": "fr"', []),
        ('"input": "Paris", "arguments": {"a": 1}', [("f", '{"a": 1}')]),
    ],
)
def test_another_name_for_the_arguments_counts_only_if_it_holds_an_object(members, calls):
    _, content, found = parse_at_every_split(hermes(f'{{"name": "f", {members}}}'), HERMES)
    assert found == calls and "Paris" in content
    quoted = hermes(r'{"name": "f", "input": "{\"a\": 1}"}')
    assert parse_at_every_split(quoted, HERMES)[2] == [("f", '{"a": 1}')]
