"""LoRA in NumPy, for the reference ops."""

import numpy as np

from sluice.kernels.layers import LoraTarget
from sluice.kernels.state.adapters import NO_ADAPTER, UNIT, AdapterState, HeadFactor, PartEntry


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

    def delta_by_head(
        self, x: np.ndarray, target: LoraTarget, factors: tuple[HeadFactor, HeadFactor]
    ) -> np.ndarray:
        """Compute what they add to latent attention's products of x [heads, tokens, width]."""
        slots = self.tables.host_view("lora slots")[self.view][: x.shape[1]]
        store, heads = self.memory.host_view(np.float32), np.arange(len(x))[:, None, None]
        out = np.zeros((*x.shape[:2], factors[1].width), np.float32)
        for slot in set(slots.tolist()) - {NO_ADAPTER}:
            entries = self.tables.host_view("lora parts")[slot].reshape(-1, PartEntry.WIDTH)
            *starts, rank = entries[target.first].tolist()
            lines = np.arange(rank)[:, None]
            down, up = (
                store[starts[is_b] * UNIT + start + heads * step + lines * stride + range(width)]
                for is_b, stride, start, step, width in factors
            )
            out[:, slots == slot] = x[:, slots == slot] @ down.swapaxes(1, 2) @ up
        return out
