"""A worker with no model, which keeps the real one's rules and knows what every block holds.

A token's KV is a hash of the weights and every token up to it. Each step checks all the
KV that it attends to, so a block that is stale, shared wrongly or overwritten fails at once.
Recurrent state is that hash at a grid line, and is checked whenever it is restored.
"""

import uuid
from dataclasses import dataclass, field
from itertools import accumulate

from sluice.shared.protocol.control import Prepared
from sluice.shared.protocol.messages import (
    Admit,
    Plan,
    Ready,
    Reset,
    Result,
    StageWeights,
    WeightsStaged,
)
from sluice.shared.protocol.transfers import PoolHandle

STOP = 0
OVERFLOW = -1  # a token that makes the logits NaN, and all that its chunk computes


def kv_of(weights, tokens):
    return list(accumulate(tokens, lambda kv, token: hash((kv, token)), initial=weights))[1:]


def next_token(weights, tokens):
    """Draw the next token, with its position in the thousands.

    About one in forty is the stop token.
    """
    draw = kv_of(weights, tokens)[-1] % 40
    return STOP if draw == 0 else 1000 * len(tokens) + draw


def continuation(weights, prompt, params):
    """What an undisturbed request makes."""
    tokens = list(prompt)
    while len(tokens) < len(prompt) + params.max_tokens:
        tokens.append(next_token(weights, tokens))
        if tokens[-1] in params.stop_ids:
            break
    return tokens[len(prompt) :]


@dataclass
class Row:
    admit: Admit
    computed: int
    planned: int
    done: bool = False
    kept: list | None = None  # its KV when the weights changed under it
    is_spoilt: bool = False
    drafts: int = 0  # that it has been given
    windows: list = field(default_factory=list)  # for each block index, the block of each group


