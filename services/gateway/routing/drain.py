"""Whether this gateway is shutting down, and which responses it still waits for."""

from dataclasses import dataclass

from sluice.services.gateway.http.errors import ApiError


@dataclass(slots=True)
class GatewayDrain:
    """A gateway's shutdown: once begun, it takes no request, and exits with no response open."""

    has_begun: bool = False
    open_responses: int = 0  # a response stays open until its client has the last byte


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", status=503, code="shutting_down")
