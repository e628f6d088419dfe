"""Keys, limits, usage, aborts, failover, metrics, traces and batches hold for Responses too."""

import contextlib
import json
import re
import uuid

import openai
import pytest
from openai.types import Batch

from sluice.services.gateway.tenants.usage import report
from tests.mesh.tenants.support import request_line, total_of
from tests.services.gateway.agent_site import EOS
from tests.services.gateway.api.responses.support import (
    PATH,
    events_in,
    post,
    respond,
    said,
    stream,
)
from tests.services.gateway.stand_in import MODEL
from tests.support import wait_for


@contextlib.contextmanager
def running(site, client, text):
    """Yield a stream's Submit and its events, once `text` has come through it."""
    site.scheduler.script = site.scheduler.accept
    with client.http.stream("POST", PATH, json={"input": "Hi", "stream": True}) as reply:
        submit, events = site.scheduler.submitted(), events_in(reply.iter_lines())
        site.scheduler.emit(submit, 0, site.encode(text))
        assert next(event["delta"] for event in events if "delta" in event) == text
        yield submit, events


def wait_for_usage(site, client, requests, prompt_tokens, completion_tokens):
    def counts():
        total = total_of(report(site.engine, client.id))
        return total["requests"], total["prompt_tokens"], total["completion_tokens"]

    wait_for(lambda: counts() == (requests, prompt_tokens, completion_tokens), "the usage", 30)


def test_a_key_is_needed_limited_and_charged_even_if_its_client_leaves(site, new_client):
    client = new_client(requests_per_minute=3)
    assert post(site.gateway).status_code == 401
    with running(site, client, "One two") as (submit, _):
        assert submit.tenant == client.id and submit.cache_salt
    site.scheduler.wait_for_abort(submit)
    site.will_say("One two")
    respond(client)
    stream(client)
    assert post(client).status_code == 429
    wait_for_usage(site, client, 3, 3 * len(submit.prompt), 2 + 3 + 3)


def test_a_keys_token_limit_holds(site, new_client):
    client = new_client(tokens_per_minute=50)
    respond(client, input="word " * 200)
    assert post(client).status_code == 429


def test_a_stream_goes_on_when_its_replica_restarts(site, client):
    with running(site, client, "One two") as (first, events):
        site.scheduler.status.instance = uuid.uuid4().hex
        again = site.scheduler.submitted(2)
        assert (again.prompt, again.output) == (first.prompt, site.encode("One two"))
        site.scheduler.emit(again, 2, [*site.encode(" three"), EOS], "stop")
        *events, last = events
    assert [event["delta"] for event in events if "delta" in event] == [" three"]
    assert said(last["response"]) == [("message", "One two three")]
    assert last["response"]["usage"]["output_tokens"] == 4


def test_an_aborted_response_is_cancelled_and_an_admin_can_name_it(site, client):
    with running(site, client, "One") as (submit, events):
        site.scheduler.emit(submit, 1, [], "abort")
        *_, last = events
    response = last["response"]
    assert (last["type"], response["status"]) == ("response.incomplete", "cancelled")
    assert said(response) == [("message", "One")] and response["id"] in submit.names


def test_a_failure_ends_a_stream_with_its_events_and_the_sdk_raises(site, client):
    with running(site, client, "One") as (submit, events):
        site.scheduler.emit(submit, 1, [], "error", "It broke.")
        *_, error, last = events
    assert (error["type"], error["message"]) == ("error", "It broke.")
    response = last["response"]
    assert (last["type"], response["error"]["code"]) == ("response.failed", "server_error")
    assert said(response) == [("message", "One")]

    site.will_say("One", finish="error")
    with pytest.raises(openai.APIError):
        list(client.openai.responses.create(model=MODEL, input="Hi", stream=True))
    assert post(client).status_code == 500


def test_a_response_is_traced_recorded_and_counted(site, client):
    def generated():
        text = site.gateway.http.get("/metrics").text
        return sum(map(float, re.findall(r"^vllm:generation_tokens_total\S* (\S+)", text, re.M)))

    reply = post(client)
    trace, id = reply.headers["x-trace-id"], reply.json()["id"]
    wait_for(lambda: f"POST {PATH}" in {s.name for s in site.collector.trace(trace)}, "spans", 30)
    assert any(id in span.attributes.values() for span in site.collector.trace(trace))

    def recorded():
        query = {"params": {"id": id}, "headers": {"Authorization": "Bearer root"}}
        found = site.gateway.http.get("/admin/requests", **query).json()["data"]
        return [(request["route"], request["ending"]) for request in found]

    wait_for(lambda: recorded() == [(PATH, "stop")], "the record")
    before = generated()
    tokens = stream(client)[-1]["response"]["usage"]["output_tokens"]
    wait_for(lambda: generated() == before + tokens, "the metric")


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [
        (PATH, {"input": "Hi"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
    ],
)
def test_a_batch_counts_its_reasoning_and_asks_again_after_an_abort(site, client, endpoint, body):
    def abort_once(submit):
        site.will_say("<think>\nOne two three\n</think>\n\nFour.")
        site.scheduler.emit(submit, 0, [], "abort")

    site.scheduler.script = abort_once
    lines = [request_line(at, endpoint, **body) for at in range(2)]
    batch = client.wait(client.start([*lines, request_line(2, endpoint, n=0, **body)], endpoint))
    Batch.model_validate(client.http.get(f"/v1/batches/{batch.id}").json())
    assert (batch.request_counts.completed, batch.request_counts.failed) == (2, 1)
    assert batch.usage.output_tokens_details.reasoning_tokens == 2 * 3
    for line in client.lines(batch.output_file_id):
        answer = line["response"]["body"]
        assert "Four." in json.dumps(answer)
        assert endpoint != PATH or client.http.get(f"{PATH}/{answer['id']}").json() == answer
