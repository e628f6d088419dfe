"""Running one line: through the very route that a live request takes, until it has an answer."""

import asyncio
import logging
import random

import msgspec
from msgspec import Struct
from starlette.types import ASGIApp, Message

from sluice.services.gateway.batches.batch_objects import Answer, Problem, answer
from sluice.services.gateway.batches.batch_store import Lease
from sluice.services.gateway.batches.lines import Line
from sluice.services.gateway.errors import ApiError, ErrorDetails, ErrorReply
from sluice.services.gateway.router import Router
from sluice.services.gateway.tenants.account import ACCOUNT, Account
from sluice.services.gateway.tenants.callers import Caller
from sluice.services.gateway.tenants.rates import RateLimited, RateLimits

log = logging.getLogger(__name__)

MAX_WINDOW = 1024
RETRY_SECONDS = 1
MAX_TIMEOUTS = 3  # live requests may have kept a line waiting; or it may never fit the time


class Ended(Struct):
    finish_reason: str | None = None


class Choices(Struct):
    choices: list[Ended]


class Answerer:
    """All of a gateway's batches share one window of lines, and take turns in it."""

    def __init__(self, app: ASGIApp, router: Router, limits: RateLimits, max_waiting: int) -> None:
        self._app = app
        self._router = router
        self._limits = limits
        self._max_waiting = max_waiting
        self._window = 0
        self._slots = asyncio.Semaphore(0)

    async def wait_for_window(self) -> int:
        """Wait until a line could run. Return how many may run at once: a line for each row."""
        while self._router.draining or not (rows := self._rows()):
            await asyncio.sleep(RETRY_SECONDS / 4)
        while self._window < min(sum(rows), MAX_WINDOW):
            self._window += 1
            self._slots.release()
        return self._window

    async def answer(self, lease: Lease, caller: Caller, line: Line) -> Answer:
        requests, timeouts = 1, 0
        while True:
            await self.wait_for_window()
            account = Account(caller, self._limits, in_batch=True)
            try:
                await account.take(requests=requests)
            except ApiError as error:
                await _pause(error.seconds if isinstance(error, RateLimited) else 0)
                continue
            requests = 0
            try:
                async with self._slots:
                    _stop_if_cancelled()
                    status, body = await self._call(lease, account, line.body)
            finally:
                tally = account.close()
            if status == 200 and not _was_aborted(body):
                return answer(line.number, line.custom_id, (status, body), tally=tally)
            if status != 200:
                cause = msgspec.json.decode(body, type=ErrorReply).error
                timeouts += status == 504
                if timeouts == MAX_TIMEOUTS or not self._may_pass(status, cause, account.choices):
                    problem = Problem(cause.code or "invalid_request", cause.message, cause.param)
                    return answer(line.number, line.custom_id, (status, body), problem)
            await _pause(0)

    def _rows(self) -> list[int]:
        awake = (s for s in self._router.replicas.values() if s.ready and not s.sleeping)
        return [status.capacity.max_rows for status in awake if status.capacity]

    def _may_pass(self, status: int, cause: ErrorDetails, choices: int) -> bool:
        """Whether the cause lies with the server's state, and not with the line."""
        if cause.code == "queue_full":
            return choices <= max(self._rows(), default=choices) + self._max_waiting
        return status in (429, 503, 504) and cause.code != "replica_lost"

    async def _call(self, lease: Lease, account: Account, body: bytes) -> tuple[int, bytes]:
        unread: list[Message] = [{"type": "http.request", "body": body}]
        sent: list[Message] = []

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()  # it never hangs up

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "http_version": "1.1", "scheme": "http", "method": "POST"}
        scope |= {"path": lease.endpoint, "root_path": ""}
        rest = {"query_string": b"", "headers": [(b"x-request-id", lease.id.encode())]}
        try:
            await self._app({**scope, **rest, ACCOUNT: account}, receive, send)
        except Exception:
            log.exception("A line of %s failed.", lease.id)
            problem = "Internal error. The server's log has the cause."
            return 500, ApiError(problem, status=500, code="internal_error").json()
        return sent[0]["status"], b"".join(message.get("body", b"") for message in sent)


def _was_aborted(body: bytes) -> bool:
    """By a pause or a sleep. A live client would ask again, and so does a batch."""
    if b'"abort"' not in body:
        return False
    return any(c.finish_reason == "abort" for c in msgspec.json.decode(body, type=Choices).choices)


def _stop_if_cancelled() -> None:
    """redis-py can swallow a cancellation."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


async def _pause(seconds: float) -> None:
    _stop_if_cancelled()
    await asyncio.sleep(seconds + RETRY_SECONDS * random.uniform(0.5, 1.5))
