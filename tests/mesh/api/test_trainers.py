"""The calls that AReaL, slime and prime-rl make around an update from disk, in their order.

tests/clients/test_rl_trainers.py runs the clients themselves, where they are installed.

Each rollout starts under SmolLM2-135M-Instruct and ends under SmolLM2-135M. It is greedy by
`top_k: 1`, so that transformers' logprobs are known wherever the pause falls.
"""

import contextlib
import http.client
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from sluice.shared.model.folder import find_folder
from tests.mesh.api.support import EOS, ON_THE_CPU, SCORES, call, check_draws, close_to, post
from tests.rig.cluster import Replicas
from tests.server import serving
from tests.support import SMOLLM2, wait_for

PROMPT, BUDGET = SCORES["prompt"], 48
RAW, AFTER_TEMPERATURE = 1, 2  # the columns of a golden step, after its token


@pytest.fixture(scope="module")
def mesh():
    with serving(SMOLLM2, *ON_THE_CPU, "--logprobs-mode", "processed_logprobs") as server:
        yield server


@pytest.fixture
def server(mesh, smollm2_folder):
    post(mesh, "/admin/weights", model=str(smollm2_folder), version="0")
    post(mesh, "/admin/resume")
    return mesh


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(find_folder("HuggingFaceTB/SmolLM2-135M", weights=True), tmp_path / "1")


def get(server, path):
    return call(server, "GET", path)


@contextlib.contextmanager
def sent(server, path, body):
    """Yield the function that waits for this request's reply."""

    def reply():
        response = connection.getresponse()
        assert response.status == 200
        return json.load(response)

    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", server.port, 240)
    ) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        yield reply


@contextlib.contextmanager
def interrupted(server, path, body, interrupt):
    """As `sent`. `interrupt` is called when the request has a few tokens, and before it can end."""
    admin = Replicas(server.url, 1)
    admin.do("pause")
    with sent(server, path, body) as reply, ThreadPoolExecutor(1) as thread:
        wait_for(lambda: admin.replica()["waiting"], "the request")
        with admin.resumed_until(admin.start([5], 2).ended.done):
            calling = thread.submit(interrupt)  # a pause returns only once the worker goes on
            wait_for(lambda: calling.done() or admin.status()["paused"], "the interruption")
        calling.result()
        yield reply


def check_rollout(steps, made, column):
    """`steps` is (token, logprob) for the whole budget; the old weights made the first `made`."""
    assert 0 < made < BUDGET - 3 and len(steps) == BUDGET
    golden = SCORES["rollout"][:made] + SCORES["resumed"][made]
    assert [step[0] for step in steps[: len(golden)]] == [step[0] for step in golden]
    assert [step[1] for step in steps[: len(golden)]] == close_to([step[column] for step in golden])


def sglang_steps(reply):
    return [(entry[1], entry[0]) for entry in reply["meta_info"]["output_token_logprobs"]]


def finish_of(reply):
    return reply["meta_info"]["finish_reason"]["type"]


@pytest.mark.parametrize("pause", [{}, {"mode": "retract"}], ids=["abort", "retract"])
def test_areal(server, checkpoint, pause):
    def request(so_far):
        sampling = {"top_p": 1.0, "top_k": 1, "temperature": 0.6, "frequency_penalty": 0.0}
        sampling |= {"stop_token_ids": [EOS], "ignore_eos": False, "skip_special_tokens": True}
        return {
            "input_ids": PROMPT + [token for token, _ in so_far],
            "image_data": [],
            "sampling_params": sampling | {"max_new_tokens": BUDGET - len(so_far)},
            "return_logprob": True,
            "stream": False,
        }

    get(server, "/health")
    pause_generation = partial(post, server, "/pause_generation", **pause)
    with (
        interrupted(server, "/generate", request([]), pause_generation) as reply,
        sent(server, "/generate", request([])) as late,
    ):
        wait_for(
            lambda: get(server, "/v1/loads").json()["loads"][0]["num_waiting_reqs"] > bool(pause),
            "it",
        )
        post(server, "/pause_generation", mode="in_place")  # AReaL's second pause
        post(
            server, "/update_weights_from_disk", model_path=str(checkpoint), abort_all_requests=True
        )
        shutil.rmtree(checkpoint)
        post(server, "/continue_generation")
        first, queued = reply(), late()
    assert (finish_of(first), finish_of(queued), sglang_steps(queued)) == ("abort", "abort", [])
    assert not first["meta_info"]["finish_reason"]["message"].startswith("Abort before prefill")

    second = post(server, "/generate", **request(steps := sglang_steps(first)))
    assert finish_of(second) == "length"
    check_rollout(steps + sglang_steps(second), len(steps), AFTER_TEMPERATURE)

    # Its teacher scores a continuation, and takes every entry for a number.
    ids = request(steps + sglang_steps(second)[:3])["input_ids"]
    scoring = {"return_logprob": True, "logprob_start_len": len(ids) - 4, "top_logprobs_num": 0}
    scored = post(
        server, "/generate", input_ids=ids, sampling_params={"max_new_tokens": 1}, **scoring
    )
    logprobs = [float(entry[0]) for entry in scored["meta_info"]["input_token_logprobs"]]
    assert logprobs[-3:] == close_to([step[RAW] for step in SCORES["resumed"][len(steps)]])


