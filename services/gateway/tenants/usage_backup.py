"""A copy in Redis of the usage that is on its way to SQL, so that a killed gateway loses none.

Totals only grow, and writing one twice changes nothing. So any gateway may write a row that has
stood still for a round, whether or not its own gateway lives.
"""

import asyncio
import contextlib
from hashlib import sha256
from typing import Any

import msgspec
import redis.asyncio

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants.keyring import wait_for
from sluice.services.gateway.tenants.usage import WRITE_SECONDS, UsageBook, UsageCounts, UsageKey
from sluice.shared.bus import redis_keys

LEAST_GAP_SECONDS = 0.02  # between two copies
DELETE_UNCHANGED = """
for i = 1, #ARGV, 2 do
  local row, counts = ARGV[i], ARGV[i + 1]
  if redis.call('HGET', KEYS[1], row) == counts then redis.call('HDEL', KEYS[1], row) end
end
"""
FAILURES = (redis.RedisError, OSError, ApiError)


class UsageBackup:
    """Copies unwritten usage to Redis, and writes to SQL what dead gateways left there."""

    def __init__(self, book: UsageBook, client: redis.asyncio.Redis, database: str) -> None:
        self._book = book
        self._redis: Any = client
        self._key = redis_keys.unwritten_usage(sha256(database.encode()).hexdigest()[:16])
        self._closing = False

    def close(self) -> None:
        """End the loops with a flag, as redis-py can swallow a cancellation."""
        self._closing = True

    async def keep_copied(self) -> None:
        """Copy usage at each change, and once a second in case Redis has restarted."""
        while not self._closing:
            await wait_for(self._book.changed, WRITE_SECONDS)
            await self.copy()
            await asyncio.sleep(LEAST_GAP_SECONDS)

    async def copy(self) -> None:
        self._book.changed.clear()
        encode = msgspec.msgpack.encode
        if fields := {
            encode(row): encode(counts) for row, counts in self._book.unwritten().items()
        }:
            with contextlib.suppress(*FAILURES):
                await self._redis.hset(self._key, mapping=fields)

    async def keep_recovered(self) -> None:
        before: dict[bytes, bytes] = {}
        while not self._closing:
            with contextlib.suppress(*FAILURES):
                found = await self._redis.hgetall(self._key)
                still, before = found.items() & before.items(), found
                if still:
                    await self._recover(dict(still))
            await asyncio.sleep(WRITE_SECONDS)

    async def _recover(self, fields: dict[bytes, bytes]) -> None:
        decode = msgspec.msgpack.decode
        await self._book.store(
            {
                decode(row, type=UsageKey): decode(counts, type=UsageCounts)
                for row, counts in fields.items()
            }
        )
        pairs = [part for pair in fields.items() for part in pair]
        await self._redis.eval(DELETE_UNCHANGED, 1, self._key, *pairs)
