"""The ops of `ExtraOps` in NumPy, for both op sets of the CPU. Triton's agree with them."""

import ctypes
from dataclasses import dataclass, field

import numpy as np

from sluice.kernels.reference import draw
from sluice.kernels.reference.places import region_view
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import NULL_BLOCK, KvPool, Region
from sluice.kernels.state.routes import REGION
from sluice.kernels.state.row_states import ALIGNMENT
from sluice.kernels.state.rows import Drawn, LogprobsKind, Mask, Row, Rows, Run, Step
from sluice.shared.protocol.messages import MAX_TOP_LOGPROBS
from sluice.shared.replay import bitmap_words


@dataclass
class LastLogits:
    """What a sampler last drew from or scored.

    A cut is the lowest logit that a run's filters kept, as bits, and the last id kept of its ties.
    """

    cuts: np.ndarray  # [runs, 2], for the runs that have a filter
    raw: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    adjusted: dict[int, np.ndarray] = field(default_factory=dict)  # by run


class HostExtras:
    """Lists long top logprobs and sampling masks, and keeps routed experts, in host memory."""

    def __init__(self, rows: Rows, last: LastLogits) -> None:
        self._bounds, self._tables, self._last = rows.bounds, rows.tables, last
        self._state, self._blocks, self._runs, self._drawn, self._scores = map(
            rows.tables.host_view, ["rows", "blocks", "runs", "drawn", "scores"]
        )
        self._slots = np.empty(0, np.int64)  # of the step's tokens

    def compile(self, pool: KvPool) -> None:
        pass

    def list_drawn_tops(self, counts: np.ndarray, out: np.ndarray) -> None:
        for run in self._drew(counts):
            state = self._state[self._runs[run, Run.ROW]]
            temperature = state.view(np.float32)[Row.TEMPERATURE] or np.float32(1)
            if state[Row.MODE] == LogprobsKind.RAW:
                logits, temperature = draw.clamp(self._last.raw[run]), np.float32(1)
            else:
                logits = self._drawn_from(run)
            top = _list_top(out[run], self._drawn[run], logits, temperature, counts[run])
            if state[Row.MODE] == LogprobsKind.PROCESSED:
                dropped = np.flatnonzero(~_passes(logits[top], top, self._cut(run)))
                out[run].view(np.float32)[MAX_TOP_LOGPROBS + dropped] = draw.LOWEST_LOGPROB

    def list_scored_tops(self, counts: np.ndarray, out: np.ndarray, first: int, end: int) -> None:
        for index in range(first, end):
            if counts[index] and self._scores[index, Drawn.TOKEN] >= 0:
                logits = draw.clamp(self._last.raw[index - first])
                _list_top(out[index], self._scores[index], logits, np.float32(1), counts[index])

    def list_masks(self, places: np.ndarray, out: np.ndarray) -> None:
        for run in self._drew(places[:, 1]):
            state, token = self._state[self._runs[run, Run.ROW]], self._drawn[run, Drawn.TOKEN]
            ids, logprob = np.array([token]), 0.0
            if temperature := state.view(np.float32)[Row.TEMPERATURE]:
                logits, cut = self._drawn_from(run), self._cut(run)
                best = logits.max()
                ids = np.flatnonzero(logits >= max(cut[0], min(draw.LOWEST_DRAWN, best)))
                ids = ids[_passes(logits[ids], ids, cut)]
                mass = np.exp((logits[ids].astype(np.float64) - best) / temperature).sum()
                logprob = (logits[token] - best) / temperature - np.log(mass)
            entry, words = out[places[run, 0] :], bitmap_words(self._last.raw.shape[1])
            entry[Mask.COUNT], entry.view(np.float32)[Mask.LOGPROB] = len(ids), logprob
            if len(ids) >= words:
                bits = np.zeros(32 * words, bool)
                bits[ids] = True
                ids = np.packbits(bits, bitorder="little").view(np.int32)
            entry[Mask.IDS :][: places[run, 1]][: len(ids)] = ids

    def store_routes(self, pool: KvPool, step: Step) -> None:
        routes = self._bounds.routes
        assert routes
        tokens, size = step.num_tokens, self._bounds.block_size
        rows, computed = np.repeat(step.rows, step.counts), self._state[step.rows, Row.COMPUTED]
        live = self._state[rows, Row.DONE] == 0
        positions = np.arange(tokens) + np.repeat(
            computed + step.offsets - step.starts, step.counts
        )
        block, offset = np.divmod(positions * live, size)
        blocks = np.where(live, self._blocks[rows, block], NULL_BLOCK)
        choices = self._tables.host_view("choices").reshape(routes.layers, -1, routes.chosen)
        by_token = choices[:, :tokens].swapaxes(0, 1).reshape(tokens, -1)
        self._region(pool).view(routes.dtype)[blocks, offset, : by_token.shape[1]] = by_token
        self._slots = blocks.astype(np.int64) * size + offset

    def read_routes(self, pool: KvPool, slots: np.ndarray, out: np.ndarray) -> None:
        slots = np.where(slots < 0, self._slots[np.maximum(~slots, 0)], slots)
        out[:] = self._region(pool)[np.divmod(slots, self._bounds.block_size)]

    def read_region(
        self, pool: KvPool, region: Region, row: int, first: int, skipped: int, out: Tensor
    ) -> None:
        positions = first + np.arange(skipped, out.shape[0])
        index, offset = np.divmod(positions, self._bounds.block_size)
        blocks = self._tables.host_view(region.blocks)[row, index]
        values = np.ascontiguousarray(region_view(pool, region)[blocks, :, offset], np.float32)
        target = out.data_ptr() + skipped * values[0].nbytes
        ctypes.memmove(target, values.ctypes.data, values.nbytes)

    def copy_state(self, pool: KvPool, pieces: np.ndarray, copies: np.ndarray, save: bool) -> None:
        memory = pool.memory.host_view(np.int32).reshape(pool.num_blocks + 1, -1)
        states = pool.states.memory.host_view(np.int32)
        for row, *blocks in copies.tolist():
            for array, row_words, row_word, index, block_word, words in pieces.tolist():
                own = states[array * ALIGNMENT // 4 + row * row_words + row_word :][:words]
                stored = memory[blocks[index], block_word:][:words]
                if save:
                    stored[:] = own
                else:
                    own[:] = 0 if blocks[index] == NULL_BLOCK else stored

    def _region(self, pool: KvPool) -> np.ndarray:
        """View the routed experts as [blocks, block size, words]."""
        routes = self._bounds.routes
        assert routes
        layout = pool.layout
        first = (pool.pointer(layout.regions[REGION]).address - pool.memory.address) // 4
        blocks = pool.memory.host_view(np.int32).reshape(-1, layout.block_bytes // 4)
        region = blocks[:, first : first + layout.block_size * routes.words]
        return region.reshape(len(blocks), layout.block_size, routes.words)  # still a view

    def _drew(self, asked: np.ndarray) -> list[int]:
        return np.flatnonzero((asked > 0) & (self._drawn[: len(asked), Drawn.TOKEN] >= 0)).tolist()

    def _drawn_from(self, run: int) -> np.ndarray:
        adjusted = self._last.adjusted.get(run)
        return draw.clamp(self._last.raw[run]) if adjusted is None else adjusted

    def _cut(self, run: int) -> tuple[float, int]:
        state = self._state[self._runs[run, Run.ROW]]
        temperature, top_p, min_p = state.view(np.float32)[Row.TEMPERATURE :][:3]
        if not temperature or not (state[Row.TOP_K] or top_p < 1 or min_p):
            return -np.inf, 0
        cut = self._last.cuts[run]
        return float(cut.view(np.float32)[0]), int(cut[1])


def _passes(logits: np.ndarray, ids: np.ndarray, cut: tuple[float, int]) -> np.ndarray:
    return (logits > cut[0]) | ((logits == cut[0]) & (ids <= cut[1]))


def _list_top(
    out: np.ndarray, entry: np.ndarray, logits: np.ndarray, temperature: np.float32, count: int
) -> np.ndarray:
    """List the best tokens and their logprobs, and return the tokens.

    The sampler has listed the very best in `entry`, and its logprob holds the softmax's total. So
    these have the bits that the sampler would have given them.
    """
    top = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    top = top[np.argsort(-logits[top], kind="stable")[:count]]
    with np.errstate(over="ignore"):
        logprobs = (logits[top] - logits[top[0]]) / temperature
    logprobs += entry.view(np.float32)[Drawn.TOP_LOGPROBS]
    out[:count] = top
    out.view(np.float32)[MAX_TOP_LOGPROBS:][:count] = np.maximum(logprobs, draw.LOWEST_LOGPROB)
    return top
