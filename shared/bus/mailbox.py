"""A service's end of the Redis lists, for a loop that blocks: one round trip a turn."""

import logging
from typing import Any

import msgspec
import redis

from sluice.shared.bus import inboxes

log = logging.getLogger(__name__)

BATCH = 1024


class Mailbox:
    """One service's inbox, and the messages that it has queued for others."""

    def __init__(self, client: redis.Redis, inbox: str, message_type: Any) -> None:
        self._inbox = inbox
        self._pipeline = client.pipeline(transaction=False)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(message_type)

    def send(self, inbox: str, message: msgspec.Struct | int) -> None:
        """Queue a message for the next exchange."""
        inboxes.push(self._pipeline, inbox, self._encoder.encode(message))

    def publish(self, key: str, status: msgspec.Struct, seconds: int) -> None:
        """Queue the writing of a key, which then follows the messages queued before it."""
        self._pipeline.set(key, self._encoder.encode(status), seconds)

    def enrol(self, key: str, member: str) -> None:
        """Queue the adding of a member to a set."""
        self._pipeline.sadd(key, member)

    def flush(self) -> None:
        """Send what is queued, and take nothing."""
        self._execute()

    def exchange(self, timeout: float) -> list[Any]:
        """Send what is queued, wait for a message, and return all that have come."""
        self._pipeline.blpop([self._inbox], timeout)
        self._pipeline.lpop(self._inbox, BATCH)
        *_, first, rest = self._execute()
        messages = []
        for data in ([first[1]] if first else []) + (rest or []):
            try:
                messages.append(self._decoder.decode(data))
            except msgspec.DecodeError as error:
                log.error("Dropped a message that this version cannot read: %s", error)
        return messages

    def _execute(self) -> list[Any]:
        """Run the queued commands, or drop them: a pop that was kept would lose a message."""
        try:
            return self._pipeline.execute()
        finally:
            self._pipeline.reset()
