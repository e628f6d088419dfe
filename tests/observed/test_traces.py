"""Traces as a collector gets them, from a real server."""

import json
import time
import uuid

import pytest

from tests.observed.support import MARKUP, MODEL_NAME, is_listed, new_caller, whole_trace
from tests.otlp import running_collector
from tests.record import ended_request, events_of, read, states
from tests.rig.cluster import Replicas
from tests.rig.mesh import P_BLOCKS, P_CACHED, P, host_gib, store_files, variables
from tests.server import serving
from tests.support import kill, wait_for

OPERATION = f"text_completion {MODEL_NAME}"
GENERATED = [
    "POST /v1/completions",
    "prepare",
    OPERATION,
    "attempt 1",
    "queue",
    "prefill",
    "decode",
]


def complete(client, headers, **fields):
    body = {"prompt": P, "max_tokens": 20, "ignore_eos": True} | fields
    return client.http.post("/v1/completions", json=body, headers=headers)


def test_one_trace_follows_a_request_through_all_four_services(observed):
    observed.generate(P)
    wait_for(lambda: len(store_files(observed.store)) >= P_BLOCKS, "the store")
    observed.wait_until_idle()
    observed.do("cache/clear", tiers=["device", "host"])
    trace, parent, headers = new_caller()
    began = time.time()
    reply = complete(observed, headers, seed=7, temperature=0.5)
    assert reply.headers["x-trace-id"] == trace

    kinds = ["probe", "read", "load"]
    fetches = [f"{what} {kind}" for kind in kinds for what in ("wait for", "transfer")]
    spans = whole_trace(observed.collector, trace, GENERATED + fetches, parent)
    assert sorted(span.name for span in spans.all) == sorted(GENERATED + fetches)
    assert began <= spans["POST /v1/completions"].start <= spans["decode"].end <= time.time()
    for service, names in {
        "gateway": ["POST /v1/completions", "attempt 1"],
        "scheduler": ["queue", "wait for load"],
        "worker": ["prefill", "decode"],
        "cache-transfer": ["transfer read", "transfer load"],
    }.items():
        assert {spans[name].service for name in names} == {f"sluice-{service}"}
    order = ["prepare", *(f"transfer {kind}" for kind in kinds), "prefill", "decode"]
    times = [time for name in order for time in (spans[name].start, spans[name].end)]
    assert times == sorted(times)
    assert spans["transfer load"].end <= spans["queue"].end <= spans["prefill"].start
    assert is_listed(spans["POST /v1/completions"], "Slow requests")
    assert spans["transfer load"].parent == spans["wait for load"].id

    assert spans["prefill"].attributes["sluice.cached_tokens"] == P_CACHED
    assert spans["prefill"].attributes["sluice.tokens"] == len(P) - P_CACHED
    decode = spans["decode"]
    assert decode.attributes["sluice.tokens"] == decode.attributes["sluice.steps"] == 19
    assert 0 < decode.attributes["sluice.device.busy_seconds"] < time.time() - began
    expected = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": MODEL_NAME,
        "gen_ai.request.max_tokens": 20,
        "gen_ai.request.seed": 7,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.id": reply.json()["id"],
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": len(P),
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": P_CACHED,
    }
    assert {name: spans[OPERATION].attributes[name] for name in expected} == expected


def test_requests_that_wait_for_one_transfer_each_show_the_wait(observed):
    observed.generate(P)
    observed.wait_for_saved(P_BLOCKS)
    observed.do("cache/clear", tiers=["device"])
    observed.do("pause")
    callers = [new_caller() for _ in range(2)]
    outputs = [observed.traced(headers).start(P) for _, _, headers in callers]
    observed.do("resume")
    assert [output.result().cached for output in outputs] == [P_CACHED] * 2
    first, second = (
        whole_trace(observed.collector, trace, [*GENERATED, "wait for load"], parent)
        for trace, parent, _ in callers
    )
    assert second["wait for load"].links == [(callers[0][0], first["wait for load"].id)]
    assert first["queue"].attributes["sluice.paused"]


