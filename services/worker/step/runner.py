"""Turns plans into launches, and finished steps into results.

`launch` returns as soon as the step is queued on the device. `collect` waits for it, on another
thread, so step N+1 is launched before step N is read. Only a step under a mask waits for the one
before it, and then with its forward pass already queued.
"""

import time
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np

from sluice.kernels.runtime.device import Device
from sluice.kernels.state.rows import NON_FINITE, Bounds, Drawn, Finish, PlanError, Step
from sluice.services.worker.step.drafter import Drafter, StagedStep
from sluice.services.worker.step.extras import LongTops, PinnedArrays, RowExtras, StepExtras
from sluice.services.worker.step.grammars import GrammarCompiler
from sluice.services.worker.step.graphs import Graphs
from sluice.services.worker.step.masks import RowMasks
from sluice.services.worker.step.scoring import (
    PromptScorer,
    ScoredRange,
    long_tops,
    read_top_logprobs,
    slices,
)
from sluice.services.worker.step.snapshots import StateCopier
from sluice.services.worker.step.tiles import RowTiles
from sluice.shared.protocol.messages import (
    MAX_LOGPROB_IDS,
    MAX_STEPS_AHEAD,
    FinishReason,
    Plan,
    Result,
    TopLogprobs,
)

FINISH_REASONS: dict[int, FinishReason | None] = {
    Finish.NONE: None,
    Finish.STOP: "stop",
    Finish.LENGTH: "length",
}


class StepOutputBuffers:
    """The events and pinned memory where one step leaves its times, tokens and prompt scores."""

    def __init__(self, device: Device, bounds: Bounds) -> None:
        self.start, self.end = device.event(), device.event()
        self._memory = device.pinned((bounds.runs + bounds.tokens) * Drawn.WIDTH * 4)
        records = self._memory.host_view(np.int32).reshape(-1, Drawn.WIDTH)
        self.drawn, self.scores = records[: bounds.runs], records[bounds.runs :]
        self._id_memory = device.pinned(bounds.runs * MAX_LOGPROB_IDS * 4)
        self.id_logprobs = self._id_memory.host_view(np.float32).reshape(-1, MAX_LOGPROB_IDS)
        self.arrays = PinnedArrays(device)


@dataclass
class LaunchedStep:
    """A step that is queued on the device, with all that `collect` needs to read its result."""

    plan: Plan
    buffers: StepOutputBuffers
    rows: np.ndarray
    serials: np.ndarray
    top_logprobs: np.ndarray  # how many each run asked for
    scored: list[ScoredRange]
    errors: dict[int, str]  # by run
    logprob_ids: dict[int, tuple[int, ...]]  # likewise
    extras: StepExtras | None
    scored_tops: LongTops | None

    def id_logprobs(self, run: int, token: int, logprob: float) -> TopLogprobs:
        """List a run's drawn token, and then the others whose logprobs it asked for."""
        asked = zip(self.logprob_ids[run], self.buffers.id_logprobs[run].tolist(), strict=False)
        return [(token, logprob), *(pair for pair in asked if pair[0] != token)]

    def non_finite_rows(self) -> dict[int, int]:
        """Map each row whose logits were not finite to its serial. The step must have ended."""
        failed = {s.row: s.serial for s in self.scored if not s.is_finite(self.buffers.scores)}
        for run in (self.buffers.drawn[: len(self.rows), Drawn.TOKEN] == NON_FINITE).nonzero()[0]:
            failed[int(self.rows[run])] = int(self.serials[run])
        return failed


