"""The gate: a pause flag, an epoch and a count of the transfers in flight, all in Redis.

A ticket goes    issued ──enter──▶ running, with a lease ──leave──▶ gone
                    └──── refused at the gate, or revoked ────────▶ gone

Whoever takes a ticket away sends its one result, in the same atomic step. A ticket that is not
there, because it was used or because Redis came back empty, lets nobody in.

A failover may put tickets back as they were a moment before. So once its connection has broken, the
transfer service lets no task in until it has ended every ticket that it is not running, and the
scheduler revokes none until the service has written those that it is running.
"""

import contextlib
from collections.abc import Collection, Iterator
from threading import RLock
from typing import Any

import msgspec
import redis
import redis.asyncio

from sluice.shared.bus import inboxes, redis_keys
from sluice.shared.bus.connection import REDIS_DOWN
from sluice.shared.process import Process
from sluice.shared.protocol.control import Control
from sluice.shared.protocol.transfers import Transfer, Transferred, TransferStatus

LEASE_SECONDS = 3

# Leases run on Redis's clock, which every machine shares.
NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"
NAMES = "local gate, leases, tickets, inbox, status, doubt = unpack(KEYS)\n"
ENTER = """
local ticket, epoch, holder, seconds, skipped = unpack(ARGV)
if redis.call('HGET', tickets, ticket) ~= '' then return 0 end
local open, current = unpack(redis.call('HMGET', gate, 'open', 'epoch'))
if open ~= '1' or current ~= epoch then
    redis.call('HDEL', tickets, ticket)
    redis.call('RPUSH', inbox, skipped)
    return 0
end
redis.call('HSET', tickets, ticket, holder)
redis.call('ZADD', leases, now + seconds, ticket)
return 1
"""
# It writes the tickets again too, so that they outlive a restart of Redis.
RENEW = """
local heartbeat, holder, seconds = unpack(ARGV, 1, 3)
redis.call('SET', status, heartbeat, 'EX', seconds)
redis.call('DEL', doubt)
for index = 4, #ARGV do
    redis.call('HSET', tickets, ARGV[index], holder)
    redis.call('ZADD', leases, now + seconds, ARGV[index])
end
"""
REVOKE = """
local ticket, skipped = unpack(ARGV)
if redis.call('EXISTS', doubt) == 1 then return {false, false} end
local holder = redis.call('HGET', tickets, ticket)
if holder == '' then
    redis.call('HDEL', tickets, ticket)
    redis.call('RPUSH', inbox, skipped)
end
return {holder, redis.call('GET', status)}
"""
IN_FLIGHT = "return redis.call('ZCOUNT', KEYS[1], now, '+inf')"
MIRROR = """
local control, gate, kept = unpack(KEYS)
local database, revision, state, open, epoch, seconds = unpack(ARGV)
if (redis.call('GET', kept) or database) ~= database then return 0 end
redis.call('SET', kept, database, 'EX', seconds)
local old = redis.call('HMGET', gate, 'database', 'revision')
if old[1] ~= database or tonumber(old[2]) <= tonumber(revision) then
    redis.call('SET', control, state)
    redis.call('HSET', gate, 'database', database, 'revision', revision)
    redis.call('HSET', gate, 'open', open, 'epoch', epoch)
end
return 1
"""

encode = msgspec.msgpack.encode


