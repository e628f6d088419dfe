"""Applying the host's queued table writes on the device, in one scatter a step.

The kernel reads pinned host memory itself. A copy would queue behind the cache's transfers.
"""

from itertools import cycle

import numpy as np
import triton
import triton.language as tl

from sluice.kernels.runtime.base import Pointer
from sluice.kernels.runtime.device import Device
from sluice.kernels.state.tables import Tables
from sluice.shared.protocol.messages import MAX_STEPS_AHEAD

CAPACITY = 1 << 17  # writes in one scatter; a larger step takes several
BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def _scatter(tables, writes, count, BLOCK: tl.constexpr):
    write = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(writes + write, write < count)
    tl.store(tables + index, tl.load(writes + count + write, write < count), write < count)


class Uploader:
    """Sends the tables' queued writes to the device, through a ring of pinned buffers."""

    def __init__(self, device: Device, tables: Tables) -> None:
        self.tables = tables
        # The host runs ahead, so a pinned buffer is reused only once its event says it was read.
        self._buffers = cycle(
            [(device.pinned(8 * CAPACITY), device.event()) for _ in range(MAX_STEPS_AHEAD + 1)]
        )

    def flush(self) -> None:
        if not self.tables.has_writes:
            return
        indices, values = self.tables.take_writes()
        for start in range(0, len(indices), CAPACITY):
            self._apply(indices[start : start + CAPACITY], values[start : start + CAPACITY])

    def _apply(self, indices: np.ndarray, values: np.ndarray) -> None:
        count = len(indices)
        pinned, was_read = next(self._buffers)
        was_read.wait()
        np.concatenate([indices, values], out=pinned.host_view(np.int32)[: 2 * count])
        tables, writes = (Pointer(m.address, "int32") for m in (self.tables.memory, pinned))
        _scatter[(triton.cdiv(count, BLOCK),)](tables, writes, count, BLOCK)
        was_read.record()
