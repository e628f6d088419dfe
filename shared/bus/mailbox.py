"""A service's end of the Redis lists, for a loop that blocks: one round trip a turn.

A turn sends about TURN_BYTES, and the rest waits in order for the next turns. So a burst of large
outputs, such as prompts' routed experts, does not keep a scheduler from planning the next step.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import redis

from sluice.shared.bus import inboxes

log = logging.getLogger(__name__)

BATCH = 1024
TURN_BYTES = 2**20
MOST_DELAY = 0.25  # seconds, after which a message goes however large the turn is


class Mailbox:
    """One service's inbox, and the messages that it has queued for others."""

    def __init__(self, client: redis.Redis, inbox: str, message_type: Any) -> None:
        self._inbox = inbox
        self._pipeline = client.pipeline(transaction=False)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._waiting: deque[tuple[float, Callable[[], object]]] = deque()  # with when each is due
        self._turn_bytes = 0

    def send(self, inbox: str, message: msgspec.Struct | int) -> None:
        """Queue a message, which must not change from now on."""
        self._queue(lambda: self.send_first(inbox, message))

    def send_first(self, inbox: str, message: msgspec.Struct | int) -> None:
        """Send a message with the next exchange, before those that `send` has queued."""
        inboxes.push(self._pipeline, inbox, data := self._encoder.encode(message))
        self._turn_bytes += len(data)

    def publish(self, key: str, status: msgspec.Struct, seconds: int) -> None:
        """Queue the writing of a key, which then follows the messages queued before it."""
        data = self._encoder.encode(status)
        self._queue(lambda: self._pipeline.set(key, data, seconds))

    def enrol(self, key: str, member: str) -> None:
        """Queue the adding of a member to a set."""
        self._queue(lambda: self._pipeline.sadd(key, member))

    def flush(self) -> None:
        """Send all that is queued, and take nothing."""
        self._fill_turn(math.inf)
        self._execute()

    def exchange(self, timeout: float) -> list[Any]:
        """Send a turn's messages, and return all that have come. Wait for one if all are sent."""
        self._fill_turn(time.monotonic())
        first = None
        if self._waiting:
            self._pipeline.lpop(self._inbox, BATCH)
            *_, rest = self._execute()
        else:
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

    def _queue(self, command: Callable[[], object]) -> None:
        self._waiting.append((time.monotonic() + MOST_DELAY, command))

    def _fill_turn(self, now: float) -> None:
        while self._waiting and (self._turn_bytes < TURN_BYTES or self._waiting[0][0] <= now):
            self._waiting.popleft()[1]()

    def _execute(self) -> list[Any]:
        """Run the queued commands, or drop them: a pop that was kept would lose a message."""
        try:
            return self._pipeline.execute()
        except BaseException:
            self._waiting.clear()  # they would follow a gap
            raise
        finally:
            self._turn_bytes = 0
            self._pipeline.reset()
