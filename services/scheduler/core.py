"""The scheduling policy for one incarnation: requests and results in, plans and deltas out.

There is no prefill or decode phase. Each request has tokens still to compute, and a step takes
them under one budget: decodes first, then chunks of prompts, then newly admitted requests.
Lower priority values go first, for prompts and for blocks, and are preempted last.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from operator import attrgetter

from msgspec.structs import replace

from sluice.services.scheduler.block_keys import extend_keys
from sluice.services.scheduler.blocks import BlockPool
from sluice.services.scheduler.budget import step_budget
from sluice.services.scheduler.drafts import Drafted, add_drafts, settle_drafts
from sluice.services.scheduler.grammars import GrammarIndex
from sluice.services.scheduler.request import Request
from sluice.services.scheduler.tiers import Tiers
from sluice.shared.messages import BACKGROUND, Admit, Capacity, Delta, Plan, Result

PRIORITY = attrgetter("priority")


@dataclass
class StepInFlight:
    runs: list[tuple[Request, int, int]] = field(default_factory=list)  # (request, serial, tokens)
    drafted: Drafted = field(default_factory=list)
    releases: list[list[int]] = field(default_factory=list)  # blocks that it may still write to
    tokens: int = 0


class Scheduler:
    def __init__(
        self, incarnation: str, capacity: Capacity, root_key: bytes | None, tiers: Tiers
    ) -> None:
        """With no root key, nothing is cached."""
        self.incarnation = incarnation
        self.capacity = capacity
        self.pool = BlockPool(capacity.num_blocks)
        self.grammars = GrammarIndex(incarnation)
        self.waiting: dict[str, Request] = {}  # in order of admission, once sorted by priority
        self.running: dict[int, Request] = {}  # by row, oldest first
        self.in_flight: deque[StepInFlight] = deque()
        self.next_step = 0
        self.preemptions = 0
        self.drafts: Counter[str] = Counter()  # since the replica last took them
        self._root_key = root_key
        self._tiers = tiers
        self._free_rows = list(reversed(range(capacity.max_rows)))
        self._released_rows: list[int] = []
        self._serials = count()
        self._computing: dict[bytes, Request] = {}  # blocks of admitted prompts, until published
        self._was_idle = True
        self._is_sorted = True

    def add(self, request: Request) -> None:
        assert request.limit <= self.capacity.max_request_tokens
        if self.waiting and next(reversed(self.waiting.values())).priority > request.priority:
            self._is_sorted = False
        self.waiting[request.id] = request
        self.grammars.hold(request)

    def remove(self, request: Request) -> None:
        self.grammars.release(request)
        if self.waiting.pop(request.id, None) is None:
            self._vacate(request)
        self._was_idle |= not self.waiting and not self.running

    def rest(self) -> None:
        """No step is planned for a while, which is not the worker's starving."""
        self._was_idle = True

    def forget_prefixes(self) -> None:
        """Running requests keep their KV, but publish no more: all of it stems from the old."""
        self.pool.forget()
        self._computing.clear()
        for request in self.running.values():
            request.published = request.limit

    # Planning

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run until a message comes."""
        plan, step = Plan(self.incarnation, self.next_step), StepInFlight()
        if self.waiting:
            self._make_way()
        all_have_room = self._grow_running(plan)

        decodes, prefills, size = [], [], self.capacity.block_size
        for request in self.running.values():
            if request.planned < len(request.tokens) - 1:
                prefills.append(request)
            elif request.limit - 1 > request.planned < len(request.blocks) * size:
                decodes.append(request)
        budget = step_budget(self.capacity, len(decodes), self._backlog(prefills))
        decodes = decodes[:budget]  # these are most of the work, so they skip `_run`
        for request in decodes:
            request.planned += 1
        plan.rows, plan.counts = [request.row for request in decodes], [1] * len(decodes)
        step.runs = [(request, request.serial, 1) for request in decodes]
        budget -= len(decodes)
        for request in sorted(prefills, key=PRIORITY):
            if budget:
                budget -= self._run(request, budget, plan, step)
        if budget and all_have_room:
            self._admit_waiting(budget, plan, step)

        if not plan.rows:
            return None
        plan.release, self._released_rows = self._released_rows, []
        plan.after_idle, self._was_idle = self._was_idle, False
        step.tokens = sum(plan.counts)
        if self.capacity.max_drafts:
            step.drafted = add_drafts(plan, decodes, self.capacity, self.pool)
        self.in_flight.append(step)
        self.next_step += 1
        return plan

    def _backlog(self, prefills: list[Request]) -> Iterator[int]:
        yield from (len(request.tokens) - request.planned for request in prefills)
        yield from (len(r.tokens) for r in islice(self.waiting.values(), len(self._free_rows)))

    def _room(self, request: Request) -> int:
        return len(request.blocks) * self.capacity.block_size

    def _run(self, request: Request, budget: int, plan: Plan, step: StepInFlight) -> int:
        tokens = min(len(request.tokens) - request.planned, budget)
        request.planned += tokens
        plan.rows.append(request.row)
        plan.counts.append(tokens)
        step.runs.append((request, request.serial, tokens))
        return tokens

    def _grow_running(self, plan: Plan) -> bool:
        """Give a block to each row that has filled its last, oldest first. Tell if all got one."""
        size = self.capacity.block_size
        full = [r for r in self.running.values() if len(r.blocks) * size == r.planned < r.limit - 1]
        for request in sorted(full, key=PRIORITY):
            while not self.pool.num_free and request.serial >= 0:
                if self._blocks_are_coming():
                    return False
                self._preempt(max(reversed(self.running.values()), key=PRIORITY))
            if request.serial < 0:
                return False  # it was the last in rank, so the rest of `full` has gone too
            request.blocks.append(self.pool.allocate())
            plan.grow.append((request.row, request.blocks[-1]))
        return True

    def _blocks_are_coming(self) -> bool:
        """Whether the steps in flight will give blocks back, or end a request that holds some."""
        return any(step.releases for step in self.in_flight) or any(
            request.planned == request.limit - 1 for request in self.running.values()
        )

    def _preempt(self, request: Request) -> None:
        self._vacate(request)
        self.waiting = {request.id: request} | self.waiting
        self._is_sorted = False
        self.preemptions += 1

    def _make_way(self) -> None:
        """Live requests that lack rows or blocks take those of a batch's youngest lines."""
        lines = [r for r in self.running.values() if r.priority == BACKGROUND]
        if not lines:
            return
        self._sort_waiting()
        live = [
            request
            for request in islice(self.waiting.values(), len(lines))
            if request.priority < BACKGROUND
            and not self._is_coming(request.awaits)
            and self.grammars.is_ready(request)
        ]
        rows = min(self.capacity.max_rows, self.capacity.max_step_tokens)
        while live and lines and len(self.running) + len(live) > rows:
            self._preempt(lines.pop())
        while live and lines and not any(step.releases for step in self.in_flight):
            if self._fits(live[0], self._match_prefix(live[0])):
                break
            self._preempt(lines.pop())

    def _sort_waiting(self) -> None:
        if not self._is_sorted:
            self.waiting = {r.id: r for r in sorted(self.waiting.values(), key=PRIORITY)}
            self._is_sorted = True

    def _admit_waiting(self, budget: int, plan: Plan, step: StepInFlight) -> None:
        """By priority, then arrival. One who waits for a grammar or for a prefix is passed."""
        self._sort_waiting()
        admitted = []
        for request in self.waiting.values():
            if not budget or not self._free_rows or self._tiers.is_busy:
                break
            if self._is_coming(request.awaits) or not self.grammars.is_ready(request):
                continue
            hits = self._match_prefix(request)
            if self._is_coming(request.awaits):
                continue
            if not self._fits(request, hits):
                break
            if self._tiers.fetch(request, hits):
                continue
            plan.admit.append(self._admit(request, hits))
            budget -= self._run(request, budget, plan, step)
            admitted.append(request)
        for request in admitted:
            del self.waiting[request.id]

    def _is_coming(self, key: bytes | None) -> bool:
        return key in self._computing or key in self._tiers.transfers.awaited

    def _match_prefix(self, request: Request) -> list[int]:
        if self._root_key is None:
            return []
        self._extend_keys(request)
        keys = request.keys[: request.skippable // self.capacity.block_size]
        hits = self.pool.match(keys)
        request.awaits = keys[len(hits)] if len(hits) < len(keys) else None
        return hits

    def _fits(self, request: Request, hits: list[int]) -> bool:
        """All of its known tokens must fit, with a block to spare for each row that is running."""
        new = -(-len(request.tokens) // self.capacity.block_size) - len(hits)
        return new + self.pool.count_free(hits) + len(self.running) <= self.pool.num_free

    def _admit(self, request: Request, hits: list[int]) -> Admit:
        self.pool.hold(hits)
        request.blocks, request.published = hits, len(hits)
        request.asked_host = request.asked_store = False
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
        for key in request.keys[request.published :]:
            self._computing.setdefault(key, request)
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
        """The row is free at once, as plans run in order. Its blocks wait for steps in flight."""
        del self.running[request.row]
        self._free_rows.append(request.row)
        self._released_rows.append(request.row)
        for key in request.keys[request.published :]:
            if self._computing.get(key) is request:
                del self._computing[key]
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

    def commit(self, result: Result) -> list[tuple[Request, Delta]]:
        """Apply the result of the oldest step in flight."""
        assert self.expects(result)
        step, size = self.in_flight.popleft(), self.capacity.block_size
        if step.tokens > 2 * len(step.runs):  # mostly prefill
            self._tiers.costs.see_prefill(step.tokens, result.gpu_time)
        if self.capacity.max_drafts:
            self.drafts += settle_drafts(
                step.drafted, result, self.running, self.capacity.max_drafts
            )
        for request, serial, tokens in step.runs:
            if request.serial == serial:
                request.computed += tokens
                if request.computed // size > request.published and self._root_key is not None:
                    self._publish(request)
        for blocks in step.releases:
            self.pool.release(blocks)

        for row, serial, scores in result.scores:
            if owner := self._owner(row, serial):
                owner.add_scores(scores)
        deltas = []
        for row, serial in result.non_finite:
            if owner := self._owner(row, serial):
                deltas.append((owner, _non_finite(owner)))
                self.remove(owner)
        for index, row in enumerate(result.rows):
            if owner := self._owner(row, result.serials[index]):
                if index in result.errors and self.grammars.retry(owner):
                    self._preempt(owner)
                    continue
                delta = _take_token(owner, result, index)
                deltas.append((owner, delta))
                if delta.finish:
                    self.remove(owner)
        return deltas

    def _owner(self, row: int, serial: int) -> Request | None:
        """None if the request was aborted or preempted after its step was planned."""
        owner = self.running.get(row)
        return owner if owner and owner.serial == serial else None

    def _publish(self, request: Request) -> None:
        self._extend_keys(request)
        # The drafts that this step has kept are computed, but not yet among the tokens.
        full = min(request.computed, len(request.tokens)) // self.capacity.block_size
        for index in range(request.published, full):
            self.pool.publish(request.blocks[index], request.keys[index])
            self._computing.pop(request.keys[index], None)
        self._tiers.published += request.keys[request.published : full]
        request.published = full

    def _extend_keys(self, request: Request) -> None:
        assert self._root_key is not None
        size = self.capacity.block_size
        extend_keys(request.keys, self._root_key, request.salt, request.tokens, size)


def _non_finite(request: Request) -> Delta:
    delta = Delta(request.id, request.num_output, [], [], None, request.cached_tokens, "error")
    delta.error = "The model's logits are not finite. Its weights overflow their number type."
    delta.code = "non_finite_logits"
    return delta


def _take_token(request: Request, result: Result, index: int) -> Delta:
    position, cached = request.num_output, request.cached_tokens
    if error := result.errors.get(index):
        return Delta(request.id, position, [], [], None, cached, "error", error)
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
        result.finishes[index],
        prompt_scores=scores,
    )
