"""An operation's side of Redis: the mirrored control state, the gate, and who is alive."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec
import redis.asyncio

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.routing.aborts import abort_flows
from sluice.services.gateway.routing.scheduler_link import BLOCK_SECONDS, LINK_ERRORS, SchedulerLink
from sluice.shared.bus import redis_keys
from sluice.shared.bus.gate import GateKeeper
from sluice.shared.protocol.control import Control
from sluice.shared.protocol.messages import AbortNamed, Nudge


class Mirror:
    """Copies the control state to Redis, and reads the gate and the gateways' heartbeats there."""

    def __init__(self, client: redis.asyncio.Redis, link: SchedulerLink) -> None:
        self.client: Any = client
        self._link = link
        self._gate = GateKeeper(client)
        self._announced = 0

    async def publish(self, control: Control) -> None:
        """Put the state in Redis, and with it the gate's position, and tell the schedulers."""
        with as_api_error():
            if not await self._gate.mirror(control):
                raise ApiError(
                    "Gateways with another database control this Redis, so admin calls must go to "
                    "them. Give every gateway the same --database-url or --data-dir.",
                    status=503,
                    code="other_database",
                )
            if control.revision > self._announced:
                self._announced = control.revision
                for replica in await self.client.smembers(redis_keys.REPLICAS):
                    self._link.send(replica.decode(), Nudge())

    async def in_flight(self) -> int:
        with as_api_error():
            return await self._gate.in_flight()

    async def is_quiet(self, control: Control) -> bool:
        """Shut the gate again, as a failover may have lost that, and see if no transfer runs."""
        await self.publish(control)
        return not await self.in_flight()

    async def beat(self) -> None:
        await self.client.set(
            redis_keys.gateway_heartbeat(self._link.gateway), 1, redis_keys.HEARTBEAT_TTL
        )

    async def is_alive(self, gateway: str) -> bool:
        return bool(await self.client.exists(redis_keys.gateway_heartbeat(gateway)))

    async def abort(self, replicas: list[str], names: list[str] | None, timeout: float) -> int:
        """Abort requests everywhere, and count them. Answers wait in a list, so none is missed."""
        call, deadline = uuid.uuid4().hex, time.monotonic() + timeout
        counts: list[int] = []
        with as_api_error():
            parked = await self._link.abort_at_others(names)
            spoken = await abort_flows(self.client, names)
        for replica in replicas:
            self._link.send(replica, AbortNamed(call, names))  # behind this gateway's Submits
        while len(counts) < len(replicas):
            if (left := deadline - time.monotonic()) <= 0:
                problem = "Timed out waiting for the replicas. They may yet abort the requests."
                raise ApiError(problem, status=504, code="timeout")
            with as_api_error():
                seconds = min(max(left, 0.01), BLOCK_SECONDS)
                if item := await self.client.blpop([redis_keys.abort_counts(call)], seconds):
                    counts.append(msgspec.msgpack.decode(item[1], type=int))
        return parked + spoken + sum(counts)


@contextlib.contextmanager
def as_api_error() -> Iterator[None]:
    """Turn a failure of Redis into a 503."""
    try:
        yield
    except LINK_ERRORS as error:
        raise redis_lost() from error


def redis_lost() -> ApiError:
    return ApiError("The server lost its Redis.", status=503, code="redis_lost")
