"""Each admin operation's own trace, whose id is the operation's, and its time in the metrics."""

import contextlib
import time
from collections.abc import Iterator

from sluice.services.gateway.control.ledger import Operation
from sluice.services.gateway.telemetry.counters import Counters
from sluice.services.gateway.telemetry.middleware import current_span
from sluice.services.gateway.telemetry.series import OPERATIONS
from sluice.shared.telemetry.spans import Span, Tracer, error_code


class OperationTraces:
    """The open spans of this gateway's admin operations."""

    def __init__(self, tracer: Tracer, counters: Counters) -> None:
        self._tracer = tracer
        self._counters = counters
        self._open: dict[str, Span] = {}

    def begin(self, operation: Operation) -> None:
        """Start an operation's trace, apart from the call's, which it may outlast, but linked."""
        span = self._tracer.begin(f"admin {operation.kind}", id=operation.id)
        call = current_span()
        span.link, call.link = call.traceparent, span.traceparent
        span.set({f"sluice.admin.{name}": value for name, value in operation.arguments.items()})
        self._open[operation.id] = span.set({"sluice.admin": True})

    def step(self, operation: Operation, name: str) -> Span:
        return self._open[operation.id].child(name)

    def end(self, operation: Operation, error: BaseException | None = None) -> None:
        span = self._open.pop(operation.id)
        seconds = time.time() - span.started
        self._counters.observe(OPERATIONS, seconds, operation.kind, "failed" if error else "done")
        span.error = error_code(error) if error else ""
        span.end()

    @contextlib.contextmanager
    def whole(self, operation: Operation) -> Iterator[None]:
        self.begin(operation)
        try:
            yield
        except BaseException as error:
            self.end(operation, error)
            raise
        self.end(operation)
