"""How many drafts each row runs. The worker makes and checks them (`kernels/reference/drafts.py`).

A row drafts after every token, at little cost, and the result says whether the first draft
was right. So a row whose drafts miss runs none, and starts again as soon as they hit.
"""

from collections import Counter

from sluice.services.scheduler.batching.running import RunningRequests, Runs
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.messages import Capacity, Plan, Result
from sluice.shared.protocol.status import ReplicaStats


def add_drafts(
    plan: Plan, requests: list[Request], capacity: Capacity, running: RunningRequests
) -> Runs:
    """Lengthen the runs of decoding requests, which come first in the plan, with what is spare."""
    spare = min(capacity.max_step_tokens - sum(plan.counts), capacity.max_draws - len(plan.rows))
    drafted = []
    for run, request in enumerate(requests):
        if request.unused:
            plan.rewind.append((request.row, request.unused))
            request.unused = 0
        wanted = min(request.drafts, spare, request.limit - 1 - request.planned)
        if count := running.grow_if_spare(request, wanted, len(plan.rows)):
            plan.counts[run] += count
            request.planned += count
            spare -= count
            drafted.append((request, request.serial, count))
    return drafted


def commit_drafts(
    drafted: Runs, result: Result, running: dict[int, Request], most: int, stats: ReplicaStats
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


def _may_draft(request: Request) -> bool:
    return request.num_output >= request.params.adjusted_tokens(request.grammar is not None)
