"""One HTTP request and its response: its ids, its root span, and its line in the log."""

import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluice.services.gateway.telemetry.counters import Counters
from sluice.services.gateway.telemetry.series import RESPONSES
from sluice.shared.telemetry.logs import MAX_ID_LENGTH, SUBJECT, Subject
from sluice.shared.telemetry.spans import Span, Tracer

log = logging.getLogger(__name__)

PLAIN_SEND = "sluice.send"  # in the ASGI scope: the server's own `send`, under no middleware
CLIENT_LEFT = 499  # as nginx has it
READS = ("GET", "HEAD", "OPTIONS")  # probes, scrapes and the console would drown the rest


@dataclass(slots=True)
class RequestTrace(Subject):
    span: Span = field(default_factory=lambda: Tracer().begin(""))
    arrived: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    failure: str = ""  # the code of a server's error, which may follow a stream's 200
    fields: dict[str, object] = field(default_factory=dict)  # for its line in the log


def current_exchange() -> RequestTrace:
    """Outside of a request, one that nothing records."""
    subject = SUBJECT.get()
    return subject if isinstance(subject, RequestTrace) else RequestTrace()


def current_span() -> Span:
    return current_exchange().span


class TelemetryMiddleware:
    """The outermost middleware."""

    def __init__(self, app: ASGIApp, tracer: Tracer, tally: Counters, log_requests: bool) -> None:
        self._app = app
        self._tracer = tracer
        self._tally = tally
        self._log_requests = log_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, is_read = dict(scope["headers"]), scope["method"] in READS
        caller = headers.get(b"traceparent", b"").decode("latin-1")
        span = (Tracer() if is_read else self._tracer).begin(scope["method"], caller, "server")
        name = headers.get(b"x-request-id", b"")[:MAX_ID_LENGTH].decode("latin-1")
        exchange = RequestTrace(name, span.trace_id, span)
        # Never reset: each request has a task of its own, in which uvicorn logs what it raises.
        SUBJECT.set(exchange)
        if is_read:
            return await self._app(scope, receive, send)

        scope[PLAIN_SEND] = send

        def send_on(message: Message) -> Awaitable[None]:
            if "status" in message:
                exchange.status = message["status"]
                if span.recording:
                    own = (b"x-trace-id", span.trace_id.encode())
                    message = {**message, "headers": [*message.get("headers", ()), own]}
            return send(message)

        try:
            await self._app(scope, receive, send_on)
        finally:
            del scope[PLAIN_SEND]  # it holds the scope, and the cycle would wait for a collection
            self._close(exchange, scope)

    def _close(self, exchange: RequestTrace, scope: Scope) -> None:
        span, status = exchange.span, exchange.status
        self._tally.count(RESPONSES, str(status))
        failure = exchange.failure or (str(status) if status >= 500 else "")
        if span.recording:
            route = None if status == 405 else _route(scope)
            span.name, span.error = f"{span.name} {route}" if route else span.name, failure
            span.set(
                {
                    "http.request.method": scope["method"],
                    "http.route": route,
                    "http.response.status_code": status,
                    "url.path": scope["path"][:MAX_ID_LENGTH],
                    "url.scheme": scope.get("scheme"),
                    "sluice.request.id": exchange.request_id or None,
                }
            ).end()
        # A 503 says "not now" to every caller at once, and its cause is logged where it arises.
        failed = bool(failure) and status != 503
        if failed or self._log_requests:
            seconds = round(time.monotonic() - exchange.arrived, 4)
            fields = {"path": scope["path"][:MAX_ID_LENGTH], "status": status, "seconds": seconds}
            fields |= exchange.fields | {"error": exchange.failure}
            level, word = (logging.WARNING, "failed") if failed else (logging.INFO, "ended")
            log.log(level, "A %s %s", scope["method"], word, extra={"fields": fields})


def _route(scope: Scope) -> str | None:
    """The path with its parameters' names for their values. None if no route took it."""
    if "endpoint" not in scope:
        return None
    names = {value: f"{{{name}}}" for name, value in scope.get("path_params", {}).items()}
    return "/".join(names.get(part, part) for part in scope["path"].split("/"))
