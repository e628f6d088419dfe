"""From a request's bytes to a checked body, or to a 400 that names the field at fault."""

import asyncio
import codecs
import re
import zlib
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from sluice.services.gateway.http.budgets import CLAIM, PROTECTED, Claim
from sluice.services.gateway.http.errors import ApiError, client_left
from sluice.services.gateway.http.limits import (
    MAX_BODY_BYTES,
    MAX_GZIP_MEMBERS,
    MAX_NAME_LENGTH,
    MAX_NESTING,
    MAX_REQUEST_BYTES,
)
from sluice.services.gateway.http.streams import EARLY_START

INLINE_BODY_BYTES = 2**17  # a larger body is checked in a thread, to keep streams moving
INT64 = range(-(2**63), 2**63)
# These are long, their types bound their depth, and their ids are checked against the vocabulary.
ID_FIELDS = ("prompt", "input_ids", "token_ids", "tokens")
# The most memory that a byte of JSON takes once parsed, and what each of these marks adds to that.
PARSED_BYTE = 4
PARSED_MARKS = {b",": 48, b":": 48, b"[": 160, b"{": 400}
NOT_MARKS = bytes(range(256)).translate(None, b"".join(PARSED_MARKS))

BodyT = TypeVar("BodyT", bound=Struct)


class ScreenedBody(Struct, kw_only=True):
    """A body that sees a request's raw fields before they are converted, unknown ones too."""

    @classmethod
    def screen(cls, fields: dict[str, Any]) -> None:
        """Raise ApiError to refuse the fields."""
        raise NotImplementedError


async def read_body(request: Request, kind: type[BodyT]) -> BodyT:
    """Receive a request's body, and decode it as `kind`."""
    if len(request.headers.get("x-request-id", "")) > MAX_NAME_LENGTH:
        raise ApiError(f"X-Request-Id has more than {MAX_NAME_LENGTH} characters.", "X-Request-Id")
    is_compressed = check_encoding(request, ("gzip", "x-gzip"))
    scope, claim = request.scope, request.scope.get(CLAIM)
    data = await _receive(request, most := _most_bytes(claim))
    if is_compressed:
        is_long = len(data) > INLINE_BODY_BYTES
        data = await asyncio.to_thread(_inflated, data, most) if is_long else _inflated(data, most)
    if claim:
        scope[PROTECTED] = True
    header_bytes = sum(len(name + value) for name, value in scope["headers"])
    body = await decode_body(data, kind, claim, header_bytes)
    if getattr(body, "stream", False):
        scope[EARLY_START].expect_stream()
    return body


def check_encoding(request: Request, readable: Collection[str] = ()) -> bool:
    """Tell whether a body has one of the `readable` encodings. Raise a 415 for any other."""
    names = [
        name
        for header, value in request.scope["headers"]
        if header in (b"content-encoding", b"transfer-encoding")
        for name in value.decode("latin-1").lower().replace(",", " ").split()
        if name not in ("identity", "chunked")
    ]
    if names and (encoding := ", ".join(names)) not in readable:
        advice = "Send it uncompressed, or as gzip." if readable else "Send it uncompressed."
        problem = f"This route cannot read a body encoded as {encoding[:64]}. {advice}"
        raise ApiError(problem, "Content-Encoding", status=415, code="unsupported_encoding")
    return bool(names)


async def decode_body(
    data: bytes, kind: type[BodyT], claim: Claim | None, header_bytes: int = 0
) -> BodyT:
    """Claim the memory that a body takes, and parse it. An admin's call has no claim."""
    _check_size(len(data), _most_bytes(claim))
    if (size := parsed_size(data)) > MAX_REQUEST_BYTES:
        message = (
            f"The body holds too many values: parsed, it could take {size} bytes, "
            f"and the most is {MAX_REQUEST_BYTES}."
        )
        raise ApiError(message, status=413, code="body_too_large")
    if claim:
        claim.count_request()
        claim.raise_to(size + header_bytes)
    if len(data) > INLINE_BODY_BYTES:
        return await asyncio.to_thread(parse_body, data, kind)
    return parse_body(data, kind)


