"""LoRA in NumPy, for the reference ops."""

import numpy as np

from sluice.kernels.layers import LoraTarget
from sluice.kernels.state.adapters import NO_ADAPTER, UNIT, AdapterState, PartEntry


class ReferenceAdapters(AdapterState):
    """Computes each adapter's delta with two matmuls over its tokens."""

    def delta(
        self, x: np.ndarray, target: LoraTarget, tokens: np.ndarray | None = None, expert: int = 0
    ) -> np.ndarray:
        """Compute what the adapters add to a layer. `tokens` are x's, if it lacks the others."""
        slots = self.tables.host_view("lora slots")[self.view]
        slots = slots[: len(x)] if tokens is None else slots[tokens]
        store, deltas = self.memory.host_view(np.float32), []
        for part, width in enumerate(target.widths, target.first):
            deltas.append(out := np.zeros((len(x), width), np.float32))
            for slot in set(slots.tolist()) - {NO_ADAPTER}:
                entries = self.tables.host_view("lora parts")[slot].reshape(-1, PartEntry.WIDTH)
                *starts, rank = entries[part].tolist()
                a, b = (
                    store[start * UNIT + expert * rank * size :][: rank * size].reshape(rank, size)
                    for start, size in zip(starts, (x.shape[1], width), strict=True)
                )
                out[slots == slot] = x[slots == slot] @ a.T @ b
        return np.concatenate(deltas, axis=1)
