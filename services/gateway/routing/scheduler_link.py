"""The gateway's side of Redis: messages out, outputs in, and the replicas' statuses."""

import asyncio
import contextlib
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any, Protocol

import msgspec
import redis.asyncio

from sluice.services.gateway.http.loop_timeout import loop_timeout
from sluice.services.gateway.routing.aborts import AbortOrders, answer_abort, ask_to_abort
from sluice.services.gateway.routing.liveness import Liveness
from sluice.services.gateway.routing.packed_output import PackedOutput
from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import SOCKET_TIMEOUT, open_async_client, primary_of
from sluice.shared.bus.gate import NOW
from sluice.shared.bus.heartbeats import decode_status
from sluice.shared.bus.inboxes import SWEEP_INTERVAL, push, sweep
from sluice.shared.bus.presence import absent
from sluice.shared.protocol.attachments import Content
from sluice.shared.protocol.messages import Abort, AbortNamed, Nudge, Output, Submit
from sluice.shared.protocol.status import ReplicaStatus

OutboundMessage = Submit | Abort | AbortNamed | Nudge | Content

FAST_POLL_INTERVAL = 0.05  # while no replica is ready, or Redis is away
BLOCK_SECONDS = 1
MAX_OUTPUTS_A_READ = 64
FLUSH_TIMEOUT = 1
REFRESH_TIMEOUT = 1
# Each of these may have cost a message, so all count as losing Redis.
LINK_ERRORS = (redis.RedisError, OSError, msgspec.DecodeError)
# The gateway's heartbeat. It answers whether the last one was forgotten, whether it had lapsed, how
# many gateways there are, and each replica's status. It adds first, so a full Redis refuses it.
POLL = """
local gateways, replicas = unpack(KEYS)
local gateway, seconds, grace, status_key = unpack(ARGV)
local last, statuses = tonumber(redis.call('ZSCORE', gateways, gateway) or 0), {}
local forgotten, lapsed = last <= now - grace and 1 or 0, last < now and 1 or 0
redis.call('ZADD', gateways, now + seconds, gateway)
redis.call('ZREMRANGEBYSCORE', gateways, '-inf', now - grace)
for _, replica in ipairs(redis.call('SMEMBERS', replicas)) do
    local status = redis.call('GET', string.format(status_key, replica))
    if status then table.insert(statuses, status) else redis.call('SREM', replicas, replica) end
end
return {forgotten, lapsed, redis.call('ZCOUNT', gateways, now, '+inf'), statuses}
"""
LIVE_GATEWAYS = NOW + "return redis.call('ZRANGEBYSCORE', KEYS[1], now, '+inf')"


class LinkListener(Protocol):
    """What the link reports to: the router."""

    @property
    def ready(self) -> bool: ...
    def on_output(self, output: Output) -> None: ...
    def on_statuses(self, statuses: list[ReplicaStatus]) -> None: ...
    def on_link_lost(self, error: Exception) -> None: ...
    def on_lapse(self, seconds: float) -> None: ...
    def abort_parked(self, names: Collection[str] | None) -> int: ...