async def wait_for_disconnect(receive: Receive) -> None:
    """Return when the client closes its connection. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def _receive(request: Request, most: int) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), most)
    data = bytearray()
    try:
        async for chunk in request.stream():
            _check_size(len(data) + len(chunk), most)
            data += chunk
    except ClientDisconnect as error:
        raise client_left() from error
    return bytes(data)


def _inflated(data: bytes, most: int) -> bytes:
    """Decompress gzip, and stop as soon as it passes the limit on a body."""
    body = b""
    for _ in range(MAX_GZIP_MEMBERS):
        member = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        try:
            body += member.decompress(data, most + 1 - len(body))
        except zlib.error as error:
            raise ApiError(f"The body is not valid gzip: {error}") from error
        _check_size(len(body), most)
        if data and not member.eof:
            raise ApiError("The body is not valid gzip: it is cut short.")
        if not (data := member.unused_data):
            return body
    raise ApiError(f"The body's gzip has more than {MAX_GZIP_MEMBERS} members.")


def parsed_size(data: bytes) -> int:
    """An upper bound on a body's memory once parsed. A mark inside a string counts too."""
    marks = data.translate(None, NOT_MARKS)
    return len(data) * PARSED_BYTE + sum(marks.count(m) * size for m, size in PARSED_MARKS.items())


def parse_body(data: bytes, kind: type[BodyT]) -> BodyT:
    try:
        # This decoder refuses NaN, infinities, invalid UTF-8 and lone surrogates.
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8) or b"{}")
    except RecursionError as error:
        raise ApiError(f"The body is nested more than {MAX_NESTING} levels deep.") from error
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    for name, value in fields.items():
        if name not in ID_FIELDS:
            check_value(value, name)
    try:
        return msgspec.convert(_given_fields(fields, kind), kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).replace("`key` in ", "").partition(" - at `$.")
        named = re.match(r"\w+", path) or re.search(r"(?<=field `)\w+", problem)
        name = named[0] if named else "body"
        raise ApiError(f"Invalid {path.rstrip('`') or name}: {problem}.", name) from error


def check_value(value: Any, name: str) -> None:
    """Refuse deep nesting and huge integers, wherever they are in a field."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        deeper: list[Any] = []
        for item in level:
            if isinstance(item, list):
                deeper += item
            elif isinstance(item, dict):
                deeper += item.values()
            elif isinstance(item, int) and item not in INT64:
                raise ApiError(f"{name} holds an integer that does not fit in 64 bits.", name)
        if not (level := deeper):
            return
    raise ApiError(f"{name} is nested more than {MAX_NESTING} levels deep.", name)


def _given_fields(fields: dict[str, Any], kind: type[Struct]) -> dict[str, Any]:
    # A null means the default, except that a null limit lifts the default one.
    given: dict[str, Any] = {
        name: int(value) if _is_whole_float(value) else value
        for name, value in fields.items()
        if value is not None or name in ("max_tokens", "max_new_tokens")
    }
    if issubclass(kind, ScreenedBody):
        kind.screen(given)
        inner = kind.__annotations__.get("sampling_params")
        if inner and isinstance(given.get("sampling_params"), dict):
            given["sampling_params"] = _given_fields(given["sampling_params"], inner)
    return given


def _is_whole_float(value: Any) -> bool:
    """Whether a value is such as 16.0, which is an integer to JSON and its schemas."""
    return type(value) is float and value.is_integer() and abs(value) <= 2**53


def _most_bytes(claim: Claim | None) -> int:
    return claim.max_body_bytes if claim else MAX_BODY_BYTES


def _check_size(size: int, most: int) -> None:
    if size > most:
        message = f"The body is larger than the limit of {most} bytes."
        raise ApiError(message, status=413, code="body_too_large")
