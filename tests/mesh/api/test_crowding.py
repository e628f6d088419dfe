"""Requests that wait, are preempted or lose their client, in a pool of 64 blocks with two rows."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mesh.api.support import ON_THE_CPU, P, call, complete, post
from tests.rig.cluster import Replicas
from tests.server import serving
from tests.support import wait_for


@pytest.fixture(scope="module")
def server(wide_model):
    """With two tokens a step, a prompt takes as many steps as a long output."""
    small = "--num-device-blocks", 64, "--max-num-seqs", 2, "--max-num-batched-tokens", 2
    with serving(wide_model, *ON_THE_CPU, *small) as server:
        yield server


def load(server):
    """Requests running and waiting, and blocks used and cached."""
    [status] = call(server, "GET", "/admin/status").json()["replicas"]
    blocks = status["blocks"]["device"]
    return status["running"], status["waiting"], blocks["used"], blocks["cached"]


@contextlib.contextmanager
def unread(server, **body):
    """A request whose socket is closed when the block is left."""
    data = json.dumps({"ignore_eos": True} | body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(head % len(data) + data)
        yield client


def test_a_seeded_request_with_a_penalty_is_the_same_after_a_preemption(server):
    body = {"seed": 3, "frequency_penalty": 1.5, "top_k": 5, "max_tokens": 500, "ignore_eos": True}
    alone = complete(server, prompt=P[:40], n=1, **body)
    assert server.metric("vllm:num_preemptions_total") == 0
    crowded = complete(server, prompt=[P[100:140], P[:40]], cache_salt="other", **body)
    wait_for(lambda: server.metric("vllm:num_preemptions_total"), "the preemption to be counted")
    assert crowded["choices"][1]["token_ids"] == alone["choices"][0]["token_ids"]
    assert crowded["usage"]["total_tokens"] == 2 * alone["usage"]["total_tokens"]
    assert crowded["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


def test_chat_with_no_limit_runs_until_the_pool_is_full(server):
    messages = [{"role": "user", "content": "Go."}]
    reply = post(server, "/v1/chat/completions", messages=messages, ignore_eos=True)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == (
        "length",
        1024,
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stage", "prompt", "max_tokens"), [("prefill", P * 4, 1), ("decode", P[:1], 480)]
)
def test_a_closed_socket_stops_every_choice_early(server, stream, stage, prompt, max_tokens):
    post(server, "/admin/cache/clear")
    post(server, "/admin/pause")
    with unread(server, prompt=prompt, max_tokens=max_tokens, n=2, stream=stream) as client:
        wait_for(lambda: load(server)[1] == 2, "both choices to wait")
        with Replicas(server.url, 1).resumed_until(lambda: load(server)[2] > 2):
            client.close()
            wait_for(lambda: load(server)[:2] == (0, 0), f"the {stage} to be given up")
    wait_for(lambda: load(server)[:3] == (0, 0, 0), "the rows and blocks to be free")
    assert load(server)[3] < 50, "finished rows would have left 50 or 60 blocks in the cache"


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_socket_takes_queued_choices_out_of_the_queue(server, stream):
    post(server, "/admin/pause")
    try:
        with unread(server, prompt=P, n=2, stream=stream):
            wait_for(lambda: load(server)[:2] == (0, 2), "both choices to wait")
        wait_for(lambda: load(server)[:3] == (0, 0, 0), "an empty queue")
    finally:
        post(server, "/admin/resume")


def test_the_lower_priority_value_runs_first_and_leaves_the_prompt_for_the_other(server):
    body = {"prompt": P[:40], "max_tokens": 1, "cache_salt": "priority"}
    with ThreadPoolExecutor() as threads:
        post(server, "/admin/pause")
        try:
            replies = [threads.submit(complete, server, **body, priority=1)]
            wait_for(lambda: load(server)[1] == 1, "the first to wait")
            replies.append(threads.submit(complete, server, **body, priority=-1))
            wait_for(lambda: load(server)[1] == 2, "the second to wait")
        finally:
            post(server, "/admin/resume")
    details = [reply.result()["usage"]["prompt_tokens_details"] for reply in replies]
    assert details == [{"cached_tokens": 32}, {"cached_tokens": 0}]
