"""What a request becomes for the scheduler, and which requests never reach it."""

import functools
import json

import openai
import pytest

from sluice.services.gateway.http.limits import MAX_BODY_BYTES
from sluice.shared.protocol.messages import ChoiceParams, Output, Refusal
from tests.services.gateway.stand_in import MODEL

SYSTEM = "<|im_start|>system\nBe brief.<|im_end|>\n"
USER = "<|im_start|>user\nHi<|im_end|>\n"
ASSISTANT = "<|im_start|>assistant\n"


def error_of(reply, status):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def test_every_sampling_field_reaches_the_scheduler(gateway, scheduler):
    fields = {"max_tokens": 9, "temperature": 0.5, "top_k": 7, "top_p": 0.25, "seed": -(2**63)}
    fields |= {"min_p": 0.1, "min_tokens": 3, "prompt_logprobs": 2, "repetition_penalty": 1.5}
    fields |= {"presence_penalty": 0.5, "frequency_penalty": -0.5}
    renamed = {"stop_token_ids": [9], "logprobs": 4, "logit_bias": {"7": 1, "8": -1e9}}
    gateway.complete(**fields, **renamed, cache_salt="a", priority=-3).raise_for_status()
    submit = scheduler.submitted()
    renamed = {"stop_ids": (2, 9), "top_logprobs": 4, "logit_bias": ((7, 1), (8, -100))}
    assert submit.params == ChoiceParams(**fields, **renamed)
    assert (submit.prompt, submit.cache_salt, submit.priority) == ([5, 6], "a", -3)


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ({}, "temperature", 1),
        ({"temperature": None}, "temperature", 1),
        ({"temperature": 1e-8}, "temperature", 0),
        ({"top_p": 1e-300}, "top_p", 1e-9),
        ({"top_k": 49153}, "top_k", 0),
        ({"top_k": 2**40}, "top_k", 0),
        ({"top_k": -1}, "top_k", 0),
        ({"seed": 0}, "seed", 0),
        ({"max_tokens": 9.0}, "max_tokens", 9),
        ({}, "max_tokens", 16),
        ({"max_tokens": None}, "max_tokens", 8190),
        ({"max_tokens": 8190}, "max_tokens", 8190),
        ({"ignore_eos": True}, "stop_ids", ()),
        ({"ignore_eos": True, "stop_token_ids": [7, 7]}, "stop_ids", (7,)),
    ],
)
def test_defaults_and_clamps_are_settled_in_the_gateway(gateway, scheduler, fields, name, value):
    gateway.complete(**fields).raise_for_status()
    assert getattr(scheduler.submitted().params, name) == value


def test_unseeded_requests_get_different_seeds(gateway, scheduler):
    gateway.complete()
    gateway.complete()
    assert scheduler.submitted(1).params.seed != scheduler.submitted(2).params.seed


def test_chat_runs_to_the_end_of_the_context_unless_it_has_a_limit(gateway, scheduler):
    gateway.chat()
    gateway.chat(max_tokens=5, max_completion_tokens=7)
    unlimited = scheduler.submitted(1)
    assert len(unlimited.prompt) + unlimited.params.max_tokens == 8192
    assert scheduler.submitted(2).params.max_tokens == 7


@pytest.mark.parametrize("prompt", ["Hi 🦊", ["Hi 🦊"], [[26843, 15107, 116, 228]]])
def test_text_and_a_list_of_one_prompt_become_ids(gateway, scheduler, prompt):
    gateway.complete(prompt=prompt).raise_for_status()
    assert scheduler.submitted().prompt == [26843, 15107, 116, 228]


@pytest.mark.parametrize(
    ("first", "second", "fields", "text"),
    [
        ("system", {"role": "user", "content": "Hi"}, {}, USER + ASSISTANT),
        ("developer", {"role": "user", "content": "Hi"}, {}, USER + ASSISTANT),
        ("system", {"role": "user", "content": "Hi"}, {"add_generation_prompt": False}, USER),
        (
            "system",
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {},
            USER + ASSISTANT,
        ),
        ("system", {"role": "user", "content": ["Hi"]}, {}, USER + ASSISTANT),
        (
            "system",
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {},
            USER + ASSISTANT,
        ),
        (
            "system",
            {"role": "assistant", "content": None, "tool_calls": [{"id": "a"}]},
            {},
            f"{ASSISTANT}<|im_end|>\n{ASSISTANT}",
        ),
    ],
)
def test_messages_go_through_the_template(gateway, scheduler, encode, first, second, fields, text):
    messages = [{"role": first, "content": "Be brief."}, second]
    gateway.chat(messages=messages, **fields).raise_for_status()
    assert scheduler.submitted().prompt == encode(SYSTEM + text)


