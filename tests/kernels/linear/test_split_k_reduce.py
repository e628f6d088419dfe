"""The kernel that adds a rank's partial sums before they are exchanged."""

import mmap

import numpy as np
import pytest

from sluice.kernels.runtime.base import Pointer


@pytest.mark.parametrize(("splits", "tokens", "width"), [(1, 3, 72), (2, 1, 1100), (8, 5, 200)])
def test_it_adds_the_splits_and_writes_nothing_else(triton_runtime, splits, tokens, width):
    from sluice.kernels.triton_ops.launch import Launcher
    from sluice.kernels.triton_ops.linear.split_k_reduce import SplitKReducer

    runtime, partials = (
        triton_runtime,
        np.random.default_rng(0).normal(size=(splits, tokens, width)),
    )
    reducer = SplitKReducer(runtime, Launcher(overlap=False), 6, width, "float32")
    runtime.upload(reducer._buffer, np.full(6 * width, np.nan))
    out = runtime.download(reducer(runtime.tensor(partials, "float32")))
    np.testing.assert_allclose(out, partials.sum(0), atol=1e-5)
    assert np.isnan(runtime.download(reducer._buffer)[tokens * width :]).all()


def test_the_last_split_may_lie_beyond_32_bit_offsets(triton_runtime):
    """As the eighth expert's results do, in a step of 43,000 tokens of DeepSeek's width."""
    if triton_runtime.device.kind == "cuda":
        pytest.skip("it needs memory that is mapped but never touched")
    from sluice.kernels.triton_ops.launch import Launcher
    from sluice.kernels.triton_ops.linear.split_k_reduce import _reduce

    width, out = 1 << 30, np.zeros(1024, np.float32)
    pages = mmap.mmap(-1, 2 * (2 * width + len(out)), mmap.MAP_PRIVATE)
    partials = np.frombuffer(pages, np.float16)
    partials[::width] = 1, 2, 4
    pointers = Pointer(out.ctypes.data, "float32"), Pointer(partials.ctypes.data, "float16")
    Launcher(overlap=False)(_reduce, (1, 1), *pointers, width, 3)
    assert out[0] == 7
