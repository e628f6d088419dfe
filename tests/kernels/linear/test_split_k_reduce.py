"""Adding up split-K partials, and the ranks' parts."""

import mmap
from functools import reduce

import numpy as np
import pytest

from sluice.kernels.runtime.base import Pointer


@pytest.mark.parametrize(("splits", "tokens", "width"), [(2, 1, 1100), (8, 5, 200)])
def test_parts_are_added_in_order_and_nothing_else_is_written(make_bench, splits, tokens, width):
    bench = make_bench()
    runtime, partials = bench.runtime, bench.random(splits, tokens, width).astype(np.float32)
    flat = runtime.tensor(np.full(6 * width, np.nan), "float32")
    bench.ops.add_partials(runtime.view(flat, [tokens, width]), bench.tensor(partials))
    written, rest = np.split(runtime.download(flat), [tokens * width])
    np.testing.assert_array_equal(written, bench.rounded(reduce(np.add, partials)).ravel())
    assert np.isnan(rest).all()


def test_the_last_split_may_lie_beyond_32_bit_offsets(triton_runtime):
    """As the eighth expert's results do, in a step of 43,000 tokens of DeepSeek's width."""
    if triton_runtime.device.kind == "cuda":
        pytest.skip("it needs memory that is mapped but never touched")
    from sluice.kernels.triton_ops.launch import Launcher
    from sluice.kernels.triton_ops.step.elementwise import _add_partials

    width, out = 1 << 30, np.zeros(1024, np.float32)
    pages = mmap.mmap(-1, 2 * (2 * width + len(out)), mmap.MAP_PRIVATE)
    partials = np.frombuffer(pages, np.float16)
    partials[::width] = 1, 2, 4
    pointers = Pointer(out.ctypes.data, "float32"), Pointer(partials.ctypes.data, "float16")
    Launcher(overlap=False)(_add_partials, (1, 1), *pointers, width, 3)
    assert out[0] == 7
