"""Deals the vision tower's work out over steps, so that no image holds up the streams for long.

Work is counted in prompt tokens, and comes out of a step's budget. Images are encoded one after
another, as the worker has the memory for one, and API keys take turns image by image.
"""

from collections import deque

from sluice.services.scheduler.attachments.table import AttachmentTable, Resident
from sluice.shared.protocol.attachments import TileWork

LEAST_WORK = 1e-3  # that is left for another step, so that only a finished image has a share of 1


class EncodingQueue:
    """The images whose bytes the worker has, until plans have covered all of their work."""

    def __init__(self, table: AttachmentTable, work: TileWork) -> None:
        self._table = table
        self._work = work
        self._turns: dict[str, deque[Resident]] = {}  # by tenant, in turn
        self._left: dict[int, float] = {}  # of each one's work, by id

    @property
    def backlog(self) -> int:
        return round(sum(self._left.values()))

    def add(self, resident: Resident) -> None:
        if not (work := self._work.of(resident.size)):
            resident.state = "ready"
            return
        resident.state, self._left[resident.id] = "advancing", work
        self._turns.setdefault(resident.tenant, deque()).append(resident)

    def plan(self, budget: float, shares: list[tuple[int, float]]) -> float:
        """Fill a plan's `encode`, and return the budget that it takes."""
        spent = 0.0
        while self._turns and spent < budget:
            tenant, own = next(iter(self._turns.items()))
            if (resident := own[0]).id in self._table.by_id:  # or all its requests have gone
                if (left := self._left[resident.id] - (budget - spent)) > LEAST_WORK:
                    self._left[resident.id] = left
                    shares.append((resident.id, 1 - left / self._work.of(resident.size)))
                    return budget
                spent += self._left[resident.id]
                shares.append((resident.id, 1.0))
            del self._left[own.popleft().id], self._turns[tenant]
            if own:
                self._turns[tenant] = own
        return spent

    def end_plan(self, shares: list[tuple[int, float]]) -> None:
        """Make the images that a plan has finished ready for the next.

        Any sooner, their requests would miss this plan's sharing out of rows, and lose them again.
        """
        for id, share in shares:
            if share == 1 and (resident := self._table.by_id.get(id)):
                resident.state = "ready"
