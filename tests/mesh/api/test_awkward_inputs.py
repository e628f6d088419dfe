"""Constrained replies, salts and a long prompt, on a fast model that says anything."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import pytest

from tests.mesh.api.support import HERMES_THINKING, ON_THE_CPU, P, complete, post
from tests.server import serving
from tests.services.cli.support import children_named

USER = [{"role": "user", "content": "Go."}]
WORD = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": -3, "maximum": 9}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = [
    record(name=WORD, age=DIGIT, alive={"type": "boolean"}),
    record(**{'é "🦊"': {"enum": ["a\n", 1.5, None]}, "b": {"const": [{}]}}),
    record(
        day={"type": "string", "format": "date"}, id={"type": "string", "pattern": "^[A-F]{3}$"}
    ),
    {"type": "array", "items": {"anyOf": [WORD, DIGIT]}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [DIGIT, WORD], "items": False, "minItems": 2},
    record(v=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    {"oneOf": [record(kind={"const": "a"}, x=DIGIT), record(kind={"const": "b"}, y=WORD)]},
    {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 900},
    record(a=WORD, b=DIGIT) | {"required": ["b"]},
]
REGEXES = [r"\d{3}-\d{4}", r"[a-z]{2,6}@[a-z]{2,6}\.(com|org)", r"(é|🦊|/){1,4}", r" a\n\tb?"]
CHOICES = [["yes", "no"], ["a", "ab", "abc", ' "q" ']]
GRAMMARS = {
    'root ::= num (op num)?\nnum ::= [1-9] [0-9]?\nop ::= "+" | "-"': r"[1-9]\d?([+-][1-9]\d?)?",
    'start: "SELECT " NAME " FROM t"\nNAME: /[a-z]{1,5}/': r"SELECT [a-z]{1,5} FROM t",
}


@pytest.fixture(scope="module")
def server(wide_model):
    with serving(wide_model, *ON_THE_CPU, *HERMES_THINKING, "--num-device-blocks", 2048) as server:
        yield server


def fits(schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    return lambda text: validator.is_valid(json.loads(text))


def test_200_constrained_replies_all_validate_unless_cut(server):
    cases = [({"json": schema}, fits(schema)) for schema in SCHEMAS]
    cases += [({"regex": regex}, re.compile(regex).fullmatch) for regex in REGEXES]
    cases += [({"choice": choices}, choices.__contains__) for choices in CHOICES]
    cases += [({"grammar": text}, re.compile(regex).fullmatch) for text, regex in GRAMMARS.items()]

    def sample(case):
        fields = {"structured_outputs": case[0], "n": 13, "seed": 0, "max_tokens": 100}
        choices = post(server, "/v1/chat/completions", messages=USER, **fields)["choices"]
        return [c["message"]["content"] for c in choices if c["finish_reason"] == "stop"]

    with ThreadPoolExecutor(4) as threads:
        finished = list(threads.map(sample, cases))
    for (constraint, is_valid), texts in zip(cases, finished, strict=True):
        assert len(set(texts)) > 1, constraint
        assert [text for text in texts if not is_valid(text)] == [], constraint
    assert sum(map(len, finished)) >= 200


def test_a_grammar_that_needs_a_byte_which_no_token_has_gets_400(server):
    with pytest.raises(openai.BadRequestError, match="The grammar") as caught:
        unspellable = {"guided_choice": ["Say \U00040000"]}  # SmolLM2 has no token for 0xF1
        server.client.chat.completions.create(model="", messages=USER, extra_body=unspellable)
    assert caught.value.code == "invalid_grammar"


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"choice": ["a<filename>b"]}, "a<filename>b"),
        ({"regex": r"<\|im_end\|>x"}, "<|im_end|>x"),
        ({"json": {"const": "a <|im_end|> b"}}, '"a <|im_end|> b"'),
        ({"grammar": 'root ::= "<filename>" "!"'}, "<filename>!"),
    ],
)
def test_a_constraint_can_hold_the_text_of_a_special_token(server, constraint, text):
    reply = complete(server, prompt="Go.", structured_outputs=constraint, max_tokens=30)
    assert [(c["text"], c["finish_reason"]) for c in reply["choices"]] == [(text, "stop")]


def test_required_calls_fit_their_functions_and_can_be_several(server):
    schemas = {"a": SCHEMAS[0], "b.c": SCHEMAS[5]}
    tools = [{"function": {"name": name, "parameters": s}} for name, s in schemas.items()]
    fields = {"tools": tools, "tool_choice": "required", "n": 16, "seed": 0, "max_tokens": 250}
    choices = post(server, "/v1/chat/completions", messages=USER, **fields)["choices"]
    replies = [c["message"]["tool_calls"] for c in choices if c["finish_reason"] == "tool_calls"]
    functions = [each["function"] for calls in replies for each in calls]
    assert all(fits(schemas[f["name"]])(f["arguments"]) for f in functions)
    assert {f["name"] for f in functions} == set(schemas) and max(map(len, replies)) > 1


def test_reasoning_is_free_and_the_answer_after_it_is_constrained(server):
    # Only the pieces of the closing marker are likely, so the model writes it in the end.
    pieces = post(server, "/tokenize", prompt="</think>")["tokens"]
    fields = {"logit_bias": dict.fromkeys(pieces, 100), "temperature": 4, "seed": 0, "n": 4}
    fields |= {"reasoning_effort": "low", "guided_choice": ["yes"], "max_tokens": 300}
    for choice in post(server, "/v1/chat/completions", messages=USER, **fields)["choices"]:
        message = choice["message"]
        assert (message["content"], choice["finish_reason"]) == ("yes", "stop")
        assert message["reasoning"] == message["reasoning_content"]


def test_only_the_same_salt_hits_the_cache(server):
    def cached(**salt):
        return complete(server, prompt=P, max_tokens=1, **salt)["usage"]["prompt_tokens_details"]

    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}, {"cache_salt": "a"}]
    assert [cached(**salt)["cached_tokens"] for salt in salts] == [0, 0, 0, 192]


def test_the_choices_of_a_prompt_compute_it_once(server):
    sampling = {"n": 4, "max_new_tokens": 2}
    replies = post(server, "/generate", input_ids=P, cache_salt="n", sampling_params=sampling)
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 192, 192, 192]


def test_an_8000_token_prompt_is_scored_without_all_its_logits_at_once(server):
    [worker] = children_named(server, "worker")

    def peak_bytes():
        return 1024 * int(
            re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1]
        )

    before = peak_bytes()
    [choice] = complete(server, prompt=P * 40, echo=True, logprobs=1, max_tokens=0)["choices"]
    [start] = complete(server, prompt=P, echo=True, logprobs=1, max_tokens=0)["choices"]
    scores = choice["logprobs"]["token_logprobs"]
    assert len(scores) == 8000 and max(scores[1:]) < 0
    assert scores[:200] == pytest.approx(start["logprobs"]["token_logprobs"], abs=1e-3)
    assert peak_bytes() - before < 8000 * 49152 * 4 / 2
