"""What route handlers share: a route's description, JSON replies and query parameters."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_origin

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.openapi import Handler

T = TypeVar("T")


@dataclass
class HttpRoute:
    """A route to add, with the types of its body and its reply."""

    method: str
    path: str
    handler: Handler
    body: Any = None
    reply: Any = Any


def json_reply(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def query(request: Request, name: str, kind: Any, default: T) -> T:
    """Read a query parameter as `kind`, or raise a 400 that names it."""
    if (text := request.query_params.get(name)) is None:
        return default
    try:
        is_choice = get_origin(kind) is Literal  # which is taken in any case, unlike a name
        return msgspec.convert(text.lower() if is_choice else text, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(f"Invalid {name}: {error}.", name) from error
