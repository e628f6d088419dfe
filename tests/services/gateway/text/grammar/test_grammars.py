"""What the grammars of tools and reasoning let through, and the grammars that are refused."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sluice.services.gateway.inputs.options import StructuredOutputs
from sluice.services.gateway.text.grammar.builder import (
    GrammarWriter,
    ReplyStructure,
    ToolCallConstraint,
)
from sluice.services.gateway.text.parsers.formats import HERMES, THINK
from sluice.shared.grammar.matcher import compile_grammar, grammar_tokenizer
from tests.services.gateway.api.test_requests import error_of
from tests.services.gateway.text.families import TOKEN
from tests.services.gateway.text.test_parsers import FORMS, parse

SCHEMAS = {
    "f": {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/count"}},
        "required": ["a"],
        "$defs": {"count": {"type": "integer"}},
    },
    "g": {"type": "object"},
}
MARKERS = sorted({*TOKEN.findall(" ".join(m for form in [*FORMS, THINK] for m in form.markers))})
CHAIN = "start: r0\n" + "".join(f'r{n}: "x" r{n + 1}\n' for n in range(20_000)) + 'r20000: "y"'


@pytest.fixture(scope="module", params=["markers are text", "markers are tokens"])
def allows(request, smollm2_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    spec = json.loads((smollm2_folder / "tokenizer.json").read_text())
    if request.param == "markers are tokens":
        like = spec["added_tokens"][0] | {"special": False}
        spec["added_tokens"] += [
            like | {"id": n, "content": m} for n, m in enumerate(MARKERS, 49152)
        ]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    tokenizer = grammar_tokenizer(smollm2_folder, folder, 49200)

    def allows(shape, text):
        matcher = compile_grammar(tokenizer, GrammarWriter(tokenizer).write(shape))
        tokens = tokenizer.tokenize_str(text, parse_special=True)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return allows


def written(form, *calls):
    texts = [
        form.start + form.before_name + name + form.before_arguments + arguments
        for name, arguments in calls
    ]
    tail = form.after_arguments + form.end
    return form.opening + (form.between or "").join(text + tail for text in texts) + form.closing


@pytest.mark.parametrize("form", FORMS)
def test_a_required_call_must_fit_its_function_and_the_parser_reads_it(allows, form):
    shape, call = (
        ReplyStructure(calls=ToolCallConstraint(form, SCHEMAS, True, True)),
        ("f", '{"a": 1}'),
    )
    assert allows(shape, written(form, call))
    assert parse([written(form, call)], form) == ("", "", [call])
    for wrong in ("Hello", "", written(form, ("f", '{"a": "1"}')), written(form, ("h", "{}"))):
        assert not allows(shape, wrong)
    two = written(form, call, ("g", "{}"))
    assert allows(shape, two) == (form.between is not None)
    assert not allows(ReplyStructure(calls=ToolCallConstraint(form, SCHEMAS, True, False)), two)


@pytest.mark.parametrize("form", FORMS)
def test_strict_tools_leave_text_free_and_hold_a_call_to_its_schema(allows, form):
    shape = ReplyStructure(calls=ToolCallConstraint(form, SCHEMAS, False, True))
    lead = "Let me see. " if form.start else ""
    assert allows(shape, "No need for a tool: 1 < 2.")
    assert allows(shape, lead + written(form, ("f", '{"a": 1}')))
    assert not allows(shape, lead + written(form, ("f", "{}")))


def test_with_tools_and_a_format_the_reply_is_either(allows):
    shape = ReplyStructure(
        StructuredOutputs(regex="[0-9]+"), ToolCallConstraint(HERMES, SCHEMAS, False, True)
    )
    assert allows(shape, "42") and allows(shape, written(HERMES, ("g", "{}")))
    assert not allows(shape, "forty")


def test_reasoning_is_free_and_the_answer_after_it_is_not(allows):
    possible = ReplyStructure(StructuredOutputs(choice=["yes", "yes!"]), reasoning=THINK)
    assert allows(possible, "yes!") and allows(possible, "<think>\nIs 1 < 2?\n</think>\n\nyes")
    assert not allows(possible, "<think>\nHm\n</think>\n\nno")
    opened = ReplyStructure(
        StructuredOutputs(choice=["yes"]), reasoning=THINK, reasoning_is_open=True
    )
    assert allows(opened, "Hm</think>yes") and allows(opened, "</think>yes")
    assert not allows(opened, "yes")


def test_a_choice_is_text_and_never_grammar(allows):
    choices = ['a" | "b', "/x+/", "\\", "\n%ignore /./", "🦊\x7f", ""]
    shape = ReplyStructure(StructuredOutputs(choice=choices))
    assert all(allows(shape, choice) for choice in choices)
    assert not allows(shape, "b") and not allows(shape, "xx")


@pytest.mark.parametrize(
    "grammar",
    [
        '?start: "a" | sign\n?sign: "#" | "|"',
        'root ::= start\nstart ::= "a" | "#" | "|"',
        'root ::= "a"  # "one\r\n    | [#]\n\n  # | "b"\n  | "|"\n',
    ],
)
def test_a_grammar_is_read_in_each_way_that_people_write_one(allows, grammar):
    shape = ReplyStructure(StructuredOutputs(grammar=grammar))
    assert [text for text in "ab#|" if allows(shape, text)] == ["a", "#", "|"]


def test_every_spelling_of_a_constraint_gives_the_same_grammar(gateway, scheduler):
    schema = SCHEMAS["f"]
    gateway.complete(guided_json=schema)
    gateway.complete(structured_outputs={"json": json.dumps(schema), "regex": None})
    gateway.chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    sglang = {"input_ids": [5], "sampling_params": {"json_schema": json.dumps(schema)}}
    gateway.http.post("/generate", json=sglang)
    assert len(scheduler.submits) == 4
    [grammar] = {submit.params.grammar for submit in scheduler.submits}
    assert "$defs" in grammar


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("guided_json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("guided_json", {"type": "integer", "minimum": 5, "maximum": 3}, "Unsatisfiable"),
        ("guided_json", {"$ref": "#/$defs/absent"}, "absent"),
        ("guided_json", "{", "cannot be used"),
        ("guided_json", "[]", "must be an object"),
        ("guided_json", '{"const": "\\ud800"}', "surrogate"),
        ("guided_regex", "(a", "regex"),
        ("guided_regex", "a" * 2**20, "the most is 1048576"),
        ("guided_grammar", "root ::= missing", "missing"),
        ("guided_grammar", CHAIN, "nest too deeply"),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}, "Only one"),
        ("structured_outputs", {"whitespace_pattern": " "}, "needs one of"),
        ("structured_outputs", {"structural_tag": "{}"}, "needs either"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_grammar_gets_400_with_its_cause_and_harms_no_other(
    gateway, scheduler, field, value, cause
):
    error = error_of(gateway.complete(**{field: value}), 400)
    assert error["param"] == field and cause in error["message"]
    assert gateway.complete(guided_choice=[cause]).status_code == 200
    assert len(scheduler.submits) == 1


def test_a_slow_grammar_holds_up_no_stream_and_no_grammar_that_is_known(gateway, scheduler):
    gateway.complete(guided_regex="known").raise_for_status()
    checkers = psutil.Process(gateway.process.pid).children()
    assert checkers
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stopped:
        for checker in checkers:
            checker.suspend()
            stopped.callback(checker.resume)
        slow = threads.submit(gateway.complete, guided_regex="new")
        with gateway.stream(guided_regex="known") as stream:
            assert list(stream)[-1] == "[DONE]"
        assert not slow.done()
    assert slow.result().status_code == 200
