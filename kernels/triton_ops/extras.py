"""The ops of `ExtraOps` as Triton launches. They read and write pinned host memory themselves."""

from typing import Any

import numpy as np
import triton

from sluice.kernels.runtime.base import Pointer, Tensor
from sluice.kernels.state.kv_pool import KvPool, Region
from sluice.kernels.state.routes import REGION
from sluice.kernels.state.rows import Rows, Step
from sluice.kernels.triton_ops.moe.kept_routes import gather_routes, pack_routes
from sluice.kernels.triton_ops.sampling.extras import drawn_tops, sampling_masks, scored_tops
from sluice.kernels.triton_ops.sampling.sampler import Sampler
from sluice.kernels.triton_ops.step.copy_state import copy_state
from sluice.kernels.triton_ops.step.read_region import read_region


class TritonExtras:
    """Launches the kernels for long top logprobs, sampling masks, routed experts and snapshots."""

    def __init__(self, rows: Rows, sampler: Sampler) -> None:
        self._bounds, self._tables = rows.bounds, rows.tables
        self._sampler, self._launch = sampler, sampler.launch

    def compile(self, pool: KvPool) -> None:
        unread = np.zeros(1, np.int32)
        self.list_drawn_tops(unread, unread)
        self.list_scored_tops(unread, unread, 0, 1)
        self.list_masks(unread, unread)
        if self._bounds.routes:
            self._pack(pool, 1)
            self.read_routes(pool, unread, unread)
        for save in (True, False) if pool.layout.snapshot_blocks else ():
            self.copy_state(pool, unread, unread, save)

    def list_drawn_tops(self, counts: np.ndarray, out: np.ndarray) -> None:
        self._after_draws(drawn_tops, counts, out)

    def list_scored_tops(self, counts: np.ndarray, out: np.ndarray, first: int, end: int) -> None:
        logits, sampler = self._sampler.last_logits, self._sampler
        self._launch(
            scored_tops, (end - first,), _pinned(out), _pinned(counts), logits, sampler.adjusted,
            self._tables["scores"].pointer, first, logits.shape[1], sampler.padded_chunks,
            num_warps=8,
        )  # fmt: skip

    def list_masks(self, places: np.ndarray, out: np.ndarray) -> None:
        self._after_draws(sampling_masks, places, out)

    def store_routes(self, pool: KvPool, step: Step) -> None:
        self._pack(pool, step.num_tokens)

    def read_routes(self, pool: KvPool, slots: np.ndarray, out: np.ndarray) -> None:
        region, sizes = self._region(pool)
        self._launch(
            gather_routes, (len(slots),), _pinned(out), _pinned(slots), region,
            self._tables["slots"].pointer, *sizes, num_warps=1,
        )  # fmt: skip

    def copy_state(self, pool: KvPool, pieces: np.ndarray, copies: np.ndarray, save: bool) -> None:
        memories = (Pointer(one.address, "int32") for one in (pool.memory, pool.states.memory))
        self._launch(
            copy_state, (len(pieces), len(copies)), *memories, _pinned(pieces), _pinned(copies),
            pool.layout.snapshot_blocks, pool.layout.block_bytes // 4, save, num_warps=8,
        )  # fmt: skip

    def read_region(
        self, pool: KvPool, region: Region, row: int, first: int, skipped: int, out: Tensor
    ) -> None:
        self._launch(
            read_region, (out.shape[0] - skipped, region.heads), out, pool.pointer(region),
            self._tables[region.blocks].pointer, row * self._bounds.blocks_per_row, first, skipped,
            region.width, triton.next_power_of_2(region.width), self._bounds.block_size,
            region.stride, num_warps=1,
        )  # fmt: skip

    def _after_draws(self, kernel: Any, by_run: np.ndarray, out: np.ndarray) -> None:
        logits, sampler = self._sampler.last_logits, self._sampler
        tables = (self._tables[name].pointer for name in ("rows", "runs", "drawn"))
        self._launch(
            kernel, (len(by_run),), _pinned(out), _pinned(by_run), logits, sampler.adjusted,
            sampler.summary, sampler.cuts, *tables, logits.shape[1], sampler.padded_chunks,
            num_warps=8,
        )  # fmt: skip

    def _pack(self, pool: KvPool, tokens: int) -> None:
        routes = self._bounds.routes
        assert routes
        region, sizes = self._region(pool)
        self._launch(
            pack_routes, (tokens,), region, self._tables["choices"].pointer,
            self._tables["slots"].pointer, routes.layers, routes.chosen, self._bounds.tokens,
            8 * routes.dtype.itemsize, *sizes, num_warps=1,
        )  # fmt: skip

    def _region(self, pool: KvPool) -> tuple[Pointer, tuple[int, ...]]:
        """Point to the routed experts of block 0, and list the sizes that address them."""
        routes = self._bounds.routes
        assert routes
        layout, padded = pool.layout, triton.next_power_of_2(routes.words)
        region = Pointer(pool.pointer(layout.regions[REGION]).address, "int32")
        return region, (routes.words, padded, layout.block_size, layout.block_bytes // 4)


def _pinned(values: np.ndarray) -> Pointer:
    return Pointer(values.ctypes.data, "int32")
