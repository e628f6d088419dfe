"""HTTP/1.1 connections, with limits on what a client can make one hold, and for how long.

uvicorn's protocol has none: it buffers headers without end, queues any number of pipelined requests
and waits for ever for a body. It also drops the body of a request that offers an upgrade.

    idle ──first byte──▶ head ──blank line──▶ body ──last byte──▶ answering ──response sent──▶ idle
                           └───────refused──────┴──▶ closing
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Literal

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.budgets import PROTECTED, caller_of
from sluice.services.gateway.http.errors import ANTHROPIC_PATH, RETRY_AFTER_SECONDS, ApiError

log = logging.getLogger(__name__)

Phase = Literal["idle", "head", "body", "answering", "closing"]

BLANK_LINE = b"\r\n\r\n"  # ends a request's head, and a chunked body
CHUNKED_SLICE_BYTES = 2**14
SLICES_A_TURN = 64  # of the event loop
LINGER_SECONDS = 3  # a close with unread input is a reset, which could overtake the refusal
UPLOAD_PATH, UPLOAD_SPOOL_BYTES = "/v1/files", 2**20  # the rest of an upload is on disk
LOG_SECONDS = 10


class Connections:
    """A gateway's open connections. It keeps their deadlines, their number and their buffers.

    Past a limit it closes some: those of the caller that has the most, the longest silent first.
    So a caller that hoards loses only its own.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.open: set[Connection] = set()
        self.buffered = 0
        self._closed = Counter[str]()  # by cause, since the last line in the log
        self._logged_at = -float(LOG_SECONDS)

    def add(self, connection: "Connection") -> None:
        self.open.add(connection)
        if len(self.open) > self.limit:
            # Some more than needed, so that a flood does not cost a search for each connection.
            count = 1 + self.limit // 32
            for victim in self._victims(count, lambda other: int(other.may_be_closed)):
                victim.evict(f"over the limit of {self.limit} connections", linger=False)
            self._log()

    def add_buffered(self, size: int) -> None:
        self.buffered += size
        most = limits.MAX_BUFFERED_BYTES
        if size > 0 and self.buffered > most:
            for victim in self._victims(self.buffered - most * 7 // 8, lambda c: c.buffered):
                victim.evict(f"over the limit of {most} buffered bytes", linger=True)
            self._log()

    def count_closed(self, cause: str) -> None:
        self._closed[cause] += 1

    def tick(self) -> None:
        """Count a second off each connection's deadline. So a stall here is no client's fault."""
        for connection in list(self.open):
            connection.tick()
        self._log()

    def _victims(self, wanted: int, size: Callable[["Connection"], int]) -> list["Connection"]:
        by_caller: dict[str, list[Connection]] = defaultdict(list)
        totals = Counter[str]()
        for connection in sorted(filter(size, self.open), key=lambda c: -c.active_at):
            by_caller[caller := connection.caller].append(connection)
            totals[caller] += size(connection)
        totals, victims = Counter(dict(totals.most_common(wanted))), []
        while wanted > 0 and totals and totals[caller := max(totals, key=totals.__getitem__)]:
            victims.append(victim := by_caller[caller].pop())
            totals[caller] -= size(victim)
            wanted -= size(victim)
        return victims

    def _log(self) -> None:
        if self._closed and time.monotonic() - self._logged_at >= LOG_SECONDS:
            causes = "; ".join(f"{count} {cause}" for cause, count in self._closed.items())
            log.warning("Closed connections: %s. %d are open.", causes, len(self.open))
            self._closed.clear()
            self._logged_at = time.monotonic()


class HeldFlow(FlowControl):
    """uvicorn's flow control, with a hold that the app's asking for input does not lift."""

    is_held = False

    def hold(self, is_held: bool) -> None:
        was_held, self.is_held = self.is_held, is_held
        if is_held:
            self.pause_reading()
        elif was_held:
            self.resume_reading()

    def resume_reading(self) -> None:
        if not self.is_held:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """One client's connection. It gives uvicorn's parser one request at a time, within limits."""

    flow: HeldFlow

    def __init__(self, pool: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.active_at = time.monotonic()
        self.buffered = 0
        self.url = b""
        self._pool = pool
        self._phase: Phase = "idle"
        self._seconds_left: float = limits.IDLE_SECONDS  # for the client to end this phase
        self._unparsed = b""  # requests that were pipelined behind the one being answered
        self._framing = 0  # bytes since the last request, or since the last byte of its body
        self._body_bytes = self._blank_lines = 0
        self._content_length = 0  # 0 if the body is chunked
        self._unsent = self._seconds_unsent = 0

    @property
    def caller(self) -> str:
        """The key of the request in hand, or else the client's address."""
        return caller_of(self.scope if self._is_responding else {"client": self.client})  # type: ignore[arg-type]

    @property
    def may_be_closed(self) -> bool:
        """Whether it can make room: it waits on its client, or no budget counts its request."""
        return self._phase != "answering" or self.flow.write_paused or PROTECTED not in self.scope

    @property
    def _is_responding(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    # What asyncio and uvicorn call

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = HeldFlow(transport)
        self._pool.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._phase != "closing":
            self.active_at = time.monotonic()
            self._unparsed += data
            self._parse()

    def on_message_begin(self) -> None:
        self._enter("head", limits.HEADER_SECONDS)
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._phase == "head":  # a trailer must not pass for a header
            super().on_header(name, value)
            if len(self.headers) > limits.MAX_HEADERS:
                raise _too_large(f"The request has more than {limits.MAX_HEADERS} headers.")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._enter("body", limits.BODY_SECONDS)
            self._content_length = int(dict(self.headers).get(b"content-length", 0))
            self._framing = self._body_bytes = self._blank_lines = 0

    def on_body(self, body: bytes) -> None:
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._phase == "body":
            super().on_message_complete()
            self._enter("answering" if self._is_responding else "idle", limits.IDLE_SECONDS)
            self._framing = 0

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # `tick` keeps that deadline
        self.active_at = time.monotonic()
        if self._phase == "answering":
            self._enter("idle", limits.IDLE_SECONDS)
        self._parse()

    # What the pool calls

    def tick(self) -> None:
        if self.buffered:
            self._count_buffers()
        unsent = self.transport.get_write_buffer_size()
        # A chunked response times its own reader. A close waits for ever for the rest to be read.
        is_timed = self._is_responding and self.cycle.chunked_encoding
        stuck = unsent and unsent == self._unsent and (not is_timed or self.transport.is_closing())
        self._unsent, self._seconds_unsent = unsent, self._seconds_unsent + 1 if stuck else 0
        if self._seconds_unsent >= limits.SEND_SECONDS:
            self._pool.count_closed("whose reply was not read")
            return self._abort()
        if self._phase == "body" and self._is_responding:
            if self.flow.read_paused or self.cycle.waiting_for_100_continue:
                return  # the app has yet to ask for more
        elif self._phase == "answering" or (unsent and self._phase != "closing"):
            return
        self._seconds_left -= 1
        if self._seconds_left >= 0:
            return
        if self._phase in ("head", "body"):
            problem = f"The request's {'headers' if self._phase == 'head' else 'body'} stalled."
            self._refuse(ApiError(problem, status=408, code="request_stalled"), "stalled")
        else:
            self._abort()

    def evict(self, cause: str, *, linger: bool) -> None:
        if self._phase in ("head", "body"):
            error = ApiError(f"The server is {cause}.", status=503, code="overloaded")
            self._refuse(error, cause)
            if linger:
                return
        else:
            self._pool.count_closed(cause)
        self._abort()

    # Reading

    def _parse(self) -> None:
        if self._phase == "closing":
            return
        data, at, self._unparsed, is_cut_short = self._unparsed, 0, b"", False
        try:
            for _ in range(SLICES_A_TURN):
                if at == len(data) or self._phase == "answering" or self.transport.is_closing():
                    break
                start, at = at, self._end_of_slice(data, at)
                self._feed(data[start:at])
            else:
                is_cut_short = True
                self.loop.call_soon(self._parse)
        except ApiError as error:
            return self._refuse(error, f"refused with {error.status}")
        self._unparsed = data[at:]
        self.flow.hold(is_cut_short or len(self._unparsed) > limits.MAX_HEADER_BYTES)
        self._count_buffers()

    def _end_of_slice(self, data: bytes, at: int) -> int:
        """Where to stop feeding `data`, so that the parser never passes a request's end."""
        if self._phase == "body" and self._content_length:
            return min(len(data), at + self._content_length - self._body_bytes)
        if at < len(BLANK_LINE) - 1 and data[at] in BLANK_LINE:  # it may have begun in another read
            return at + 1
        end = min(len(data), at + CHUNKED_SLICE_BYTES)
        found = data.find(BLANK_LINE, max(0, at - len(BLANK_LINE) + 1), end)
        return end if found < 0 else found + len(BLANK_LINE)

    def _feed(self, data: bytes) -> None:
        self._framing += len(data)
        if self._framing > limits.MAX_HEADER_BYTES and not self._in_sized_body:
            what = "trailers or a chunk's extensions" if self._phase == "body" else "headers"
            raise _too_large(f"The request's {what} pass {limits.MAX_HEADER_BYTES} bytes.")
        before = self._body_bytes
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            return self._ignore_upgrade()
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, ApiError):  # from a callback
                raise error.__context__ from None
            raise ApiError(f"The request is not valid HTTP/1.1: {error}.") from None
        if (new := self._body_bytes - before) > 0:
            self._framing = 0
            if self._phase == "body":
                if not self._content_length and data[-4:] in (BLANK_LINE, b"\r\n", b"\n"):
                    self._count_blank_line()
                earned = new / limits.MIN_BODY_RATE
                self._seconds_left = min(limits.BODY_SECONDS, self._seconds_left + earned)
            if self._body_bytes > limits.MAX_UPLOAD_BODY_BYTES:
                raise ApiError("The body is too large.", status=413, code="body_too_large")

    def _count_blank_line(self) -> None:
        """Count a slice of a chunked body, which was cut short at what could be the body's end."""
        self._blank_lines += 1
        if (
            self._blank_lines
            > limits.FREE_BLANK_LINES + self._body_bytes // limits.BYTES_A_BLANK_LINE
        ):
            raise ApiError("The chunked body has too many blank lines. Give its Content-Length.")

    @property
    def _in_sized_body(self) -> bool:
        return self._phase == "body" and self._content_length > 0

    def _ignore_upgrade(self) -> None:
        """The parser skips the body of a request with an offer. Give a new one the head without."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            raise ApiError("This server is no proxy.", status=405)
        lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
        lines += [b"%b:%b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser, self._framing = httptools.HttpRequestParser(self), 0
        self._feed(b"\r\n".join(lines) + BLANK_LINE)

    def _enter(self, phase: Phase, seconds: float) -> None:
        self._phase, self._seconds_left = phase, seconds

    def _count_buffers(self) -> None:
        if self._phase == "closing":
            return
        size = len(self._unparsed) + self._framing
        if not self._is_responding:
            size += self.transport.get_write_buffer_size()
        elif self._phase == "body":
            is_upload = self.scope["path"] == UPLOAD_PATH
            most = UPLOAD_SPOOL_BYTES if is_upload else limits.MAX_BODY_BYTES_WITH_IMAGES
            size += min(self._body_bytes, most)
            size += sum(len(name) + len(value) for name, value in self.headers)
        self._set_buffered(size)

    def _set_buffered(self, size: int) -> None:
        more, self.buffered = size - self.buffered, size
        if more:
            self._pool.add_buffered(more)

    # Closing

    def _refuse(self, error: ApiError, cause: str) -> None:
        """Send an error, unless the request has had a response, and close the connection."""
        self._pool.count_closed(cause)
        if self.transport.is_closing():
            return self._abort()
        if not (self._phase == "body" and self.cycle.response_started):
            self.transport.write(_response(error, self.url.decode("latin-1")))
        self._stop()
        if self.transport.can_write_eof():  # not with TLS
            with contextlib.suppress(OSError):  # the client may have gone
                self.transport.write_eof()
        self.flow.is_held = False
        self.flow.resume_reading()

    def _stop(self) -> None:
        """Tell the app that the client has gone, and let go of the request."""
        if self._is_responding:
            self.cycle.disconnected, self.cycle.waiting_for_100_continue = True, False
            self.cycle.message_event.set()
        self._enter("closing", LINGER_SECONDS)
        self.parser = self.headers = self.scope = self.cycle = None  # type: ignore[assignment]
        self._unparsed = self.url = b""
        self._set_buffered(0)

    def _forget(self) -> None:
        self._stop()
        self._pool.open.discard(self)

    def _abort(self) -> None:
        self._forget()
        self.transport.abort()


def _too_large(problem: str) -> ApiError:
    return ApiError(problem, status=431, code="headers_too_large")


def _response(error: ApiError, url: str) -> bytes:
    body = error.anthropic_json() if ANTHROPIC_PATH.search(url) else error.json()
    lines = [
        f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}",
        "content-type: application/json",
        f"content-length: {len(body)}",
        "connection: close",
        *([f"retry-after: {RETRY_AFTER_SECONDS}"] if error.status == 503 else []),
    ]
    return "\r\n".join(lines).encode() + BLANK_LINE + body
