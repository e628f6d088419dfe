"""A KV store in a Redis of its own, which keeps each entry's size and time of last use too."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import redis

from sluice.services.cache_transfer.store import HEADER, VERSION, Store

PREFIX = f"sluice:kv:v{VERSION}:"
INDEX = [PREFIX + name for name in ("used", "sizes", "total")]

FORGET = """
local used, sizes, total = unpack(KEYS)
local function forget(entry)
    redis.call('DECRBY', total, redis.call('HGET', sizes, entry) or 0)
    redis.call('HDEL', sizes, entry)
    redis.call('ZREM', used, entry)
    redis.call('UNLINK', entry)
end
"""
DELETE = "for _, entry in ipairs(ARGV) do forget(entry) end"
PUT = """
local entry, data, now, size = unpack(ARGV)
forget(entry)
while (redis.call('GET', total) or 0) + #data > tonumber(size) do
    local oldest = redis.call('ZRANGE', used, 0, 0)[1]
    if oldest then forget(oldest) else redis.call('DEL', total) end
end
redis.call('HSET', sizes, entry, #data)
redis.call('INCRBY', total, #data)
redis.call('ZADD', used, now, entry)
redis.call('SET', entry, data)
"""
DELETE_BATCH = 1000


class RedisStore(Store):
    """The Store for a --kv-store that is a Redis URL."""

    def __init__(self, client: redis.Redis, size: int) -> None:
        self._redis: Any = client
        self._size = size
        self._delete_entries = self._redis.register_script(FORGET + DELETE)
        self._put_entry = self._redis.register_script(FORGET + PUT)

    def has(self, keys: list[bytes]) -> Iterable[bool]:
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            pipeline.exists(_entry(key))
        return map(bool, pipeline.execute())

    def touch(self, keys: list[bytes]) -> None:
        if keys:
            now = _now()
            self._redis.zadd(
                INDEX[0], {_entry(k): now - age for age, k in enumerate(keys)}, xx=True
            )

    def clear(self) -> None:
        while entries := self._redis.zrange(INDEX[0], 0, DELETE_BATCH):
            self._delete_entries(INDEX, entries)

    def _get(self, key: bytes, block: np.ndarray) -> bytes | None:
        if (data := self._redis.get(_entry(key))) is None:
            return None
        if len(data) != HEADER.size + block.nbytes:
            return b""
        block[:] = np.frombuffer(data, np.uint8, offset=HEADER.size)
        return data[: HEADER.size]

    def _put(self, key: bytes, header: bytes, block: np.ndarray) -> None:
        if len(header) + block.nbytes <= self._size:
            data = b"".join([header, block.data])
            self._put_entry(INDEX, [_entry(key), data, _now(), self._size])

    def _delete(self, key: bytes) -> None:
        self._delete_entries(INDEX, [_entry(key)])


def _entry(key: bytes) -> str:
    return PREFIX + key.hex()


def _now() -> int:
    return time.time_ns() // 1000  # a score is a double, which holds microseconds exactly
