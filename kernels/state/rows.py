"""Row state: each running request's tokens, lengths, blocks and parameters, kept on the device.

A step reads its input tokens from here and appends what it samples, so the next step can be
launched before this one has been read.

    tokens   | KV is in the pool | to compute |  still to sample  |
             0               COMPUTED      LENGTH               LIMIT

A row samples when a step brings COMPUTED up to LENGTH. After a stop token or at LIMIT it is DONE:
steps that are already queued for it write to the null block and emit nothing.

A row is also DONE once a run's logits are not finite, even in the middle of its prompt. Its KV from
that step must not be shared: through 0 * NaN, a token can spoil those before it in its chunk.

With speculation, a row's drafts lie past LENGTH (`kernels/drafts.py`).

A row is adjusted if a mask, a bias, min_tokens or a penalty changes its logits. A step with no
such row launches nothing for them.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from sluice.kernels.state.adapters import LoraBounds
from sluice.kernels.state.tables import Tables
from sluice.shared.protocol.messages import (
    MAX_LOGIT_BIAS,
    MAX_LOGPROB_IDS,
    MAX_STEPS_AHEAD,
    MAX_STOP_IDS,
    Admit,
)
from sluice.shared.replay import RouteShape
from sluice.shared.speculation import MOST_RUNS_WITH_DRAFTS, NO_SPECULATION, Speculation

PENALTY_RANGE = 1e-30, 1e30  # of the repetition penalty, so that fp32 has it and its inverse
SHORT_TOP_LOGPROBS = 20  # fit an entry of `drawn`. `ExtraOps` makes a longer list
NON_FINITE = -2  # in place of a token, where the logits fail `draw.is_finite`
GRID = 16  # positions between the lines at which recurrent state is written (`row_states.py`)
NO_GRID = 1 << 30


class Row(IntEnum):
    """The columns of the table `rows`. Floats are stored as their bits."""

    COMPUTED = 0
    LENGTH = 1
    LIMIT = 2
    DONE = 3
    TEMPERATURE = 4
    TOP_P = 5
    MIN_P = 6
    REPETITION = 7
    PRESENCE = 8
    FREQUENCY = 9
    SEED_LOW = 10
    SEED_HIGH = 11
    TOP_K = 12
    CHOICE = 13
    TOP_LOGPROBS = 14
    MODE = 15
    PROMPT_LENGTH = 16
    MIN_LENGTH = 17  # no stop id is drawn while LENGTH is below this
    ADJUST_UNTIL = 18  # the row's logits are adjusted while LENGTH is below this
    PENALISED = 19
    NUM_BIASES = 20
    NUM_LOGPROB_IDS = 21
    GRID = 22  # a draft at position t is rejected unless (t + 1) % GRID is 2 or more
    STOP_IDS = 23  # padded with -1
    WIDTH = STOP_IDS + MAX_STOP_IDS


class Run(IntEnum):
    """The columns of the table `runs`. A run is one row's share of a step."""

    ROW = 0
    COUNT = 1
    LAST_TOKEN = 2  # its index among the step's tokens
    OFFSET = 3  # above 0 for a draft: how many of its row's runs come before it
    DRAFTS = 4  # how many of its row's runs are drafts
    WIDTH = 5


class Drawn(IntEnum):
    """The columns of the tables `drawn`, with an entry a run, and `scores`, with one a token."""

    TOKEN = 0  # -1 if the run drew none, or NON_FINITE
    LOGPROB = 1
    FINISH = RANK = 2
    GUESSED = 3  # whether the row's first draft was this token
    TOP_TOKENS = 4
    TOP_LOGPROBS = TOP_TOKENS + SHORT_TOP_LOGPROBS
    WIDTH = TOP_LOGPROBS + SHORT_TOP_LOGPROBS


class Mask(IntEnum):
    """The words of a run's sampling mask, as `ExtraOps` lists it."""

    COUNT = 0
    LOGPROB = 1  # of the drawn token, among those of the mask
    IDS = 2  # or their bitmap


class LogprobsKind(IntEnum):
    """Which distribution a row's logprobs are of."""

    RAW = 0
    TEMPERATURE = 1
    PROCESSED = 2


class Finish(IntEnum):
    """Why a drawn token ended its request, if it did."""

    NONE = 0
    STOP = 1
    LENGTH = 2


