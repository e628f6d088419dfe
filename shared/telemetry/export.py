"""Handing ended spans to the OpenTelemetry SDK, on a thread of its own.

The services' loops share the interpreter's lock with this thread, so it works in short bursts.
Both queues are bounded: with a dead collector, spans are dropped and nobody waits.
"""

import importlib.metadata
import logging
import os
import socket
import time
from collections import deque
from collections.abc import Sequence
from threading import Event, Thread
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from sluice.shared.bus.connection import without_password
from sluice.shared.telemetry.spans import Span, parse

log = logging.getLogger(__name__)

MAX_QUEUED = 16384
INTERVAL = 0.25
BURST, REST = 8, 0.001  # spans, and the seconds for which the lock is then left to others
BATCH_DEFAULTS = {
    "max_queue_size": ("OTEL_BSP_MAX_QUEUE_SIZE", MAX_QUEUED),
    "max_export_batch_size": ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 64),
    "schedule_delay_millis": ("OTEL_BSP_SCHEDULE_DELAY", 500),
}


class GivenIds(IdGenerator):
    """Hands the SDK the ids that a span already has, as its children elsewhere needed them."""

    span: Span

    def generate_trace_id(self) -> int:
        return int(self.span.trace_id, 16)

    def generate_span_id(self) -> int:
        return int(self.span.id, 16)


class QuietExporter(OTLPSpanExporter):
    """Logs once when the collector goes, and once when it is back."""

    def __init__(self, endpoint: str) -> None:
        super().__init__(endpoint)
        self._where, self._failing = without_password(endpoint), False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        try:
            result = super().export(spans)
        except Exception:
            result = SpanExportResult.FAILURE
        failing = result is not SpanExportResult.SUCCESS
        if failing and not self._failing:
            log.warning("Dropping spans: the collector at %s does not take them.", self._where)
        elif self._failing and not failing:
            log.info("The collector at %s takes spans again.", self._where)
        self._failing = failing
        return result


class Exporter:
    """Queues ended spans, and sends them to the collector from a thread."""

    def __init__(self, service: str, endpoint: str) -> None:
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # it logs each retry
        self._service = service
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler  # OTEL_TRACES_SAMPLER's
        options: dict[str, Any] = {
            name: default
            for name, (variable, default) in BATCH_DEFAULTS.items()
            if not os.environ.get(variable)
        }
        self._batches = BatchSpanProcessor(QuietExporter(endpoint), **options)
        self._ids = GivenIds()
        self._tracers: dict[str, trace.Tracer] = {}
        self._ended: deque[Span] = deque(maxlen=MAX_QUEUED)
        self._flush_wanted, self._flushed = Event(), Event()
        self._tracer(service)
        Thread(target=self._run, name="spans", daemon=True).start()

    def samples(self, trace_id: str, parent_id: str, parent_sampled: bool) -> bool:
        parent = _context(trace_id, parent_id, parent_sampled)
        return self._sampler.should_sample(parent, int(trace_id, 16), "").decision.is_sampled()

    def add(self, span: Span) -> None:
        self._ended.append(span)

    def flush(self, timeout: float) -> None:
        self._flushed.clear()
        self._flush_wanted.set()
        self._flushed.wait(timeout)

    def _run(self) -> None:
        while True:
            flushing = self._flush_wanted.wait(INTERVAL)
            done = 0
            while self._ended:
                self._hand_over(self._ended.popleft())
                if (done := done + 1) % BURST == 0 and not flushing:
                    time.sleep(REST)
            if flushing:
                self._flush_wanted.clear()
                self._batches.force_flush()
                self._flushed.set()

    def _hand_over(self, span: Span) -> None:
        self._ids.span = span
        attributes = {name: value for name, value in span.attributes.items() if value is not None}
        if span.error:
            attributes["error.type"] = span.error
        link = parse(span.link)
        made = self._tracer(span.service or self._service).start_span(
            span.name,
            _context(span.trace_id, span.parent_id, True),
            trace.SpanKind[span.kind.upper()],
            attributes,
            [trace.Link(_span_context(*link))] if link else (),
            start_time=int(span.started * 1e9),
        )
        if span.error:
            made.set_status(trace.StatusCode.ERROR)
        made.end(int(span.ended * 1e9))

    def _tracer(self, service: str) -> trace.Tracer:
        if service not in self._tracers:
            version = importlib.metadata.version("sluice-llm")
            own: dict[str, str | int] = {
                "service.name": f"{os.environ.get('OTEL_SERVICE_NAME') or 'sluice'}-{service}",
                "service.version": version,
            }
            if service == self._service:
                own |= {"host.name": socket.gethostname(), "process.pid": os.getpid()}
            provider = TracerProvider(
                ALWAYS_ON, Resource.create(own), shutdown_on_exit=False, id_generator=self._ids
            )
            provider.add_span_processor(self._batches)
            self._tracers[service] = provider.get_tracer("sluice", version)
        return self._tracers[service]


def _span_context(trace_id: str, span_id: str, sampled: bool) -> trace.SpanContext:
    flags = trace.TraceFlags(int(sampled))
    return trace.SpanContext(int(trace_id, 16), int(span_id, 16), True, flags)


def _context(trace_id: str, parent_id: str, sampled: bool) -> Context:
    if not parent_id:
        return Context()
    parent = trace.NonRecordingSpan(_span_context(trace_id, parent_id, sampled))
    return trace.set_span_in_context(parent, Context())
