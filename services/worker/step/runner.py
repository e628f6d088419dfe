"""Turns plans into launches, and finished steps into results.

`launch` returns as soon as the step is queued on the device. `collect` waits for it, on another
thread, so step N+1 is launched before step N is read. Only a step under a grammar waits for the one
before it, and then with its forward pass already queued.
"""

import time
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np

from sluice.kernels.runtime.device import Device
from sluice.kernels.state.rows import NON_FINITE, Bounds, Drawn, Finish, PlanError
from sluice.services.worker.step.grammar_masks import Masks
from sluice.services.worker.step.grammars import GrammarCompiler
from sluice.services.worker.step.graphs import Graphs
from sluice.services.worker.step.scoring import ScoredRange, Scoring, read_top_logprobs, slices
from sluice.shared.protocol.messages import MAX_STEPS_AHEAD, FinishReason, Plan, Result

FINISH_REASONS: dict[int, FinishReason | None] = {
    Finish.NONE: None,
    Finish.STOP: "stop",
    Finish.LENGTH: "length",
}


class StepOutputBuffers:
    """Where one step in flight leaves its times, its tokens and its prompts' scores."""

    def __init__(self, device: Device, bounds: Bounds) -> None:
        self.start, self.end = device.event(), device.event()
        self._memory = device.pinned((bounds.runs + bounds.tokens) * Drawn.WIDTH * 4)
        lines = self._memory.host_view(np.int32).reshape(-1, Drawn.WIDTH)
        self.drawn, self.scores = lines[: bounds.runs], lines[bounds.runs :]


@dataclass
class Launched:
    plan: Plan
    receipt: StepOutputBuffers
    rows: np.ndarray
    serials: np.ndarray
    top_logprobs: np.ndarray  # how many each run asked for
    scored: list[ScoredRange]
    errors: dict[int, str]  # by run

    def non_finite_rows(self) -> dict[int, int]:
        """The serial of each row whose logits were not finite, once the step has ended."""
        failed = {s.row: s.serial for s in self.scored if not s.is_finite(self.receipt.scores)}
        for run in (self.receipt.drawn[: len(self.rows), Drawn.TOKEN] == NON_FINITE).nonzero()[0]:
            failed[int(self.rows[run])] = int(self.serials[run])
        return failed


class ModelRunner:
    def __init__(self, device: Device, graphs: Graphs, grammars: GrammarCompiler) -> None:
        self.device = device
        self.graphs = graphs
        self.rows = graphs.ops.rows
        self._masks = Masks(device, self.rows, grammars)
        self._scoring = Scoring(self.rows)
        self._serials = np.zeros(self.rows.bounds.rows, np.int64)
        self._top_logprobs = np.zeros(self.rows.bounds.rows, np.int32)
        self._previous: StepOutputBuffers | None = None  # kept for its end time
        self._receipts: SimpleQueue[StepOutputBuffers] = SimpleQueue()
        for _ in range(MAX_STEPS_AHEAD + 1):
            self._receipts.put(StepOutputBuffers(device, self.rows.bounds))

    def reset(self) -> None:
        self.rows.reset()
        self._masks.reset()
        self._scoring.reset()

    def launch(self, plan: Plan) -> Launched:
        self._change_rows(plan)
        step = self.rows.advance(plan.rows, plan.counts)
        constrained, scored = self._masks.assign(step), self._scoring.assign(step)
        receipt, errors = self._receipts.get(), {}
        receipt.start.record()
        shape, runs = self.graphs.ops.stage(step)
        if plan.rows:
            self.graphs.forward(shape)
        if step.adjusted:
            self.graphs.logits(runs)
            self._masks.catch_up()
            errors = self._masks.send(constrained, receipt.end, receipt.drawn)
            self.graphs.sample_adjusted(runs, step.filtered)
        elif plan.rows:
            self.graphs.sample(runs, step.filtered)
        self._download("drawn", receipt.drawn[: len(step.rows)])
        if scored:
            for start, end in slices(scored):
                self.graphs.score(start, end)
            self._download("scores", receipt.scores[: scored[-1].end])
        receipt.end.record()
        if not step.adjusted:
            self._masks.catch_up()  # before the last step's receipt can be used again
        serials, top_logprobs = self._serials[step.rows], self._top_logprobs[step.rows]
        return Launched(plan, receipt, step.rows, serials, top_logprobs, scored, errors)

    def collect(self, launched: Launched) -> Result:
        """Call this once for each launch, in order."""
        plan, receipt = launched.plan, launched.receipt
        receipt.end.wait()
        tokens = receipt.drawn[: len(launched.rows), Drawn.TOKEN]
        runs, failed = np.flatnonzero(tokens >= 0), launched.non_finite_rows()
        if failed:
            runs = runs[~np.isin(launched.rows[runs], list(failed))]
        drawn = receipt.drawn[runs]
        result = Result(
            plan.incarnation,
            plan.step,
            rows=launched.rows[runs].tolist(),
            serials=launched.serials[runs].tolist(),
            tokens=drawn[:, Drawn.TOKEN].tolist(),
            logprobs=drawn.view(np.float32)[:, Drawn.LOGPROB].tolist(),
            finishes=[FINISH_REASONS[code] for code in drawn[:, Drawn.FINISH].tolist()],
            scores=[
                span.read(receipt.scores) for span in launched.scored if span.row not in failed
            ],
            non_finite=list(failed.items()),
            gpu_time=receipt.end.seconds_since(receipt.start),
            ended_at=time.time(),
        )
        if self.rows.bounds.speculation.tokens:
            result.guessed = launched.rows[runs][drawn[:, Drawn.GUESSED] > 0].tolist()
        wanted = launched.top_logprobs[runs]
        for index in np.flatnonzero(wanted).tolist():
            [result.top_logprobs[index]] = read_top_logprobs(drawn[index, None], wanted[index])
        if errors := launched.errors:
            result.errors = {n: errors[run] for n, run in enumerate(runs.tolist()) if run in errors}
        if self._previous:
            if not plan.after_idle:
                result.starved_time = receipt.start.seconds_since(self._previous.end)
            self._receipts.put(self._previous)
        self._previous = receipt
        return result

    def _download(self, table: str, lines: np.ndarray) -> None:
        if len(lines):
            self.device.copy(
                lines.ctypes.data, self.rows.tables[table].pointer.address, lines.nbytes
            )

    def _change_rows(self, plan: Plan) -> None:
        for row in plan.release:
            self.rows.release(row)
            self._masks.release(row)
            self._scoring.release(row)
        for admit in plan.admit:
            self._check_blocks(admit.blocks)
            self.rows.admit(admit)
            self._masks.admit(admit)
            self._scoring.admit(admit)
            self._serials[admit.row] = admit.serial
            self._top_logprobs[admit.row] = admit.params.top_logprobs
        for row, block in plan.grow:
            self._check_blocks([block])
            self.rows.grow(row, [block])
        for row, tokens in plan.rewind:
            self.rows.rewind(row, tokens)

    def _check_blocks(self, blocks: list[int]) -> None:
        if not blocks or min(blocks) < 1 or max(blocks) > self.graphs.pool.num_blocks:
            raise PlanError(f"a row needs blocks between 1 and {self.graphs.pool.num_blocks}")
