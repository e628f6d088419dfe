"""The routes under /admin."""

import re
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.admin.routes import (
    AdminRoutes,
    Level,
    RequestIds,
    WeightSource,
    WeightVersion,
    memory_tags,
)
from sluice.services.gateway.control import changes
from sluice.services.gateway.control.ledger import LOG_LENGTH, Operation
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.routes import HttpRoute, json_reply, query
from sluice.shared.protocol.control import TIERS, MemoryTag, Tier
from sluice.shared.protocol.status import ReplicaStatus

Timeout = Annotated[float, Meta(gt=0, le=86400)]
AdminBodyT = TypeVar("AdminBodyT", bound="AdminBody")


class AdminBody(Struct, kw_only=True, forbid_unknown_fields=True):
    """What every admin call takes: how many seconds it may wait."""

    timeout: Timeout = 60


class ClearBody(AdminBody):
    """The cache tiers to drop, and whether transfers resume afterwards."""

    tiers: Annotated[tuple[Tier, ...], Meta(min_length=1, max_length=16)] = TIERS
    resume: bool = True


class PauseBody(AdminBody):
    """What a pause does with running requests."""

    mode: changes.PauseMode = "keep"
    keep_kv: bool = False  # across weight updates in this pause


class WeightsBody(AdminBody, kw_only=True):
    """The checkpoint to serve, and the version that replies will name."""

    model: WeightSource
    version: WeightVersion | None = None
    timeout: Timeout = 600


class WakeBody(AdminBody):
    """Which device memory the call is about. No tags means all of it."""

    tags: list[MemoryTag] = []


class SleepBody(WakeBody):
    """Which device memory to give back, where the weights go, and what becomes of requests."""

    level: Level = 1
    mode: changes.PauseMode = "abort"


class AbortBody(AdminBody):
    """The requests to abort. Null means all."""

    request_ids: RequestIds | None = None


class Blocks(Struct):
    """How many KV blocks a cache tier has."""

    total: int
    used: int
    cached: int


class ReplicaReport(Struct):
    """One replica's state and load."""

    id: str
    role: str
    ready: bool
    running: int
    waiting: int
    pids: dict[str, int | None]
    blocks: dict[str, Blocks]
    draining: bool = False
    excluded: str | None = None  # why it is kept out of the routing
    handoffs: dict[str, int] = {}


class GateReport(Struct):
    """Whether KV transfers are held back, and how many are running."""

    paused: bool
    inflight: int


class Status(Struct):
    """The control state, the running operation and every replica."""

    paused: bool
    sleeping: bool
    epoch: int
    weight_version: str | None
    operation: str | None
    transfers: GateReport
    replicas: list[ReplicaReport]


class OperationReply(Struct):
    """An operation that has been committed. It is `done` once every replica has applied it."""

    id: str
    state: Literal["done", "committed"]
    epoch: int
    weight_version: str | None


class Aborted(Struct):
    """How many requests were ended."""

    aborted: int


class OperationList(Struct):
    """Admin operations, newest first."""

    operations: list[Operation]


