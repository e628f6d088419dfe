"""The scheduling policy for one incarnation: requests and results in, plans and deltas out.

There is no prefill or decode phase. Each request has tokens still to compute, and a step takes
them under one budget: decodes first, then chunks of prompts, then newly admitted requests.
API keys take turns (fairness.py), and within a key lower priority values go first.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from sluice.services.scheduler.attachments.index import AttachmentIndex
from sluice.services.scheduler.batching import fairness, whole_images
from sluice.services.scheduler.batching.budget import step_budget
from sluice.services.scheduler.batching.commit import Committed, Committer
from sluice.services.scheduler.batching.drafts import DraftPlanner
from sluice.services.scheduler.batching.queue import PRIORITY, Lane, RequestQueue
from sluice.services.scheduler.batching.running import RunningRequests, StepInFlight
from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.prefix_cache import PrefixCache
from sluice.services.scheduler.cache.tiers import Tiers
from sluice.services.scheduler.events import SchedulerObserver
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.messages import Capacity, Plan, RequestState, Result
from sluice.shared.protocol.status import ReplicaStats

# A step admits no more once its result would hold the routed experts of so many cached tokens.
MAX_ROUTED_TOKENS = 2**16
MOST_MATCHED = 8  # waiting requests whose cached prefixes a step's budget allows for
TOWER_SHARE = 0.5  # of a step's budget for prompts, at most, goes to encoding images


class Scheduler:
    """Plans each step's batch. `running.py` keeps the rows and blocks, `commit.py` the results."""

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
        self.attachments = AttachmentIndex(incarnation, capacity)
        self.queue = RequestQueue(capacity.max_rows)
        self.cache = PrefixCache(self.pool, capacity, root_key, tiers)
        self._running = RunningRequests(capacity, self.pool, self.cache, tiers.offloader)
        self.running, self.in_flight = self._running.by_row, self._running.in_flight
        self.next_step = 0
        self._stats = stats
        self._observer = observer
        self._tiers = tiers
        grammars = self.attachments.grammars
        self._drafts = DraftPlanner(capacity, self._running, stats, grammars.is_masked_in_step)
        self._committer = Committer(
            capacity, self._running, self.pool, self.cache, grammars, self._drafts, stats,
            self.remove, self._preempt,
        )  # fmt: skip
        self._was_idle = True

    def add(self, request: Request) -> None:
        assert request.limit <= self.capacity.max_request_tokens
        self.queue.add(request)
        self.attachments.add(request)

    def remove(self, request: Request, has_finished: bool = False) -> None:
        self.attachments.remove(request)
        self.queue.remove(request)
        if request.serial >= 0:
            self._running.vacate(request, has_finished)
        self._was_idle |= not self.queue

    def rest(self) -> None:
        """Take note of a pause, so that the worker's wait does not count as starvation."""
        self._was_idle = True

    def clear_prefixes(self) -> None:
        self.cache.clear(list(self.running.values()))

    def change_weights(self, root_key: bytes | None, requests: Iterable[Request]) -> None:
        """Go on under new weights. Running requests keep their KV, and publish none of it.

        One that has no token yet starts over, or its reply would name the new weights alone.
        """
        assert not self.in_flight
        self.cache.change_root(root_key, list(self.running.values()))
        for request in requests:
            if request.serial >= 0 and not request.num_output:
                self._preempt(request)
            if request.serial < 0:
                request.restart()
            request.keys, request.tail = [], None
        self.attachments.rooms.forget_images()

    def why_waiting(self, request: Request) -> RequestState:
        """What a request with no row is waiting for."""
        if self.cache.is_coming(request.awaits):
            return "fetching" if request.awaits in self._tiers.transfers.awaited else "prefix"
        if not self.attachments.grammars.is_ready(request):
            return "grammar"
        return "queued" if self.attachments.is_ready(request) else "loading"

    # Planning

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run until a message comes."""
        plan, step = Plan(self.incarnation, self.next_step), StepInFlight()
        self.attachments.rooms.begin_plan()
        if len(self.queue) > 1:
            self._make_way()
        all_have_room = self._grow_running()
        if held := self.cache.snapshots.due:
            self._running.take_snapshots(plan, step)

        decodes, prefills = [], []
        for request in self.running.values():
            if (length := request.planned + 1) < len(request.tokens):
                prefills.append(request)
            elif request.limit > length <= request.room:
                decodes.append(request)
        if held:  # their snapshots wait for room
            decodes, prefills = (
                [r for r in some if r.row not in held] for some in (decodes, prefills)
            )
        decodes = self.attachments.grammars.runnable(decodes)
        budget, has_prompts = self.capacity.max_step_tokens, prefills or self.queue.num_waiting
        # A prompt's last token is no stream that a long step would stall.
        if has_prompts and any(request.planned >= request.prompt_length for request in decodes):
            budget = step_budget(self.capacity, len(decodes), self._uncached(prefills))
        decodes = decodes[:budget]  # these are most of the work, so they skip `_run`
        for request in decodes:
            request.planned += 1
        plan.rows, plan.counts = [request.row for request in decodes], [1] * len(decodes)
        step.runs = [(request, request.serial, 1) for request in decodes]
        if has_prompts:
            left = budget - len(decodes)
            left -= int(self.attachments.encodings.plan(max(left, 1) * TOWER_SHARE, plan.encode))
            self._plan_prompts(prefills, left, all_have_room, plan, step)
        self.attachments.rooms.end_plan()
        self.attachments.encodings.end_plan(plan.encode)

        if not (plan.rows or plan.snapshots or plan.encode):
            return None
        plan.after_idle, self._was_idle = self._was_idle, self._was_idle and not plan.rows
        step.tokens = sum(plan.counts)
        if self.capacity.max_drafts:
            self._drafts.add(plan, step, decodes)
        self._running.write_changes(plan)
        self.in_flight.append(step)
        self.next_step += 1
        return plan

    def _backlog(self, prefills: list[Request], lanes: Iterable[Lane]) -> Iterator[int]:
        """The tokens left of each prompt that could run."""
        yield from (len(request.tokens) - request.planned for request in prefills)
        yield from (len(request.tokens) for request in self._next_in(lanes))

    def _uncached(self, prefills: list[Request]) -> Iterator[int]:
        """The backlog less what is cached, so that a conversation's next turn counts as short."""
        yield self.attachments.encodings.backlog
        yield from self._backlog(prefills, [])
        for index, request in enumerate(self._next_in(self.queue)):
            cached = self.cache.match(request).length if index < MOST_MATCHED else 0
            yield len(request.tokens) - cached * self.capacity.block_size

    def _next_in(self, lanes: Iterable[Lane]) -> Iterator[Request]:
        for lane in lanes:
            rows = min(len(self._running.free_rows), max(lane.quota - len(lane.running), 0))
            yield from islice(lane.waiting, rows)

    def _run(self, request: Request, budget: int, plan: Plan, step: StepInFlight) -> int:
        """Plan a chunk of a request's known tokens, and return how much of the budget it takes."""
        snapshots = self.cache.snapshots
        tokens = snapshots.cut(request, min(len(request.tokens) - request.planned, budget))
        if whole := self.capacity.whole_image_tokens:
            left_in_step = self.capacity.max_step_tokens + whole - sum(plan.counts)
            tokens = min(whole_images.stretched(request, tokens), left_in_step)
        tokens = self._running.grow_if_spare(request, tokens, len(self.running) - 1)
        if tokens := whole_images.shortened(request, tokens) if whole else tokens:
            request.planned += tokens
            plan.rows.append(request.row)
            plan.counts.append(tokens)
            step.runs.append((request, request.serial, tokens))
            if self.capacity.grid:
                snapshots.see_chunk(request)
        return min(tokens, budget)

    def _grow_running(self) -> bool:
        """Give blocks to each row that has filled its own, oldest first. True if all got them."""
        running, all_have_room = self._running, True
        full = [r for r in self.running.values() if r.room == r.planned < r.limit - 1]
        if self.capacity.whole_image_tokens:  # once for each block that its next image lacks
            full = [r for r in self.running.values() for _ in range(self._blocks_short(r))]
        for request in sorted(full, key=PRIORITY):
            needed = running.blocks_to_grow(request)
            while self.pool.num_free < needed and request.serial >= 0:
                if running.blocks_are_coming:
                    return False
                lanes = fairness.in_turn(lane for lane in self.queue if lane.running)
                self._preempt(lanes[-1].last)
            if request.serial < 0:
                all_have_room = False
            elif not running.grow(request, needed):
                return False
        return all_have_room

    def _blocks_short(self, request: Request) -> int:
        stop = min(whole_images.next_stop(request), request.limit - 1)
        return -(-(stop - request.room) // self.capacity.block_size)

    def _preempt(self, request: Request) -> None:
        self._running.vacate(request)
        self.attachments.rooms.release(request)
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
        hit, needed = self.cache.match(request), self.capacity.blocks_for(len(request.tokens))
        victims = fairness.blocks_to_take(lanes, lane, needed)
        coming = sum(self.pool.count_unshared(b) for step in self.in_flight for b in step.releases)
        coming += sum(len(snapshot.blocks) for snapshot in self.cache.snapshots.copying)
        while self._running.shortfall(request, hit) > coming and (victim := next(victims, None)):
            if victim.computed < victim.planned:
                coming += self.pool.count_unshared(victim.held_blocks)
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

        One that waits for an attachment or for a prefix is passed over.
        """
        running, tiers, admitted = self._running, self._tiers, list[Request]()
        rooms, size = self.attachments.rooms, self.capacity.block_size
        rows = min(len(running.free_rows), lane.quota - len(lane.running))
        lane.lacks_blocks &= not budget
        for request in lane.waiting:
            if not budget or len(admitted) >= rows or tiers.is_busy:
                break
            if step.routed and sum(step.routed.values()) >= MAX_ROUTED_TOKENS:
                break
            if not self._is_ready(request):
                continue
            hit = self.cache.match(request)
            if self.cache.is_coming(request.awaits):
                self._observer.passed_over(request)
                continue
            lane.lacks_blocks = running.shortfall(request, hit) + tiers.promised > 0
            if lane.lacks_blocks:
                break
            needed = running.blocks_to_admit(request, hit)
            if not tiers.offloader.make_room_beside(hit.blocks, needed):
                tiers.keep_on_host(request)
                lane.lacks_blocks = True
                break
            if tiers.fetch(request, hit.length) or (
                request.attachments and not rooms.acquire(request, hit.length * size)
            ):
                self._observer.passed_over(request)
            else:
                if hit.length and (start := request.params.routed_from) is not None:
                    cached = hit.length * size
                    step.routed[start, hit.blocks[hit.length - 1]] = max(cached - start, 0)
                plan.admit.append(running.admit(request, hit, step))
                if request.attachments:
                    plan.admit[-1].attachments = rooms.admit(request)
                self._observer.admitted(request, plan.admit[-1], plan.step)
                budget -= self._run(request, budget, plan, step)
                admitted.append(request)
        for request in admitted:
            self.queue.start(request)
        return budget

    def _is_ready(self, request: Request) -> bool:
        return not self.cache.is_coming(request.awaits) and self.attachments.is_ready(request)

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
        step = self.in_flight[0]
        if step.tokens > 2 * len(step.runs):  # mostly prefill
            self._tiers.costs.see_prefill(step.tokens, result.gpu_time)
        committed = self._committer.commit(result)
        self._observer.committed(result)
        return committed
