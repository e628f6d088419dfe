"""Each test runs on every op set, and on a card in bf16 too, which the interpreter gets wrong."""

import pytest

from sluice.kernels.mixers.attention import Heads
from sluice.kernels.op_sets import find_op_set
from sluice.kernels.state.rows import Bounds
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
        ops = find_op_set("kernels" if op_set in TARGETS else op_set)
        options = {"target": target_named(op_set)} if op_set in TARGETS else {}
        if op_set == "triton":
            options = {"dtype": dtype, "cache_dtype": cache_dtype}
        return Bench(runtime, ops(runtime, bounds, [heads], vocab, **options), dtype, heads)

    return make