class NativeRoutes(AdminRoutes):
    """The handlers of the routes under /admin."""

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("GET", "/admin/status", self.status, reply=Status),
            HttpRoute("POST", "/admin/cache/clear", self.clear, ClearBody, OperationReply),
            HttpRoute(
                "POST", "/admin/cache/resume", self.resume_transfers, AdminBody, OperationReply
            ),
            HttpRoute("POST", "/admin/pause", self.pause, PauseBody, OperationReply),
            HttpRoute("POST", "/admin/resume", self.resume, AdminBody, OperationReply),
            HttpRoute("POST", "/admin/weights", self.weights, WeightsBody, OperationReply),
            HttpRoute("POST", "/admin/sleep", self.sleep, SleepBody, OperationReply),
            HttpRoute("POST", "/admin/wake", self.wake, WakeBody, OperationReply),
            HttpRoute("POST", "/admin/abort", self.abort, AbortBody, Aborted),
            HttpRoute("GET", "/admin/operations", self.operations, reply=OperationList),
            HttpRoute("GET", "/admin/operations/{id}", self.operation, reply=Operation),
        ]

    async def status(self, request: Request) -> Response:
        """The control state, the gate and every replica."""
        operator = self.operator
        control, running = await operator.sql(operator.ledger.read)
        gate = GateReport(not control.gate_is_open, await operator.mirror.in_flight())
        await operator.refresh()
        fleet = operator.fleet
        replicas = [_report(status, fleet.problem(status)) for status in fleet.statuses.values()]
        state = control.paused, bool(control.asleep), control.epoch, self.weight_version(control)
        return json_reply(Status(*state, running.id if running else None, gate, replicas))

    async def clear(self, request: Request) -> Response:
        """Drop tiers of the cache. If the device's is one, running requests are recomputed."""
        body = await _body(request, ClearBody)
        return await self._run(changes.clear(body.tiers, "device" in body.tiers, body.resume), body)

    async def resume_transfers(self, request: Request) -> Response:
        """Open the gate that a clear with `resume: false` left shut."""
        return await self._run(changes.resume_transfers(), await _body(request, AdminBody))

    async def pause(self, request: Request) -> Response:
        """Stop generating. Requests are kept, waited for or aborted, and new ones queue."""
        body = await _body(request, PauseBody)
        return await self._run(changes.pause(body.mode, keep_kv=body.keep_kv), body)

    async def resume(self, request: Request) -> Response:
        """Go on generating."""
        return await self._run(changes.resume(), await _body(request, AdminBody))

    async def weights(self, request: Request) -> Response:
        """Check a checkpoint, and swap it in on every replica or on none."""
        body = await _body(request, WeightsBody)
        change = changes.update_weights(self.source(body.model, "model"), body.version)
        return await self._run(change, body)

    async def sleep(self, request: Request) -> Response:
        """Give device memory back. Level 1 keeps the weights in host memory, and 2 on disk."""
        body = await _body(request, SleepBody)
        return await self._run(changes.sleep(body.level, body.mode, memory_tags(body.tags)), body)

    async def wake(self, request: Request) -> Response:
        """Take device memory again."""
        body = await _body(request, WakeBody)
        return await self._run(changes.wake(memory_tags(body.tags)), body)

    async def abort(self, request: Request) -> Response:
        """End requests with their partial output. Without `request_ids`, all of them."""
        body = await _body(request, AbortBody)
        return json_reply(Aborted(await self.operator.abort(body.request_ids, body.timeout)))

    async def operations(self, request: Request) -> Response:
        """The newest operations, up to `?limit=` (100)."""
        limit = query(request, "limit", Annotated[int, Meta(ge=1, le=LOG_LENGTH)], 100)
        found = await self.operator.sql(self.operator.ledger.newest, limit)
        return json_reply(OperationList(found))

    async def operation(self, request: Request) -> Response:
        """One operation, and how far it has got."""
        id, operator = request.path_params["id"], self.operator
        if re.fullmatch("[0-9a-f]{32}", id) and (
            found := await operator.sql(operator.ledger.find, id)
        ):
            return json_reply(found)
        raise ApiError(f"There is no operation {id!r}.", "id", status=404, code="not_found")

    async def _run(self, change: changes.Change, body: AdminBody) -> Response:
        id, control, done = await self.operator.run(change, body.timeout)
        receipt = OperationReply(
            id, "done" if done else "committed", control.epoch, self.weight_version(control)
        )
        return json_reply(receipt, 200 if done else 202)


async def _body(request: Request, kind: type[AdminBodyT]) -> AdminBodyT:
    """Read an admin body and refuse any query, or `/admin/abort?request_ids=one` would end all."""
    if (name := next(iter(request.query_params), None)) is not None:
        raise ApiError(f"This route takes a JSON body, and no query such as {name!r}.", name)
    return await read_body(request, kind)


def _report(status: ReplicaStatus, excluded: str | None) -> ReplicaReport:
    total = status.capacity.num_blocks if status.capacity and not status.control.sleeping else 0
    device = Blocks(total, status.stats.used_blocks, status.stats.cached_blocks)
    blocks = {"device": device, "host": Blocks(*status.stats.host_blocks)}
    pids = {name: status.stats.pids.get(name) for name in ("scheduler", "worker", "cache_transfer")}
    load = status.ready, status.load.running, status.load.waiting, pids, blocks
    routing = status.draining, excluded, status.stats.handoffs
    return ReplicaReport(status.replica, status.role, *load, *routing)
