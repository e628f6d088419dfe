"""Runs a batch's lines within their key's limits, and decides which failures to try again."""

import asyncio
import random
from dataclasses import dataclass

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sluice.services.gateway.batches.batch_objects import LineResult, Problem, line_result
from sluice.services.gateway.batches.batch_store import Lease
from sluice.services.gateway.batches.line_request import LineSubmitter
from sluice.services.gateway.batches.lines import BatchLine
from sluice.services.gateway.batches.window import Window
from sluice.services.gateway.http.errors import ApiError, ErrorDetails, ErrorReply
from sluice.services.gateway.routing.drain import GatewayDrain
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.tenants.account import Account
from sluice.services.gateway.tenants.callers import Caller
from sluice.services.gateway.tenants.rates import RateLimited, RateLimits

RETRY_SECONDS = 1
# Live requests may have kept a line waiting, or Redis lost its output. Or it may never succeed.
DOUBTFUL_CODES = ("timeout", "output_lost")
MAX_DOUBTFUL_FAILURES = 3


class ChoiceEnding(Struct):
    """The one field of a choice that shows an abort."""

    finish_reason: str | None = None


class ReplyEndings(Struct):
    """A reply, decoded only as far as its finish reasons, or a response's status."""

    choices: tuple[ChoiceEnding, ...] = ()
    status: str | None = None


@dataclass
class Tries:
    """What the attempts at one batch line have met so far."""

    is_charged: bool = False  # as a request, to its key's rate limit
    doubtful_failures: int = 0


class LineExecutor:
    """Runs the lines of all of a gateway's batches, which share one window."""

    def __init__(
        self,
        submitter: LineSubmitter,
        fleet: Fleet,
        drain: GatewayDrain,
        limits: RateLimits,
        max_waiting: int,
    ) -> None:
        self._submitter = submitter
        self._fleet = fleet
        self._drain = drain
        self._limits = limits
        self._max_waiting = max_waiting
        self.window = Window()

    async def wait_for_window(self) -> int:
        """Wait until a line could run. Return how many may run at once: a line for each row."""
        while self._drain.has_begun or not (rows := self._rows()):
            await asyncio.sleep(RETRY_SECONDS / 4)
        self.window.grow_to(sum(rows))
        return self.window.size

    async def charge(self, caller: Caller, tries: Tries) -> bool:
        """Charge a line to its key's rate limit, once. If that is refused, pause and say so."""
        try:
            account = Account(caller, self._limits, in_batch=True)
            await account.take(requests=0 if tries.is_charged else 1)
        except ApiError as error:
            await pause(error.seconds if isinstance(error, RateLimited) else 0)
            return False
        tries.is_charged = True
        return True

    async def attempt(
        self, lease: Lease, caller: Caller, line: BatchLine, tries: Tries
    ) -> LineResult | None:
        """Run a line once. Return None if it failed for a cause that may pass."""
        _stop_if_cancelled()
        account = Account(caller, self._limits, in_batch=True)
        try:
            status, body, reasoning_tokens = await self._submitter.run(lease, account, line.body)
        finally:
            tally = account.close()
        if status == 200:
            if _was_aborted(body):
                return None
            result = line_result(line.number, line.custom_id, (status, body), usage=tally)
            return replace(result, reasoning_tokens=reasoning_tokens)
        cause = msgspec.json.decode(body, type=ErrorReply).error
        if cause.code in DOUBTFUL_CODES:
            tries.doubtful_failures += 1
            if tries.doubtful_failures < MAX_DOUBTFUL_FAILURES:
                return None
        elif self._may_pass(status, cause, account.choices):
            return None
        problem = Problem(cause.code or "invalid_request", cause.message, cause.param)
        return line_result(line.number, line.custom_id, (status, body), problem)

    def _rows(self) -> list[int]:
        awake = (s for s in self._fleet.statuses.values() if s.ready and not s.control.sleeping)
        return [status.capacity.max_rows for status in awake if status.capacity]

    def _may_pass(self, status: int, cause: ErrorDetails, choices: int) -> bool:
        """Whether the cause lies with the server's state, and not with the line."""
        if cause.code == "queue_full":
            return choices <= max(self._rows(), default=choices) + self._max_waiting
        return status in (429, 503) and cause.code != "replica_lost"


def _was_aborted(body: bytes) -> bool:
    """Whether a pause or a sleep aborted a choice. A batch then asks again, as a client would."""
    if b'"abort"' not in body and b'"cancelled"' not in body:
        return False
    reply = msgspec.json.decode(body, type=ReplyEndings)
    return reply.status == "cancelled" or any(c.finish_reason == "abort" for c in reply.choices)


def _stop_if_cancelled() -> None:
    """Raise if this task has been cancelled, since redis-py can swallow a cancellation."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


async def pause(seconds: float = 0) -> None:
    """Sleep before a line's next attempt, for `seconds` and a random time more."""
    _stop_if_cancelled()
    await asyncio.sleep(seconds + RETRY_SECONDS * random.uniform(0.5, 1.5))
