"""From a batch file's bytes to its requests, a line at a time, however the file was saved."""

import hashlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from sluice.services.gateway.batches.batch_objects import Problem
from sluice.services.gateway.batches.window import WHOLE_WINDOW
from sluice.services.gateway.http import limits

MAX_REQUESTS = 50_000
MAX_LINES = 1_000_000  # blank ones too
SEVERAL_PROMPTS = re.compile(rb'\[\s*["\[]')
MAX_COUNTED_BYTES = 2**20  # a longer list of prompts takes the whole window
SCORED_BYTES_A_PLACE = 1024  # of a prompt whose own logprobs are asked for
# Spaces; the BOM of each file that was joined into this one; and what old tools put at the end.
PADDING = " \t\n\v\f\xa0\u200b\u3000\ufeff\x1a\0"


class BadFile(Exception):
    """An input file cannot be used at all, so its batch fails."""

    def __init__(self, code: str, message: str) -> None:
        self.problem = Problem(code, message)


class BatchLine(Struct):
    """One request of a batch's input file, or the problem that its line has."""

    number: int  # blank lines count
    custom_id: str | None = None
    body: bytes = b""
    problem: Problem | None = None
    places: int = 1  # in the gateway's window


class Envelope(Struct):
    """The JSON object on a line of an input file, before it is checked."""

    custom_id: Any = None
    method: Any = None
    url: Any = None
    body: Raw = Raw()


class BodyOutline(Struct):
    """The fields of a body that decide how it runs. The route checks them."""

    stream: Any = None
    n: Any = None
    prompt: Raw = Raw()
    input: Raw = Raw()  # of a pooling route
    echo: Any = None
    prompt_logprobs: Any = None


def count_lines(pages: Iterator[bytes]) -> int:
    """Count a file's requests. Raise BadFile here, so that `read_lines` later does not."""
    count = sum(1 for _ in itertools.islice(_texts(pages), MAX_REQUESTS + 1))
    if count > MAX_REQUESTS:
        problem = f"The file has more than {MAX_REQUESTS} requests. Split it."
        raise BadFile("too_many_requests", problem)
    if not count:
        raise BadFile("empty_file", "The file has no requests.")
    return count


def read_lines(pages: Iterator[bytes], endpoint: str) -> Iterator[BatchLine]:
    first_use: dict[bytes, int] = {}  # by a hash of each custom_id, which may be long
    for number, text in _texts(pages):
        line = _parse(number, text, endpoint)
        if line.custom_id is not None:
            name = hashlib.blake2b(line.custom_id.encode(), digest_size=16).digest()
            if (first := first_use.setdefault(name, number)) != number and not line.problem:
                problem = f"Line {first} has the same custom_id."
                line.problem = Problem("duplicate_custom_id", problem, "custom_id")
        yield line


def _texts(pages: Iterator[bytes]) -> Iterator[tuple[int, str | None]]:
    """Each line that is not blank, with its number. None stands for one that is too long."""
    first = next(pages, b"")
    encoding = json.detect_encoding(first)  # UTF-8, or the UTF-16 that PowerShell writes
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    stream = io.BufferedReader(_Pages(itertools.chain([first], pages)))
    reader, most = io.TextIOWrapper(stream, encoding, errors), limits.MAX_BODY_BYTES
    try:
        for number, text in enumerate(iter(lambda: reader.readline(most + 1), ""), 1):
            if number > MAX_LINES:
                problem = f"The file has more than {MAX_LINES} lines."
                raise BadFile("too_many_lines", problem)
            if len(text) > most and not text.endswith("\n"):
                while text and not text.endswith("\n"):
                    text = reader.readline(most)
                yield number, None
            elif text := text.strip(PADDING):
                yield number, text
    except UnicodeError as error:
        problem = f"The file starts as {encoding.upper()} text, but is not. Save it as UTF-8."
        raise BadFile("invalid_encoding", problem) from error


def _parse(number: int, text: str | None, endpoint: str) -> BatchLine:
    def bad(code: str, message: str, param: str | None = None) -> BatchLine:
        return BatchLine(number, custom_id, problem=Problem(code, message, param))

    custom_id = None
    if text is None:
        return bad("line_too_long", f"It is longer than {limits.MAX_BODY_BYTES} bytes.")
    try:
        given = msgspec.json.decode(text.encode(), type=Envelope)
    except UnicodeError as error:
        where = f"at character {getattr(error, 'start', 0) + 1}"
        return bad("invalid_encoding", f"It is not UTF-8, {where}. Save the file as UTF-8.")
    except (msgspec.DecodeError, RecursionError) as error:
        return bad("invalid_json_line", f"Each line must be one JSON object. {error}.")
    if not isinstance(given.custom_id, str) or len(given.custom_id) > limits.MAX_NAME_LENGTH:
        problem = f"custom_id must be a string of at most {limits.MAX_NAME_LENGTH} characters."
        return bad("invalid_custom_id", problem, "custom_id")
    custom_id, body = given.custom_id, bytes(given.body)
    if given.method not in (None, "POST", "post"):
        return bad("invalid_method", "method must be POST.", "method")
    if given.url not in (None, endpoint):
        return bad("mismatched_url", f"url must be the batch's endpoint, {endpoint}.", "url")
    if not body.startswith(b"{"):
        return bad("invalid_body", "body must be a JSON object.", "body")
    try:
        outline = msgspec.json.decode(body, type=BodyOutline)
    except (msgspec.DecodeError, RecursionError) as error:
        return bad("invalid_body", f"body is not valid JSON: {error}.", "body")
    if outline.stream:
        return bad("unsupported_parameter", "A batch cannot stream.", "stream")
    return BatchLine(number, custom_id, body, places=_places(outline, len(body)))


def _places(outline: BodyOutline, size: int) -> int:
    """The window places that a line takes: one a choice, and more for a scored prompt."""
    each = 1
    if SEVERAL_PROMPTS.match(prompts := memoryview(outline.prompt or outline.input)):
        if len(prompts) > MAX_COUNTED_BYTES:
            return WHOLE_WINDOW
        each = len(msgspec.json.decode(prompts, type=list[Raw]))
    if outline.echo or outline.prompt_logprobs is not None:
        each += size // SCORED_BYTES_A_PLACE
    return min(
        each * (outline.n if isinstance(outline.n, int) and outline.n > 1 else 1), WHOLE_WINDOW
    )


class _Pages(io.RawIOBase):
    """A readable binary stream over a file's pages."""

    def __init__(self, pages: Iterator[bytes]) -> None:
        self._pages = pages
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._pages, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size