class Gate:
    """One replica's way through the gate, for its scheduler or its transfer service."""

    def __init__(self, client: redis.Redis, replica: str) -> None:
        """`client` is a strict one, for this gate alone."""
        self._redis: Any = client
        self._tickets, self._inbox = (
            redis_keys.tickets(replica),
            redis_keys.scheduler_inbox(replica),
        )
        self._doubt = redis_keys.tickets_in_doubt(replica)
        self._keys = [redis_keys.GATE, redis_keys.LEASES, self._tickets, self._inbox]
        self._keys += [redis_keys.transfer_status(replica), self._doubt]
        self._enter, self._renew, self._revoke = (
            self._redis.register_script(NAMES + NOW + script) for script in (ENTER, RENEW, REVOKE)
        )
        self._lock = RLock()
        self._was_cut = self._must_doubt = False  # since the last renewal, and revocation

    def issue(self, ticket: str) -> None:
        """Write a ticket, with a second try, as the connection may have closed while idle."""
        with contextlib.suppress(*REDIS_DOWN), self._connection():
            self._redis.hset(self._tickets, ticket, "")
            return
        with self._connection():
            self._redis.hset(self._tickets, ticket, "")

    def enter(self, transfer: Transfer) -> bool:
        """Count a task in. If this is False, it must touch nothing, and has nothing to report."""
        ticket, holder = transfer.ticket, encode(transfer.holder)
        arguments: list[Any] = [ticket, transfer.epoch, holder, LEASE_SECONDS, _skipped(ticket)]
        with self._connection():
            return not self._was_cut and bool(self._enter(self._keys, arguments))

    def renew(self, status: TransferStatus, tickets: Collection[str]) -> None:
        """Publish the service's heartbeat, and with it the lease of every task that it runs."""
        own = encode(status.process)
        with self._connection():
            found = self._redis.hgetall(self._tickets) if self._was_cut else {}
            for ticket, holder in found.items():
                if holder in (b"", own) and ticket.decode() not in tickets:
                    self.leave(Transferred(ticket.decode(), "skipped"))
            self._renew(self._keys, [encode(status), own, LEASE_SECONDS, *tickets])
            self._was_cut = False

    def leave(self, result: Transferred) -> None:
        pipeline = self._redis.pipeline()
        pipeline.hdel(self._tickets, result.ticket).zrem(redis_keys.LEASES, result.ticket)
        inboxes.push(pipeline, self._inbox, encode(result))
        with self._connection():
            pipeline.execute()

    def revoke(self, ticket: str, holder: Process) -> None:
        """End a transfer that is overdue, unless it may still touch memory.

        A lapsed lease proves nothing: its holder may only be stalled.
        """
        with self._connection():
            if self._must_doubt:
                self._redis.set(self._doubt, 1)
                self._must_doubt = False
            running, heartbeat = self._revoke(self._keys, [ticket, _skipped(ticket)])
        if running == b"":
            return
        # A heartbeat comes with all of its process's tickets, so one that is missing has ended.
        status = heartbeat and msgspec.msgpack.decode(heartbeat, type=TransferStatus)
        forgotten = running is None and status and status.process == holder
        if forgotten or holder.has_exited():
            self.leave(Transferred(ticket, "failed"))

    def reap(self) -> None:
        """End the running transfers of processes that have exited."""
        for ticket, holder in self._redis.hgetall(self._tickets).items():
            if holder:
                self.revoke(ticket.decode(), msgspec.msgpack.decode(holder, type=Process))

    def revoke_all(self) -> bool:
        """Revoke what an earlier scheduler issued. True if no transfer is left."""
        self._redis.delete(self._doubt)
        for ticket in self._redis.hkeys(self._tickets):
            self._revoke(self._keys, [ticket, _skipped(ticket.decode())])
        self.reap()
        return not self._redis.exists(self._tickets)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[None]:
        """Use the client in turn, so that it has one connection, and note if that breaks."""
        with self._lock:
            try:
                yield
            except REDIS_DOWN:
                self._was_cut = self._must_doubt = True
                raise


class GateKeeper:
    """The gateways' side: the gate's position follows from the control state."""

    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._mirror = client.register_script(MIRROR)
        self._in_flight = client.register_script(NOW + IN_FLIGHT)

    async def mirror(self, control: Control) -> bool:
        """Copy a newer control state into Redis. False if another database's gateways keep it."""
        state = [control.database, control.revision, encode(control)]
        position = [int(control.gate_is_open), control.epoch, redis_keys.HEARTBEAT_TTL]
        arguments: list[Any] = [*state, *position]
        return bool(await self._mirror(redis_keys.CONTROL_KEYS, arguments))

    async def in_flight(self) -> int:
        return await self._in_flight([redis_keys.LEASES])


def _skipped(ticket: str) -> bytes:
    return encode(Transferred(ticket, "skipped"))
