"""The error that a client sees: in OpenAI's shape, or on the Messages routes in Anthropic's."""

import re

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

RETRY_AFTER_SECONDS = 1
MESSAGE_END_CHARACTERS = 2000  # kept at each end of a message, which may quote a field of any size
STREAM_IS_OPEN = "sluice.stream_is_open"  # in the scope of a stream that began before acceptance
ANTHROPIC_PATH = re.compile(r"/v1/messages\b")  # a refused connection's still has the root path
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class ErrorDetails(msgspec.Struct):
    """What went wrong, and in which field."""

    message: str
    type: str
    param: str | None  # the field at fault
    code: str | None


class ErrorReply(msgspec.Struct):
    """The body of an error."""

    error: ErrorDetails


class AnthropicErrorDetails(ErrorDetails):
    """What went wrong, with its code also where Anthropic's SDK looks for one."""

    details: dict[str, str | None]


class AnthropicErrorReply(msgspec.Struct, tag="error"):
    """The body of an error on the Messages routes."""

    error: AnthropicErrorDetails


class ApiError(Exception):
    """An error for the client, with its HTTP status, its code and the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        if len(message) > 2 * MESSAGE_END_CHARACTERS:
            message = f"{message[:MESSAGE_END_CHARACTERS]}...{message[-MESSAGE_END_CHARACTERS:]}"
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

    def anthropic_json(self) -> bytes:
        other = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = ANTHROPIC_TYPES.get(self.status, other)
        # Claude Code shortens its history when it reads these words.
        start = "prompt is too long. " if self.code == "context_length_exceeded" else ""
        code = self.code
        error = AnthropicErrorDetails(
            f"{start}{self}", kind, self.param, code, {"error_code": code}
        )
        return msgspec.json.encode(AnthropicErrorReply(error))

    def response(self) -> Response:
        return ErrorResponse(self.copy())


class ErrorResponse(Response):
    """Sends an error in the shape of the request's API, as an event if its stream is open."""

    def __init__(self, error: ApiError) -> None:
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if error.status in (429, 503) else None
        super().__init__(error.json(), error.status, headers, media_type="application/json")
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        framing = b"data: %b\n\ndata: [DONE]\n\n"
        if ANTHROPIC_PATH.match(scope["path"]):
            self.body, framing = self._error.anthropic_json(), b"event: error\ndata: %b\n\n"
            self.headers["content-length"] = str(len(self.body))
        if STREAM_IS_OPEN in scope:
            self.body = framing % self.body
        await super().__call__(scope, receive, send)


def reply_too_large(problem: str, field: str | None) -> ApiError:
    return ApiError(f"{problem} Ask for less, or split the request.", field, code="reply_too_large")


def client_left() -> ApiError:
    return ApiError("The client closed the connection.")
