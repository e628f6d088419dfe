"""The gated delta net in NumPy, in fp32, for both op sets on the CPU.

Every product here has the shape of one chunk of one row, so no sum's order follows the batch or the
cuts. `mixers/delta.py` has the formulas.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sluice.kernels.layers import Columns
from sluice.kernels.mixers.base import Mixer
from sluice.kernels.mixers.delta import LENGTH_EPS, DeltaHeads, DeltaLayer
from sluice.kernels.ops import Batch
from sluice.kernels.reference.places import Places
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.rows import GRID

LATER, EARLIER = np.indices((GRID, GRID))
IDENTITY = np.eye(GRID, dtype=np.float32)
# For blocks of 2, 4 and so on along the diagonal, each block's lower left quarter.
QUARTERS = [
    (LATER > EARLIER) & ((LATER ^ EARLIER) >> level == 1) for level in range(GRID.bit_length() - 1)
]


class HostWeights(NamedTuple):
    """A layer's weights for its chunks."""

    taps: np.ndarray  # [taps, channels]
    rates: np.ndarray  # [value heads, 1], as is the next
    decay_bias: np.ndarray


class HostDelta(Mixer[DeltaHeads]):
    """The reference form of the gated delta net."""

    @np.errstate(all="ignore")  # a row that is not finite fails at its logits
    def delta_net(self, batch: Batch, wide: Columns, narrow: Columns, layer: DeltaLayer) -> Tensor:
        heads, download = self.spec, self.ops.runtime.download
        projected, gates = (download(x.of)[:, x.start : x.start + x.width] for x in (wide, narrow))
        inputs = np.zeros((len(projected), heads.input_width), np.float32)
        inputs[:, : heads.channels] = projected[:, : heads.channels]
        inputs[:, heads.channels : heads.channels + narrow.width] = gates
        weights = HostWeights(
            np.ascontiguousarray(download(layer.convolution)[:, 0].T),
            np.exp(download(layer.log_rates))[:, None],
            download(layer.decay_bias)[:, None],
        )
        out = np.zeros((len(inputs), heads.values, heads.value_width), np.float32)
        states = [batch.pool.states.host_view(state) for state in layer.states]
        for row, token, first, end in _pieces(batch.at):
            state, tail, recent, mixed = (array[row] for array in states)
            own = slice(token, token + end - first)
            recent[first:end], recent[end:], mixed[end:] = inputs[own], 0, 0
            raw = np.concatenate([tail, recent[:end]])[:, : heads.channels]
            products = (raw[first + n : end + n] * tap for n, tap in enumerate(weights.taps))
            mixed[first:end] = _silu(sum(products))
            gates = recent.T[heads.channels :][: narrow.width].copy()
            out[own] = self._chunk(state, mixed, gates, weights, folds=end == GRID)[first:end]
            if end == GRID:
                tail[:, : heads.channels] = raw[GRID:]

        square = np.mean(out * out, axis=2, keepdims=True)
        out *= 1 / np.sqrt(square + np.float32(layer.norm.eps)) + (square - square)  # see `Norm`
        out *= download(layer.norm.weight)
        gated = out.reshape(len(out), -1) * _silu(projected[:, heads.channels :])
        return self.ops.result("delta", gated)

    def _chunk(
        self,
        state: np.ndarray,
        mixed: np.ndarray,
        gates: np.ndarray,
        weights: HostWeights,
        folds: bool,
    ) -> np.ndarray:
        """Compute a chunk's outputs [GRID, heads, width]. If it folds, move to the next line."""
        heads = self.spec
        width = heads.keys * heads.key_width
        queries, keys = (
            _unit(x.reshape(GRID, heads.keys, -1)).swapaxes(0, 1).repeat(heads.group, axis=0)
            for x in (mixed[:, :width], mixed[:, width : 2 * width])
        )
        values = mixed[:, 2 * width :].reshape(GRID, heads.values, -1).swapaxes(0, 1)
        b, a = gates.reshape(2, heads.values, GRID)
        betas = 1 / (1 + np.exp(-b))
        steps = -weights.rates * np.logaddexp(0, a + weights.decay_bias)
        sums = np.cumsum(steps, axis=1)[..., None]
        since_line = np.exp(sums)
        between = np.exp(np.where(LATER >= EARLIER, sums - sums.swapaxes(1, 2), -np.inf))

        by_key, held = keys.swapaxes(1, 2), state.swapaxes(1, 2)
        solved = _invert(betas[..., None] * between * (keys @ by_key)) * betas[:, None]
        changes = solved @ (values - since_line * (keys @ held))
        outputs = since_line * (queries @ held) + (between * (queries @ by_key)) @ changes
        if folds:
            state *= since_line[:, -1:]
            state += (between[:, -1, :, None] * changes).swapaxes(1, 2) @ keys
        return outputs.swapaxes(0, 1) * np.float32(heads.key_width**-0.5)


def _pieces(at: Places) -> Iterator[tuple[int, int, int, int]]:
    """Cut the live rows' tokens at grid lines: (row, first token, its place in the chunk, end).

    A row's drafts join its first run, but for those that `row_states.py` rejects.
    """
    firsts = np.flatnonzero(np.diff(at.rows, prepend=-1) != 0)
    runs = np.diff(firsts, append=len(at.rows))
    for run, drafts in zip(firsts.tolist(), (runs - 1).tolist(), strict=True):
        if at.live[run]:
            token, first = int(at.starts[run]), int(at.computed[run]) % GRID
            end = first + int(at.counts[run]) + min(drafts, max(GRID - 2 - first, 0))
            while end > first:
                yield int(at.rows[run]), token, first, min(end, GRID)
                token, first, end = token + GRID - first, 0, end - GRID


def _invert(matrices: np.ndarray) -> np.ndarray:
    """Invert I + the part below the diagonal, in blocks that double, whose entries stay small."""
    inverse = IDENTITY - np.where(QUARTERS[0], matrices, 0)
    for quarter in QUARTERS[1:]:
        inverse -= inverse @ np.where(quarter, matrices, 0) @ inverse
    return inverse


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + np.float32(LENGTH_EPS))


def _silu(x: Any) -> np.ndarray:
    return x / (1 + np.exp(-x))