def test_a_final_message_can_be_continued_and_echoed(gateway, scheduler, encode):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    fields = {"messages": [*messages, {"role": "assistant", "content": "Hi, "}]}
    scheduler.will_say(encode("you"))
    reply = gateway.chat(**fields, continue_final_message=True, echo=True)
    assert scheduler.submitted().prompt == encode(SYSTEM + USER + ASSISTANT + "Hi, ")
    assert reply.json()["choices"][0]["message"]["content"] == "Hi, you"
    both = gateway.chat(**fields, continue_final_message=True, add_generation_prompt=True)
    assert error_of(both, 400)["param"] == "continue_final_message"


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 2}, range(8998, 9000)),
        ({"truncate_prompt_tokens": 2, "truncation_side": "right"}, range(2)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 192}, range(1000, 9000)),
    ],
)
def test_a_prompt_is_cut_only_on_request(gateway, scheduler, fields, kept):
    gateway.complete(prompt=list(range(9000)), **fields).raise_for_status()
    assert scheduler.submitted().prompt == list(kept)


@pytest.mark.parametrize(
    ("fields", "what"),
    [
        ({"prompt": [[5]] * 5, "n": 1024}, "5120 choices"),
        ({"prompt": [5] * 5000, "n": 1024}, "5120000 prompt tokens"),
        ({"guided_choice": ["a" * 40_000], "n": 1024}, "bytes of grammar"),
    ],
)
def test_what_n_multiplies_has_a_limit_too(gateway, scheduler, fields, what):
    assert what in error_of(gateway.complete(**fields), 400)["message"]
    assert not scheduler.submits


def test_a_text_far_past_the_context_is_refused_by_its_start(gateway):
    error = error_of(gateway.complete(prompt="word " * 1_000_000), 400)
    assert "in the first 66048 of its 5000000 characters" in error["message"]
    assert gateway.complete(prompt=" " * 200_000).status_code == 200  # few, long tokens


def test_neutral_values_and_bookkeeping_fields_are_accepted(gateway):
    neutral = {"n": 1, "echo": False, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
    neutral |= {"logit_bias": {}, "tools": [], "response_format": {"type": "text"}, "min_p": None}
    assert gateway.complete(**neutral, user="me", metadata={"a": "b"}).status_code == 200


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("prompt", v) for v in ("", [], [[]], None, 5, [49152], [5, -1], [2**70], [1.5], [True])],
        *[("prompt", v) for v in ([5, "a"], ["a", [5]], ["a", ""], [[5], [-1]], [[[5]]])],
        *[("prompt", v) for v in ([5] * 8192, [[5]] * 2049, "a b " * 100_000)],
        *[("max_tokens", v) for v in (-1, 1.5, "3", 2**63)],
        *[("temperature", v) for v in (-0.1, 1e300, 10**30, "hot")],
        *[("stop", v) for v in ("", [""], [5], ["a"] * 257, "a" * 257)],
        *[("stop_token_ids", v) for v in ([49152], [-1], list(range(10, 26)))],
        ("top_p", 0),
        ("top_p", 1.1),
        ("top_k", -2),
        ("top_k", 2**63),
        ("seed", 2**63),
        ("metadata", {"a": [2**64]}),
        ("logprobs", 129),
        ("stream", "yes"),
        ("stream_options", {"include_usage": 3}),
        ("cache_salt", "a" * 1025),
        *[("n", v) for v in (0, 1025)],
        *[("logit_bias", v) for v in ({"-1": 1}, {"a": 1}, {"5": "x"})],
        ("logit_bias", {str(token): 1 for token in range(1025)}),
        ("presence_penalty", 2.5),
        ("frequency_penalty", -2.5),
        ("repetition_penalty", 1e-300),
        ("priority", 2**63),
        ("truncate_prompt_tokens", 0),
        ("metadata", functools.reduce(lambda inner, _: [inner], range(65), 1)),
        ("best_of", 2),
        ("suffix", "end"),
        ("logits_processors", ["a"]),
        ("guided_whitespace_pattern", " "),
        ("repetition_penalty", 0),
        ("logit_bias", {"49152": 1}),
        ("min_p", 1.1),
        ("min_tokens", 17),
        ("prompt_logprobs", 129),
        ("tools", [{"type": "function"}]),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_object", "schema": {"type": "array"}}),
        ("response_format", {"type": "text", "json_schema": {"schema": {"type": "array"}}}),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_field_gets_400_by_name_before_any_stream(gateway, scheduler, field, value):
    error = error_of(gateway.complete(**{"stream": True, field: value}), 400)
    assert (error["param"], error["type"]) == (field, "invalid_request_error")
    assert gateway.complete(prompt=[77]).status_code == 200
    assert [submit.prompt for submit in scheduler.submits] == [[77]]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("messages", []),
        ("messages", ["Hi"]),
        ("messages", [{"content": "Hi"}]),
        ("messages", [{"role": ["user"], "content": "Hi"}]),
        ("messages", [{"role": "user"}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
        ("top_logprobs", 2),
        ("max_completion_tokens", 0),
        ("tools", [{"type": "function"}]),
        ("tools", [{"type": "function", "function": {"name": "ignored_by_the_template"}}]),
        ("tool_choice", "required"),
        ("tool_choice", {"type": "function", "function": {"name": "absent"}}),
        ("documents", [{"text": "ignored by the template"}]),
        ("chat_template", "{{ 1 }}"),
    ],
)
def test_a_bad_chat_field_gets_400_by_name(gateway, field, value):
    assert error_of(gateway.chat(**{field: value}), 400)["param"] == field


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[1]",
        b'{"prompt": "a"',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "top_p": -Infinity}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a\\ud800b"}',
        b'{"prompt": "a", "stop": "\\udc00"}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "seed": %b}' % (b"9" * 5000),
        b'{"prompt": ' + b"[" * 100_000,
    ],
    ids=lambda body: repr(body[:40]),
)
def test_a_body_that_is_not_clean_json_gets_400(gateway, body):
    error_of(gateway.http.post("/v1/completions", content=body), 400)


