"""A collector for tests and benchmarks: it takes OTLP over HTTP, and keeps the spans."""

import contextlib
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Span:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    start: float
    end: float
    attributes: dict
    failed: bool
    links: list[tuple[str, str]]


def _value(value):
    found = getattr(value, value.WhichOneof("value"))
    return [_value(item) for item in found.values] if value.HasField("array_value") else found


def _attributes(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


def _spans(body):
    for group in ExportTraceServiceRequest.FromString(body).resource_spans:
        service = _attributes(group.resource.attributes)["service.name"]
        for span in (span for scope in group.scope_spans for span in scope.spans):
            ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
            times = span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9
            links = [(link.trace_id.hex(), link.span_id.hex()) for link in span.links]
            failed = span.status.code == span.status.STATUS_CODE_ERROR
            yield Span(
                service, span.name, *ids, *times, _attributes(span.attributes), failed, links
            )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.answering.wait()
        if self.path == "/v1/traces":
            self.server.bodies.append(body)
            self.server.spans.extend(list(_spans(body)))
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.bodies = [], []
        self.answering = threading.Event()  # clear it for a collector that hangs
        self.answering.set()

    def trace(self, id):
        return sorted((span for span in self.spans if span.trace == id), key=lambda s: s.start)

    def handle_error(self, *_):
        """Ignore the error: a service was killed with its connection open."""


@contextlib.contextmanager
def running_collector():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield collector
        finally:
            collector.answering.set()
            collector.shutdown()
