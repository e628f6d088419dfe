"""Connecting to Redis, with the options that every service needs and one clear error."""

from urllib.parse import urlsplit

import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from sluice.shared.errors import SluiceError

# Longer than any blocking read. Nothing is retried: a message pushed twice would be run twice.
SOCKET_TIMEOUT = 10
RECONNECT_SECONDS = 0.1
REDIS_DOWN = (redis.ConnectionError, redis.TimeoutError)


def connect(url: str | None, flag: str = "--redis-url") -> redis.Redis:
    """Return a client that has answered a ping, over a Unix socket or with a credential."""
    if url is None:
        raise SluiceError(
            "A single service needs --redis-url, the Redis that it shares with the rest."
        )
    try:
        client = redis.Redis.from_url(
            url, socket_timeout=SOCKET_TIMEOUT, retry=Retry(NoBackoff(), 0)
        )
        client.ping()
    except ValueError as error:
        raise SluiceError(f"{flag} is not a Redis URL: {error}") from error
    except redis.RedisError as error:
        raise SluiceError(f"Cannot use Redis at {without_password(url)}: {error}") from error
    if not {"path", "password", "ssl_certfile"} & parse_url(url).keys():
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
    retry = redis.asyncio.retry.Retry(NoBackoff(), 0)
    return redis.asyncio.Redis.from_url(url, socket_timeout=SOCKET_TIMEOUT, retry=retry)


def without_password(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
