"""For `sluice doctor`: whether this process can compile a kernel and run it on its threads."""

import numpy as np
from numpy.testing import assert_allclose

from sluice.kernels.cpu_ops import elementwise
from sluice.kernels.cpu_ops.jit.target import host_target
from sluice.kernels.cpu_ops.jit.thread_pool import SHARED_WORK, KernelThreadPool, threads_for

TOKENS, WIDTH = 8, 37  # whole vectors and a masked one


def probe(cores: int) -> str:
    """Run a small kernel, and describe the vectors and the threads that a worker would use."""
    pool = KernelThreadPool(host_target(), threads_for(cores))
    both = np.linspace(-4, 4, TOKENS * 2 * WIDTH, dtype=np.float32).reshape(TOKENS, -1)
    out = np.zeros((TOKENS, WIDTH), np.float32)
    pool.launch(elementwise.gate, TOKENS, SHARED_WORK, out.ctypes.data, both.ctypes.data, WIDTH)
    gates, ups = np.hsplit(both, 2)
    assert_allclose(out, gates / (1 + np.exp(-gates)) * ups, rtol=1e-5)
    return f"{pool.target.description}, {pool.threads} thread{'s' * (pool.threads > 1)}"
