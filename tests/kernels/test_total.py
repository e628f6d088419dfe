"""The kernel that adds a rank's partial sums before they are exchanged."""

import numpy as np
import pytest


@pytest.mark.parametrize(("splits", "tokens", "width"), [(1, 3, 72), (2, 1, 1100), (8, 5, 200)])
def test_it_adds_the_splits_and_writes_nothing_else(triton_runtime, splits, tokens, width):
    from sluice.kernels.triton_ops.launch import Launcher
    from sluice.kernels.triton_ops.total import Total

    runtime, sums = triton_runtime, np.random.default_rng(0).normal(size=(splits, tokens, width))
    total = Total(runtime, Launcher(overlap=False), 6, width, "float32")
    runtime.upload(total._buffer, np.full(6 * width, np.nan))
    out = runtime.download(total(runtime.tensor(sums, "float32")))
    np.testing.assert_allclose(out, sums.sum(0), atol=1e-5)
    assert np.isnan(runtime.download(total._buffer)[tokens * width :]).all()
