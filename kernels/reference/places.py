"""Where a step's tokens lie in their rows and in the KV pool, for the ops that run in NumPy."""

from dataclasses import dataclass

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.kernels.state.kv_pool import KvPool, Region
from sluice.kernels.state.rows import Row
from sluice.kernels.state.tables import Tables


@dataclass
class Places:
    """Where a step's runs and tokens lie. The tokens of a row that is done are at position 0."""

    rows: np.ndarray  # [runs], as are the next four
    counts: np.ndarray
    starts: np.ndarray  # among the step's tokens
    computed: np.ndarray  # the position of its first token
    live: np.ndarray
    token_rows: np.ndarray  # [tokens], as are the rest
    token_live: np.ndarray
    positions: np.ndarray
    ids: np.ndarray
    rope_positions: np.ndarray


def find_places(tables: Tables, runs: int) -> Places:
    """Find the places of the staged step, which has this many runs."""
    state = tables.host_view("rows")
    rows, counts, last_tokens, offsets, _ = tables.host_view("runs")[:runs].T
    starts, computed = last_tokens + 1 - counts, state[rows, Row.COMPUTED] + offsets
    live = state[rows, Row.DONE] == 0
    token_rows, token_live = np.repeat(rows, counts), np.repeat(live, counts)
    positions = (np.arange(counts.sum()) + np.repeat(computed - starts, counts)) * token_live
    ids = tables.host_view("tokens")[token_rows, positions] * token_live
    shifted = np.maximum(positions + tables.host_view("rope_shifts")[token_rows, 0], 0)
    by_token = token_rows, token_live, positions, ids, shifted
    return Places(rows, counts, starts, computed, live, *by_token)


def region_view(pool: KvPool, region: Region) -> np.ndarray:
    """View a region of the pool as [blocks, heads, block size, width]."""
    blocks = pool.memory.host_view(NUMPY_TYPES[region.dtype]).reshape(-1, region.stride)
    shape = region.heads, pool.layout.block_size, region.width
    return blocks[:, region.offset : region.offset + np.prod(shape)].reshape(-1, *shape)
