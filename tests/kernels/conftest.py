"""Each test runs on every op set, and on a card in bf16 too, which the interpreter gets wrong."""

import pytest

from sluice.kernels.ops import Heads
from sluice.kernels.rows import Bounds
from tests.kernels.bench import Bench
from tests.kernels.cpu_targets import TARGETS, target_named

BOUNDS = Bounds(rows=8, context=512, block_size=16, tokens=160)
HEADS = Heads(4, 2, 16)


@pytest.fixture(
    params=[
        "paddle-float32",
        *(f"{name}-float32" for name in TARGETS),
        "triton-float32",
        "triton-bfloat16",
    ]
)
def make_bench(request, runtime):
    op_set, dtype = request.param.split("-")
    if dtype == "bfloat16" and runtime.device.kind != "cuda":
        pytest.skip("bf16 needs a card")
    request.getfixturevalue("triton_runtime" if op_set == "triton" else "cpu_runtime")

    def make(bounds=BOUNDS, heads=HEADS, vocab=64, cache_dtype=None):
        if op_set == "paddle":
            from sluice.kernels.paddle_latent import PaddleLatentOps
            from sluice.kernels.paddle_ops import PaddleOps

            ops = PaddleOps if isinstance(heads, Heads) else PaddleLatentOps
            return Bench(runtime, ops(runtime, bounds, heads, vocab), dtype)
        if op_set in TARGETS:
            from sluice.kernels.cpu_ops.latent_op_set import CpuLatentOps
            from sluice.kernels.cpu_ops.op_set import CpuOps

            ops, target = CpuOps if isinstance(heads, Heads) else CpuLatentOps, target_named(op_set)
            return Bench(runtime, ops(runtime, bounds, heads, vocab, target=target), dtype)
        from sluice.kernels.triton_ops.latent_op_set import TritonLatentOps
        from sluice.kernels.triton_ops.op_set import TritonOps

        ops = TritonOps if isinstance(heads, Heads) else TritonLatentOps
        return Bench(runtime, ops(runtime, bounds, heads, vocab, dtype, cache_dtype), dtype)

    return make