def test_a_preempted_choice_queues_again_and_all_tokens_are_accounted_for(observed):
    trace, parent, headers = new_caller()
    complete(
        observed, headers, prompt=[P * 2 + P[:80], P[::-1] * 2 + P[:80]], max_tokens=60
    ).raise_for_status()

    def tokens():
        spans = observed.collector.trace(trace)
        decoded = [span.attributes["sluice.tokens"] for span in spans if span.name == "decode"]
        return sum(decoded) + sum(span.name == "prefill" for span in spans)

    wait_for(lambda: tokens() == 120, "every token's span")
    spans = whole_trace(observed.collector, trace, GENERATED, parent).all
    reasons = [span.attributes["sluice.queue.reason"] for span in spans if span.name == "queue"]
    assert reasons[:3] == ["new", "new", "preempted"] and len(spans) < 30


def test_a_request_that_is_aborted_in_the_queue_has_a_whole_trace(observed):
    observed.do("pause")
    trace, parent, headers = new_caller()
    output = observed.traced(headers).start(P)
    observed.do("abort")
    assert output.result().finishes == ["abort"]
    spans = whole_trace(observed.collector, trace, GENERATED[:5], parent, slack=30)
    assert len(spans.all) == 5
    assert spans[OPERATION].attributes["gen_ai.response.finish_reasons"] == ["abort"]


def test_no_text_is_in_a_trace_or_a_log_and_an_unsampled_request_has_no_span(observed):
    unsampled, _, headers = new_caller(sampled=False)
    assert "x-trace-id" not in complete(observed, headers).headers
    secret = f"{MARKUP}77 private"
    assert complete(observed, {}, prompt=secret, stop=[secret]).status_code == 200
    assert complete(observed, {}, model=secret).status_code == 404
    reply = complete(observed, {"traceparent": "00-not-a-trace", "x-request-id": 'my "id"'})
    trace = reply.headers["x-trace-id"]
    whole_trace(observed.collector, trace, GENERATED)
    assert not observed.collector.trace(unsampled)
    assert b"private" not in b"".join(observed.collector.bodies)
    assert "private" not in observed.server.log()

    lines = {line.get("trace_id"): line for line in observed.log_lines()}
    assert lines[unsampled]["request_id"].startswith("cmpl-")
    expected = {"service": "gateway", "request_id": 'my "id"', "status": 200, "output_tokens": 20}
    assert expected.items() <= lines[trace].items()


def test_an_admin_operation_has_its_own_trace_under_its_id(observed):
    caller, _, headers = new_caller()
    receipt = observed.traced(headers).do("cache/clear")
    steps = ["begin", "shut", "drain", "drop", "reopen"]
    spans = whole_trace(observed.collector, receipt["id"], ["admin clear", *steps])
    assert [span.name for span in spans.all] == ["admin clear", *steps]
    assert is_listed(spans["admin clear"], "Admin operations")
    assert spans["admin clear"].links[0][0] == caller

    assert observed.post("weights", model="/absent").status_code == 400
    (failed,) = observed.http.get("/admin/operations?limit=1").json()["operations"]
    spans = whole_trace(observed.collector, failed["id"], ["admin update_weights", "stage"])
    assert spans["admin update_weights"].attributes["error.type"] == "bad_checkpoint"


def test_a_line_of_a_batch_is_traced_and_counted_but_not_timed(observed):
    before = observed.settled_scrape()
    body = {"model": MODEL_NAME, "prompt": P, "max_tokens": 3, "ignore_eos": True}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    upload = {"files": {"file": json.dumps(line).encode()}, "data": {"purpose": "batch"}}
    order = {"endpoint": line["url"], "completion_window": "24h"}
    order["input_file_id"] = observed.http.post("/v1/files", **upload).json()["id"]
    batch = observed.http.post("/v1/batches", json=order).json()["id"]

    def roots():
        return [
            s for s in observed.collector.spans if s.attributes.get("sluice.request.id") == batch
        ]

    whole_trace(observed.collector, wait_for(roots, "the line", 60)[0].trace, GENERATED)
    after = observed.settled_scrape()
    names = ["vllm:generation_tokens_total", "vllm:time_to_first_token_seconds_count"]
    assert [after(name) - before(name) for name in names] == [3, 0]
    observed.http.delete(f"/v1/files/{order['input_file_id']}")
    wait_for(
        lambda: "DELETE /v1/files/{file_id}" in [s.name for s in observed.collector.spans],
        "a route",
    )


