"""Connecting to Redis, with the options that every service needs and one clear error.

A failover may lose the last writes, and bring back messages that were taken. A client reconnects
without a word if its connection broke between two commands. So each loop that takes messages has a
strict client of its own, which raises instead, and the loop starts over as after any outage.
"""

import re
from typing import Any

import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import ClusterCrossSlotError, ClusterDownError, MovedError, NoPermissionError
from redis.retry import Retry

from sluice.shared.bus import redis_keys, sentinel
from sluice.shared.bus.sockets import AsyncStrictPool, connection_class
from sluice.shared.errors import SluiceError

# Longer than any blocking read. Nothing is retried: a message pushed twice would be run twice.
SOCKET_TIMEOUT = 10
CONNECT_TIMEOUT = 3
RECONNECT_SECONDS = 0.1
REDIS_DOWN = (redis.ConnectionError, redis.TimeoutError)


def connect(url: str | None, flag: str = "--redis-url", strict: bool = False) -> redis.Redis:
    """Return a client of a Redis that can serve, over a Unix socket or with a credential."""
    if url is None:
        raise SluiceError(
            "A single service needs --redis-url, the Redis that it shares with the rest."
        )
    try:
        client = open_client(url, strict=strict)
        client.exists(redis_keys.GATE, redis_keys.CONTROL)  # a cluster has them in two slots
        if flag == "--redis-url":  # a KV store that is full or read-only still has its uses
            check_writable(client)
    except (ValueError, TypeError) as error:
        raise SluiceError(f"{flag} is not a Redis URL: {error}") from error
    except redis.RedisError as error:
        problem = _explain(error)
        raise SluiceError(f"Cannot use Redis at {without_password(url)}: {problem}") from error
    if not {"path", "password", "ssl_certfile"} & pool_options(url).keys():
        client.close()
        raise SluiceError(
            f"The Redis at {flag} has no password, so whoever can reach its port could read "
            "prompts and steer the server. Set `requirepass` and give the password in the URL, "
            "or use a Unix socket."
        )
    return client


def connect_async(url: str | None) -> redis.asyncio.Redis:
    """As `connect`, for an event loop. The check blocks, so call this at start-up."""
    connect(url).close()
    assert url is not None
    return open_async_client(url)


def open_client(url: str, timeout: float = SOCKET_TIMEOUT, strict: bool = False) -> redis.Redis:
    """Return a client that has not connected yet."""
    return redis.Redis.from_pool(redis.ConnectionPool(strict=strict, **pool_options(url, timeout)))


def open_async_client(
    url: str, timeout: float | None = SOCKET_TIMEOUT, strict: bool = False
) -> redis.asyncio.Redis:
    """As `open_client`, for an event loop."""
    pool = AsyncStrictPool if strict else redis.asyncio.ConnectionPool
    return redis.asyncio.Redis.from_pool(pool(**pool_options(url, timeout, on_loop=True)))


def pool_options(
    url: str, timeout: float | None = SOCKET_TIMEOUT, on_loop: bool = False
) -> dict[str, Any]:
    """The arguments of a redis-py pool for a URL, which may be of a primary's Sentinels."""
    retry = (redis.asyncio.retry.Retry if on_loop else Retry)(NoBackoff(), 0)
    options: dict[str, Any] = {"socket_timeout": timeout, "retry": retry}
    if url.startswith(sentinel.SCHEMES):  # a connection that is being made cannot be cut
        options |= {"socket_connect_timeout": CONNECT_TIMEOUT} | sentinel.parse_sentinel_url(url)
    else:
        options |= parse_url(url)
    kind = options.get("connection_class", redis.Connection).__name__
    return options | {"connection_class": connection_class(kind, on_loop)}


def check_writable(client: redis.Redis) -> None:
    """Raise one of REDIS_DOWN unless Redis takes writes. A full or read-only one answers pings."""
    client.set(redis_keys.WRITE_CHECK, 1, 1)


def primary_of(client: redis.Redis | redis.asyncio.Redis) -> sentinel.Primary | None:
    """The primary that a client follows, if its URL is of Sentinels."""
    return client.connection_pool.connection_kwargs.get("primary")


def without_password(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", url)


def _explain(error: redis.RedisError) -> str:
    if isinstance(error, (ClusterCrossSlotError, ClusterDownError, MovedError)):
        return (
            "It is in cluster mode, and Redis Cluster is not supported. Use a Redis with one "
            "primary, alone or behind Sentinel."
        )
    if isinstance(error, NoPermissionError):
        return f"Its user needs `~sluice:* &sluice:* +@all -@dangerous`. ({error})"
    if "unknown command" in str(error):
        return f"If it is a Sentinel, give a URL like {sentinel.FORM}. ({error})"
    return str(error)
