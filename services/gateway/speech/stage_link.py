"""The gateway's side of Redis for the later stages: chunks out, answers in, and who is alive."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import redis.asyncio

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.routing.aborts import AbortOrders, answer_abort
from sluice.services.gateway.routing.liveness import Liveness
from sluice.services.gateway.speech.flow import Flow
from sluice.shared.bus import inboxes, redis_keys
from sluice.shared.bus.heartbeats import read_header
from sluice.shared.bus.mailbox import BATCH
from sluice.shared.protocol import stages as stage_messages
from sluice.shared.protocol.control import Control, decode_control
from sluice.shared.protocol.messages import AbortNamed
from sluice.shared.protocol.stages import Drop, FromStage, StageStatus, ToStage
from sluice.shared.protocol.version import PROTOCOL_VERSION, version_problem

log = logging.getLogger(__name__)

MAX_HELD_AUDIO_BYTES = 256 * 2**20  # of one gateway: for whole replies, and for slow readers
BLOCK_SECONDS = 1
RETRY_SECONDS = 0.1
LINK_ERRORS = (redis.RedisError, OSError, msgspec.DecodeError)


class StageLink:
    """Runs three loops on Redis: it writes to stages, reads their answers, and polls statuses."""

    def __init__(self, client: redis.asyncio.Redis, stages: list[str]) -> None:
        self.gateway = uuid.uuid4().hex
        self.flows: dict[str, Flow] = {}
        self.members: dict[str, list[StageStatus]] = {stage: [] for stage in stages}
        self.control = Control()
        self._redis: Any = client
        self._outbox: list[tuple[str, ToStage]] = []  # one queue and one writer keep the order
        self._outbox_filled = asyncio.Event()
        self._looking = asyncio.Lock()
        self._looks = 0  # that have begun
        self._liveness = Liveness()
        self._mortal: set[str] = set()  # the processes whose end would be a death
        self._excluded: dict[str, int] = {}  # protocol versions, by process name
        self._orders = AbortOrders()
        self._closing = False

    def send(self, incarnation: str, message: ToStage) -> None:
        self._outbox.append((incarnation, message))
        self._outbox_filled.set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop()) for loop in (self._write, self._read, self._poll)]
            yield
            self._closing = True  # redis-py can swallow a cancellation
            self._outbox_filled.set()
            for task in tasks:
                task.cancel()
        with contextlib.suppress(*LINK_ERRORS):  # so that the stages drop what is left
            await self._redis.delete(stage_messages.lease_key(self.gateway))
            await self._redis.aclose()

    async def look(self) -> None:
        """Renew the lease, read the statuses and the control state, and act on them."""
        looks = self._looks
        async with self._looking:
            if self._looks > looks:
                return  # one that began after this call has done it
            self._looks += 1
            try:
                died = await self._read_state()
            except LINK_ERRORS:
                self._doubt()
                self.members = {stage: [] for stage in self.members}
                return
            for flow in self.flows.values():
                if self.control.aborted > flow.placeholder.revision:
                    flow.abort()
                if died:
                    flow.count_deaths(died)
                flow.place(self.members)

    def shed_audio(self) -> None:
        """Past the limit, end the largest request of the tenant that holds the most."""
        flows, held = [flow for flow in self.flows.values() if not flow.ended], Counter[str]()
        for flow in flows:
            held[flow.placeholder.tenant] += flow.held_bytes
        if held.total() > MAX_HELD_AUDIO_BYTES:
            ((tenant, _),) = held.most_common(1)
            own = (flow for flow in flows if flow.placeholder.tenant == tenant)
            problem = "Too much audio waits for this key. Stream it, and read it as it comes."
            error = ApiError(problem, status=429, code="queue_full")
            max(own, key=lambda flow: flow.held_bytes).end(error)

    async def _read_state(self) -> set[str]:
        """Return the processes that have died since the last call."""
        lease = stage_messages.lease_key(self.gateway)
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.set(lease, 1, stage_messages.LEASE_SECONDS, get=True).get(redis_keys.CONTROL)
        pipeline.sadd(stage_messages.GATEWAYS, self.gateway)
        for stage in self.members:
            pipeline.smembers(stage_messages.members_key(stage))
        had_lease, control, _, *replicas = await pipeline.execute()
        if not had_lease:
            self._doubt()
        self.control = decode_control(control) or self.control
        names = [
            (stage, replica.decode())
            for stage, members in zip(self.members, replicas, strict=True)
            for replica in members
        ]
        wanted = [stage_messages.status_key(*name) for name in names]
        found = await self._redis.mget(wanted) if wanted else []
        beats = {"/".join(name): data for name, data in zip(names, found, strict=True) if data}
        return await self._see_statuses(self._decode_statuses(beats))

    def _decode_statuses(self, beats: dict[str, bytes]) -> dict[str, StageStatus]:
        """Decode the statuses of this protocol version, by stage/replica."""
        versions = {name: read_header(data).protocol for name, data in beats.items()}
        excluded = {name: one for name, one in versions.items() if one != PROTOCOL_VERSION}
        for name, version in excluded.items() - self._excluded.items():
            problem = version_problem("process", version, "gateway")
            log.warning("Stage %s is kept out of the routing. %s", name, problem)
        self._excluded = excluded
        decode = msgspec.msgpack.Decoder(StageStatus).decode
        return {name: decode(data) for name, data in beats.items() if name not in excluded}

    async def _see_statuses(self, statuses: dict[str, StageStatus]) -> set[str]:
        alive = await self._liveness.find_alive(self._redis, statuses)
        live = {name: s for name, s in statuses.items() if name in alive and not s.leaving}
        for stage in self.members:
            self.members[stage] = [s for name, s in live.items() if name.startswith(f"{stage}/")]
        mortal = self._mortal - {status.instance for status in statuses.values() if status.leaving}
        self._mortal = {s.instance for s in live.values()} | (mortal & self._liveness.stalled)
        return mortal - self._mortal

    async def _poll(self) -> None:
        then = time.monotonic()
        while not self._closing:
            await self.look()
            self.shed_audio()
            then, seconds = time.monotonic(), time.monotonic() - then
            if not (self.control.paused or self.control.asleep):
                for flow in self.flows.values():
                    flow.tick(seconds, self.members)
            await asyncio.sleep(redis_keys.HEARTBEAT_INTERVAL)

    async def _write(self) -> None:
        while not self._closing:
            await self._outbox_filled.wait()
            self._outbox_filled.clear()
            batch, self._outbox = self._outbox, []
            pipeline = self._redis.pipeline(transaction=False)
            for incarnation, message in batch:
                inbox = stage_messages.inbox_key(incarnation)
                inboxes.push(pipeline, inbox, msgspec.msgpack.encode(message))
            try:
                await pipeline.execute()
            except LINK_ERRORS:
                # Live flows will send theirs again. Those that have ended cannot.
                ended = [(to, m) for to, m in batch if m.request not in self.flows]
                self._outbox[:0] = [(to, m) for to, m in ended if isinstance(m, Drop)]
                self._outbox_filled.set()
                await self._lost()

    async def _read(self) -> None:
        inbox = stage_messages.answers_key(self.gateway)
        decode = msgspec.msgpack.Decoder(FromStage | AbortNamed).decode
        while not self._closing:
            try:
                pipeline = self._redis.pipeline(transaction=False)
                first, rest = (
                    await pipeline.blpop([inbox], BLOCK_SECONDS).lpop(inbox, BATCH).execute()
                )
                for message in map(decode, ([first[1]] if first else []) + (rest or [])):
                    if isinstance(message, AbortNamed):
                        if self._orders.is_new(message):
                            await self._abort(message)
                    elif flow := self.flows.get(message.request):
                        flow.on_answer(message)
            except LINK_ERRORS:
                await self._lost()

    async def _abort(self, order: AbortNamed) -> None:
        """Abort the named flows. One whose text still runs is its scheduler's to count."""
        count, names = 0, None if order.names is None else set(order.names)
        for flow in self.flows.values():
            if not flow.ended and (names is None or not names.isdisjoint(flow.names)):
                count += flow.text_ended
                flow.abort()
        await answer_abort(self._redis, order, count)

    def _doubt(self) -> None:
        self._mortal = set()  # a new Redis has none of their subscriptions
        for flow in self.flows.values():
            flow.doubt()

    async def _lost(self) -> None:
        self._doubt()
        await asyncio.sleep(RETRY_SECONDS)