def test_requests_and_operations_go_on_while_the_collector_hangs(observed):
    observed.collector.answering.clear()
    try:
        received = len(observed.collector.spans)
        for start in range(30):
            assert len(observed.generate(P[start:]).tokens) == 4
        observed.do("cache/clear")
        assert len(observed.collector.spans) <= received + 3 * 64  # batches that were on their way
    finally:
        observed.collector.answering.set()


@pytest.fixture(scope="module")
def fleet(markup_model):
    """A prefill replica and two decode replicas, set up by the standard variables alone."""
    with running_collector() as collector:
        env = variables(served_model_name=MODEL_NAME, swap_space=host_gib(64))
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        env["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "true"
        with serving(markup_model, "--replicas=2", "--prefill-replicas=1", env=env) as server:
            client = Replicas(server.url, 3)
            client.wait_until_whole()
            yield server, client, collector


def test_a_handoff_and_a_failover_are_further_attempts(fleet):
    server, client, collector = fleet
    trace, parent, headers = new_caller()
    client.do("pause")
    client.http.headers.update(headers | {"x-request-id": (name := uuid.uuid4().hex)})
    output = client.start(P, 800)
    del client.http.headers["traceparent"]
    with client.in_mid_stream(output) as victim:
        kill(worker := client.part(victim, "worker"))
    wait_for(lambda: server.metric("sluice:failovers_total"), "the failover")
    assert len(output.result().tokens) == 800

    names = [*GENERATED, "attempt 2", "attempt 3", "wait for pull", "transfer pull"]
    wait_for(lambda: sum(s.name == "decode" for s in collector.trace(trace)) == 2, "both decodes")
    spans = whole_trace(collector, trace, names, parent, slack=30)
    attempts = [spans[f"attempt {n}"] for n in (1, 2, 3)]
    assert [a.attributes.get("sluice.attempt.cause") for a in attempts] == [
        None,
        "handoff",
        "replica_died",
    ]
    assert [a.failed for a in attempts] == [False, True, False] and not spans[OPERATION].failed
    assert attempts[1].attributes["sluice.replica"] == victim
    assert [is_listed(attempt, "Failovers") for attempt in attempts] == [False, False, True]
    assert is_listed(attempts[1], "Errors")
    decodes = [span.parent for span in spans.all if span.name == "decode"]
    assert decodes == [attempts[1].id, attempts[2].id]  # the dead worker's span is there too
    assert f"request_id={name} trace_id={trace}" in server.log()

    assert server.metric("vllm:generation_tokens_total") == 800
    assert server.metric("vllm:prompt_tokens_total") == len(P)
    assert server.metric("sluice:handoffs_total") >= 1
    assert "onerror" in spans[OPERATION].attributes["gen_ai.input.messages"]
    assert "onerror" in spans[OPERATION].attributes["gen_ai.output.messages"]

    request = ended_request(client, name)
    assert (request["attempts"], request["failovers"]) == (3, ["handoff", "replica_died"])
    assert request["trace_id"] == trace and request["parts"]["fetching"] > 0
    assert states(request)[-4:] == ["queued", "prefill", "decode", "reply"]
    (death,) = wait_for(lambda: events_of(client, worker.pid), "the death")
    assert (death["service"], death["replica"]) == ("worker", victim)
    assert (death["kind"], death["details"]) == ("death", {"signal": "SIGKILL"})
    for kind in ("restart", "failover"):
        (event,) = wait_for(lambda kind=kind: read(client, "events", kind=kind), kind)
        assert event["replica"] == victim
