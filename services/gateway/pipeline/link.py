"""The gateway's side of Redis for the later stages: chunks out, answers in, and who is alive."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import redis.asyncio

from sluice.services.gateway.aborts import ABORT_SECONDS as ABORT_SECONDS
from sluice.services.gateway.aborts import answer_abort, ask_to_abort
from sluice.services.gateway.pipeline.flow import Flow
from sluice.shared import keys, stage_messages
from sluice.shared.control import Control, decode_control
from sluice.shared.mailbox import BATCH
from sluice.shared.messages import AbortNamed
from sluice.shared.stage_messages import Drop, FromStage, StageStatus, ToStage

BLOCK_SECONDS = 1
RETRY_SECONDS = 0.1
LINK_ERRORS = (redis.RedisError, OSError, msgspec.DecodeError)


class StageLink:
    def __init__(self, client: redis.asyncio.Redis, stages: list[str]) -> None:
        self.gateway = uuid.uuid4().hex
        self.flows: dict[str, Flow] = {}
        self.members: dict[str, list[StageStatus]] = {stage: [] for stage in stages}
        self.control = Control()
        self._redis: Any = client
        self._outbox: list[tuple[str, ToStage]] = []  # one queue and one writer keep the order
        self._outbox_filled = asyncio.Event()
        self._looking = asyncio.Lock()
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
        async with self._looking:
            try:
                await self._read_state()
            except LINK_ERRORS:
                self._doubt()
                self.members = {stage: [] for stage in self.members}
                return
            for flow in self.flows.values():
                if self.control.aborted > flow.placeholder.revision:
                    flow.abort()
                flow.place(self.members)

    async def _read_state(self) -> None:
        lease = stage_messages.lease_key(self.gateway)
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.set(lease, 1, stage_messages.LEASE_SECONDS, get=True).get(keys.CONTROL)
        pipeline.sadd(stage_messages.GATEWAYS, self.gateway)
        for stage in self.members:
            pipeline.smembers(stage_messages.members_key(stage))
        had_lease, control, _, *replicas = await pipeline.execute()
        if not had_lease:
            self._doubt()
        self.control = decode_control(control) or self.control
        for stage, names in zip(self.members, replicas, strict=True):
            wanted = [stage_messages.status_key(stage, name.decode()) for name in names]
            found = await self._redis.mget(wanted) if wanted else []
            self.members[stage] = [msgspec.msgpack.decode(s, type=StageStatus) for s in found if s]

    async def _poll(self) -> None:
        then = time.monotonic()
        while not self._closing:
            await self.look()
            then, seconds = time.monotonic(), time.monotonic() - then
            if not (self.control.paused or self.control.asleep):
                for flow in self.flows.values():
                    flow.tick(seconds, self.members)
            await asyncio.sleep(keys.HEARTBEAT_INTERVAL)

    async def _write(self) -> None:
        while not self._closing:
            await self._outbox_filled.wait()
            self._outbox_filled.clear()
            batch, self._outbox = self._outbox, []
            pipeline = self._redis.pipeline(transaction=False)
            for incarnation, message in batch:
                inbox = stage_messages.inbox_key(incarnation)
                pipeline.rpush(inbox, msgspec.msgpack.encode(message)).expire(inbox, keys.INBOX_TTL)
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
                        await self._abort(message)
                    elif flow := self.flows.get(message.request):
                        flow.on_answer(message)
            except LINK_ERRORS:
                await self._lost()

    async def _abort(self, order: AbortNamed) -> None:
        """A flow whose text still runs is not counted, as its scheduler counts it."""
        count, names = 0, None if order.names is None else set(order.names)
        for flow in self.flows.values():
            if not flow.ended and (names is None or not names.isdisjoint(flow.names)):
                count += flow.text_ended
                flow.abort()
        await answer_abort(self._redis, order, count)

    def _doubt(self) -> None:
        for flow in self.flows.values():
            flow.doubt()

    async def _lost(self) -> None:
        self._doubt()
        await asyncio.sleep(RETRY_SECONDS)


async def abort_flows(client: Any, names: list[str] | None) -> int:
    """An admin's abort, on every gateway. Return how many requests had only speech left to do."""
    inboxes = []
    for member in await client.smembers(stage_messages.GATEWAYS):
        if await client.exists(stage_messages.lease_key(member.decode())):
            inboxes.append(stage_messages.answers_key(member.decode()))
        else:
            await client.srem(stage_messages.GATEWAYS, member)
    return await ask_to_abort(client, inboxes, names)