def test_slime(server, checkpoint):
    def request(so_far):
        sampling = {
            "temperature": 0.6,
            "top_p": 1.0,
            "top_k": 1,
            "stop": None,
            "stop_token_ids": None,
        }
        sampling |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        return {
            "sampling_params": sampling
            | {"no_stop_trim": True, "max_new_tokens": BUDGET - len(so_far)},
            "return_logprob": True,
            "input_ids": PROMPT + [token for token, _ in so_far],
        }

    def is_idle():
        loads = get(server, "/v1/loads?include=core,disagg,queues").json()["loads"]
        return not any(load["num_running_reqs"] + load["num_waiting_reqs"] for load in loads)

    info = get(server, "/server_info").json()
    assert (info["tp_size"], info["pp_size"], info["enable_memory_saver"]) == (1, 1, False)
    get(server, "/health_generate")
    abort = partial(call, server, "POST", "/abort_request", json={"abort_all": True})
    with interrupted(server, "/generate", request([]), abort) as reply:
        wait_for(is_idle, "an idle server")
        first = reply()
    post(server, "/pause_generation")
    get(server, "/flush_cache")
    post(server, "/update_weights_from_disk", model_path=str(checkpoint), weight_version="1")
    assert get(server, "/get_weight_version").json()["weight_version"] == "1"
    shutil.rmtree(checkpoint)
    post(server, "/continue_generation")

    second = post(server, "/generate", **request(steps := sglang_steps(first)))
    check_rollout(steps + sglang_steps(second), len(steps), AFTER_TEMPERATURE)
    tokens = first["output_ids"] + second["output_ids"]
    assert first["text"] + second["text"] == post(server, "/detokenize", tokens=tokens)["prompt"]
    read = ("weight_version", "prompt_tokens", "completion_tokens", "cached_tokens")
    assert [[finish_of(r), *map(r["meta_info"].get, read)] for r in (first, second)] == [
        ["abort", "0", len(PROMPT), len(steps), 0],
        ["length", "1", len(PROMPT) + len(steps), BUDGET - len(steps), 0],
    ]


@pytest.mark.parametrize("resets", [False, True], ids=["keeping KV", "with SkyRL's reset"])
def test_prime_rl(server, checkpoint, resets):
    def request(**sampling):
        sampling |= {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "logprobs": 1}
        sampling |= {"stop_token_ids": [EOS], "skip_special_tokens": False}
        sampling |= {"cache_salt": "0", "routed_experts_prompt_start": 0}
        return {"model": SMOLLM2, "token_ids": PROMPT, "sampling_params": sampling}

    def steps_of(choice):
        content = choice["logprobs"]["content"]
        assert [entry["token"] for entry in content] == [
            f"token_id:{t}" for t in choice["token_ids"]
        ]
        return [
            (token, e["logprob"]) for token, e in zip(choice["token_ids"], content, strict=True)
        ]

    get(server, "/health")
    [card] = get(server, "/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == (SMOLLM2, 8192)
    group = request(temperature=0.6, top_p=0.8, max_tokens=3, n=16, seed=1)
    choices = post(server, "/inference/v1/generate", **group)["choices"]
    check_draws([tuple(map(list, zip(*steps_of(c), strict=True))) for c in choices], "processed")

    # Its pause keeps requests, so nothing is aborted: the rollout goes on under the new weights.
    pause = partial(call, server, "POST", "/pause", params={"mode": "keep", "clear_cache": "false"})
    body = request(temperature=0, max_tokens=BUDGET)
    with interrupted(server, "/inference/v1/generate", body, pause) as reply:
        for path in checkpoint.glob("*.json"):  # it writes the weights alone
            path.unlink()
        (checkpoint / "STABLE").touch()
        (checkpoint / "NCCL_READY").touch()
        post(server, "/update_weights", weight_dir=checkpoint.as_posix())
        if resets:
            post(server, "/reset_prefix_cache", reset_running_requests=True)
        call(server, "POST", "/resume")
        shutil.rmtree(checkpoint)
        rollout = reply()
    [choice] = rollout["choices"]
    old, new = choice["weight_versions"]
    assert old == {"start": 0, "end": new["start"], "version": "0"}
    assert new["version"] == rollout["weight_version"]
    assert rollout["request_id"] and choice["finish_reason"] == "length"
    steps, made = steps_of(choice), new["start"]
    if resets:
        check_rollout(steps, made, RAW)
    else:  # the new weights read the old KV, so neither set alone would have drawn this
        logprobs = [logprob for _, logprob in steps]
        assert logprobs[:made] == close_to([step[RAW] for step in SCORES["rollout"][:made]])
        for golden in (SCORES["rollout"][made:], SCORES["resumed"][made]):
            assert logprobs[made : made + 3] != close_to([step[RAW] for step in golden[:3]])


@pytest.mark.parametrize("name", ["the reply's id", "X-Request-Id", "request_id"])
def test_a_request_is_aborted_by_any_of_its_names_with_all_its_choices(mesh, name):
    fields = {"request_id": "request_id", "ignore_eos": True}
    chunks = mesh.client.chat.completions.create(
        model=SMOLLM2,
        messages=[{"role": "user", "content": "Go on."}],
        n=2,
        stream=True,
        extra_headers={"X-Request-Id": "X-Request-Id"},
        extra_body=fields,
    )
    reply_id = next(chunks).id
    post(mesh, "/admin/abort", request_ids=[reply_id if name == "the reply's id" else name])
    finishes = [chunk.choices[0].finish_reason for chunk in chunks]
    assert list(filter(None, finishes)) == ["abort", "abort"]


def test_sglangs_rid_aborts_its_request_alone(mesh):
    body = {"input_ids": [PROMPT] * 2, "rid": ["a", "b"]}
    body["sampling_params"] = {"max_new_tokens": BUDGET, "top_k": 1}
    abort = partial(call, mesh, "POST", "/abort_request", json={"rid": "a"})
    with interrupted(mesh, "/generate", body, abort) as reply:
        assert list(map(finish_of, reply())) == ["abort", "length"]
