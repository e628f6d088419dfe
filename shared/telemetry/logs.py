"""Log lines, as text or JSON, that name their service and the request that they are about."""

import json
import logging
import re
import time
from contextvars import ContextVar
from dataclasses import dataclass

from sluice.shared.telemetry.spans import parse

PLAIN = re.compile(r"[\w.:/@+-]+", re.ASCII)
MAX_ID_LENGTH = 128
ESCAPES = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if code != 9}
ESCAPES |= {10: "\n    ", 0x2028: "\\u2028", 0x2029: "\\u2029"}


@dataclass(slots=True)
class Subject:
    """The request that the current task's log lines are about."""

    request_id: str = ""
    trace_id: str = ""


SUBJECT: ContextVar[Subject | None] = ContextVar("subject", default=None)  # of the running task


def about(request_id: str, traceparent: str = "") -> dict[str, Subject]:
    """The `extra` of a log call that is about a request, but made outside of its task."""
    parent = parse(traceparent)
    return {"subject": Subject(request_id, parent[0] if parent else "")}


class TextFormat(logging.Formatter):
    """Formats a record as text, with further lines indented so that none can forge a record."""

    def __init__(self, service: str) -> None:
        super().__init__(
            f"%(asctime)s %(levelname)-7s {service:<10} %(message)s", "%Y-%m-%d %H:%M:%S"
        )

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record).rstrip("\n")
        for name, value in _fields(record).items():
            line += f" {name}={value if PLAIN.fullmatch(str(value)) else json.dumps(value)}"
        return line

    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).translate(ESCAPES)


class JsonFormat(logging.Formatter):
    """Formats a record as one line of JSON."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        line = {
            "time": f"{second}.{int(record.msecs):03d}Z",
            "level": record.levelname,
            "service": self._service,
            "message": record.getMessage(),
        } | _fields(record)
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    """A record's fields: those that the call gave as `extra={"fields": ...}`, and then the ids."""
    fields = dict(getattr(record, "fields", {}))
    if subject := getattr(record, "subject", None) or SUBJECT.get():
        fields |= {"request_id": subject.request_id[:MAX_ID_LENGTH], "trace_id": subject.trace_id}
    return {name: value for name, value in fields.items() if value not in ("", None)}
