"""Makes one call of a weight push on every rank of every replica, and gathers their reports."""

import time
from typing import Any, NamedTuple

import msgspec
import redis.asyncio
from msgspec.structs import replace

from sluice.services.gateway.control.mirror import as_api_error
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.routing.scheduler_link import BLOCK_SECONDS
from sluice.shared.bus import inboxes, redis_keys
from sluice.shared.bus.heartbeats import decode_worker_beat
from sluice.shared.bus.presence import absent
from sluice.shared.protocol.messages import WorkerBeat
from sluice.shared.protocol.push_calls import PushCall, PushProgress, PushReport
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.version import PROTOCOL_VERSION

GRACE_SECONDS = 3  # for a rank's own error, which says more, to come after the deadline


class PushTarget(NamedTuple):
    """A live worker, which a push must reach."""

    replica: str
    process: str
    ranks: int


class PushCaller:
    """The gateway's end of the workers' lists of PushCalls."""

    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._redis: Any = client

    async def targets(self, members: list[ReplicaStatus]) -> list[PushTarget]:
        """Return the workers that are up, in the order of their ranks. There is at least one."""
        if other := next((s for s in members if s.protocol != PROTOCOL_VERSION), None):
            problem = f"Replica {other.replica} is of another release. Finish the upgrade first."
            raise ApiError(problem, status=409, code="upgrading")
        ranks = {status.replica: status.capacity.ranks for status in members if status.capacity}
        live = await self._live_workers(sorted(ranks))
        if not live:
            raise ApiError("No replica is up.", status=503, code="not_ready")
        return [PushTarget(name, beat.process, ranks[name]) for name, beat in live.items()]

    async def call(self, call: PushCall, targets: list[PushTarget]) -> PushProgress:
        """Return where the push stands once all ranks have answered. Raise at the first error."""
        deadline = time.monotonic() + call.seconds + GRACE_SECONDS
        pipeline, ranks = self._redis.pipeline(), 0  # atomic: all get two calls in one order
        for target in targets:
            key = redis_keys.push_calls(target.process)
            inboxes.push(pipeline, key, msgspec.msgpack.encode(replace(call, first_rank=ranks)))
            ranks += target.ranks
        with as_api_error():
            await pipeline.execute()
        reports = [await self._next_report(call, targets, deadline) for _ in range(ranks)]
        agreed = {report.progress for report in reports if report.progress}
        if len(agreed) != 1:
            problem = "A replica has joined or restarted during the push."
            raise ApiError(problem, status=503, code="replica_lost")
        return agreed.pop()

    async def _next_report(
        self, call: PushCall, targets: list[PushTarget], deadline: float
    ) -> PushReport:
        while True:
            with as_api_error():
                item = await self._redis.blpop([redis_keys.push_reports(call.id)], BLOCK_SECONDS)
            if item:
                report = msgspec.msgpack.decode(item[1], type=PushReport)
                if report.error:
                    status = 409 if report.code == "no_push" else 400
                    raise ApiError(report.error, status=status, code=report.code)
                return report
            live = await self._live_workers([target.replica for target in targets])
            for replica, process, _ in targets:
                if replica not in live or live[replica].process != process:
                    problem = f"The worker of replica {replica} was lost during the push."
                    raise ApiError(problem, status=503, code="replica_lost")
            if time.monotonic() >= deadline:
                problem = f"The workers took over --weight-push-timeout, {call.seconds:g} s."
                raise ApiError(problem, status=504, code="timeout")

    async def _live_workers(self, replicas: list[str]) -> dict[str, WorkerBeat]:
        with as_api_error():
            keys = [redis_keys.worker_heartbeat(replica) for replica in replicas]
            found = zip(replicas, await self._redis.mget(keys) if keys else [], strict=True)
            beats = {name: decode_worker_beat(data) for name, data in found if data}
            gone = await absent(self._redis, [b.presence for b in beats.values() if b.presence])
        return {name: beat for name, beat in beats.items() if beat.presence not in gone}
