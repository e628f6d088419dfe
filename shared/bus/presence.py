"""Telling at once that a process has died, where a heartbeat would take seconds to lapse.

Each gateway, scheduler, worker and stage subscribes to a channel of its own, on which nothing is
sent. The kernel closes that connection with the process, so a channel with no subscriber means a
death, and a busy machine cannot be mistaken for one. A stall shows in the heartbeat alone.
"""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import Any

import redis

from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import primary_of
from sluice.shared.errors import SluiceError


class Presence:
    """A process's subscription to a Redis channel of its own, which ends when it dies."""

    def __init__(self, client: redis.Redis) -> None:
        self.process = uuid.uuid4().hex
        self.channel = redis_keys.presence(self.process)  # "" if this Redis user may not subscribe
        self._redis: Any = client
        self._subscription: Any = None

    def keep(self) -> None:
        """Subscribe again if Redis has dropped the connection. Call it before each heartbeat."""
        try:
            if not is_present(self._redis, self.channel):
                if self._subscription:
                    self._subscription.close()
                self._subscription = self._redis.pubsub()
                self._subscription.subscribe(self.channel)
                self._subscription.get_message(timeout=redis_keys.HEARTBEAT_TTL)  # the confirmation
        except redis.ResponseError:
            self.channel = ""


def is_present(client: Any, channel: str) -> bool:
    """True if a process still holds its channel, or has none to tell by."""
    try:
        return not channel or client.pubsub_numsub(channel)[0][1] > 0
    except redis.ResponseError:
        return True


async def absent(client: Any, channels: list[str]) -> set[str]:
    try:
        counts = await client.pubsub_numsub(*channels) if channels else []
    except redis.ResponseError:
        return set()
    return {channel.decode() for channel, count in counts if not count}


def confirm_absence(client: Any) -> None:
    """Raise if this strict client is on an old primary, which others leave without dying."""
    if primary := primary_of(client):
        primary.refresh()
        client.ping()


async def confirm_absence_async(client: Any) -> None:
    if primary := primary_of(client):
        await asyncio.to_thread(primary.refresh)
        await client.ping()


def wait_for_vacancy(is_taken: Callable[[], bool], service: str, replica: str) -> None:
    """Wait for a predecessor's heartbeat to lapse, as it does when its machine goes silent."""
    deadline = time.monotonic() + redis_keys.HEARTBEAT_TTL + 1
    while is_taken():
        if time.monotonic() > deadline:
            raise taken(service, replica)
        time.sleep(redis_keys.HEARTBEAT_INTERVAL)


def taken(service: str, replica: str) -> SluiceError:
    return SluiceError(
        f"Replica {replica} already has a {service} on this Redis. "
        "Give each replica a --replica-id of its own."
    )
