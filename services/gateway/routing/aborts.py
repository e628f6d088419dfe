"""An admin's abort among the gateways: one asks, and each answers how many requests it ended."""

import uuid
from collections import deque
from collections.abc import Collection
from typing import Any

import msgspec

from sluice.shared.bus import redis_keys
from sluice.shared.bus.inboxes import push
from sluice.shared.protocol import stages as stage_messages
from sluice.shared.protocol.messages import AbortNamed

ABORT_SECONDS = 2  # for a gateway to answer. It may have died, with its lease not yet over
REMEMBERED_CALLS = 4096


class AbortOrders:
    """The last aborts that a gateway took. A failover of Redis may deliver them again."""

    def __init__(self) -> None:
        self._calls: deque[str] = deque(maxlen=REMEMBERED_CALLS)

    def is_new(self, order: AbortNamed) -> bool:
        if order.call in self._calls:
            return False
        self._calls.append(order.call)
        return True


async def ask_to_abort(client: Any, inboxes: Collection[str], names: list[str] | None) -> int:
    """Send an abort to these gateways' inboxes, and return how many requests they ended."""
    order, pipeline = AbortNamed(uuid.uuid4().hex, names), client.pipeline()
    for inbox in inboxes:
        push(pipeline, inbox, msgspec.msgpack.encode(order))
    await pipeline.execute()
    count = 0
    for _ in inboxes:
        if not (answer := await client.blpop([redis_keys.abort_counts(order.call)], ABORT_SECONDS)):
            break
        count += int(answer[1])
    return count


async def answer_abort(client: Any, order: AbortNamed, count: int) -> None:
    """Tell the gateway that asked for an abort how many requests ended here."""
    pipeline = client.pipeline(transaction=False)
    push(pipeline, redis_keys.abort_counts(order.call), count)
    await pipeline.execute()


async def abort_flows(client: Any, names: list[str] | None) -> int:
    """Abort speech on every gateway. Return how many requests had only speech left to do."""
    inboxes = []
    for member in await client.smembers(stage_messages.GATEWAYS):
        if await client.exists(stage_messages.lease_key(member.decode())):
            inboxes.append(stage_messages.answers_key(member.decode()))
        else:
            await client.srem(stage_messages.GATEWAYS, member)
    return await ask_to_abort(client, inboxes, names)
