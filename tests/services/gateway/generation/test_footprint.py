"""What one request, and one key, can make a real gateway hold."""

import contextlib
import http.client
import json
import resource

import pytest

from tests.services.gateway import stand_in
from tests.services.gateway.large_replies import (
    CONTEXT,
    LONGEST_TOKEN,
    drain,
    fill_every_choice,
    long_context_mesh,
    peak_mib,
)
from tests.services.gateway.stand_in import events, logprob_at
from tests.support import wait_for

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="It reads Linux's /proc.")

MOST_MIB = 450
KEY, OTHER_KEY = "one", "another"
SET_UP = """
import resource
from sluice.services.gateway.http import limits
limits.MEMORY_BUDGET_SHARE = 0
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
"""
COMPLETIONS, CHAT, VLLM = "/v1/completions", "/v1/chat/completions", "/inference/v1/generate"
USER = [{"role": "user", "content": "Hi"}]
CHAT_TOP_20 = {"messages": USER, "logprobs": True, "top_logprobs": 20}
SCORED_1024 = {"prompt": [1000] * 500, "n": 1024, "prompt_logprobs": 20}
SGLANG_TOP_20 = {"return_logprob": True, "top_logprobs_num": 20}
WIDE = "\N{GRINNING FACE}" * 1024


@pytest.fixture(scope="module")
def mesh(smollm2_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stand_in, "GATEWAY_MAIN", SET_UP + stand_in.GATEWAY_MAIN)
        with long_context_mesh(smollm2_folder, api_key=KEY, admin_key=OTHER_KEY) as mesh:
            mesh[0].http.headers["Authorization"] = f"Bearer {KEY}"
            yield mesh


def error_of(reply):
    error = reply.json()["error"]
    return reply.status_code, error["code"], error["param"]


@pytest.mark.parametrize("path", [COMPLETIONS, "/generate", "/v1/audio/speech"])
def test_a_request_id_may_have_1024_characters(gateway, path):
    body = {"prompt": [5], "input_ids": [5]} if path == "/generate" else {"prompt": [5]}
    long = gateway.http.post(path, json=body, headers={"X-Request-Id": "a" * 1025})
    assert error_of(long) == (400, None, "X-Request-Id")
    longest = {"X-Request-Id": "a" * 1024}
    assert gateway.http.post(COMPLETIONS, json={"prompt": [5]}, headers=longest).is_success


TOO_LARGE = {
    "scores for each choice": (COMPLETIONS, SCORED_1024, "n"),
    "echoed scores": (
        COMPLETIONS,
        {"prompt": [9] * 500, "n": 1024, "echo": True, "logprobs": 20},
        "n",
    ),
    "streamed scores": (
        CHAT,
        {"messages": USER * 100, "n": 1024, "prompt_logprobs": 20, "stream": True},
        "n",
    ),
    "scores of SGLang's": (
        "/generate",
        {"input_ids": [[9] * 500] * 1024, "logprob_start_len": 0} | SGLANG_TOP_20,
        "prompt_logprobs",
    ),
    "top logprobs": (CHAT, CHAT_TOP_20 | {"n": 128, "max_tokens": 8000}, "max_tokens"),
    "no max_tokens": (CHAT, CHAT_TOP_20 | {"n": 1024}, "max_tokens"),
    "tokens": (
        VLLM,
        {"token_ids": [5], "sampling_params": {"n": 1024, "max_tokens": 99_999}},
        "max_tokens",
    ),
    "a stream that repeats itself": (
        "/generate",
        {"input_ids": [5], "sampling_params": {"n": 64, "max_new_tokens": 8000}, "stream": True}
        | SGLANG_TOP_20,
        "max_new_tokens",
    ),
    "echoed ids": (
        COMPLETIONS,
        {"prompt": [LONGEST_TOKEN] * 4000, "n": 1024, "echo": True},
        "echo",
    ),
    "an echoed message": (
        CHAT,
        {"messages": [*USER, {"role": "assistant", "content": "word " * 50_000}], "n": 1024}
        | {"echo": True, "truncate_prompt_tokens": 9, "max_tokens": 1},
        "echo",
    ),
    "what each choice carries": (
        COMPLETIONS,
        {"prompt": [[5]] * 4, "n": 1024, "cache_salt": WIDE, "request_id": WIDE}
        | {"logit_bias": dict.fromkeys(range(1024), 0.1)},
        "n",
    ),
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_request_that_could_hold_too_much_is_refused_before_any_work(gateway, scheduler, kind):
    path, body, field = TOO_LARGE[kind]
    scheduler.script = lambda submit: scheduler.emit(submit, 0, [], "length")
    assert error_of(gateway.http.post(path, json=body)) == (400, "reply_too_large", field)
    assert not scheduler.submits


def test_a_body_of_too_many_values_is_refused_unparsed(gateway):
    peak_mib(gateway, reset=True)
    reply = gateway.http.post(COMPLETIONS, content=b'{"user":[%b0]}' % (b"[[[]]]," * 1_100_000))
    assert error_of(reply) == (413, "body_too_large", None)
    assert peak_mib(gateway) < MOST_MIB


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("n", "top"), [(64, 5), (16, 20)])
def test_long_rollouts_with_logprobs_are_taken_whole(gateway, scheduler, n, top, stream):
    sampling = {"n": n, "max_tokens": 32768, "logprobs": top}
    body = {"token_ids": [5] * 2000, "sampling_params": sampling, "stream": stream}
    assert gateway.http.post(VLLM, json=body).status_code == 200
    assert {submit.params.max_tokens for submit in scheduler.submits} == {32768}


