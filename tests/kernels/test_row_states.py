"""Recurrent state goes into blocks and comes back, and no draft reaches a grid line."""

import numpy as np
import pytest

from sluice.kernels.state import row_states
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.row_states import RowStates
from sluice.kernels.state.rows import Bounds, Drawn, Row
from sluice.shared.speculation import Speculation


def test_a_snapshot_restores_another_row_and_touches_nothing_else(make_bench, monkeypatch):
    monkeypatch.setattr(row_states, "PIECE_BYTES", 20_000)
    bench, layout = make_bench(), CacheLayout(16, "bfloat16")
    device, rng = bench.runtime.device, bench.rng
    layout.declare("keys", 3, 256)
    kept = [layout.declare_state("a", (7, 1100), "float32", True)]
    inputs = layout.declare_state("b", (16, 6), "bfloat16", False)
    kept += [layout.declare_state(name, (3, 3502), "bfloat16", True) for name in "cd"]
    pool = KvPool(device, layout, 8, RowStates(device, layout.states.values(), 4))
    assert layout.snapshot_blocks == 3
    for memory in (pool.memory, pool.states.memory):
        noise = rng.integers(1, 256, memory.nbytes, np.uint8)
        device.copy(memory.address, noise.ctypes.data, noise.nbytes)

    def rows_of(states):
        address = [pool.states.pointer(state).address for state in states]
        shapes = [(5, state.nbytes) for state in states]
        return np.hstack([bench.read(*one, np.uint8) for one in zip(address, shapes, strict=True)])

    def blocks():
        return bench.read(pool.memory.address, (9, layout.block_bytes), np.uint8)

    rows, other, expected = rows_of(kept), rows_of([inputs]), blocks()
    pieces = bench.pinned(pool.states.pieces(layout.block_bytes))
    saves, restores = [[3, 7, 2, 5], [0, 1, 8, 3]], [[1, 7, 2, 5], [3, 0, 0, 0]]
    listed = [bench.pinned(copies) for copies in (saves, restores)]
    bench.ops.extras.copy_state(pool, pieces, listed[0], True)
    bench.ops.extras.copy_state(pool, pieces, listed[1], False)

    for row, *taken in saves:
        whole = expected[taken].ravel()
        whole[: rows.shape[1]] = rows[row]
        expected[taken] = whole.reshape(3, -1)
    rows[1], rows[3] = rows[3], 0
    np.testing.assert_array_equal(blocks(), expected)
    np.testing.assert_array_equal(rows_of(kept), rows)
    np.testing.assert_array_equal(rows_of([inputs]), other)


@pytest.mark.parametrize(("grid", "made"), [(0, [4, 4, 4, 4]), (16, [4, 1, 1, 4])])
def test_a_draft_that_would_complete_or_pass_a_grid_line_is_rejected(make_bench, grid, made):
    bench = make_bench(Bounds(1, 64, 64, 16, Speculation(3, 2, 4), grid=grid))
    logits = np.tile(np.eye(64)[5], (16, 1))  # it repeats one token, so every draft is right
    bench.admit(0, [5] * 10, [1])
    counts = []
    for tokens in (10, 4, 4, 4, 4):
        _, runs = bench.stage({0: tokens})
        bench.ops.sample(bench.tensor(logits[:runs]))
        bench.ops.lookups.follow_ngrams(1)
        counts.append(int((bench.table("drawn")[: min(runs, 4), Drawn.TOKEN] == 5).sum()))
        if tokens == 4 and counts[-1] < 4:
            bench.ops.rows.rewind(0, 4 - counts[-1])
    assert counts[1:] == made and bench.table("rows")[0, Row.COMPUTED] == 10 + sum(made)
