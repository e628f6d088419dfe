"""One HTTP request and its response: its ids, its root span, and its line in the log."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluice.services.gateway.telemetry.counters import Counters
from sluice.services.gateway.telemetry.series import RESPONSES
from sluice.services.gateway.telemetry.timeline import ChoiceTimeline
from sluice.shared.telemetry.logs import MAX_ID_LENGTH, SUBJECT, Subject
from sluice.shared.telemetry.spans import Span, Tracer

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx has it
READS = ("GET", "HEAD", "OPTIONS")  # probes, scrapes and the console would drown the rest
GENERATION_ROUTES = {
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/audio/speech",
    "/v1/embeddings",
    "/classify",
    "/generate",
    "/inference/v1/generate",
    "/skyrl/v1/generate",
}


@dataclass(slots=True)
class RequestTrace(Subject):
    """One request's ids, root span and outcome."""

    span: Span = field(default_factory=lambda: Tracer().begin(""))
    arrived: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    failure: str = ""  # the code of a server's error, which may follow a stream's 200
    fields: dict[str, object] = field(default_factory=dict)  # for its line in the log
    # For the record of a generation request.
    route: str = ""  # empty for any other request
    started_at: float = field(default_factory=time.time)
    key_id: str = ""
    is_batch: bool = False
    code: str = ""  # of the error that it was answered with
    id: str = ""  # of its reply
    names: Sequence[str] = ()  # what its body calls its prompts
    prompt_tokens: int = 0
    image_tokens: int = 0  # of those
    adapters: Sequence[str] = ()  # the names of its prompts'
    n: int = 1  # choices of each prompt
    choices: Sequence[ChoiceTimeline] = ()


class ErrorKind(Struct):
    """The fields of an error that never quote a request. Anthropic's errors have no code."""

    type: str = ""
    code: str | None = None


class ErrorBody(Struct):
    """An error's body, decoded only as far as its kind."""

    error: ErrorKind


def current_trace() -> RequestTrace:
    """The trace of this task's request. Outside of a request, one that nothing records."""
    subject = SUBJECT.get()
    return subject if isinstance(subject, RequestTrace) else RequestTrace()


def current_span() -> Span:
    return current_trace().span


def note_key(key_id: str) -> None:
    """Say whose this task's request is."""
    current_trace().key_id = key_id


class RequestRecorder:
    """Opens and closes the trace of each request, whether it came by HTTP or from a batch."""

    def __init__(self, tracer: Tracer, counters: Counters, log_requests: bool) -> None:
        self._tracer = tracer
        self._counters = counters
        self._log_requests = log_requests
        self.open: dict[int, RequestTrace] = {}  # the generation requests that have not ended
        self.on_end: Callable[[RequestTrace], None] = lambda _: None  # told of each of those

    def begin(self, method: str, request_id: str, traceparent: str = "") -> RequestTrace:
        """Start a request's trace, and make it the subject of this task's log lines."""
        span = (Tracer() if method in READS else self._tracer).begin(method, traceparent, "server")
        trace = RequestTrace(request_id, span.trace_id, span)
        # Never reset: each request has a task of its own, in which uvicorn logs what it raises.
        SUBJECT.set(trace)
        return trace

    def follow(self, trace: RequestTrace, path: str) -> None:
        """Keep a request for the record, if its path is a generation route."""
        if path in GENERATION_ROUTES:
            trace.route = path
            self.open[id(trace)] = trace

    def end(
        self, trace: RequestTrace, method: str, path: str, route: str | None, scheme: str = "http"
    ) -> None:
        """Count the response, end its span, and log it if it failed or all requests are logged."""
        span, status, path = trace.span, trace.status, path[:MAX_ID_LENGTH]
        if self.open.pop(id(trace), None):
            self.on_end(trace)
        trace.choices = ()  # which breaks a cycle
        self._counters.count(RESPONSES, str(status))
        failure = trace.failure or (str(status) if status >= 500 else "")
        if span.recording:
            span.name, span.error = f"{span.name} {route}" if route else span.name, failure
            span.set(
                {
                    "http.request.method": method,
                    "http.route": route,
                    "http.response.status_code": status,
                    "url.path": path,
                    "url.scheme": scheme,
                    "sluice.request.id": trace.request_id or None,
                }
            ).end()
        # A 503 says "not now" to every caller at once, and its cause is logged where it arises.
        failed = bool(failure) and status != 503
        if failed or self._log_requests:
            seconds = round(time.monotonic() - trace.arrived, 4)
            fields = {"path": path, "status": status, "seconds": seconds}
            fields |= trace.fields | {"error": trace.failure}
            level, word = (logging.WARNING, "failed") if failed else (logging.INFO, "ended")
            log.log(level, "A %s %s", method, word, extra={"fields": fields})


class TelemetryMiddleware:
    """Records each HTTP request that is not a read, and adds X-Trace-Id to its response."""

    def __init__(self, app: ASGIApp, recorder: RequestRecorder) -> None:
        self._app = app
        self._recorder = recorder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, method = dict(scope["headers"]), scope["method"]
        traceparent = headers.get(b"traceparent", b"").decode("latin-1")
        name = headers.get(b"x-request-id", b"")[:MAX_ID_LENGTH].decode("latin-1")
        trace = self._recorder.begin(method, name, traceparent)
        if method in READS:
            return await self._app(scope, receive, send)
        span = trace.span
        self._recorder.follow(trace, scope["path"])

        def send_on(message: Message) -> Awaitable[None]:
            if "status" in message:
                trace.status = message["status"]
                if span.recording:
                    own = (b"x-trace-id", span.trace_id.encode())
                    message = {**message, "headers": [*message.get("headers", ()), own]}
            elif trace.status >= 400:
                with contextlib.suppress(msgspec.DecodeError):
                    error = msgspec.json.decode(message.get("body", b""), type=ErrorBody).error
                    trace.code = error.code or error.type
            return send(message)

        try:
            await self._app(scope, receive, send_on)
        except Exception:
            trace.code = "internal_error"
            raise
        finally:
            route = _route(scope) if span.recording and trace.status != 405 else None
            self._recorder.end(trace, method, scope["path"], route, scope["scheme"])


def _route(scope: Scope) -> str | None:
    """The path with its parameters' names for their values. None if no route took it."""
    if "endpoint" not in scope:
        return None
    names = {value: f"{{{name}}}" for name, value in scope.get("path_params", {}).items()}
    return "/".join(names.get(part, part) for part in scope["path"].split("/"))
