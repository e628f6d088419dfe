"""What a worker does with each of the scheduler's messages."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any

from sluice.kernels.state.rows import PlanError
from sluice.services.worker.lifecycle import WorkerLifecycle
from sluice.services.worker.step.runner import LaunchedStep
from sluice.services.worker.weights.siblings import link_sibling_copy
from sluice.shared.protocol.attachments import Advance, Content, Load, Loaded, Unload
from sluice.shared.protocol.messages import (
    Fault,
    KeepAdapters,
    Plan,
    Ready,
    Reset,
    Result,
    StageWeights,
    ToWorker,
    WeightsStaged,
)

WorkerReply = LaunchedStep | Ready | WeightsStaged | Loaded | Fault


class Worker:
    """Handles the scheduler's messages, and refuses plans that are out of order. It does no I/O."""

    def __init__(self, lifecycle: WorkerLifecycle, copies: Path | None = None) -> None:
        """`copies` is the folder of this worker's private copies of the weights."""
        self.lifecycle = lifecycle
        self._copies = copies
        self._incarnation: str | None = None  # None: run nothing until the next Reset
        self._next_step = 0

    def handle(self, message: ToWorker) -> WorkerReply | Future[Any] | None:
        """Act on one message. Return the reply, a launched step to collect, a future or None."""
        lifecycle = self.lifecycle
        if isinstance(message, Reset) and self._copies:  # first, as every rank reads that copy
            link_sibling_copy(self._copies, message.weights)
        self._pass_on(message)
        if isinstance(message, Reset):
            if not message.keep_rows:
                self._incarnation, self._next_step = message.incarnation, 0
            return lifecycle.reset(message)
        if isinstance(message, StageWeights):
            return lifecycle.keeper.stage(message)
        if isinstance(message, KeepAdapters):
            return lifecycle.adapters.copies.keep(message) if lifecycle.adapters else None
        if self._incarnation is None:
            return None
        if isinstance(message, Load):
            return lifecycle.attachments.load(message)
        if isinstance(message, Content):
            return lifecycle.attachments.supply(message)
        if isinstance(message, Advance):
            return lifecycle.grammars.advance(message)
        if isinstance(message, Unload):
            lifecycle.attachments.unload(message.id)
            return None
        try:
            return self._launch(message)
        except PlanError as error:
            self._incarnation = None
            return Fault(f"the worker refused step {message.step}: {error}")

    def collect(self, launched: LaunchedStep) -> Result | Fault:
        """Wait for a launched step, and return its result."""
        return self.lifecycle.runner.collect(launched)

    def all_ranks_alive(self) -> bool:
        """True once every rank has sent a heartbeat since this last returned True."""
        return True

    def _pass_on(self, message: ToWorker) -> None:
        """Send a message to the other ranks, if this one leads any."""

    def _launch(self, plan: Plan) -> LaunchedStep:
        if plan.incarnation != self._incarnation:
            raise PlanError("it belongs to another incarnation")
        if plan.step != self._next_step:
            raise PlanError(f"step {self._next_step} comes first")
        self._next_step += 1
        runner = self.lifecycle.runner
        if adapters := self.lifecycle.adapters:
            adapters.admit(plan.admit, runner.graphs.ops.adapters)
        return runner.launch(plan)