def test_with_no_max_tokens_the_output_may_fill_the_context_or_else_the_limit(gateway, scheduler):
    assert gateway.chat(**CHAT_TOP_20).status_code == 200
    assert scheduler.submits[0].params.max_tokens + len(scheduler.submits[0].prompt) == CONTEXT
    assert gateway.chat(**CHAT_TOP_20, n=32).status_code == 200
    most = scheduler.submits[-1].params.max_tokens
    assert 16_000 < most < 32_000
    assert gateway.chat(**CHAT_TOP_20, n=32, max_tokens=most).status_code == 200
    refusal = gateway.chat(**CHAT_TOP_20, n=32, max_tokens=most + 1).json()["error"]
    assert f"max_tokens may be at most {most}." in refusal["message"]


LARGE = {
    "rollouts": (COMPLETIONS, {"prompt": [5], "n": 48, "max_tokens": 32768, "logprobs": 0}, 70e6),
    "top logprobs": (CHAT, CHAT_TOP_20 | {"max_tokens": 80_000}, 100e6),
    "a scored context": (
        COMPLETIONS,
        {"prompt": [1000] * (CONTEXT - 16), "prompt_logprobs": 20},
        100e6,
    ),
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_large_reply_is_served_within_the_limit(gateway, scheduler, kind):
    path, body, least_bytes = LARGE[kind]
    fill_every_choice(scheduler)
    peak_mib(gateway, reset=True)
    status, size, last = drain(gateway, path, body)
    assert status == 200 and size > least_bytes and b'"total_tokens"' in last
    assert peak_mib(gateway) < MOST_MIB


def test_output_of_unusually_long_tokens_is_ended_at_the_limit(gateway, scheduler):
    fill_every_choice(scheduler, LONGEST_TOKEN)
    peak_mib(gateway, reset=True)
    # A brace counts as an object, so this body leaves the output little room.
    reply = gateway.complete(n=16, max_tokens=30_000, user="{" * 550_000)
    assert error_of(reply) == (400, "reply_too_large", None)
    assert peak_mib(gateway) < MOST_MIB
    scheduler.script = lambda submit: None
    scheduler.wait_for_abort(scheduler.submitted(16))


@pytest.mark.parametrize("per_delta", [1, 300])
@pytest.mark.parametrize("stream", [False, True])
def test_packed_output_reads_as_it_was_made(gateway, scheduler, tokenizer, stream, per_delta):
    tokens, prompt = list(range(1000, 1700)), list(range(2000, 2300))
    text, logprobs = tokenizer.vocabulary.decode(tokens), [logprob_at(at) for at in range(700)]
    scheduler.will_say(tokens, per_delta=per_delta)

    def chunks(path, body):
        reply = gateway.http.post(path, json=body | {"stream": stream})
        return list(events(reply.text.split("\n")))[:-1] if stream else [reply.json()]

    body = {"prompt": prompt, "max_tokens": 700, "logprobs": 2, "echo": True}
    choices = [chunk["choices"][0] for chunk in chunks(COMPLETIONS, body)]
    listed = {
        name: [item for choice in choices for item in choice["logprobs"][name]]
        for name in choices[0]["logprobs"]
    }
    whole = "".join(choice["text"] for choice in choices)
    assert whole == tokenizer.vocabulary.decode(prompt) + text == "".join(listed["tokens"])
    assert listed["token_logprobs"] == [None, *(-token for token in prompt[1:]), *logprobs]
    assert [len(top) for top in listed["top_logprobs"][1:]] == [3] * 999
    assert all(map(whole.startswith, listed["tokens"], listed["text_offset"]))

    body = {"messages": USER, "logprobs": True, "top_logprobs": 2}
    entries = [e for c in chunks(CHAT, body) for e in c["choices"][0]["logprobs"]["content"]]
    assert [entry["logprob"] for entry in entries] == logprobs
    assert {tuple(top["logprob"] for top in e["top_logprobs"]) for e in entries} == {(-1, -2)}

    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 700}, "logprob_start_len": 1}
    last = chunks("/generate", body | SGLANG_TOP_20)[-1]
    meta, best = last["meta_info"], [[-1.0 - rank, 200 + rank, None] for rank in range(20)]
    assert (last["text"], last["output_ids"], meta["completion_tokens"]) == (text, tokens, 700)
    assert [tuple(e[:2]) for e in meta["output_token_logprobs"]] == list(
        zip(logprobs, tokens, strict=True)
    )
    assert meta["input_token_logprobs"] == [[-token, token, None] for token in prompt[1:]]
    assert (meta["input_top_logprobs"], meta["output_top_logprobs"]) == ([best] * 299, [best] * 700)


