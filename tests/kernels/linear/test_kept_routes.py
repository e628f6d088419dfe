"""Routed experts go into the KV pool and come back out, on every op set."""

import numpy as np
import pytest

from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.routes import declare_routes
from sluice.kernels.state.rows import Bounds
from sluice.shared.replay import RouteShape


@pytest.mark.parametrize("routes", [RouteShape(7, 3, 256), RouteShape(11, 3, 60000)])
def test_routed_experts_are_kept_by_slot_and_touch_no_kv(make_bench, routes):
    bench = make_bench(Bounds(4, 64, 4, 16, routes=routes))
    layout, device = CacheLayout(4, bench.dtype), bench.runtime.device
    layout.declare("keys", 2, 16)
    kv_bytes = layout.block_bytes
    declare_routes(layout, routes)
    pool = KvPool(device, layout, 6)
    before = np.full(pool.memory.nbytes, 0xAB, np.uint8)
    device.copy(pool.memory.address, before.ctypes.data, before.nbytes)

    bench.admit(2, list(range(9)), [5, 2, 6], cached=3)
    bench.admit(0, [1, 2], [3], cached=1)
    step = bench.ops.rows.advance([2, 0], [6, 1])
    choices = bench.rng.integers(routes.experts, size=(routes.layers, 16, routes.chosen))
    bench.ops.rows.tables.write("choices", choices)
    shape, _ = bench.ops.stage(step)
    if hasattr(bench.ops, "launch"):  # the CPU's op sets find the slots themselves
        bench.ops.prepare(shape, pool)
    bench.ops.extras.store_routes(pool, step)
    slots = bench.pinned([~6, ~5, *bench.ops.rows.slots(2, 3, 9)])
    out = bench.pinned(np.zeros((len(slots), routes.words)))
    bench.ops.extras.read_routes(pool, slots, out)

    after = bench.read(pool.memory.address, (7, layout.block_bytes), np.uint8)
    assert (after[:, :kv_bytes] == 0xAB).all() and (after[[0, 1, 4]] == 0xAB).all()
    expected = choices.swapaxes(0, 1).reshape(16, -1)[[6, 5, 0, 1, 2, 3, 4, 5]]
    np.testing.assert_array_equal(out.view(routes.dtype)[:, : expected.shape[1]], expected)
