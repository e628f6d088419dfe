"""A prefill replica's side of a handoff: it keeps a prompt's KV until a decode replica has it.

    direct   first token, Offer ──▶ the other side copies from this pool ──▶ Release ──▶ Released
    store    first token ──▶ export ──▶ Offer ──▶ the other side imports ──▶ Release

An Offer goes by way of the gateway, which makes the next attempt of it. Blocks are not kept for
ever, so a direct copy counts only if the answer to its Release says that they were still held.

A model with windows or recurrent state offers its longest hit instead, once the prompt's snapshot
has been taken. The decode replica computes the few tokens after that.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from sluice.services.scheduler.batching.scheduler import Scheduler
from sluice.services.scheduler.cache.block_keys import tail_key
from sluice.services.scheduler.cache.transfers import Pending, Transfers
from sluice.services.scheduler.intake import Intake, named
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.transfers import OFFER_SECONDS, Offer, Transferred


@dataclass
class Held:
    """A prefilled request, and the blocks that are kept for its decode replica."""

    request: Request
    scheduler: Scheduler
    root: bytes
    blocks: list[int]
    deadline: float
    is_settled: bool = False  # False until it is known what there is to offer
    export: tuple[str, Offer] | None = None  # its ticket, and what is offered once it is done

    def let_go(self) -> None:
        self.scheduler.pool.release(self.blocks)
        self.blocks = []


class PrefillSide:
    """Offers each prefilled prompt's KV, and holds its blocks until they are released."""

    def __init__(self, replica: str, transfers: Transfers, intake: Intake) -> None:
        self.held: dict[str, Held] = {}
        self._replica = replica
        self._transfers = transfers
        self._intake = intake

    def offer(self, request: Request, blocks: list[int], scheduler: Scheduler, root: bytes) -> None:
        """Take over the hold on a request's blocks, and tell its gateway how they can be had."""
        deadline = self._transfers.now + self._transfers.patience
        held = self.held[request.id] = Held(request, scheduler, root, blocks, deadline)
        self._settle(held)

    def offer_settled(self) -> None:
        """Make the offers that have waited for a snapshot, if that has now come or cannot."""
        for held in self.held.values():
            if not held.is_settled:
                self._settle(held)

    def _send(self, request: Request, offer: Offer) -> None:
        self._intake.output_for(request.gateway).offers.append(offer)

    def _settle(self, held: Held) -> None:
        request, cache = held.request, held.scheduler.cache
        if not (request.may_publish and held.blocks):
            self._offer_nothing(held)
        elif cache.groups.is_plain:
            length = request.prompt_length // held.scheduler.capacity.block_size
            keys = [*request.keys[:length], tail_key(held.root, request.id)]
            self._offer(held, keys[: len(held.blocks)], length)
        else:
            hit = cache.match(request)
            if request.awaits in cache.snapshots.coming and self._transfers.now < held.deadline:
                return
            held.scheduler.pool.hold(hit.blocks)
            held.let_go()
            held.blocks = hit.blocks
            self._offer(held, list(cache.groups.needed(request.keys, hit.length)), hit.length)
        held.is_settled = True

    def _offer(self, held: Held, keys: list[bytes], length: int) -> None:
        request, transfers, epoch = held.request, self._transfers, self._transfers.epoch
        held.deadline = transfers.now + OFFER_SECONDS
        if epoch is None or not keys:
            return self._offer_nothing(held)
        offer = Offer(request.id, self._replica, request.handoff, held.root, epoch, length=length)
        if request.handoff == "direct":
            self._send(request, replace(offer, pool=transfers.assignment.pool, blocks=held.blocks))
        elif transfers.can_issue("export"):
            # It takes over the hold.
            ticket = transfers.issue("export", keys, held.blocks, [], trace=request.trace)
            held.blocks, held.deadline = [], transfers.now + transfers.patience
            held.export = ticket, offer
        else:
            self._offer_nothing(held)

    def _offer_nothing(self, held: Held) -> None:
        held.let_go()
        held.export, held.deadline = None, self._transfers.now + OFFER_SECONDS
        self._send(held.request, Offer(held.request.id, self._replica))

    def end_export(self, pending: Pending, result: Transferred) -> None:
        for held in self.held.values():
            if held.export and held.export[0] == result.ticket:
                if pending.wanted and result.outcome == "done":
                    self._send(held.request, held.export[1])
                    held.export, held.deadline = None, self._transfers.now + OFFER_SECONDS
                else:
                    self._offer_nothing(held)

    def release(self, request: str) -> bool:
        """Let go of a request's blocks. True if they were held until now."""
        if (held := self.held.pop(request, None)) is None:
            return False
        had_blocks = bool(held.blocks)
        held.let_go()
        return had_blocks

    def withdraw(self) -> None:
        """Let go of every block, as the pool is cleared or gone."""
        for held in self.held.values():
            held.let_go()

    def abort(self, names: list[str] | None) -> None:
        for request in named((held.request for held in self.held.values()), names):
            self.release(request.id)
            self._intake.report(request, "abort")

    def forget_gateway(self, gateway: str) -> None:
        for name in [name for name, held in self.held.items() if held.request.gateway == gateway]:
            self.release(name)

    def advance(self) -> None:
        """Give up the exports and the offers that are overdue."""
        for held in [held for held in self.held.values() if held.deadline <= self._transfers.now]:
            if held.export:
                self._offer_nothing(held)
            elif held.is_settled:
                self.release(held.request.id)
