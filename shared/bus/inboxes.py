"""Writing to the Redis lists that carry messages, and dropping those whose reader is gone.

The lists have no expiry, as a Redis near its memory limit may evict any key that has one, with no
error: managed services do so by default. Each write marks its list instead, and the gateways sweep.
"""

from typing import Any

from sluice.shared.bus import redis_keys

SWEEP_INTERVAL = 5
# Its first write is a removal, so that it runs on a full Redis too.
SWEEP = """
local inboxes, seconds, now = KEYS[1], ARGV[1], redis.call('TIME')[1]
local abandoned = redis.call('ZRANGEBYSCORE', inboxes, 1, now)
redis.call('ZREMRANGEBYSCORE', inboxes, 1, now)
for _, inbox in ipairs(abandoned) do redis.call('UNLINK', inbox) end
for _, inbox in ipairs(redis.call('ZRANGEBYSCORE', inboxes, 0, 0)) do
    redis.call('ZADD', inboxes, now + seconds, inbox)
end
"""


def push(pipeline: Any, inbox: str, *messages: bytes | int) -> None:
    """Queue the appending of messages to an inbox."""
    keep(pipeline, inbox)
    pipeline.rpush(inbox, *messages)


def keep(pipeline: Any, inbox: str) -> None:
    """Queue the mark that keeps an inbox for INBOX_TTL from the next sweep."""
    pipeline.zadd(redis_keys.INBOXES, {inbox: 0})


def sweep(client: Any, seconds: int = redis_keys.INBOX_TTL) -> Any:
    """Drop the inboxes whose time is up, and give those that were marked `seconds` more."""
    return client.eval(SWEEP, 1, redis_keys.INBOXES, seconds)
