"""How many drafts each row runs. The worker makes and checks them (`kernels/reference/drafts.py`).

A row drafts after every token, at little cost, and the result says whether the first draft
was right. So a row whose drafts miss runs none, and starts again as soon as they hit.
"""

from collections import Counter

from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.offload import Offloader
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.messages import Capacity, Plan, Result
from sluice.shared.protocol.status import ReplicaStats

Drafted = list[tuple[Request, int, int]]  # (request, serial, drafts)


def add_drafts(
    plan: Plan, requests: list[Request], capacity: Capacity, pool: BlockPool, offloader: Offloader
) -> Drafted:
    """Lengthen the runs of decoding requests, which come first in the plan, with what is spare."""
    spare = min(capacity.max_step_tokens - sum(plan.counts), capacity.max_draws - len(plan.rows))
    drafted = []
    for run, request in enumerate(requests):
        if request.unused:
            plan.rewind.append((request.row, request.unused))
            request.unused = 0
        wanted = min(request.drafts, spare, request.limit - 1 - request.planned)
        while _room(request, capacity) < wanted and pool.num_free > len(plan.rows):
            if not offloader.make_room(1):
                break
            request.blocks.append(pool.allocate())
            plan.grow.append((request.row, request.blocks[-1]))
        if count := min(wanted, _room(request, capacity)):
            plan.counts[run] += count
            request.planned += count
            spare -= count
            drafted.append((request, request.serial, count))
    return drafted


def commit_drafts(
    drafted: Drafted, result: Result, running: dict[int, Request], most: int, stats: ReplicaStats
) -> None:
    """Count the drafts that were right as computed, and take the rest back from what is planned."""
    made, guessed = Counter(zip(result.rows, result.serials, strict=True)), set(result.guessed)
    for request, serial, count in drafted:
        if request.serial == serial:
            kept = made[request.row, serial] - 1
            request.computed += kept
            request.planned -= count - kept
            request.unused += count - kept
            stats.drafts_run += count
            stats.drafts_kept += kept
    for row, serial in made:
        if (owner := running.get(row)) and owner.serial == serial:
            hit = row in guessed and _may_draft(owner)
            owner.drafts = min(2 * owner.drafts + 1, most) if hit else owner.drafts // 2


def _room(request: Request, capacity: Capacity) -> int:
    return len(request.blocks) * capacity.block_size - request.planned


def _may_draft(request: Request) -> bool:
    return request.num_output >= request.params.adjusted_tokens(request.grammar is not None)