class FakeWorker:
    def __init__(self, capacity, weights=1):
        self.capacity = capacity
        self.weights = weights
        self.pool, self.memory = None, None  # memory maps (block, offset) to KV
        self.rows = {}
        self.computed_tokens = 0
        self.is_right = lambda token: token % 4 != 0  # whether it was drafted
        self._expected = None

    def handle(self, message):
        if isinstance(message, Reset):
            return self._reset(message)
        if isinstance(message, StageWeights):  # a checkpoint's name is its digest
            return message.source and WeightsStaged(Prepared(message.operation, message.source))
        assert isinstance(message, Plan)
        assert (message.incarnation, message.step) == self._expected
        self._expected = (message.incarnation, message.step + 1)
        self._change_rows(message)
        most = self.capacity.max_step_tokens + self.capacity.whole_image_tokens
        assert sum(message.counts) <= most
        assert len(set(message.rows)) == len(message.rows)
        result = Result(message.incarnation, message.step, gpu_time=0.001)
        for row, count in zip(message.rows, message.counts, strict=True):
            self._run(self.rows[row], count, result)
            self.rows[row].drafts = message.draft_depth * (row in result.rows)
        return result

    def _reset(self, reset):
        if reset.keep_rows:
            assert reset.incarnation == self._expected[0]
            for row in self.rows.values():
                row.kept = self._kv_of(row, row.computed)
        else:
            self.rows, self._expected = {}, (reset.incarnation, 0)
        self.weights = int(reset.weights.digest) if reset.weights else self.weights
        if reset.asleep:
            self.pool = self.memory = None
        elif self.pool is None:
            self.pool = PoolHandle(uuid.uuid4().hex, "cpu", b"", self.capacity.num_blocks, 1)
            self.memory = {}
        return Ready(reset.incarnation, self.capacity, "layout", str(self.weights), self.pool)

    def _kv_of(self, row, count):
        """What follows KV of other weights is wrong for every other row."""
        if row.kept is None:
            return kv_of(self.weights, row.admit.tokens[:count])
        return (row.kept + [("mixed", row.admit.serial)] * count)[:count]

    def _change_rows(self, plan):
        for row, blocks in plan.snapshots:
            self.memory |= self._snapshot(self.rows[row], blocks)
        for row in plan.release:
            del self.rows[row]
        for admit in plan.admit:
            assert admit.row not in self.rows and 0 <= admit.row < self.capacity.max_rows
            assert admit.cached < len(admit.tokens) < admit.limit
            row = self.rows[admit.row] = Row(admit, admit.cached, admit.cached)
            row.windows = [None] * admit.window_start
            self._slide(row, admit.window_blocks)
            if self.capacity.grid and (admit.cached or admit.snapshot):
                assert admit.cached % self.capacity.grid == 0
                expected = self._snapshot(row, admit.snapshot)
                assert {slot: self.memory.get(slot) for slot in expected} == expected
        for row, blocks in plan.slide:
            self._slide(self.rows[row], blocks)
        for row, block in plan.grow:
            self.rows[row].admit.blocks.append(block)
        for row, drafts in plan.rewind:
            self.rows[row].planned -= drafts

    def _snapshot(self, row, blocks):
        """What the blocks of a snapshot of the row's state hold."""
        assert len(set(blocks)) == self.capacity.snapshot_blocks
        line = row.computed // self.capacity.grid * self.capacity.grid
        state = "NaN" if row.is_spoilt else self._kv_of(row, line)[-1]
        offsets = range(self.capacity.block_size)
        return {(b, n): ("state", part, state) for part, b in enumerate(blocks) for n in offsets}

    def _slide(self, row, blocks):
        groups = self.capacity.window_groups
        row.windows += [blocks[n : n + groups] for n in range(0, len(blocks), groups or 1)]

    def _slots(self, row, start, end, oldest=0):
        """List (position, group, slot) in every group. Windowed ones begin at `oldest`."""
        size, blocks, slots = self.capacity.block_size, row.admit.blocks, []
        if self.capacity.has_full_group:
            slots += [(n, 0, (blocks[n // size], n % size)) for n in range(start, end)]
        for n in range(max(start, oldest), end) if self.capacity.window_groups else ():
            slots += [(n, g, (b, n % size)) for g, b in enumerate(row.windows[n // size], 1)]
        return slots

    def _run(self, row, count, result):
        admit, grid = row.admit, self.capacity.grid
        row.planned += count
        assert row.computed + count <= row.planned < admit.limit
        assert self._slots(row, row.planned - 1, row.planned)
        if row.done:
            return
        drafts = max(row.computed + count - len(admit.tokens), 0)
        assert drafts <= row.drafts <= self.capacity.max_drafts
        for *_, slot in self._slots(row, len(admit.tokens), len(admit.tokens) + drafts):
            self.memory[slot] = "a wrong draft's"
        if OVERFLOW in admit.tokens[row.computed : row.computed + count]:
            row.computed, row.done, row.is_spoilt = row.computed + count, True, True
            return result.non_finite.append((admit.row, admit.serial))
        for offset in range(1 + drafts):
            self._compute(row, 1 if drafts else count, result)
            if row.done or row.computed + 1 != len(admit.tokens):
                break
            if not self.is_right(admit.tokens[-1]):
                break
            if grid and len(admit.tokens) % grid < 2:
                break
            if offset == 0 and self.capacity.max_drafts:
                result.guessed.append(admit.row)

    def _compute(self, row, count, result):
        admit, memory, end = row.admit, self.memory, row.computed + count
        assert count >= 1 and end <= len(admit.tokens)
        kvs, oldest = self._kv_of(row, end), row.computed + 1 - self.capacity.window
        for position, group, slot in self._slots(row, row.computed, end):
            assert 1 <= slot[0] <= self.capacity.num_blocks
            memory[slot] = group, kvs[position]
        for position, group, slot in self._slots(row, 0, end, oldest):
            assert memory.get(slot) == (group, kvs[position]), f"wrong KV for {position} in {slot}"
        row.computed = end
        self.computed_tokens += count
        if end == len(admit.tokens):
            self._sample(row, result)

    def _sample(self, row, result):
        admit = row.admit
        admit.tokens.append(token := next_token(self.weights, admit.tokens))
        finish = "length" if len(admit.tokens) == admit.limit else None
        finish = "stop" if token in admit.params.stop_ids else finish
        row.done = finish is not None
        result.rows.append(admit.row)
        result.serials.append(admit.serial)
        result.tokens.append(token)
        result.logprobs.append(-1.0)
        result.finishes.append(finish)