class ModelRunner:
    """Runs plans on the device: updates the rows, launches the step and reads its tokens back."""

    def __init__(
        self,
        device: Device,
        graphs: Graphs,
        grammars: GrammarCompiler,
        vocab_size: int,
        tiles: RowTiles | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.device = device
        self.graphs = graphs
        self.rows = graphs.ops.rows
        self._masks = RowMasks(device, self.rows, grammars)
        self._scorer = PromptScorer(self.rows)
        self._extras = RowExtras(self.rows, vocab_size)
        self._states = StateCopier(device, graphs)
        self._tiles, self._drafter = tiles, drafter or Drafter()
        self._serials = np.zeros(self.rows.bounds.rows, np.int64)
        self._top_logprobs = np.zeros(self.rows.bounds.rows, np.int32)
        self._logprob_ids: dict[int, tuple[int, ...]] = {}  # by row
        self._previous: StepOutputBuffers | None = None  # kept for its end time
        self._free_buffers: SimpleQueue[StepOutputBuffers] = SimpleQueue()
        for _ in range(MAX_STEPS_AHEAD + 1):
            self._free_buffers.put(StepOutputBuffers(device, self.rows.bounds))

    def reset(self) -> None:
        self.rows.reset()
        self._drafter.reset()
        self._masks.reset()
        self._scorer.reset()
        self._extras.reset()
        if self._tiles:
            self._tiles.reset()
        self._logprob_ids.clear()

    def launch(self, plan: Plan) -> LaunchedStep:
        """Queue a plan's step on the device, and return without waiting for it."""
        self._change_rows(plan)
        step = self.rows.advance(plan.rows, plan.counts)
        constrained, scored = self._masks.assign(step), self._scorer.assign(step)
        buffers, errors = self._free_buffers.get(), {}
        serials, top_logprobs = self._serials[step.rows], self._top_logprobs[step.rows]
        extras = self._extras.assign(step, top_logprobs, buffers.arrays)
        buffers.start.record()
        self._states.launch(plan, buffers.arrays)
        if self._tiles:
            self._tiles.encode(plan.encode)
        images = self._tiles.assign(step) if self._tiles else None
        shape, runs = self.graphs.ops.stage(step)
        staged = StagedStep(step, shape, runs, buffers.arrays)
        self._drafter.before_forward(staged)
        if constrained:
            self._masks.fetch_drafts(step, self.graphs.ops.lookups)
        if plan.rows:
            self.graphs.forward(shape, images)
            if self.rows.bounds.routes:
                self._keep_routes(step, extras)
        if step.adjusted:
            self.graphs.logits(runs)
            self._masks.catch_up()
            errors = self._masks.send(constrained, buffers.end, buffers.drawn)
            self.graphs.sample_adjusted(runs, step.filtered)
        elif plan.rows:
            self.graphs.sample(runs, step.filtered)
        if extras:
            self._describe_draws(extras)
        self._download("drawn", buffers.drawn[: len(step.rows)])
        ids = self._download_id_logprobs(step.rows, buffers) if self._logprob_ids else {}
        scored_tops = self._score(scored, buffers) if scored else None
        if plan.rows:
            self._drafter.after_draws(staged, plan.draft_depth)
        buffers.end.record()
        if not step.adjusted:
            self._masks.catch_up()  # before the last step's buffers can be used again
        return LaunchedStep(
            plan, buffers, step.rows, serials, top_logprobs, scored, errors, ids, extras,
            scored_tops,
        )  # fmt: skip

    def collect(self, launched: LaunchedStep) -> Result:
        """Wait for a step and return its result. Call this once for each launch, in order."""
        plan, buffers = launched.plan, launched.buffers
        buffers.end.wait()
        tokens = buffers.drawn[: len(launched.rows), Drawn.TOKEN]
        runs, failed = np.flatnonzero(tokens >= 0), launched.non_finite_rows()
        if failed:
            runs = runs[~np.isin(launched.rows[runs], list(failed))]
        drawn = buffers.drawn[runs]
        scored = [one for one in launched.scored if one.row not in failed]
        result = Result(
            plan.incarnation,
            plan.step,
            rows=launched.rows[runs].tolist(),
            serials=launched.serials[runs].tolist(),
            tokens=drawn[:, Drawn.TOKEN].tolist(),
            logprobs=drawn.view(np.float32)[:, Drawn.LOGPROB].tolist(),
            finishes=[FINISH_REASONS[code] for code in drawn[:, Drawn.FINISH].tolist()],
            scores=[one.read(buffers.scores, launched.scored_tops) for one in scored],
            non_finite=list(failed.items()),
            gpu_time=buffers.end.seconds_since(buffers.start),
            ended_at=time.time(),
        )
        if self.rows.bounds.speculation.tokens:
            result.guessed = launched.rows[runs][drawn[:, Drawn.GUESSED] > 0].tolist()
        wanted = launched.top_logprobs[runs]
        long = launched.extras.tops if launched.extras else None
        for index in np.flatnonzero(wanted).tolist():
            run, count = int(runs[index]), int(wanted[index])
            tops = read_top_logprobs(buffers.drawn, long, slice(run, run + 1), count)
            result.top_logprobs[index] = tops[0]
        if launched.extras:
            launched.extras.add_to(result, runs)
        for index, run in enumerate(runs.tolist() if launched.logprob_ids else ()):
            if run in launched.logprob_ids:
                own = result.tokens[index], result.logprobs[index]
                result.top_logprobs[index] = launched.id_logprobs(run, *own)
        if errors := launched.errors:
            result.errors = {n: errors[run] for n, run in enumerate(runs.tolist()) if run in errors}
        if self._previous:
            if not plan.after_idle:
                result.starved_time = buffers.start.seconds_since(self._previous.end)
            self._free_buffers.put(self._previous)
        self._previous = buffers
        return result

    def _keep_routes(self, step: Step, extras: StepExtras | None) -> None:
        """Store every token's routed experts, as any later request may hit their blocks."""
        ops, pool = self.graphs.ops.extras, self.graphs.pool
        ops.store_routes(pool, step)
        if extras and extras.routes:
            ops.read_routes(pool, extras.routes.slots, extras.routes.out)

    def _describe_draws(self, extras: StepExtras) -> None:
        if extras.tops:
            self.graphs.ops.extras.list_drawn_tops(extras.tops.counts, extras.tops.out)
        if extras.masks:
            self.graphs.ops.extras.list_masks(extras.masks.places, extras.masks.out)

    def _score(self, scored: list[ScoredRange], buffers: StepOutputBuffers) -> LongTops | None:
        long = long_tops(scored, buffers.arrays)
        for start, end in slices(scored):
            self.graphs.score(start, end)
            if long:
                self.graphs.ops.extras.list_scored_tops(long.counts, long.out, start, end)
        self._download("scores", buffers.scores[: scored[-1].end])
        return long

    def _download_id_logprobs(
        self, rows: np.ndarray, buffers: StepOutputBuffers
    ) -> dict[int, tuple[int, ...]]:
        """Queue the copy of the logprobs that runs asked for by id. Return those ids, by run."""
        by_row = self._logprob_ids
        ids = {run: by_row[row] for run, row in enumerate(rows.tolist()) if row in by_row}
        self._download("id_logprobs", buffers.id_logprobs[: max(ids, default=-1) + 1])
        return ids

    def _download(self, table: str, records: np.ndarray) -> None:
        if len(records):
            self.device.copy(
                records.ctypes.data, self.rows.tables[table].pointer.address, records.nbytes
            )

    def _change_rows(self, plan: Plan) -> None:
        self._states.check(plan)
        for _, blocks in (*plan.snapshots, *plan.slide):
            self._check_blocks(blocks)
        for row in plan.release:
            self.rows.release(row)
            self._masks.release(row)
            self._scorer.release(row)
            self._extras.release(row)
            if self._tiles:
                self._tiles.release(row)
            self._logprob_ids.pop(row, None)
        for admit in plan.admit:
            self._check_blocks(admit.blocks + admit.window_blocks + admit.snapshot)
            self.rows.admit(admit)
            self._drafter.admit(admit)
            self._masks.admit(admit)
            self._scorer.admit(admit)
            self._extras.admit(admit)
            if self._tiles:
                self._tiles.admit(admit)
            self._serials[admit.row] = admit.serial
            self._top_logprobs[admit.row] = admit.params.top_logprobs
            if admit.params.logprob_ids:
                self._logprob_ids[admit.row] = admit.params.logprob_ids
        for row, block in plan.grow:
            self._check_blocks([block])
            self.rows.grow(row, [block])
        for row, blocks in plan.slide:
            self.rows.slide(row, blocks)
        for row, tokens in plan.rewind:
            self.rows.rewind(row, tokens)

    def _check_blocks(self, blocks: list[int]) -> None:
        if not blocks or min(blocks) < 1 or max(blocks) > self.graphs.pool.num_blocks:
            raise PlanError(f"a row needs blocks between 1 and {self.graphs.pool.num_blocks}")
