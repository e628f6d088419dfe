"""The kernel that adds a rank's partial sums before they are exchanged."""

import mmap

import numpy as np
import pytest

from sluice.kernels.runtime.base import Pointer


@pytest.mark.parametrize(("splits", "tokens", "width"), [(1, 3, 72), (2, 1, 1100), (8, 5, 200)])
def test_it_adds_the_splits_and_writes_nothing_else(triton_runtime, splits, tokens, width):
    from sluice.kernels.triton_ops.launch import Launcher
    from sluice.kernels.triton_ops.linear.split_k_reduce import SplitKReducer

    runtime, sums = triton_runtime, np.random.default_rng(0).normal(size=(splits, tokens, width))
    total = SplitKReducer(runtime, Launcher(overlap=False), 6, width, "float32")
    runtime.upload(total._buffer, np.full(6 * width, np.nan))
    out = runtime.download(total(runtime.tensor(sums, "float32")))
    np.testing.assert_allclose(out, sums.sum(0), atol=1e-5)
    assert np.isnan(runtime.download(total._buffer)[tokens * width :]).all()


def test_the_last_split_may_lie_beyond_32_bit_offsets(triton_runtime):
    """As the eighth expert's results do, in a step of 43,000 tokens of DeepSeek's width."""
    if triton_runtime.device.kind == "cuda":
        pytest.skip("it needs memory that is mapped but never touched")
    from sluice.kernels.triton_ops.launch import Launcher
    from sluice.kernels.triton_ops.linear.split_k_reduce import _total

    width, out = 1 << 30, np.zeros(1024, np.float32)
    pages = mmap.mmap(-1, 2 * (2 * width + len(out)), mmap.MAP_PRIVATE)
    sums = np.frombuffer(pages, np.float16)
    sums[::width] = 1, 2, 4
    pointers = Pointer(out.ctypes.data, "float32"), Pointer(sums.ctypes.data, "float16")
    Launcher(overlap=False)(_total, (1, 1), *pointers, width, 3)
    assert out[0] == 7
