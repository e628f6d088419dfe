"""A decode replica's side of a handoff: reserve, copy, acknowledge, release.

    offered ──room──▶ copying ──done──▶ asking ──still held──▶ its KV is in the prefix cache
       └────────── late, failed, cleared or reset ───────────▶ nothing is

Either way the request is then admitted like any other, and computes what it does not find. The
prompt's partial last block, which only a model with one cache group hands over, is cached under a
key that only this request knows.
"""

from collections import Counter
from dataclasses import dataclass, field

from sluice.services.scheduler.batching.scheduler import Scheduler
from sluice.services.scheduler.cache.block_keys import tail_key, update_keys
from sluice.services.scheduler.cache.tiers import Tiers
from sluice.services.scheduler.cache.transfers import Pending
from sluice.services.scheduler.intake import Intake
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.transfers import (
    OFFER_SECONDS,
    Offer,
    Release,
    Released,
    TransferKind,
    Transferred,
)

MAX_COPYING = 8


@dataclass
class Pull:
    """One request's KV, on its way from a prefill replica."""

    request: Request
    offer: Offer
    scheduler: Scheduler | None
    deadline: float
    ticket: str | None = None
    hits: list[int] = field(default_factory=list)
    blocks: dict[bytes, int] = field(default_factory=dict)  # reserved, by the key to come
    parents: dict[bytes, bytes] = field(default_factory=dict)  # of all the offered keys
    asked: bool = False


class DecodeSide:
    """Copies offered KV into the prefix cache, and then lets its request into the queue."""

    def __init__(self, replica: str, tiers: Tiers, intake: Intake) -> None:
        self._intake = intake
        self.outcomes: Counter[str] = Counter()
        self._replica = replica
        self._transfers, self._offloader = tiers.transfers, tiers.offloader
        self._pulls: dict[str, Pull] = {}  # by the offer's request, oldest first
        self._releases: list[tuple[str, Release]] = []  # each with its prefill replica

    def add(self, request: Request, offer: Offer) -> None:
        deadline = self._transfers.now + OFFER_SECONDS
        self._pulls[offer.request] = Pull(request, offer, self._intake.scheduler, deadline)

    def advance(self, root: bytes) -> list[tuple[str, Release]]:
        """Start what has room, and give up what cannot succeed. Return the messages to send."""
        transfers, has_room = self._transfers, True
        for pull in list(self._pulls.values()):
            offer, scheduler = pull.offer, self._intake.scheduler
            is_current = (offer.root, offer.epoch) == (root, transfers.epoch)
            if (
                scheduler is None
                or scheduler is not pull.scheduler
                or pull.request.id not in self._intake.arriving
                or not (offer.way and is_current and transfers.now < pull.deadline)
                or not (pull.ticket or transfers.can_issue(_kind(offer)))
            ):
                self._finish(pull, succeeded=False)
            elif not pull.ticket and has_room:
                has_room = self._start(pull, scheduler)
        releases, self._releases = self._releases, []
        return releases

    def _start(self, pull: Pull, scheduler: Scheduler) -> bool:
        """Reserve blocks and issue the copy. False if it must wait, as must those behind it."""
        request, offer, pool = pull.request, pull.offer, scheduler.pool
        copying = [other for other in self._pulls.values() if other.ticket]
        rows = len(scheduler.running) + scheduler.queue.num_waiting + len(copying)
        if len(copying) >= MAX_COPYING or rows >= scheduler.capacity.max_rows:
            return False
        size, groups = scheduler.capacity.block_size, scheduler.cache.groups
        update_keys(request, offer.root, size)
        pull.parents = keys = groups.needed(request.keys, offer.length)
        if groups.is_plain and request.prompt_length % size:
            request.tail = tail_key(offer.root, offer.request)
            keys[request.tail] = next(reversed(keys), b"")
        hits = pool.match(key for key in keys if key in pool)
        if not (missing := [key for key in keys if key not in pool]):
            self._finish(pull, succeeded=True)
            return True
        if any(missing[0] in other.blocks for other in copying):
            return True  # a group's shared prefix is copied once
        if len(missing) + pool.count_free(hits) + rows > pool.num_free:
            return False
        if not self._offloader.make_room_beside(hits, len(missing)):
            return False
        pool.hold(hits)
        blocks = [pool.allocate() for _ in missing]
        pool.hold(blocks)  # once for this, and once for the transfer, which may outlast it
        pull.hits, pull.blocks = hits, dict(zip(missing, blocks, strict=True))
        pull.deadline = self._transfers.now + self._transfers.patience
        theirs = dict(zip(keys, offer.blocks, strict=False))
        source = (offer.pool, [theirs[key] for key in missing]) if offer.pool else None
        pull.ticket = self._transfers.issue(
            _kind(offer), missing, blocks, [], source=source, trace=request.trace
        )
        return True

    def end_copy(self, pending: Pending, result: Transferred) -> None:
        for pull in [pull for pull in self._pulls.values() if pull.ticket == result.ticket]:
            copied = pending.wanted and result.count == len(pull.blocks)
            if copied and pull.offer.way == "direct":
                self._release(pull)
            else:
                self._finish(pull, copied)

    def confirm(self, answer: Released) -> None:
        if (pull := self._pulls.get(answer.request)) and pull.asked:
            self._finish(pull, answer.was_held)

    def _release(self, pull: Pull) -> None:
        if not pull.asked:
            pull.asked = True
            self._releases.append((pull.offer.replica, Release(pull.offer.request, self._replica)))

    def _finish(self, pull: Pull, succeeded: bool) -> None:
        del self._pulls[pull.offer.request]
        self._release(pull)
        succeeded &= pull.offer.epoch == self._transfers.epoch
        if pull.scheduler:
            pool = pull.scheduler.pool
            for key, block in pull.blocks.items() if succeeded else ():
                pool.publish(block, key, pull.parents[key])
            pool.release([*pull.hits, *pull.blocks.values()])
        if self._intake.let_in(pull.request) or succeeded:
            self.outcomes[pull.offer.way if succeeded and pull.offer.way else "recomputed"] += 1


def _kind(offer: Offer) -> TransferKind:
    return "pull" if offer.way == "direct" else "import"
