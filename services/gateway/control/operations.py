"""Runs admin operations (prepare, commit, apply), and finishes those that a dead gateway left.

Before the commit, any failure takes the preparation away, which reopens the gate if the operation
shut it. After the commit there is only one way, forward, and any gateway can wait for it.
"""

import asyncio
import contextlib
import logging
import math
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import sqlalchemy.exc
from msgspec.structs import replace

from sluice.services.gateway.control.changes import Change
from sluice.services.gateway.control.ledger import Busy, Ledger, Operation, Overtaken
from sluice.services.gateway.control.mirror import Mirror, redis_lost
from sluice.services.gateway.control.pushes import Pushes
from sluice.services.gateway.control.tracing import OperationTraces
from sluice.services.gateway.db.engine import cause_of
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.routing.scheduler_link import LINK_ERRORS, SchedulerLink
from sluice.shared.protocol.control import Control, Preparation
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")
KEEP_INTERVAL = 0.5
POLL_SECONDS = (0.001, 0.05)  # the first wait for a condition, and the longest
POLL_SHARE = 0.02  # of the wait so far, by which a poll may be late


class Operator:
    """Runs this gateway's admin operations, and keeps Redis's control state level with SQL's."""

    def __init__(
        self,
        ledger: Ledger,
        mirror: Mirror,
        link: SchedulerLink,
        fleet: Fleet,
        abort_parked: Callable[[list[str] | None], int],
        traces: OperationTraces,
        settings: Settings,
    ) -> None:
        """`abort_parked` ends the named requests that no scheduler has, and counts them."""
        self.ledger = ledger
        self.mirror = mirror
        self.fleet = fleet
        self.pushes = Pushes(self, mirror.client, settings)
        self._link = link
        self._abort_parked = abort_parked
        self._traces = traces
        self._gateway = link.gateway
        self._thread = ThreadPoolExecutor(1, "sql")
        self._active: set[str] = set()  # the operations that a task here is seeing to
        self._applying: set[asyncio.Task[None]] = set()
        self._closing = False

    async def sql(self, method: Callable[..., T], *arguments: Any) -> T:
        """Call a method of the ledger in its thread. A database error becomes a 503."""
        try:
            return await asyncio.wrap_future(self._thread.submit(method, *arguments))
        except sqlalchemy.exc.SQLAlchemyError as error:
            problem = f"The database failed: {cause_of(error)}"
            raise ApiError(problem, status=503, code="database_failed") from error

    async def run(
        self, change: Change, timeout: float, patient: bool = False, waits_its_turn: bool = False
    ) -> tuple[str, Control, bool]:
        """Return the operation's id, the state that it committed, and whether that is applied.

        A patient call waits for its turn, and after its commit for as long as it takes.
        """
        deadline = time.monotonic() + timeout
        operation = self._new(change.kind, change.arguments)
        self._active.add(operation.id)
        self._traces.begin(operation)
        try:
            with self._traces.step(operation, "begin"):
                control = await self._begin(operation, deadline if patient or waits_its_turn else 0)
            control = await self._commit(operation, change, control, deadline)
        except BaseException as error:
            self._active.discard(operation.id)
            self._traces.end(operation, error)
            raise
        reopens = change.shuts_gate and control.gate_is_open
        task = self._apply_in_background(operation, control, "reopen" if reopens else "apply")
        left = None if patient else max(deadline - time.monotonic(), 0)
        if done := bool((await asyncio.wait([task], timeout=left))[0]):
            task.result()
        return operation.id, control, done

    async def abort(self, names: list[str] | None, timeout: float) -> int:
        """Abort requests, and count them. It waits for no operation, as it may end one's drain."""
        operation = self._new("abort", {"requests": "all" if names is None else len(names)})
        with self._traces.whole(operation):
            await self.refresh()
            count = self._abort_parked(names)
            count += await self.mirror.abort(list(self.fleet.statuses), names, timeout)
        await self.sql(
            self.ledger.record, replace(operation, state="done", finished_at=time.time())
        )
        return count

    async def refresh(self) -> None:
        """Return once the fleet has statuses that were read after this call, if Redis is up."""
        await self._link.refresh()

    async def replicas(self) -> list[ReplicaStatus]:
        """Return fresh statuses of the replicas that take part in operations."""
        await self.refresh()
        return self.fleet.members

    async def log_failure(
        self, kind: str, arguments: dict[str, Any], began: float, error: str
    ) -> None:
        """Put into the log of operations something that failed before it became one."""
        times = {"started_at": began, "finished_at": time.time()}
        failed = replace(self._new(kind, arguments), state="failed", **times)
        await self.sql(self.ledger.record, replace(failed, error=error.replace("\0", "")))

    def _new(self, kind: str, arguments: dict[str, Any]) -> Operation:
        return Operation(uuid.uuid4().hex, kind, arguments, self._gateway, "preparing", time.time())

    # Up to the commit

    async def _begin(self, operation: Operation, deadline: float) -> Control:
        if not any(status.ready for status in await self.replicas()):
            if self.fleet.redis_problem:
                raise redis_lost()
            raise ApiError("No replica is up.", status=503, code="not_ready")
        if opaque := self.fleet.opaque:
            problem = (
                f"Replica {opaque[0]} is of a release that cannot be seen to follow this gateway's "
                "operations. Finish the upgrade first."
            )
            raise ApiError(problem, status=409, code="upgrading")
        while True:
            try:
                return await self.sql(self.ledger.begin, operation)
            except Busy as busy:
                if time.monotonic() >= deadline:
                    problem = f"The operation {busy.running.id} ({busy.running.kind}) is running."
                    raise ApiError(problem, status=409, code="busy") from None
            await asyncio.sleep(POLL_SECONDS[1])

    async def _commit(
        self, operation: Operation, change: Change, control: Control, deadline: float
    ) -> Control:
        try:
            await self.mirror.publish(control)
            if change.adapter:
                change.adapter.check(control)
            control, digest = await self._prepare(operation, change, control, deadline)
            with self._traces.step(operation, "drop" if change.drop else "commit"):
                new = change.apply_to(control, digest)
                if change.stage:
                    new = replace(new, updated_model=self.fleet.weights.checkpoint)
                return await self.sql(self.ledger.commit, operation, new)
        except Overtaken:
            problem = "Another gateway took this one for dead, and called the operation off."
            raise ApiError(problem, status=409, code="overtaken") from None
        except BaseException as error:
            await self._roll_back(operation, str(error) or "The gateway stopped.")
            raise

    async def _prepare(
        self, operation: Operation, change: Change, control: Control, deadline: float
    ) -> tuple[Control, str | None]:
        """Have the replicas prepare, and then shut the gate, so transfers run in the slow part."""
        drain = change.drain and not (control.paused or control.asleep)  # or it would never end
        wakes = not set(change.wake).isdisjoint(control.asleep)
        asleep = change.asleep_after(control) if wakes else None
        adapter, digest = change.adapter_source, None
        preparation = Preparation(operation.id, False, drain, change.stage, asleep, adapter)
        if preparation != Preparation(operation.id):
            step = "stage" if change.stage or adapter else "wake" if wakes else "finish requests"
            with self._traces.step(operation, step):
                control = await self.sql(self.ledger.prepare, operation, preparation)
                await self.mirror.publish(control)
                digest = await self._wait_until_prepared(operation, change, deadline)
        if change.shuts_gate:
            shut = replace(preparation, shut_gate=True)
            with self._traces.step(operation, "shut"):
                control = await self.sql(self.ledger.prepare, operation, shut)
                await self.mirror.publish(control)
            with self._traces.step(operation, "drain"):
                is_quiet = partial(self.mirror.is_quiet, control)
                await _wait(is_quiet, deadline, "running transfers to end")
        return control, digest

    async def _wait_until_prepared(
        self, operation: Operation, change: Change, deadline: float
    ) -> str | None:
        digests: set[str] = set()
        source = change.stage or change.adapter_source

        async def all_prepared() -> bool:
            replicas = await self.replicas()
            answers = [s.control.prepared for s in replicas if s.control.prepared]
            answers = [answer for answer in answers if answer.operation == operation.id]
            for answer in answers:
                if answer.error and change.is_push:
                    raise ApiError(answer.error, code="bad_push")
                if answer.error and change.adapter:
                    status = 404 if answer.is_missing else 400  # prime-rl tries again after a 404
                    raise ApiError(answer.error, "lora_path", status=status, code="bad_adapter")
                if answer.error and change.stage:
                    raise ApiError(answer.error, "model", code="bad_checkpoint")
                if answer.error:
                    raise ApiError(answer.error, status=503, code="wake_failed")
            digests.update(answer.digest for answer in answers if answer.digest)
            if len(digests) > 1:
                problem = f"The replicas read different weights from {source}."
                raise ApiError(problem, "model", code="bad_checkpoint")
            return 0 < len(replicas) == len(answers) and bool(digests or not source)

        what = "the checkpoint" if source else "the wake" if change.wake else "a drain"
        await _wait(all_prepared, deadline, what)
        return digests.pop() if digests else None

    async def _roll_back(self, operation: Operation, error: str) -> None:
        """Undo a preparation. If SQL or Redis is away, `_keep` does so when they are back."""
        with contextlib.suppress(Overtaken, ApiError):
            await self.mirror.publish(await self.sql(self.ledger.roll_back, operation, error))

    # After the commit

    def _apply_in_background(
        self, operation: Operation, control: Control, step: str = "apply"
    ) -> asyncio.Task[None]:
        async def acknowledged() -> bool:
            replicas = await self.replicas()
            return bool(replicas) and all(s.control.revision >= control.revision for s in replicas)

        async def apply() -> None:
            try:
                with self._traces.step(operation, step):
                    with contextlib.suppress(ApiError):
                        await self.mirror.publish(control)
                    await _wait(acknowledged, math.inf, "")
                self.fleet.follow(control, applied=True)
                with contextlib.suppress(ApiError):
                    await self.sql(self.ledger.finish, operation)
            finally:
                self._active.discard(operation.id)
                self._traces.end(operation)

        self._active.add(operation.id)
        self._applying.add(task := asyncio.create_task(apply()))
        task.add_done_callback(self._applying.discard)
        return task

    # Keeping Redis level with SQL

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        problem = await self._keep(None)  # before the first request
        keeper = asyncio.create_task(self._keep_forever(problem))
        try:
            yield
        finally:
            self._closing = True  # redis-py can swallow a cancellation
            for task in (keeper, *self._applying):
                task.cancel()

    async def _keep_forever(self, problem: str | None) -> None:
        while not self._closing:
            await asyncio.sleep(KEEP_INTERVAL)
            problem = await self._keep(problem)

    async def _keep(self, last_problem: str | None) -> str | None:
        """Copy SQL's state to Redis and the fleet, and recover any orphaned operation.

        Return the code of what failed, so that it is logged once.
        """
        try:
            await self.mirror.beat()
            control, operation = await self.sql(self.ledger.read)
            fleet = self.fleet
            fleet.follow(control, applied=False)
            await self.mirror.publish(control)
            if fleet.weights.proposal and not operation:
                control = await self.sql(self.ledger.set_origin, *fleet.weights.proposal)
                if control.origin != fleet.weights.proposal[0]:
                    fleet.weights.proposal = None
                await self.mirror.publish(control)
            fleet.follow(control, applied=operation is None)
            if operation and operation.id not in self._active:
                await self._recover(operation, control)
        except Overtaken:
            pass
        except (ApiError, *LINK_ERRORS) as error:
            code = getattr(error, "code", None) or "redis_lost"
            if code not in (last_problem, "redis_lost"):  # the link logs that
                log.warning("%s", error)
            return code
        return None

    async def _recover(self, operation: Operation, control: Control) -> None:
        if operation.owner != self._gateway and await self.mirror.is_alive(operation.owner):
            return
        if operation.state == "preparing":
            await self._roll_back(operation, "Its gateway stopped before the commit.")
        else:
            adopted = await self.sql(self.ledger.adopt, operation, self._gateway)
            self._traces.begin(adopted)
            self._apply_in_background(adopted, control)


async def _wait(condition: Callable[[], Awaitable[bool]], deadline: float, what: str) -> None:
    began, (shortest, longest) = time.monotonic(), POLL_SECONDS
    while not await condition():
        if time.monotonic() >= deadline:
            problem = f"Timed out waiting for {what}. Nothing has changed."
            raise ApiError(problem, status=504, code="timeout")
        waited = time.monotonic() - began
        await asyncio.sleep(min(shortest + POLL_SHARE * waited, longest))