def test_a_body_from_a_file_with_a_bom_is_read(gateway, scheduler):
    body = '{"prompt": [77]}\r\n'.encode("utf-8-sig")
    gateway.http.post("/v1/completions", content=body).raise_for_status()
    assert scheduler.submitted().prompt == [77]


def test_a_request_past_the_context_is_told_the_true_numbers(gateway):
    error = error_of(gateway.complete(prompt=[5] * 8190, max_tokens=10), 400)
    assert error["code"] == "context_length_exceeded"
    assert all(number in error["message"] for number in ("8192", "8190", " 10 ", "8200"))


def test_a_body_is_served_up_to_the_size_limit(gateway):
    body = json.dumps({"prompt": [5]}).encode().ljust(MAX_BODY_BYTES)
    assert gateway.http.post("/v1/completions", content=body).status_code == 200
    error_of(gateway.http.post("/v1/completions", content=iter([body, b" "])), 413)


def test_an_unknown_model_path_or_method_gets_an_error_in_the_same_shape(gateway):
    with pytest.raises(openai.NotFoundError, match=MODEL):
        gateway.openai.chat.completions.create(
            model="other", messages=[{"role": "user", "content": "Hi"}]
        )
    error_of(gateway.http.get("/v1/models/other"), 404)
    error_of(gateway.http.get("/v1/nothing"), 404)
    error_of(reply := gateway.http.get("/v1/completions"), 405)
    assert reply.headers["allow"] == "POST"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/tokenize"])
def test_an_error_quotes_only_the_ends_of_a_long_field(gateway, path):
    body = {"model": "x" * 100_000, "messages": [{"role": "user", "content": "Hi"}]}
    reply = gateway.http.post(path, json=body | {"max_tokens": 1})
    message = reply.json()["error"]["message"]
    assert reply.status_code == 404 and len(message) < 4096
    assert message.startswith("The model 'xxx")
    assert message.endswith(f"xxx' does not exist. This server has '{MODEL}'.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reason", "status"), [("queue_full", 429), ("too_long", 400), ("not_ready", 503)]
)
def test_a_refusal_becomes_an_http_status(gateway, scheduler, stream, reason, status):
    scheduler.script = lambda submit: scheduler.send(
        submit, Output(refused=[Refusal(submit.request, reason, "No.")])
    )
    reply = gateway.complete(stream=stream)
    assert error_of(reply, status)["message"] == "No."
    assert ("retry-after" in reply.headers) == (status != 400)
