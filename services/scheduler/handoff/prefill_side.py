"""A prefill replica's side of a handoff: it keeps a prompt's KV until a decode replica has it.

    direct   first token, Offer ──▶ the other side copies from this pool ──▶ Release ──▶ Released
    store    first token ──▶ export ──▶ Offer ──▶ the other side imports ──▶ Release

An Offer goes by way of the gateway, which makes the next attempt of it. Blocks are not kept for
ever, so a direct copy counts only if the answer to its Release says that they were still held.
"""

from dataclasses import dataclass

from sluice.services.scheduler.batching.scheduler import Scheduler
from sluice.services.scheduler.cache.block_keys import tail_key
from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.transfers import Pending, Transfers
from sluice.services.scheduler.intake import Intake, named
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.transfers import OFFER_SECONDS, Offer, Transferred


@dataclass
class Held:
    """A prefilled request, and the blocks that are kept for its decode replica."""

    request: Request
    pool: BlockPool
    blocks: list[int]
    deadline: float = 0.0
    export: tuple[str, Offer] | None = None  # its ticket, and what is offered once it is done

    def let_go(self) -> None:
        self.pool.release(self.blocks)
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
        held = self.held[request.id] = Held(request, scheduler.pool, blocks)
        self._offer(held, root, scheduler.capacity.block_size)

    def _send(self, request: Request, offer: Offer) -> None:
        self._intake.output_for(request.gateway).offers.append(offer)

    def _offer(self, held: Held, root: bytes, block_size: int) -> None:
        request, transfers = held.request, self._transfers
        held.deadline, epoch = transfers.now + OFFER_SECONDS, transfers.epoch
        full = request.prompt_length // block_size
        is_stale = not request.may_publish
        if epoch is not None and not is_stale and request.handoff == "direct":
            pool = transfers.assignment.pool
            offer = Offer(request.id, self._replica, "direct", root, epoch, pool, held.blocks)
            self._send(request, offer)
        elif epoch is not None and not is_stale and transfers.can_issue("export"):
            keys = [*request.keys[:full], tail_key(root, request.id)][: len(held.blocks)]
            # It takes over the hold.
            ticket = transfers.issue("export", keys, held.blocks, [], trace=request.trace)
            held.blocks, held.deadline = [], transfers.now + transfers.patience
            held.export = ticket, Offer(request.id, self._replica, "store", root, epoch)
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
            else:
                self.release(held.request.id)
