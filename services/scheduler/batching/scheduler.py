"""The scheduling policy for one incarnation: requests and results in, plans and deltas out.

There is no prefill or decode phase. Each request has tokens still to compute, and a step takes
them under one budget: decodes first, then chunks of prompts, then newly admitted requests.
API keys take turns (fairness.py), and within a key lower priority values go first.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from msgspec.structs import replace

from sluice.services.scheduler.batching import fairness
from sluice.services.scheduler.batching.budget import step_budget
from sluice.services.scheduler.batching.drafts import Drafted, add_drafts, commit_drafts
from sluice.services.scheduler.batching.grammars import GrammarIndex
from sluice.services.scheduler.batching.queue import PRIORITY, Lane, RequestQueue
from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.prefix_cache import PrefixCache
from sluice.services.scheduler.cache.tiers import Tiers
from sluice.services.scheduler.events import SchedulerObserver
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.messages import (
    Admit,
    Capacity,
    Delta,
    ErrorCode,
    FinishReason,
    Plan,
    RequestState,
    Result,
)
from sluice.shared.protocol.status import ReplicaStats

NON_FINITE = "The model's logits are not finite. Its weights overflow their number type."
# A step admits no more once its result would hold the routed experts of so many cached tokens.
MAX_ROUTED_TOKENS = 2**16


@dataclass
class StepInFlight:
    """A step that has been planned, and has no result yet."""

    runs: list[tuple[Request, int, int]] = field(default_factory=list)  # (request, serial, tokens)
    drafted: Drafted = field(default_factory=list)
    releases: list[list[int]] = field(default_factory=list)  # blocks that it may still write to
    tokens: int = 0
    # The tokens of each cached prefix whose routed experts it reports, by their start and end.
    routed: dict[tuple[int, int], int] = field(default_factory=dict)


class Committed(NamedTuple):
    """What one step's result did to the requests."""

    deltas: list[tuple[Request, Delta]]
    # Those that go on at a decode replica, each with its prompt's blocks, which are still held.
    prefilled: list[tuple[Request, list[int]]]
    prefixes: list[bytes]  # to which the deltas' extras refer


