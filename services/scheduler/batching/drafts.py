"""How many drafts each row runs. The worker makes and checks them (`kernels/drafts.py`).

A draft is run only if it raises the step's tokens a second: its chance of being kept, over what it
costs, must beat the step's tokens over the step's time. So a lone row runs even poor drafts, a busy
step only good ones, and a full step none. The chances are measured for each row, and the worker
gives the costs.

    plan N     asks for drafts, which the worker makes once the step has drawn
    plan N+1   runs some of them. Its result says if the first was right, even if none was run
    later      a plan takes back the positions of those that were wrong
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256

import msgspec

from sluice.services.scheduler.batching.running import RunningRequests, StepInFlight
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.messages import Capacity, Plan, Result
from sluice.shared.protocol.status import ReplicaStats

LEAST_CHANCE = 0.05  # below this a draft is not worth even planning
MARGIN = 1.6  # by which a draft must seem to pay: trials are few, and a batch awaits its last row
MEMORY = 8  # trials over which a row's chances are averaged
PROBE_STEPS = 32  # a draft head that does not pay is tried again after so many
PATIENCE, LOOKUP_STEPS = 32, 8  # lookups that all missed for so many steps run once in so many
CONTEXT_SHARE = 0.2  # of its row's KV, which a draft reads again, if mostly from the card's cache
MASK_COST = 0.01  # of a grammar's mask for a draft, in the units of `StepCosts`


@dataclass(slots=True)
class Chance:
    """How often something has lately come true: the mean at first, and then a moving average."""

    value: float
    trials: int = 1
    memory: int = MEMORY

    def see(self, outcome: float) -> None:
        self.trials = min(self.trials + 1, self.memory)
        self.value += (outcome - self.value) / self.trials


@dataclass(slots=True)
class Acceptance:
    """The chances that a row's first draft is right, and that one after a right one is."""

    first: Chance
    onward: Chance = field(default_factory=lambda: Chance(0.5))

    def see(self, guessed: bool, kept: int, count: int) -> None:
        self.first.see(guessed)
        for _ in range(kept - 1):
            self.onward.see(1)
        if 0 < kept < count:
            self.onward.see(0)
        elif guessed and count <= 1:  # no later draft was tried, so let it be tried again
            self.onward.see(self.first.value)


class DraftPlanner:
    """Adds drafts to plans, and measures their acceptance from the results."""

    def __init__(
        self,
        capacity: Capacity,
        running: RunningRequests,
        stats: ReplicaStats,
        may_draft: Callable[[Request], bool],
    ) -> None:
        self._capacity, self._costs = capacity, capacity.step_costs
        self._running, self._stats, self._may_draft = running, stats, may_draft
        # New rows start from all rows' chance. A lookup proves itself first, at no cost.
        self._typical = Chance(0.5 if self._costs.draft_pass else 0.0, memory=MEMORY**2)
        self._by_row: dict[int, Acceptance] = {}
        self._ready: dict[int, int] = {}  # the serials of the rows that have drafts...
        self._depth = 0  # ...and how many each has
        self._last_hope = 0  # the last step that admitted a row, or whose token a draft had guessed
        self._rewinds: list[tuple[Request, int, int]] = []  # (request, serial, wrong drafts)

    def add(self, plan: Plan, step: StepInFlight, decodes: list[Request]) -> None:
        """Lengthen the runs of decoding requests, which come first in the plan."""
        capacity, running = self._capacity, self._running
        for admit in plan.admit:
            admit.scope = _scope_of(running.by_row[admit.row])
            self._by_row[admit.row] = Acceptance(Chance(self._typical.value))
            self._last_hope = plan.step
        plan.rewind = [(r.row, wrong) for r, serial, wrong in self._rewinds if r.serial == serial]
        self._rewinds = []
        spare = min(capacity.max_step_tokens, capacity.max_draws) - step.tokens
        if spare <= 0 or not plan.rows:
            self._ready = {}
            return
        wanted = self._choose(decodes, step.tokens, spare)
        for run, request in enumerate(decodes if self._ready else ()):
            if self._ready.get(request.row) == request.serial:
                count = min(wanted.get(run, 0), self._depth, request.limit - 1 - request.planned)
                if count and (count := running.grow_if_spare(request, count, len(plan.rows))):
                    plan.counts[run] += count
                    request.planned += count
                step.drafted.append((request, request.serial, count))
        self._depth = plan.draft_depth = max(wanted.values(), default=int(self._probes(plan.step)))
        drawing = (request for request, _, _ in step.runs if request.planned >= len(request.tokens))
        self._ready = {request.row: request.serial for request in drawing} if self._depth else {}

    def commit(self, step: StepInFlight, result: Result) -> None:
        """Count the drafts that were right as computed, and take the rest back."""
        made, guessed = Counter(result.rows), set(result.guessed)
        if guessed:
            self._last_hope = max(self._last_hope, result.step)
        for request, serial, count in step.drafted:
            if request.serial != serial:
                continue
            kept, hit = made[request.row] - 1, request.row in guessed
            self._by_row[request.row].see(hit, kept, count)
            self._typical.see(hit)
            if count:
                request.computed += kept
                self._stats.drafts_run += count
                self._stats.drafts_kept += kept
            if kept < count:
                request.planned -= count - kept
                self._rewinds.append((request, serial, count - kept))

    def _probes(self, step: int) -> bool:
        """Tell whether a step that wants no drafts still makes some, to measure their chance."""
        if self._costs.draft_pass:
            return step % PROBE_STEPS == 0
        return step - self._last_hope < PATIENCE or step % LOOKUP_STEPS == 0

    def _choose(self, decodes: list[Request], tokens: int, spare: int) -> dict[int, int]:
        """Choose how many drafts each run should have: first drafts first, and the best first."""
        costs, by_row, counts = self._costs, self._by_row, dict[int, int]()
        hopeful = [
            (chance, run)
            for run, request in enumerate(decodes)
            if (chance := by_row[request.row].first.value) >= LEAST_CHANCE
            and self._may_draft(request)
        ]
        if not hopeful:
            return counts
        made = float(len(decodes))
        time = costs.of_tokens(tokens) + costs.context * sum(r.planned for r in decodes)
        for depth in range(1, self._capacity.max_drafts + 1):
            before, most = costs.of_tokens(tokens), max(min(len(hopeful), spare), 1)
            chosen, gained, spent = [], 0.0, costs.draft_pass - before
            marginal = (costs.of_tokens(tokens + most) - before) / most
            for chance, run in sorted(hopeful, reverse=True)[:spare]:
                request = decodes[run]
                cost = CONTEXT_SHARE * costs.context * request.planned
                cost += 0 if request.grammar is None else MASK_COST
                if chance >= LEAST_CHANCE and chance * time > MARGIN * made * (marginal + cost):
                    chosen.append((chance * by_row[request.row].onward.value, run))
                    gained, spent = gained + chance, spent + cost
            spent += costs.of_tokens(tokens + len(chosen))
            if not chosen or gained * time <= made * spent:
                break
            counts.update((run, depth) for _, run in chosen)
            hopeful, made, time = chosen, made + gained, time + spent
            tokens, spare = tokens + len(chosen), spare - len(chosen)
        return counts


def _scope_of(request: Request) -> bytes:
    return sha256(msgspec.msgpack.encode([request.tenant, request.salt])).digest()[:16]
