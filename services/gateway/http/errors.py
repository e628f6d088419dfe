"""The error that a client sees, in OpenAI's shape."""

import msgspec
from starlette.responses import Response

RETRY_AFTER_SECONDS = 1


class ErrorDetails(msgspec.Struct):
    """What went wrong, and in which field."""

    message: str
    type: str
    param: str | None  # the field at fault
    code: str | None


class ErrorReply(msgspec.Struct):
    """The body of every error."""

    error: ErrorDetails


class ApiError(Exception):
    """An error for the client, with its HTTP status, its code and the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    def copy(self) -> "ApiError":
        """An equal error to raise, so that one which others keep gets no traceback to hold."""
        return ApiError(str(self), self.param, status=self.status, code=self.code)

    def json(self) -> bytes:
        if self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return msgspec.json.encode(ErrorReply(ErrorDetails(str(self), kind, self.param, self.code)))

    def response(self) -> Response:
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if self.status in (429, 503) else None
        return Response(self.json(), self.status, headers, media_type="application/json")


def reply_too_large(problem: str, field: str | None) -> ApiError:
    return ApiError(f"{problem} Ask for less, or split the request.", field, code="reply_too_large")


def client_left() -> ApiError:
    return ApiError("The client closed the connection.")