def test_a_batch_line_whose_reply_is_too_large_fails_alone(gateway, scheduler):
    bodies = [
        SCORED_1024,
        {"prompt": [5], "n": 64, "max_tokens": 32768, "logprobs": 1},
        {"prompt": [5]},
    ]
    lines = (
        json.dumps({"custom_id": str(at), "method": "POST", "url": COMPLETIONS, "body": body})
        for at, body in enumerate(bodies)
    )
    client = gateway.openai.with_options(api_key=KEY)
    file = client.files.create(file=("lines", "\n".join(lines).encode()), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint=COMPLETIONS, completion_window="24h"
    )
    wait_for(lambda: client.batches.retrieve(batch.id).status == "completed", "the batch")
    errors = client.files.content(client.batches.retrieve(batch.id).error_file_id).text
    assert [json.loads(line)["error"]["code"] for line in errors.splitlines()] == [
        "reply_too_large"
    ] * 2
    assert len(scheduler.submits) == 1


@pytest.mark.parametrize("ids", [1, 100_000], ids=["requests", "memory"])
def test_one_key_cannot_take_a_budget_from_another_and_gets_its_own_back(gateway, scheduler, ids):
    body = json.dumps({"prompt": [1000] * ids, "stream": True})

    def start(key):
        client = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=30)
        stack.callback(client.close)
        client.request("POST", COMPLETIONS, body, {"Authorization": f"Bearer {key}"})
        return stack.enter_context(client.getresponse())

    scheduler.will_say([])
    with contextlib.ExitStack() as stack:
        while (reply := start(KEY)).status == 200:
            assert len(scheduler.submits) < 150, "there is no budget"
        assert (reply.status, json.load(reply)["error"]["code"]) == (429, "over_budget")
        assert len(scheduler.submits) > 30
        assert start(OTHER_KEY).status == 200
        assert gateway.http.get("/live").status_code == 200
    wait_for(lambda: len(scheduler.aborts) == len(scheduler.submits), "the aborts")
    with contextlib.ExitStack() as stack:
        assert start(KEY).status == 200
    scheduler.wait_for_abort(scheduler.submits[-1])
