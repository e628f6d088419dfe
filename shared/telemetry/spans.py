"""Spans as plain records. Ending one appends it to a queue, and `export.py` does the rest.

A span crosses Redis as its `traceparent`, the W3C header's value, which is "" if it is not traced.
"""

import random
import re
import time
from typing import Any, Literal, Protocol, Self

SpanKind = Literal["internal", "server", "client", "producer", "consumer"]
Attributes = dict[str, Any]

TRACEPARENT = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})"
    r"-(?!0{16})(?P<span>[0-9a-f]{16})-(?P<flags>[0-9a-f]{2})(?P<more>-.*)?"
)
IDS = random.Random()  # not the module's own, which a library may seed alike in every process


class SpanSink(Protocol):
    """Where ended spans go."""

    def samples(self, trace_id: str, parent_id: str, parent_sampled: bool) -> bool: ...
    def add(self, span: "Span") -> None: ...
    def flush(self, timeout: float) -> None: ...


class Span:
    """One span of a trace, in `time.time()`. With no sink, it and its children record nothing."""

    __slots__ = (
        "_sink", "attributes", "ended", "error", "id", "kind", "link", "name", "parent_id",
        "service", "started", "trace_id",
    )  # fmt: skip

    def __init__(
        self,
        sink: SpanSink | None,
        name: str,
        trace_id: str,
        parent_id: str,
        kind: SpanKind = "internal",
    ) -> None:
        self._sink = sink
        self.name, self.kind = name, kind
        self.trace_id, self.parent_id = trace_id, parent_id
        self.id = _new_id(16) if sink else ""
        self.started, self.ended = time.time(), 0.0
        self.attributes: Attributes = {}
        self.error = ""  # a short code. Never a message, which could quote a prompt
        self.link = ""  # the traceparent of a related span that is not its parent
        self.service = ""  # whose work it was, if not this process's

    @property
    def recording(self) -> bool:
        return self._sink is not None

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.id}-01" if self._sink else ""

    def child(self, name: str, kind: SpanKind = "internal") -> "Span":
        return Span(self._sink, name, self.trace_id, self.id, kind)

    def set(self, attributes: Attributes) -> Self:
        """Add attributes, leaving out any whose value is None."""
        self.attributes.update(attributes)
        return self

    def end(self, at: float | None = None) -> None:
        """End the span. Only the first call counts."""
        if self._sink and not self.ended:
            self.ended = max(at or time.time(), self.started)
            self._sink.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if error and not self.error:
            self.error = error_code(error)
        self.end()


class Tracer:
    """Starts a service's spans. `Tracer()` is one that is off."""

    def __init__(self, sink: SpanSink | None = None) -> None:
        self._sink = sink

    @property
    def enabled(self) -> bool:
        return self._sink is not None

    def begin(self, name: str, caller: str = "", kind: SpanKind = "internal", id: str = "") -> Span:
        """Join a caller's trace, or else start one, under `id` if given. The sampler has a say."""
        trace_id, parent_id, sampled = parse(caller) or ("", "", False)
        if self._sink is None:
            return Span(None, name, trace_id, parent_id, kind)  # the logs still name its trace
        trace_id = trace_id or id or _new_id(32)
        wanted = self._sink.samples(trace_id, parent_id, sampled)
        return Span(self._sink if wanted else None, name, trace_id, parent_id, kind)

    def span(self, name: str, parent: str, kind: SpanKind = "internal") -> Span:
        """Go on with a trace that another service has begun, if there is one."""
        trace_id, parent_id, sampled = parse(parent) or ("", "", False)
        return Span(self._sink if sampled else None, name, trace_id, parent_id, kind)

    def flush(self, timeout: float = 1.0) -> None:
        if self._sink:
            self._sink.flush(timeout)


def parse(traceparent: str) -> tuple[str, str, bool] | None:
    """The trace, the span and whether it is sampled. None if malformed: W3C says to ignore it."""
    found = TRACEPARENT.fullmatch(traceparent)
    if not found or (found["more"] and found["version"] == "00"):
        return None
    return found["trace"], found["span"], bool(int(found["flags"], 16) & 1)


def error_code(error: BaseException) -> str:
    code = getattr(error, "code", None)
    return code if isinstance(code, str) else type(error).__name__


def _new_id(digits: int) -> str:
    return f"{IDS.getrandbits(4 * digits) or 1:0{digits}x}"
