"""A step's result, applied to its requests: their KV counts as computed, their tokens as made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sluice.services.scheduler.attachments.grammars import GrammarIndex
from sluice.services.scheduler.batching.drafts import DraftPlanner
from sluice.services.scheduler.batching.running import RunningRequests, StepInFlight
from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.prefix_cache import PrefixCache
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.messages import Capacity, Delta, ErrorCode, FinishReason, Result
from sluice.shared.protocol.status import ReplicaStats

NON_FINITE = "The model's logits are not finite. Its weights overflow their number type."


class Committed(NamedTuple):
    """What one step's result did to the requests."""

    deltas: list[tuple[Request, Delta]]
    # Those that go on at a decode replica, each with its prompt's blocks, which are still held.
    prefilled: list[tuple[Request, list[int]]]
    prefixes: list[bytes]  # to which the deltas' extras refer


@dataclass
class Committer:
    """Applies each step's result, in order."""

    capacity: Capacity
    running: RunningRequests
    pool: BlockPool
    cache: PrefixCache
    grammars: GrammarIndex
    drafts: DraftPlanner
    stats: ReplicaStats
    remove: Callable[[Request, bool], None]  # with whether the device has ended its row
    preempt: Callable[[Request], None]

    def commit(self, result: Result) -> Committed:
        committed, stats = Committed([], [], result.prefixes), self.stats
        # First, so that none of this step's blocks is published: they may hold NaN, even those
        # before the token that caused it.
        for row, serial in result.non_finite:
            self.cache.snapshots.void(serial)
            if owner := self._owner(row, serial):
                stats.non_finite += 1
                committed.deltas.append((owner, _failure(owner, NON_FINITE, "non_finite_logits")))
                owner.may_publish = False
                self.remove(owner, False)
        step = self.running.in_flight.popleft()
        self._commit_kv(step, result)
        self._commit_tokens(result, committed)
        stats.steps += 1
        stats.step_tokens += step.tokens
        stats.gpu_time += result.gpu_time
        stats.starved_time += result.starved_time
        return committed

    def _commit_kv(self, step: StepInFlight, result: Result) -> None:
        capacity, size = self.capacity, self.capacity.block_size
        if step.drafted:
            self.drafts.commit(step, result)
        for request, serial, tokens in step.runs:
            if request.serial == serial:
                request.computed += tokens
                if request.computed // size > request.published and request.may_publish:
                    self.cache.publish(request)
        for request, serial, _ in step.runs if capacity.window_groups else ():
            if request.serial == serial:
                self.running.free_behind_window(request)
        if step.snapshots:
            self.cache.snapshots.publish(step.snapshots)
        for blocks in step.releases:
            self.pool.release(blocks)

    def _commit_tokens(self, result: Result, committed: Committed) -> None:
        deltas, size = committed.deltas, self.capacity.block_size
        for row, serial, scores in result.scores:
            if owner := self._owner(row, serial):
                owner.add_scores(scores)
        owners = map(self.running.by_row.get, result.rows)
        is_bare = not (result.errors or result.top_logprobs or result.extras)
        columns = owners, result.serials, result.tokens, result.logprobs, result.finishes
        for index, (owner, serial, token, logprob, finish) in enumerate(zip(*columns, strict=True)):
            if owner is None or owner.serial != serial:  # as `_owner`, with no call for each token
                continue
            if is_bare and not finish and owner.scores is None and not owner.handoff:
                position = len(owner.tokens) - owner.prompt_length
                owner.tokens.append(token)  # nearly every token, so it skips `_take_token`
                delta = Delta(owner.id, position, [token], [logprob], None, owner.cached_tokens)
                deltas.append((owner, delta))
                continue
            if index in result.errors:
                if self.grammars.retry(owner):
                    self.preempt(owner)
                    continue
                code: ErrorCode = "no_token_allowed" if owner.grammar is None else "invalid_grammar"
                deltas.append((owner, _failure(owner, result.errors[index], code)))
            elif owner.handoff and finish != "stop":  # its row ends here, and the request goes on
                deltas.append((owner, _take_token(owner, result, index, None)))
                self.pool.hold(blocks := owner.held_blocks)
                committed.prefilled.append((owner, blocks))
            else:
                deltas.append((owner, _take_token(owner, result, index, finish)))
                if not finish:
                    continue
                if owner.may_publish and owner.computed // size > owner.published:
                    self.cache.publish(owner)  # what its last drafts have filled
            self.remove(owner, finish is not None)

    def _owner(self, row: int, serial: int) -> Request | None:
        """The request in a row. None if it was aborted or preempted after its step was planned."""
        owner = self.running.by_row.get(row)
        return owner if owner and owner.serial == serial else None


def _failure(request: Request, error: str, code: ErrorCode) -> Delta:
    position, cached = request.num_output, request.cached_tokens
    return Delta(request.id, position, [], [], None, cached, "error", error, code=code)


def _take_token(request: Request, result: Result, index: int, finish: FinishReason | None) -> Delta:
    position, cached = len(request.tokens) - request.prompt_length, request.cached_tokens
    request.tokens.append(token := result.tokens[index])
    delta = Delta(request.id, position, [token], [result.logprobs[index]], None, cached, finish)
    if index in result.top_logprobs:
        delta.top_logprobs = [result.top_logprobs[index]]
    if request.scores is not None:
        delta.prompt_scores, request.scores = request.scores, None
    if result.extras:
        delta.extras = [result.extras[index]]
    return delta
