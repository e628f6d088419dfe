"""A batch as OpenAI's API shows it, and the answer to one of its lines."""

import uuid
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import encode

from sluice.services.gateway.api.responses.body import ResponseUsage
from sluice.services.gateway.inputs.openai_bodies import Metadata
from sluice.services.gateway.tenants.usage import UsageCounts

MAX_QUOTED = 500  # characters of a line's error in the batch itself; the error file has it whole
# JSON allows these in a string, but `str.splitlines` would cut the line there.
LINE_BREAKS = [(c.encode(), rb"\u%04x" % ord(c)) for c in "\x85\u2028\u2029"]

Seconds = Annotated[int, Meta(ge=3600, le=30 * 86400)]


class Expiry(Struct):
    """When a file expires, in seconds from its creation."""

    anchor: Literal["created_at"]
    seconds: Seconds


class BatchBody(Struct):
    """The body of a request to create a batch."""

    input_file_id: str
    endpoint: Literal[
        "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/classify"
    ]
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


class Problem(Struct, frozen=True):
    """One reason for which a batch failed."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None  # from 1, as an editor counts


class Problems(Struct):
    """The reasons for which a batch failed."""

    object: Literal["list"]
    data: list[Problem]


class RequestCounts(Struct):
    """How many of a batch's lines there are, and how many have completed or failed."""

    total: int
    completed: int
    failed: int


class BatchObject(Struct, kw_only=True):
    """A batch, as OpenAI's API shows it."""

    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    status: Literal[
        "validating", "in_progress", "completed", "failed", "expired", "cancelling", "cancelled"
    ]
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    completion_window: Literal["24h"] = "24h"
    request_counts: RequestCounts
    usage: ResponseUsage
    errors: Problems | None
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None


class LineResult(Struct):
    """The outcome of one line of a batch, as it is saved."""

    number: int
    data: bytes  # a line of the output file, or with a problem, of the error file
    problem: Problem | None = None
    usage: UsageCounts | None = None
    reasoning_tokens: int = 0


def line_result(
    number: int,
    custom_id: str | None,
    reply: tuple[int, bytes] | None,
    problem: Problem | None = None,
    usage: UsageCounts | None = None,
) -> LineResult:
    """Build a line of the output or error file. `reply` is the status and body, if it ran."""
    id, response, quoted = f"batch_req_{uuid.uuid4().hex}", None, None
    if reply:
        response = {"status_code": reply[0], "request_id": id, "body": Raw(reply[1])}
    if problem:
        problem = Problem(problem.code, f"Line {number}: {problem.message}", problem.param, number)
        param = problem.param and problem.param[:MAX_QUOTED]
        quoted = Problem(problem.code, problem.message[:MAX_QUOTED], param, number)
    data = encode({"id": id, "custom_id": custom_id, "response": response, "error": problem})
    for character, escaped in LINE_BREAKS:
        data = data.replace(character, escaped)
    return LineResult(number, data + b"\n", quoted, usage)