class SchedulerLink:
    """Runs three loops on Redis: it writes to schedulers, reads outputs, and polls statuses."""

    def __init__(self, client: redis.asyncio.Redis, redis_url: str | None) -> None:
        self.gateway = uuid.uuid4().hex
        self.gateways = 0  # on this Redis, with this one. 0 until it has first been heard
        self.liveness = Liveness()  # of the schedulers
        self._client: Any = client
        # The loops' clients have no timeouts, which a stall would set off. They use loop_timeout.
        assert redis_url is not None
        self._writer: Any = open_async_client(redis_url, timeout=None)
        self._reader: Any = open_async_client(redis_url, timeout=None, strict=True)
        self._redis: Any = open_async_client(redis_url, timeout=None, strict=True)  # of the poll
        self._orders = AbortOrders()
        self._poll_script = self._redis.register_script(NOW + POLL)
        self._subscription: Any = None  # to its presence channel
        self._may_subscribe = True
        self._was_present = False  # at the last poll
        self._polled_at = self._next_sweep = 0.0
        # One queue and one writer, so that an Abort never overtakes its Submit.
        self._outbox: list[tuple[str, OutboundMessage]] = []
        self._outbox_filled = asyncio.Event()
        self._poll_wanted, self._next_poll_done = asyncio.Event(), asyncio.Event()
        self._closing = False

    @property
    def primary(self) -> str:
        """The address of the Redis that Sentinel last named. Empty without Sentinel."""
        primary = primary_of(self._redis)
        return "{}:{}".format(*primary.address) if primary and primary.address else ""

    def send(self, replica: str, message: OutboundMessage) -> None:
        self._outbox.append((replica, message))
        self._outbox_filled.set()

    async def refresh(self) -> None:
        """Return once the listener has statuses that were read after this call, if Redis is up."""
        self._poll_wanted.set()
        await _wait_for(self._next_poll_done, REFRESH_TIMEOUT)

    async def abort_at_others(self, names: list[str] | None) -> int:
        """Have the other gateways abort their parked requests. Return how many ended."""
        gateways = {
            g.decode() for g in await self._client.eval(LIVE_GATEWAYS, 1, redis_keys.GATEWAYS)
        }
        inboxes = [redis_keys.gateway_aborts(gateway) for gateway in gateways - {self.gateway}]
        return await ask_to_abort(self._client, inboxes, names)

    @contextlib.asynccontextmanager
    async def running(self, listener: LinkListener) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            writer = group.create_task(self._write(listener.on_link_lost))
            readers = [group.create_task(loop(listener)) for loop in (self._read, self._poll)]
            yield
            # The loops check this flag too, because redis-py can swallow a cancellation.
            self._closing = True
            self._outbox_filled.set()
            await asyncio.wait([writer], timeout=FLUSH_TIMEOUT)  # for the last Aborts
            for task in (writer, *readers):
                task.cancel()
        with contextlib.suppress(*LINK_ERRORS):
            for client in (self._writer, self._reader, self._redis, self._client):
                await client.aclose()

    async def _write(self, on_lost: Callable[[Exception], None]) -> None:
        while self._outbox or not self._closing:
            await self._outbox_filled.wait()
            self._outbox_filled.clear()
            batch, self._outbox = self._outbox, []
            try:
                await self._push(batch)
            except LINK_ERRORS as error:
                if self._closing:
                    return
                # Every attempt is about to be given up, so no Submit is wanted. A scheduler may
                # outlive the outage and go on generating, so every Abort is.
                self._outbox = [item for item in batch + self._outbox if isinstance(item[1], Abort)]
                self._outbox_filled.set()
                on_lost(error)
                await asyncio.sleep(FAST_POLL_INTERVAL)

    async def _push(self, batch: list[tuple[str, OutboundMessage]]) -> None:
        by_inbox = defaultdict(list)
        for replica, message in batch:
            is_for_worker = isinstance(message, Content)
            inbox_of = redis_keys.worker_inbox if is_for_worker else redis_keys.scheduler_inbox
            by_inbox[inbox_of(replica)].append(msgspec.msgpack.encode(message))
        pipeline = self._writer.pipeline(transaction=False)
        for inbox, messages in by_inbox.items():
            push(pipeline, inbox, *messages)
        async with loop_timeout(SOCKET_TIMEOUT):
            await pipeline.execute()

    async def _read(self, listener: LinkListener) -> None:
        inbox, aborts = (
            redis_keys.gateway_inbox(self.gateway),
            redis_keys.gateway_aborts(self.gateway).encode(),
        )
        decode = msgspec.msgpack.Decoder(PackedOutput).decode
        while not self._closing:
            try:
                # Take the backlog too: a gateway that is behind then sends several tokens in one
                # event, and catches up.
                pipeline = self._reader.pipeline(transaction=False)
                pipeline.blpop([aborts, inbox], BLOCK_SECONDS).lpop(inbox, MAX_OUTPUTS_A_READ)
                async with loop_timeout(SOCKET_TIMEOUT):
                    first, backlog = await pipeline.execute()
                if first and first[0] == aborts:
                    order, first = msgspec.msgpack.decode(first[1], type=AbortNamed), None
                    if self._orders.is_new(order):
                        await answer_abort(self._client, order, listener.abort_parked(order.names))
                for data in ([first[1]] if first else []) + (backlog or []):
                    listener.on_output(decode(data))
            except LINK_ERRORS as error:
                listener.on_link_lost(error)
                await asyncio.sleep(FAST_POLL_INTERVAL)

    async def _poll(self, listener: LinkListener) -> None:
        while not self._closing:
            self._poll_wanted.clear()
            done, self._next_poll_done = self._next_poll_done, asyncio.Event()
            try:
                async with loop_timeout(SOCKET_TIMEOUT):
                    await self._sweep()
                    statuses = await self._statuses(listener)
                listener.on_statuses(statuses)
            except LINK_ERRORS as error:
                listener.on_link_lost(error)
            done.set()
            interval = redis_keys.HEARTBEAT_INTERVAL if listener.ready else FAST_POLL_INTERVAL
            await _wait_for(self._poll_wanted, interval)

    async def _sweep(self) -> None:
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + SWEEP_INTERVAL
            await sweep(self._redis)

    async def _statuses(self, listener: LinkListener) -> list[ReplicaStatus]:
        grace = redis_keys.GATEWAY_STALL_SECONDS - redis_keys.HEARTBEAT_TTL
        arguments: list[Any] = [
            self.gateway,
            redis_keys.HEARTBEAT_TTL,
            grace,
            redis_keys.replica_status("%s"),
        ]
        answer = await self._poll_script([redis_keys.GATEWAYS, redis_keys.REPLICAS], arguments)
        forgotten, lapsed, count, found = answer
        was_heard, self.gateways = self.gateways, count
        silence, self._polled_at = time.monotonic() - self._polled_at, time.monotonic()
        was_present, self._was_present = self._was_present, await self._keep_present()
        # These are the schedulers' own conditions for dropping a gateway's requests.
        if was_heard and (forgotten or (lapsed and not (was_present and self._was_present))):
            if silence < redis_keys.HEARTBEAT_TTL:
                raise redis.ConnectionError("It has restarted, or was emptied.")
            listener.on_lapse(silence)
        statuses = {status.replica: status for status in map(decode_status, found)}
        alive = await self.liveness.find_alive(self._redis, statuses)
        return [statuses[replica] for replica in sorted(alive)]

    async def _keep_present(self) -> bool:
        """Subscribe to this gateway's presence channel. True if it was subscribed already."""
        channel = redis_keys.presence(self.gateway)
        if not await absent(self._redis, [channel]):
            return True
        if self._may_subscribe:
            if self._subscription:
                await self._subscription.aclose()
            self._subscription = self._redis.pubsub()
            try:
                await self._subscription.subscribe(channel)
                await self._subscription.get_message(timeout=None)  # the confirmation
            except redis.ResponseError:
                self._may_subscribe = False
        return False


async def _wait_for(event: asyncio.Event, timeout: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
