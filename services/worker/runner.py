"""Turns plans into launches, and finished steps into results.

`launch` returns as soon as the step is queued on the device. `collect` waits for it, on another
thread, so step N+1 is launched before step N is read.
"""

from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np

from sluice.kernels.rows import Drawn, Finish, PlanError
from sluice.kernels.runtime.device import Device
from sluice.services.worker.grammars import Grammars
from sluice.services.worker.graphs import Graphs
from sluice.shared.messages import MAX_STEPS_AHEAD, FinishReason, Plan, Result

FINISH_REASONS: dict[int, FinishReason | None] = {
    Finish.NONE: None,
    Finish.STOP: "stop",
    Finish.LENGTH: "length",
}


class Receipt:
    """Where one step in flight leaves its times and its tokens."""

    def __init__(self, device: Device, runs: int) -> None:
        self.start, self.end = device.event(), device.event()
        self.memory = device.pinned(runs * Drawn.WIDTH * 4)
        self.drawn = self.memory.host_view(np.int32).reshape(runs, Drawn.WIDTH)


@dataclass
class Launched:
    plan: Plan
    receipt: Receipt
    rows: np.ndarray
    serials: np.ndarray
    top_logprobs: np.ndarray  # how many each run asked for


class Runner:
    def __init__(self, device: Device, graphs: Graphs, grammars: Grammars) -> None:
        self.grammars = grammars
        self.device = device
        self.graphs = graphs
        self.rows = graphs.ops.rows
        self._serials = np.zeros(self.rows.bounds.rows, np.int64)
        self._top_logprobs = np.zeros(self.rows.bounds.rows, np.int32)
        self._previous: Receipt | None = None  # kept for its end time
        self._receipts: SimpleQueue[Receipt] = SimpleQueue()
        for _ in range(MAX_STEPS_AHEAD + 1):
            self._receipts.put(Receipt(device, self.rows.bounds.runs))

    def reset(self) -> None:
        self.rows.reset()

    def launch(self, plan: Plan) -> Launched:
        self._change_rows(plan)
        step = self.rows.advance(plan.rows, plan.counts)
        receipt = self._receipts.get()
        receipt.start.record()
        shape, runs = self.graphs.ops.stage(step)
        if plan.rows:
            self.graphs.forward(shape)
            self.graphs.sample(runs)
            drawn = self.rows.tables["drawn"].pointer.address
            self.device.copy(receipt.memory.address, drawn, receipt.drawn[: len(plan.rows)].nbytes)
        receipt.end.record()
        rows = step.rows
        return Launched(plan, receipt, rows, self._serials[rows], self._top_logprobs[rows])

    def collect(self, launched: Launched) -> Result:
        """Call this once for each launch, in order."""
        plan, receipt = launched.plan, launched.receipt
        receipt.end.wait()
        runs = np.flatnonzero(receipt.drawn[: len(plan.rows), Drawn.TOKEN] >= 0)
        drawn = receipt.drawn[runs]
        floats = drawn.view(np.float32)
        result = Result(
            plan.incarnation,
            plan.step,
            rows=launched.rows[runs].tolist(),
            serials=launched.serials[runs].tolist(),
            tokens=drawn[:, Drawn.TOKEN].tolist(),
            logprobs=floats[:, Drawn.LOGPROB].tolist(),
            finishes=[FINISH_REASONS[code] for code in drawn[:, Drawn.FINISH].tolist()],
            gpu_time=receipt.end.seconds_since(receipt.start),
        )
        wanted = launched.top_logprobs[runs]
        for index in np.flatnonzero(wanted).tolist():
            tokens = drawn[index, Drawn.TOP_TOKENS :][: wanted[index]].tolist()
            logprobs = floats[index, Drawn.TOP_LOGPROBS :][: wanted[index]].tolist()
            result.top_logprobs[index] = list(zip(tokens, logprobs, strict=True))
        if self._previous:
            if not plan.after_idle:
                result.starved_time = receipt.start.seconds_since(self._previous.end)
            self._receipts.put(self._previous)
        self._previous = receipt
        return result

    def _change_rows(self, plan: Plan) -> None:
        for row in plan.release:
            self.rows.release(row)
        for admit in plan.admit:
            self._check_blocks(admit.blocks)
            self.rows.admit(admit)
            self._serials[admit.row] = admit.serial
            self._top_logprobs[admit.row] = admit.params.top_logprobs
        for row, block in plan.grow:
            self._check_blocks([block])
            self.rows.grow(row, [block])

    def _check_blocks(self, blocks: list[int]) -> None:
        if not blocks or min(blocks) < 1 or max(blocks) > self.graphs.pool.num_blocks:
            raise PlanError(f"a row needs blocks between 1 and {self.graphs.pool.num_blocks}")