class Scheduler:
    """Plans each step's batch, and commits its result."""

    def __init__(
        self,
        incarnation: str,
        capacity: Capacity,
        root_key: bytes | None,
        tiers: Tiers,
        stats: ReplicaStats,
        observer: SchedulerObserver,
    ) -> None:
        """With no root key, nothing is cached."""
        self.incarnation = incarnation
        self.capacity = capacity
        self.pool = BlockPool(capacity.num_blocks)
        self.grammars = GrammarIndex(incarnation)
        self.queue = RequestQueue(capacity.max_rows)
        self.running: dict[int, Request] = {}  # by row, oldest first
        self.in_flight: deque[StepInFlight] = deque()
        self.next_step = 0
        self._stats = stats
        self._observer = observer
        self._cache = PrefixCache(self.pool, capacity.block_size, root_key, tiers)
        self._tiers = tiers
        self._free_rows = list(reversed(range(capacity.max_rows)))
        self._released_rows: list[int] = []  # these two wait for the next plan that runs any row
        self._grown: dict[int, int] = {}  # the block that each row was given
        self._serials = count()
        self._was_idle = True

    def add(self, request: Request) -> None:
        assert request.limit <= self.capacity.max_request_tokens
        self.queue.add(request)
        self.grammars.hold(request)

    def remove(self, request: Request) -> None:
        self.grammars.release(request)
        self.queue.remove(request)
        if request.serial >= 0:
            self._vacate(request)
        self._was_idle |= not self.queue

    def rest(self) -> None:
        """Take note of a pause, so that the worker's wait does not count as starvation."""
        self._was_idle = True

    def clear_prefixes(self) -> None:
        self._cache.clear(list(self.running.values()))

    def change_weights(self, root_key: bytes | None, requests: Iterable[Request]) -> None:
        """Go on under new weights. Running requests keep their KV, and publish none of it.

        One that has no token yet starts over, or its reply would name the new weights alone.
        """
        assert not self.in_flight
        self._cache.change_root(root_key, list(self.running.values()))
        for request in requests:
            if request.serial >= 0 and not request.num_output:
                self._preempt(request)
            if request.serial < 0:
                request.restart()
            request.keys, request.tail = [], None

    def make_room(self, count: int, hits: list[int]) -> bool:
        """Empty `count` free blocks other than `hits`. False if that has to wait for a save."""
        if self.pool.num_empty >= count:
            return True
        self.pool.hold(hits)
        has_room = self._tiers.offloader.make_room(count)
        self.pool.release(hits)
        return has_room

    def why_waiting(self, request: Request) -> RequestState:
        """What a request with no row is waiting for."""
        if self._cache.is_coming(request.awaits):
            return "fetching" if request.awaits in self._tiers.transfers.awaited else "prefix"
        return "queued" if self.grammars.is_ready(request) else "grammar"

    # Planning

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run until a message comes."""
        plan, step = Plan(self.incarnation, self.next_step), StepInFlight()
        if len(self.queue) > 1:
            self._make_way()
        all_have_room = self._grow_running()

        decodes, prefills, size = [], [], self.capacity.block_size
        for request in self.running.values():
            if request.planned < len(request.tokens) - 1:
                prefills.append(request)
            elif request.limit - 1 > request.planned < len(request.blocks) * size:
                decodes.append(request)
        decodes = self.grammars.runnable(decodes)
        budget = step_budget(self.capacity, len(decodes), self._backlog(prefills, self.queue))
        decodes = decodes[:budget]  # these are most of the work, so they skip `_run`
        for request in decodes:
            request.planned += 1
        plan.rows, plan.counts = [request.row for request in decodes], [1] * len(decodes)
        step.runs = [(request, request.serial, 1) for request in decodes]
        if prefills or self.queue.num_waiting:
            self._plan_prompts(prefills, budget - len(decodes), all_have_room, plan, step)

        if not plan.rows:
            return None
        plan.release, self._released_rows = self._released_rows, []
        plan.grow, self._grown = list(self._grown.items()), {}
        plan.after_idle, self._was_idle = self._was_idle, False
        step.tokens = sum(plan.counts)
        if self.capacity.max_drafts:
            offloader = self._tiers.offloader
            step.drafted = add_drafts(plan, decodes, self.capacity, self.pool, offloader)
        self.in_flight.append(step)
        self.next_step += 1
        return plan

    def _backlog(self, prefills: list[Request], lanes: Iterable[Lane]) -> Iterator[int]:
        """The tokens left of each prompt that could run."""
        yield from (len(request.tokens) - request.planned for request in prefills)
        for lane in lanes:
            rows = min(len(self._free_rows), max(lane.quota - len(lane.running), 0))
            yield from (len(request.tokens) for request in islice(lane.waiting, rows))

    def _room(self, request: Request) -> int:
        return len(request.blocks) * self.capacity.block_size

    def _run(self, request: Request, budget: int, plan: Plan, step: StepInFlight) -> int:
        tokens = min(len(request.tokens) - request.planned, budget)
        request.planned += tokens
        plan.rows.append(request.row)
        plan.counts.append(tokens)
        step.runs.append((request, request.serial, tokens))
        return tokens

    def _grow_running(self) -> bool:
        """Give a block to each row that has filled its last, oldest first. True if all got one."""
        size = self.capacity.block_size
        at_border = [request for request in self.running.values() if not request.planned % size]
        full = [r for r in at_border if len(r.blocks) * size == r.planned < r.limit - 1]
        all_have_room = True
        for request in sorted(full, key=PRIORITY):
            while not self.pool.num_free and request.serial >= 0:
                if self._blocks_are_coming():
                    return False
                lanes = fairness.in_turn(lane for lane in self.queue if lane.running)
                self._preempt(lanes[-1].last)
            if request.serial < 0:
                all_have_room = False
            elif self.pool.num_empty or self._tiers.offloader.make_room(1):
                request.blocks.append(self.pool.allocate())
                self._grown[request.row] = request.blocks[-1]
            else:
                return False
        return all_have_room

    def _blocks_are_coming(self) -> bool:
        """Whether the steps in flight will give blocks back, or end a request that holds some."""
        return any(step.releases for step in self.in_flight) or any(
            request.planned == request.limit - 1 for request in self.running.values()
        )

    def _preempt(self, request: Request) -> None:
        self._vacate(request)
        self.queue[request].requeue(request)
        self._stats.preemptions += 1
        self._observer.queued(request, "preempted")

    def _make_way(self) -> None:
        """Preempt the lanes that have more than their part, for those that lack rows or blocks."""
        lanes = list(self.queue)
        rows = min(self.capacity.max_rows, self.capacity.max_step_tokens)
        fairness.set_quotas(lanes, rows, self._is_ready)
        if not self.queue.num_waiting:
            return
        for request in fairness.rows_to_take(lanes, rows):
            self._preempt(request)
        for lane in fairness.in_turn(lane for lane in lanes if lane.lacks_blocks):
            if len(lane.running) < lane.quota:
                self._take_blocks_for(lane, lanes)

    def _take_blocks_for(self, lane: Lane, lanes: list[Lane]) -> None:
        if (request := next(filter(self._is_ready, lane.waiting), None)) is None:
            return
        hits = self._cache.match(request)
        victims = fairness.blocks_to_take(lanes, lane, self._blocks_for(request))
        coming = sum(self.pool.count_unshared(b) for step in self.in_flight for b in step.releases)
        while self._shortfall(request, hits) > coming and (victim := next(victims, None)):
            if victim.computed < victim.planned:
                coming += self.pool.count_unshared(victim.blocks)
            self._preempt(victim)

    def _plan_prompts(
        self, prefills: list[Request], budget: int, may_admit: bool, plan: Plan, step: StepInFlight
    ) -> None:
        """Give each lane its part of the budget: for its running prompts, then for new ones."""
        own: dict[Lane, list[Request]] = {lane: [] for lane in self.queue if lane.num_waiting}
        for request in sorted(prefills, key=PRIORITY):
            own.setdefault(self.queue[request], []).append(request)
        lanes, backlogs, caps = fairness.in_turn(own), {}, {}
        if len(self.queue) > 1:
            backlogs = {lane: sum(self._backlog(own[lane], [lane])) for lane in lanes}
            caps = fairness.prefill_caps(list(self.queue), backlogs, self.capacity)
        is_blocked = False
        for lane in lanes:
            backlogs.pop(lane, None)
            later = [tokens for peer, tokens in backlogs.items() if peer.is_batch == lane.is_batch]
            share = left = min(fairness.prefill_share(budget, later), caps.get(lane, budget))
            for request in own[lane]:
                left -= self._run(request, left, plan, step) if left else 0
            # Blocks gather for a request that does not fit. Only a key with no row passes it.
            if may_admit and not (is_blocked and (lane.running or lane.is_batch)):
                left = self._admit_waiting(lane, left, plan, step)
                is_blocked |= lane.lacks_blocks
            budget -= share - left

    def _admit_waiting(self, lane: Lane, budget: int, plan: Plan, step: StepInFlight) -> int:
        """Admit a lane's waiting requests in order, and return the budget that is left.

        One that waits for a grammar or for a prefix is passed over.
        """
        rows, admitted = min(len(self._free_rows), lane.quota - len(lane.running)), list[Request]()
        lane.lacks_blocks &= not budget
        for request in lane.waiting:
            if not budget or len(admitted) >= rows or self._tiers.is_busy:
                break
            if step.routed and sum(step.routed.values()) >= MAX_ROUTED_TOKENS:
                break
            if not self._is_ready(request):
                continue
            hits = self._cache.match(request)
            if self._cache.is_coming(request.awaits):
                self._observer.passed_over(request)
                continue
            lane.lacks_blocks = self._shortfall(request, hits) + self._tiers.promised > 0
            if lane.lacks_blocks:
                break
            if not self.make_room(self._blocks_for(request) - len(hits), hits):
                self._tiers.keep_on_host(request.keys[len(hits) :])
                lane.lacks_blocks = True
                break
            if self._tiers.fetch(request, hits):
                self._observer.passed_over(request)
            else:
                if hits and (start := request.params.routed_from) is not None:
                    step.routed[start, hits[-1]] = max(
                        len(hits) * self.capacity.block_size - start, 0
                    )
                plan.admit.append(self._admit(request, hits))
                self._observer.admitted(request, plan.admit[-1], plan.step)
                budget -= self._run(request, budget, plan, step)
                admitted.append(request)
        for request in admitted:
            self.queue.start(request)
        return budget

    def _is_ready(self, request: Request) -> bool:
        return not self._cache.is_coming(request.awaits) and self.grammars.is_ready(request)

    def _blocks_for(self, request: Request) -> int:
        return -(-len(request.tokens) // self.capacity.block_size)

    def _shortfall(self, request: Request, hits: list[int]) -> int:
        """Blocks lacking for all its known tokens, with one to spare for each running row."""
        new = self._blocks_for(request) - len(hits)
        return new + self.pool.count_free(hits) + len(self.running) - self.pool.num_free

    def _admit(self, request: Request, hits: list[int]) -> Admit:
        self.pool.hold(hits)
        self._cache.begin(request, len(hits))
        request.blocks = hits
        request.probe_from = request.load_from = 0
        request.drafts = request.unused = 0
        request.computed = request.planned = self._room(request)
        if not request.num_output:
            request.cached_tokens = request.computed
        is_next = len(hits) == request.prompt_length // self.capacity.block_size
        if request.tail and is_next and (tail := self.pool.take(request.tail)):
            request.blocks.append(tail)
            request.computed = request.planned = request.prompt_length
        while self._room(request) < len(request.tokens):
            request.blocks.append(self.pool.allocate())
        request.row, request.serial = self._free_rows.pop(), next(self._serials)
        self.running[request.row] = request
        return Admit(
            request.row,
            request.serial,
            list(request.tokens),
            request.computed,
            request.limit,
            list(request.blocks),
            request.params if request.grammar is None else replace(request.params, grammar=None),
            request.prompt_length,
            request.grammar,
            request.score_from,
        )

    def _vacate(self, request: Request) -> None:
        """Free a request's row at once, as plans run in order, and its blocks after its steps."""
        del self.running[request.row]
        self._free_rows.append(request.row)
        self._released_rows.append(request.row)
        self._grown.pop(request.row, None)
        self._cache.end(request)
        if request.computed < request.planned:
            self.in_flight[-1].releases.append(request.blocks)
        else:
            self.pool.release(request.blocks)
        request.serial, request.blocks = -1, []

    # Committing

    def expects(self, result: Result) -> bool:
        oldest = self.next_step - len(self.in_flight)
        return bool(self.in_flight) and (result.incarnation, result.step) == (
            self.incarnation,
            oldest,
        )

    def commit(self, result: Result) -> Committed:
        """Apply the result of the oldest step in flight."""
        assert self.expects(result)
        committed = Committed([], [], result.prefixes)
        # First, so that none of this step's blocks is published: they may hold NaN, even those
        # before the token that caused it.
        for row, serial in result.non_finite:
            if owner := self._owner(row, serial):
                self._stats.non_finite += 1
                committed.deltas.append((owner, _failure(owner, NON_FINITE, "non_finite_logits")))
                self.remove(owner)
        self._stats.steps += 1
        self._stats.step_tokens += self.in_flight[0].tokens
        self._commit_kv(self.in_flight.popleft(), result)
        self._commit_tokens(result, committed)
        self._stats.gpu_time += result.gpu_time
        self._stats.starved_time += result.starved_time
        self._observer.committed(result)
        return committed

    def _commit_kv(self, step: StepInFlight, result: Result) -> None:
        size = self.capacity.block_size
        if step.tokens > 2 * len(step.runs):  # mostly prefill
            self._tiers.costs.see_prefill(step.tokens, result.gpu_time)
        if self.capacity.max_drafts:
            commit_drafts(step.drafted, result, self.running, self.capacity.max_drafts, self._stats)
        for request, serial, tokens in step.runs:
            if request.serial == serial:
                request.computed += tokens
                if request.computed // size > request.published and request.may_publish:
                    self._cache.publish(request)
        for blocks in step.releases:
            self.pool.release(blocks)

    def _commit_tokens(self, result: Result, committed: Committed) -> None:
        deltas = committed.deltas
        for row, serial, scores in result.scores:
            if owner := self._owner(row, serial):
                owner.add_scores(scores)
        owners = map(self.running.get, result.rows)
        for index, (owner, serial, finish) in enumerate(
            zip(owners, result.serials, result.finishes, strict=True)
        ):
            if owner is None or owner.serial != serial:  # as `_owner`, with no call for each token
                continue
            if index in result.errors:
                if self.grammars.retry(owner):
                    self._preempt(owner)
                    continue
                code: ErrorCode = "no_token_allowed" if owner.grammar is None else "invalid_grammar"
                deltas.append((owner, _failure(owner, result.errors[index], code)))
            elif owner.handoff and finish != "stop":  # its row ends here, and the request goes on
                deltas.append((owner, _take_token(owner, result, index, None)))
                self.pool.hold(owner.blocks)
                committed.prefilled.append((owner, owner.blocks))
            else:
                deltas.append((owner, _take_token(owner, result, index, finish)))
                if not finish:
                    continue
            self.remove(owner)

    def _owner(self, row: int, serial: int) -> Request | None:
        """The request in a row. None if it was aborted or preempted after its step was planned."""
        owner = self.running.get(row)
        return owner if owner and owner.serial == serial else None


def _failure(request: Request, error: str, code: ErrorCode) -> Delta:
    position, cached = request.num_output, request.cached_tokens
    return Delta(request.id, position, [], [], None, cached, "error", error, code=code)


def _take_token(request: Request, result: Result, index: int, finish: FinishReason | None) -> Delta:
    position, cached = len(request.tokens) - request.prompt_length, request.cached_tokens
    token, top = result.tokens[index], result.top_logprobs.get(index)
    request.tokens.append(token)
    scores, request.scores = request.scores, None
    return Delta(
        request.id,
        position,
        [token],
        [result.logprobs[index]],
        None if top is None else [top],
        cached,
        finish,
        prompt_scores=scores,
        extras=[result.extras[index]] if result.extras else None,
    )
