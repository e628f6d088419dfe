"""Spans, their export, and log lines, without a server."""

import json
import logging
import time

import pytest

from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import connect
from sluice.shared.settings import Settings
from sluice.shared.telemetry.logs import JsonFormat, TextFormat, about
from sluice.shared.telemetry.setup import start_tracing, traces_endpoint
from sluice.shared.telemetry.spans import parse
from tests.otlp import running_collector
from tests.server import launched
from tests.services.cli.support import sluice
from tests.support import wait_for

TRACE, SPAN = "4b" * 16, "a7" * 8
CALLER = f"00-{TRACE}-{SPAN}-01"


@pytest.fixture
def collector():
    with running_collector() as collector:
        yield collector


def tracer_for(collector):
    return start_tracing("test", Settings(model="m", otlp_traces_endpoint=collector.url))


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (CALLER, (TRACE, SPAN, True)),
        (f"00-{TRACE}-{SPAN}-02", (TRACE, SPAN, False)),
        (f"01-{TRACE}-{SPAN}-03-later", (TRACE, SPAN, True)),
        (f"{CALLER}-more", None),
        (f"{CALLER}\n", None),
        (f"ff-{TRACE}-{SPAN}-01", None),
        (f"00-{'0' * 32}-{SPAN}-01", None),
        (f"00-{TRACE}-{'0' * 16}-01", None),
        (CALLER.upper(), None),
        ("", None),
    ],
)
def test_a_traceparent_is_read_as_w3c_has_it(header, expected):
    assert parse(header) == expected


@pytest.mark.parametrize(
    ("flag", "variables", "expected"),
    [
        (None, {}, None),
        ("http://a:4318/", {}, "http://a:4318/v1/traces"),
        ("https://a/own", {"EXPORTER_OTLP_ENDPOINT": "http://b"}, "https://a/own"),
        (None, {"EXPORTER_OTLP_ENDPOINT": "http://b/otlp/"}, "http://b/otlp/v1/traces"),
        (None, {"EXPORTER_OTLP_TRACES_ENDPOINT": "http://c"}, "http://c"),
        (None, {"EXPORTER_OTLP_ENDPOINT": "http://b", "EXPORTER_OTLP_PROTOCOL": "grpc"}, None),
        ("http://a", {"SDK_DISABLED": "True"}, None),
        ("http://a", {"TRACES_EXPORTER": "none"}, None),
    ],
)
def test_the_flag_and_the_standard_variables_name_the_endpoint(
    monkeypatch, flag, variables, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert traces_endpoint(Settings(model="m", otlp_traces_endpoint=flag)) == expected


def test_vllms_grpc_endpoint_is_refused_with_the_remedy():
    done = sluice("serve", "m", "--otlp-traces-endpoint", "grpc://localhost:4317")
    assert done.returncode == 1 and "http://localhost:4318" in done.stderr


def test_a_span_arrives_with_its_own_ids_times_and_error_but_no_message(collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "blue")
    tracer = tracer_for(collector)
    with pytest.raises(KeyError), tracer.begin("outer", CALLER) as outer:
        inner = tracer.span("inner", outer.traceparent).set({"count": 3, "unknown": None})
        inner.end(inner.started + 2)
        inner.end()
        raise KeyError("a private prompt")
    tracer.flush(30)
    first, second = collector.trace(TRACE)
    assert (first.service, first.parent, first.id) == ("blue-test", SPAN, outer.id)
    assert first.failed and first.attributes == {"error.type": "KeyError"}
    assert (second.parent, second.attributes) == (outer.id, {"count": 3})
    assert second.end - second.start == pytest.approx(2)
    assert b"private" not in b"".join(collector.bodies)


def test_the_sampler_and_the_caller_decide_what_is_traced(collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    tracer = tracer_for(collector)
    assert 300 < sum(tracer.begin("root").recording for _ in range(2000)) < 700
    assert tracer.begin("wanted", CALLER).recording
    unwanted = tracer.begin("unwanted", f"00-{TRACE}-{SPAN}-00")
    assert (unwanted.child("child").traceparent, unwanted.trace_id) == ("", TRACE)


def test_a_hung_collector_costs_spans_and_one_warning_but_no_wait(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.2")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "64")
    collector.answering.clear()
    tracer, began = tracer_for(collector), time.thread_time()
    for _ in range(1000):
        tracer.begin("lost").end()
    assert time.thread_time() - began < 1  # CPU time, which a busy machine does not stretch
    wait_for(lambda: "Dropping spans" in caplog.text, "the warning")
    tracer.flush(30)
    assert caplog.text.count("Dropping spans") == 1
    collector.answering.set()
    tracer.begin("kept", CALLER).end()
    wait_for(lambda: collector.trace(TRACE), "a span after the outage")
    assert len(collector.spans) < 1000


@pytest.mark.parametrize("traced", [False, True])
def test_a_service_imports_the_sdk_only_if_it_traces(redis_url, collector, traced):
    env = {"SLUICE_REDIS_URL": redis_url, "PYTHONPROFILEIMPORTTIME": 1}
    env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url} if traced else {}
    with launched("scheduler", "m", env=env) as scheduler, connect(redis_url) as client:
        wait_for(lambda: client.exists(redis_keys.replica_status("0")), "the scheduler", 120)
        assert ("opentelemetry.sdk.resources" in scheduler.log()) == traced


def test_a_log_line_has_its_ids_and_no_text_can_forge_another():
    hostile = 'a\r\n2030-01-01 00:00:00 ERROR \x1b[2J" trace_id=0'
    record = logging.makeLogRecord(
        {"msg": "Saw %s", "args": (hostile,), "levelname": "INFO"} | about(hostile, CALLER)
    )
    first, *rest = TextFormat("gateway").format(record).splitlines()
    assert " INFO    gateway    Saw a" in first and all(line.startswith(" ") for line in rest)
    assert rest[-1].endswith(f" request_id={json.dumps(hostile)} trace_id={TRACE}")
    assert "\x1b" not in "".join(rest)
    (line,) = JsonFormat("gateway").format(record).splitlines()
    assert json.loads(line) | {"time": ""} == {
        "time": "",
        "level": "INFO",
        "service": "gateway",
        "message": f"Saw {hostile}",
        "request_id": hostile,
        "trace_id": TRACE,
    }