@dataclass(frozen=True)
class Bounds:
    """The limits that size the tables and buffers: rows, context, block size and step tokens."""

    rows: int
    context: int
    block_size: int
    tokens: int  # the most that a step can hold, padding included. It sizes every per-token buffer.
    speculation: Speculation = NO_SPECULATION
    routes: RouteShape | None = None  # if routed experts are kept
    # These three follow from the model's layers: see `CacheLayout.fit`.
    groups: int = 1  # of the cache. All but the first have a window
    window: int = 0
    grid: int = 0  # GRID, if rows have recurrent state
    lora: LoraBounds | None = None

    @property
    def dummy_row(self) -> int:
        """The row that padding belongs to. It is always DONE."""
        return self.rows

    @property
    def runs(self) -> int:
        with_drafts = min(self.rows * (1 + self.speculation.tokens), MOST_RUNS_WITH_DRAFTS)
        return min(max(self.rows, with_drafts), self.tokens)

    @property
    def blocks_per_row(self) -> int:
        return -(-self.context // self.block_size)

    def table_shapes(self, vocab: int) -> dict[str, tuple[int, int]]:
        routes = self.routes
        choices = {"choices": (routes.layers, self.tokens * routes.chosen)} if routes else {}
        by_group = {"blocks": (self.rows + 1, self.blocks_per_row), "slots": (self.tokens, 1)}
        return choices | {
            **(self.lora.table_shapes(self.tokens) if self.lora else {}),
            **{group_table(k, n): by_group[k] for k in by_group for n in range(self.groups)},
            "rows": (self.rows + 1, Row.WIDTH),
            "tokens": (self.rows + 1, self.context),
            "rope_shifts": (self.rows + 1, 1),
            "scopes": (self.rows + 1, 1),  # of suffix drafts
            "runs": (self.runs, Run.WIDTH),
            "drawn": (self.runs, Drawn.WIDTH),
            "biases": (self.rows + 1, 2 * MAX_LOGIT_BIAS),
            "logprob_ids": (self.rows + 1, MAX_LOGPROB_IDS),
            "id_logprobs": (self.runs, MAX_LOGPROB_IDS),
            "masks": (self.runs, -(-vocab // 32)),
            "mask_indices": (self.runs, 1),
            "targets": (self.tokens, 2),
            "scores": (self.tokens, Drawn.WIDTH),
        }


def group_table(name: str, group: int) -> str:
    """Name a cache group's table of "blocks" or of "slots". Those of a kind lie end to end."""
    return f"{name} {group}" if group else name


@dataclass(frozen=True)
class Step:
    """The runs of a step, as the host sees them. The device has the last word on lengths."""

    rows: np.ndarray
    counts: np.ndarray
    starts: np.ndarray  # where each run's tokens begin among the step's
    contexts: np.ndarray  # the row's COMPUTED after this step, at most
    adjusted: bool  # whether any of its rows is
    filtered: bool  # whether any of them has min-p, top-k or top-p
    offsets: np.ndarray | int = 0  # these two are columns of `Run`
    drafts: np.ndarray | int = 0

    @property
    def num_tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def most_drafts(self) -> int:
        return self.drafts if isinstance(self.drafts, int) else int(self.drafts.max())


class PlanError(Exception):
    """Raised for a plan that would reach outside the buffers, before any of it is launched."""


class Rows:
    """The host's side of the row state: checks a plan against the bounds, and queues its writes."""

    def __init__(self, tables: Tables, bounds: Bounds) -> None:
        self.tables = tables
        self.bounds = bounds
        self.blocks = np.zeros((bounds.rows, bounds.blocks_per_row), np.int32)  # of group 0
        self.admissions = 0
        self._window_tables = [group_table("blocks", n) for n in range(1, bounds.groups)]
        # The lengths of a row's tables: group 0's, and that of all the others. 0 for a free row.
        self._num_blocks = np.zeros(bounds.rows, np.int32)
        self._window_end = np.zeros(bounds.rows, np.int32)
        self._planned = np.zeros(bounds.rows, np.int32)
        self._admitted_length = np.zeros(bounds.rows, np.int32)
        self._adjust_until = np.zeros(bounds.rows, np.int32)
        self._filtered = np.zeros(bounds.rows, bool)
        self.reset()

    def reset(self) -> None:
        self._num_blocks[:] = self._window_end[:] = 0
        self.tables.discard_writes()
        self.tables.write("rows", [1], self.bounds.dummy_row, Row.DONE)

    def release(self, row: int) -> None:
        self._check_row(row)
        self._num_blocks[row] = self._window_end[row] = 0

    def is_in_use(self, row: int) -> bool:
        self._check_row(row)
        return bool(self._num_blocks[row] or self._window_end[row])

    def admit(self, admit: Admit) -> None:
        row, length, params = admit.row, len(admit.tokens), admit.params
        if self.is_in_use(row):
            raise PlanError(f"row {row} is admitted while it is in use")
        if not 0 <= admit.cached < length < admit.limit <= self.bounds.context:
            raise PlanError(
                f"row {row} has {admit.cached} cached of {length} tokens and a limit of "
                f"{admit.limit}, in a context of {self.bounds.context}"
            )
        if self.bounds.grid and admit.cached % self.bounds.grid:
            raise PlanError(f"row {row} starts between grid lines, at {admit.cached}")
        oldest = max(admit.cached + 1 - self.bounds.window, 0)
        if admit.window_start > oldest // self.bounds.block_size:
            raise PlanError(f"row {row} lacks blocks of its window")
        state = _first_state(admit)
        state[Row.GRID] = self.bounds.grid or NO_GRID
        self.tables.write("rows", state, row)
        reads_cached = state[Row.PENALISED] or self.bounds.speculation.tokens
        first = 0 if reads_cached else admit.cached
        self.tables.write("tokens", admit.tokens[first:], row, first)
        if biases := params.logit_bias:
            self.tables.write("biases", np.array(list(biases), "i4, f4").view(np.int32), row)
        if params.logprob_ids:
            self.tables.write("logprob_ids", params.logprob_ids, row)
        self._planned[row], self._admitted_length[row] = admit.cached, length
        self._adjust_until[row] = state[Row.ADJUST_UNTIL]
        if state[Row.ADJUST_UNTIL] > length:  # it may lag behind its plan by the drafts in flight
            self._adjust_until[row] += MAX_STEPS_AHEAD * self.bounds.speculation.tokens
        self._filtered[row] = params.top_k or params.top_p < 1 or params.min_p
        self.admissions += 1
        self.grow(row, admit.blocks)
        if admit.window_blocks:
            self._window_end[row] = admit.window_start
            self.slide(row, admit.window_blocks)

    def grow(self, row: int, blocks: list[int]) -> None:
        self._check_row(row)
        start = int(self._num_blocks[row])
        end = start + len(blocks)
        if end > self.bounds.blocks_per_row:
            raise PlanError(f"row {row} has {end} blocks, of at most {self.bounds.blocks_per_row}")
        self.blocks[row, start:end] = blocks
        self._num_blocks[row] = end
        self.tables.write("blocks", blocks, row, start)

    def slide(self, row: int, blocks: list[int]) -> None:
        """Append to the tables of a row's windowed groups: a block to each, then the next."""
        self._check_row(row)
        start, groups = int(self._window_end[row]), len(self._window_tables)
        if not groups or len(blocks) % groups:
            raise PlanError(f"row {row} is given {len(blocks)} blocks for {groups} windowed groups")
        if (end := start + len(blocks) // groups) > self.bounds.blocks_per_row:
            raise PlanError(f"row {row} has {end} blocks, of at most {self.bounds.blocks_per_row}")
        self._window_end[row] = end
        by_group = np.array(blocks, np.int32).reshape(-1, groups).T
        self.tables.write_each(self._window_tables, by_group, row, start)

    def rewind(self, row: int, tokens: int) -> None:
        """Take rejected drafts off a row's planned length."""
        self._check_row(row)
        if not 0 < tokens <= self._planned[row] - self._admitted_length[row]:
            raise PlanError(f"row {row} has not run {tokens} drafts")
        self._planned[row] -= tokens

    def advance(self, row_list: list[int], count_list: list[int]) -> Step:
        """Check a step's runs against the buffers, and count their tokens as planned."""
        rows, counts = np.array(row_list, np.int32), np.array(count_list, np.int32)
        if (total := sum(count_list)) > self.bounds.tokens:
            raise PlanError(f"a step of {total} tokens is over the bound of {self.bounds.tokens}")
        if row_list:
            self._check_row(min(row_list))
            self._check_row(max(row_list))
        if len(set(row_list)) != len(count_list) or min(count_list, default=1) < 1:
            raise PlanError("a step must run each of its rows once, for one token or more")
        contexts = self._planned[rows] + counts
        room = np.minimum(self._blocks_of(rows) * self.bounds.block_size, self.bounds.context)
        if (contexts > room).any():
            raise PlanError(f"rows {rows[contexts > room].tolist()} run past their blocks")
        self._planned[rows] = contexts
        flags = bool((contexts < self._adjust_until[rows]).any()), bool(self._filtered[rows].any())
        step = Step(rows, counts, np.cumsum(counts, dtype=np.int32) - counts, contexts, *flags)
        return self._split_drafts(step) if self.bounds.speculation.tokens else step

    def _blocks_of(self, rows: np.ndarray) -> np.ndarray:
        """Count the blocks that all of a row's tables have. Group 0 may have no layers."""
        blocks = self._num_blocks[rows]
        if not self._window_tables:
            return blocks
        ends = self._window_end[rows]
        return np.where(blocks > 0, np.minimum(blocks, ends), ends)

    def _split_drafts(self, step: Step) -> Step:
        """Make each draft a run of one token, so that the step still only decodes."""
        drafts = np.minimum(step.contexts - self._admitted_length[step.rows], step.counts - 1)
        if not (drafting := drafts > 0).any():
            return step
        drafts *= drafting
        run, offsets = expand(drafts + 1)
        if len(run) > self.bounds.runs or drafts.max() > self.bounds.speculation.tokens:
            raise PlanError(f"a step with {drafts.sum()} drafts is over the bounds for them")
        return replace(
            step,
            rows=step.rows[run],
            counts=(step.counts - drafts)[run],
            starts=step.starts[run] + offsets,
            contexts=(step.contexts - drafts)[run] + offsets,
            offsets=offsets,
            drafts=drafts[run],
        )

    def draws(self, step: Step) -> np.ndarray:
        """Tell which runs will draw a token, unless their row is DONE."""
        return step.contexts >= self._admitted_length[step.rows]

    def slots(self, row: int, start: int, end: int) -> np.ndarray:
        """Find where a row's positions lie in the pool, each as block * block size + offset."""
        block, offset = np.divmod(np.arange(start, end), self.bounds.block_size)
        return self.blocks[row, block] * self.bounds.block_size + offset

    def write_mask_indices(self, step: Step, masked_runs: list[int]) -> None:
        """Give these runs the first masks in `masks`. Every adjusted step needs this."""
        indices = np.full(len(step.rows), -1, np.int32)
        indices[masked_runs] = range(len(masked_runs))
        self.tables.write("mask_indices", indices)

    def write_runs(self, step: Step, padded: int) -> None:
        runs = np.zeros((padded, Run.WIDTH), np.int32)
        runs[:, Run.ROW] = self.bounds.dummy_row
        used = runs[: len(step.rows)]
        used[:, Run.ROW] = step.rows
        used[:, Run.COUNT] = step.counts
        used[:, Run.LAST_TOKEN] = step.starts + step.counts - 1
        used[:, Run.OFFSET], used[:, Run.DRAFTS] = step.offsets, step.drafts
        self.tables.write("runs", runs)

    def _check_row(self, row: int) -> None:
        if not 0 <= row < self.bounds.rows:
            raise PlanError(f"row {row} is not among the {self.bounds.rows} rows")


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List each item's owner and its index within that owner, given each owner's count of items.

    For [2, 0, 3]: the owners [0, 0, 2, 2, 2], and the indices [0, 1, 0, 1, 2].
    """
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def in_entry(top_logprobs: int) -> int:
    """Tell how many top logprobs the sampler lists itself. Of a long list, it is the first."""
    return top_logprobs if top_logprobs <= SHORT_TOP_LOGPROBS else 1


def _first_state(admit: Admit) -> np.ndarray:
    params, state = admit.params, np.full(Row.WIDTH, -1, np.int32)
    repetition = min(max(params.repetition_penalty, PENALTY_RANGE[0]), PENALTY_RANGE[1])
    penalties = repetition, params.presence_penalty, params.frequency_penalty
    held_back = params.min_tokens and params.stop_ids
    min_length = min(admit.prompt_length + params.min_tokens, admit.limit) if held_back else 0
    adjusted = params.adjusted_tokens(admit.grammar is not None)

    state[: Row.TEMPERATURE] = admit.cached, len(admit.tokens), admit.limit, 0
    floats = params.temperature, params.top_p, params.min_p, *penalties
    state.view(np.float32)[Row.TEMPERATURE : Row.SEED_LOW] = floats
    state[Row.SEED_LOW : Row.TOP_K] = np.array([params.seed], np.int64).view(np.int32)
    state[Row.TOP_K : Row.MODE] = params.top_k, params.choice, in_entry(params.top_logprobs)
    state[Row.MODE] = LogprobsKind[params.logprobs_mode.removesuffix("_logprobs").upper()]
    state[Row.PROMPT_LENGTH : Row.ADJUST_UNTIL] = admit.prompt_length, min_length
    state[Row.ADJUST_UNTIL] = min(admit.prompt_length + adjusted, admit.limit)
    state[Row.PENALISED : Row.NUM_LOGPROB_IDS] = params.has_penalties, len(params.logit_bias)
    state[Row.NUM_LOGPROB_IDS] = len(params.logprob_ids)
    state[Row.STOP_IDS :][: len(params.stop_ids)] = params.stop_ids
    return state
