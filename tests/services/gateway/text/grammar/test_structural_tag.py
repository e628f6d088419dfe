"""What a structural tag lets a model write, in both of vLLM's forms."""

import json

import pytest

from tests.services.gateway.text.families import TEMPLATES, Family

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
JSON, ANY = {"type": "json_schema", "json_schema": SCHEMA}, {"type": "any_text"}
A = '{"a": 1}'


def node(kind, **fields):
    return {"type": kind} | fields


def const(value):
    return node("const_string", value=value)


def tag(begin, content, end):
    return {"begin": begin, "content": content, "end": end}


def triggered(**fields):
    tags = [tag("<f=a>", JSON, "</f>"), tag("<f=b>", ANY, "</f>")]
    return node("triggered_tags", triggers=["<f="], tags=tags, **fields)


CALL = f"<f=a>{A}</f>"
# A format, texts that it allows, and texts that it does not.
CASES = {
    "triggers": (
        triggered(),
        ["", "1 < 2", f"So {CALL} and <f=b>x</f>{CALL}."],
        ["<f=a>{}</f>", "<f=c>", f"{CALL}<f=b>x"],
    ),
    "at least one": (triggered(at_least_one=True), [CALL, CALL + " x"], ["x", "x" + CALL]),
    "only one": (triggered(stop_after_first=True), ["x", "x" + CALL], [CALL + "x", CALL * 2]),
    "excludes": (triggered(excludes=["no"]), ["yes"], ["oh no"]),
    "an end that begins the trigger": (
        node("triggered_tags", triggers=["hello"], tags=[tag("hello_flag", ANY, "hello")]),
        ["a hello_flag b hello c"],
        ["a hello b"],
    ),
    "special tokens": (
        node(
            "sequence",
            elements=[
                node("tag", **tag("<think>", ANY, "</think>")),
                node(
                    "triggered_tags",
                    triggers=["<tool_call>"],
                    tags=[tag("<tool_call>\n", JSON, "\n</tool_call>")],
                ),
            ],
        ),
        [f"<think>a</think>b<tool_call>\n{A}\n</tool_call>"],
        ["b", "<think></think><tool_call>\n{}\n</tool_call>"],
    ),
    "free text before a fixed one": (
        node("sequence", elements=[ANY, const("Answer: "), node("regex", pattern=r"\d+")]),
        ["Hm. Answer: 42"],
        ["Hm.", "Answer: x"],
    ),
    "a regex in a tag": (
        node("tag", **tag("[", node("regex", pattern="[a-z\\]]+"), ["]", ")"])),
        ["[ab]", "[a)"],
        ["[A]"],
    ),
    "a separator": (
        node("tags_with_separator", tags=[tag("(", JSON, ")")], separator=", "),
        ["", f"({A}), ({A})"],
        [f"({A})({A})"],
    ),
    "or": (node("or", elements=[const("yes"), JSON]), ["yes", A], ["no"]),
    "repeat": (node("repeat", content=const("a"), min=1, max=2), ["a", "aa"], ["", "aaa"]),
    "optional": (
        node("sequence", elements=[node("optional", content=const("-")), const("1")]),
        ["1", "-1"],
        ["--1"],
    ),
    "a grammar": (node("plus", content=node("grammar", grammar='root ::= "a"')), ["aa"], [""]),
    "a style": (JSON | {"style": "qwen_xml"}, ["<parameter=a>\n1\n</parameter>\n"], [A]),
}


@pytest.fixture(scope="module", params=[True, False], ids=["tokens", "text"])
def family(request, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("family"), {"reasoning_parser": "none"}
    return Family(folder, TEMPLATES["HERMES"], markers_are_tokens=request.param, **flags)


def reply_format(family, given):
    return family.reply_format(structured_outputs={"structural_tag": json.dumps(given)})


@pytest.mark.parametrize("case", CASES)
def test_a_format_allows_what_it_describes_and_no_more(family, case):
    given, right, wrong = CASES[case]
    matcher = family.matcher(reply_format(family, node("structural_tag", format=given)))
    assert [text for text in right + wrong if family.allows(matcher, text)] == right


def test_the_older_form_is_taken_as_a_response_format(family):
    structures = [{"begin": "<f=a>", "schema": SCHEMA, "end": "</f>"}]
    given = node("structural_tag", structures=structures, triggers=["<f="])
    matcher = family.matcher(family.reply_format(response_format=given))
    assert family.allows(matcher, f"So {CALL}.") and not family.allows(matcher, "<f=a>{}</f>")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"format": node("token", token=5)}, "'token'"),
        ({"format": const("a") | {"case": "any"}}, "`case`"),
        ({"format": node("sequence", elements=[ANY, JSON])}, "free text must"),
        ({"structures": [{"begin": "a", "end": "b"}], "triggers": ["c"]}, "none of the triggers"),
        ({"format": None}, "needs either"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(family, given, cause):
    assert cause in family.verdict(reply_format(family, given)).problem
