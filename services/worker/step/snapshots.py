"""Copies recurrent state before a step: rows' snapshots into blocks, and blocks into new rows."""

import numpy as np

from sluice.kernels.runtime.device import Device
from sluice.kernels.state.kv_pool import NULL_BLOCK
from sluice.kernels.state.rows import PlanError
from sluice.services.worker.step.extras import PinnedArrays
from sluice.services.worker.step.graphs import Graphs
from sluice.shared.protocol.messages import Plan


class StateCopier:
    """Checks a plan's snapshots and restores, and launches their copies."""

    def __init__(self, device: Device, graphs: Graphs) -> None:
        pool = graphs.pool
        self._graphs, self._ops, self._count = graphs, graphs.ops, pool.layout.snapshot_blocks
        self._arrays = PinnedArrays(device)
        self._pieces = self._arrays.copy("pieces", pool.states.pieces(pool.layout.block_bytes))

    def check(self, plan: Plan) -> None:
        """Call this before the plan changes any row."""
        for row, blocks in plan.snapshots:
            if not self._ops.rows.is_in_use(row) or not 0 < len(blocks) == self._count:
                raise PlanError(f"row {row} has no snapshot of {len(blocks)} blocks to give")
        for admit in plan.admit:
            if len(admit.snapshot) != (self._count if admit.cached else 0):
                raise PlanError(
                    f"row {admit.row} cannot start at {admit.cached} from a snapshot of "
                    f"{len(admit.snapshot)} blocks"
                )

    def launch(self, plan: Plan, arrays: PinnedArrays) -> None:
        """Save first, as a row may leave its snapshot and be given to another request at once."""
        if not self._count:
            return
        zeros = [NULL_BLOCK] * self._count
        restores = [(admit.row, admit.snapshot or zeros) for admit in plan.admit]
        for name, copies in (("saves", plan.snapshots), ("restores", restores)):
            if copies:
                listed = arrays.copy(name, np.array([[row, *blocks] for row, blocks in copies]))
                pool = self._graphs.pool
                self._ops.extras.copy_state(pool, self._pieces, listed, name == "saves")
