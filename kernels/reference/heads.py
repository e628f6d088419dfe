"""The ops of `HeadOps` in NumPy, for both op sets of the CPU. Triton's agree with them."""

import weakref
from typing import Any

import numpy as np

from sluice.kernels.layers import Norm
from sluice.kernels.reference import draw
from sluice.kernels.reference.places import find_places
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.rows import Row, Run

PROGRESS = [Row.COMPUTED, Row.DONE]


class HostHeads:
    """Prepares a draft head's inputs, and draws its drafts, in host memory."""

    def __init__(self, ops: Any) -> None:
        self._ops, self._bounds, self._read = weakref.proxy(ops), ops.bounds, ops.runtime.download
        self._state, self._tokens, self._runs = map(
            ops.tables.host_view, ["rows", "tokens", "runs"]
        )
        self._held = self._state[:, PROGRESS]
        self._arrays: dict[str, np.ndarray] = {}

    def hold_progress(self) -> None:
        self._held = self._state[:, PROGRESS]

    def swap_progress(self) -> None:
        self._state[:, PROGRESS], self._held = self._held, self._state[:, PROGRESS]

    def take_next_ids(self, batch: Any) -> None:
        at = find_places(self._ops.tables, self._ops.num_runs)
        after = np.minimum(at.positions + 1, self._bounds.context - 1)
        self._ops.replace_inputs(
            batch, "ids", 0, self._tokens[at.token_rows, after] * at.token_live
        )

    def keep(self, x: Tensor, column: int, width: int, norm: Norm | None = None) -> None:
        self._features(width)[: x.shape[0], column : column + x.shape[1]] = self._normed(x, norm)

    def features(self, tokens: int, width: int) -> Tensor:
        return self._ops.result("draft inputs", self._features(width)[:tokens])

    def carried(self, tokens: int, width: int) -> Tensor:
        at, hidden = find_places(self._ops.tables, self._ops.num_runs), self._carried(width)
        depths = np.clip(
            at.positions - self._state[at.token_rows, Row.COMPUTED], 0, len(hidden) - 1
        )
        inputs = np.zeros((tokens, width), np.float32)
        inputs[: len(depths)] = hidden[depths, at.token_rows]
        return self._ops.result("draft inputs", inputs)

    def join(self, left: Tensor, left_norm: Norm, right: Tensor, right_norm: Norm) -> Tensor:
        halves = self._normed(left, left_norm), self._normed(right, right_norm)
        return self._ops.result("joined", np.concatenate(halves, axis=1))

    def start_residual(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        return self._ops.result("draft residual", self._normed(x, norm))

    def choose(self, logits: Tensor, hidden: Tensor, columns: Tensor | None, first: bool) -> None:
        logits, hidden = self._read(logits), self._read(hidden)
        for run, own in enumerate(self._runs[: self._ops.num_runs]):
            state = self._state[row := own[Run.ROW]]
            position = state[Row.COMPUTED] + own[Run.OFFSET] + own[Run.COUNT] + 1
            depth = position - state[Row.LENGTH]
            is_wanted = depth == 0 if first else 0 < depth < own[Run.DRAFTS]
            if is_wanted and position < state[Row.LIMIT] and not state[Row.DONE]:
                scores = draw.clamp(logits[run])
                if columns is not None:
                    listed = self._read(columns)
                    scores = np.where(listed >= 0, scores[listed], np.float32(2 * draw.FLOOR))
                self._tokens[row, position] = _guess(state, scores, position)
                self._carried(hidden.shape[1])[depth, row] = hidden[run]

    def _normed(self, x: Tensor, norm: Norm | None) -> np.ndarray:
        values = self._read(x)
        if norm is None:
            return values
        with np.errstate(all="ignore"):  # a row that is done has any values
            values /= np.sqrt((values * values).mean(axis=1, keepdims=True) + norm.eps)
            return values * (self._read(norm.weight) + norm.offset)

    def _features(self, width: int) -> np.ndarray:
        return self._array("features", self._bounds.tokens, width)

    def _carried(self, width: int) -> np.ndarray:
        return self._array("carried", self._bounds.speculation.tokens, self._bounds.rows, width)

    def _array(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._arrays:
            self._arrays[name] = np.zeros(shape, np.float32)
        return self._arrays[name]


def _guess(state: np.ndarray, logits: np.ndarray, position: int) -> int:
    if not (temperature := float(state.view(np.float32)[Row.TEMPERATURE])):
        return int(logits.argmax())
    seed = int(state[Row.SEED_LOW : Row.SEED_HIGH + 1].view(np.int64)[0])
    with np.errstate(over="ignore"):
        every = np.ones(len(logits), bool)
        return draw.draw(logits, every, temperature, seed, state[Row.CHOICE], position)
