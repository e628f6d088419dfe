"""Our linear layers beside cuBLAS's, in µs, at a model's shapes. It needs PyTorch and a card.

    python -m benchmarks.matmul SHAPE [TOKENS...]

A SHAPE is one of `benchmarks.shapes`. Launches go through copies of the weight, so the L2 cache
does not hold it. Ours has the gate's activation, and is timed with the sum of its split-K partials,
which in a step the next kernel finds. cuBLAS has neither.
"""

import json
import sys
from collections.abc import Callable

from benchmarks.shapes import SHAPES
from benchmarks.timing import microseconds
from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import Runtime
from sluice.kernels.runtime.select import select_runtime
from sluice.kernels.state.rows import Bounds
from sluice.kernels.triton_ops.op_set import TritonOps

TOKENS = 1, 32, 128, 256, 512, 1024, 2048, 8192
COPIES = 6


def weights_of(shape: str) -> dict[str, tuple[int, int]]:
    config = SHAPES[shape]
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        "qkv": (queries + 2 * kv, hidden),
        "o": (hidden, queries),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
    }


class Trial:
    """One weight's copies, and the launches of either side."""

    def __init__(self, runtime: Runtime, ops: TritonOps, name: str, rows: int, inputs: int) -> None:
        self.runtime, self.ops, self.is_gated = runtime, ops, name == "gate_up"
        copies = max(COPIES, (150 << 20) // (2 * rows * inputs))
        self.weights = runtime.empty([copies, rows, inputs], "bfloat16").normal_(std=0.02)
        ops.buffer("x", ops.bounds.tokens, inputs).normal_()

    def ours(self, tokens: int) -> None:
        ops, (_, rows, inputs) = self.ops, self.weights.shape
        multiply = ops.gated_linear if self.is_gated else ops.linear_partials
        for weight in self.weights:
            if len((out := multiply(ops.buffer("x", tokens, inputs), Linear(weight))).shape) == 3:
                ops.add_partials(ops.buffer("out", tokens, rows), out)

    def cublas(self, tokens: int) -> None:
        buffer, (_, rows, inputs) = self.ops.buffer, self.weights.shape
        for weight in self.weights:
            self.runtime.matmul(buffer("x", tokens, inputs), weight, buffer("out", tokens, rows))

    def time(self, side: Callable[[int], None], tokens: int) -> float:
        return round(microseconds(self.runtime, lambda: side(tokens), 3) / len(self.weights), 1)


def make_ops(runtime: Runtime) -> TritonOps:
    return TritonOps(runtime, Bounds(1, 16, 16, max(TOKENS)), [], 64, "bfloat16")


def main(shape: str, *counts: str) -> None:
    runtime = select_runtime("torch", "cuda")
    ops, tokens = make_ops(runtime), [*map(int, counts)] or TOKENS
    for name, sizes in weights_of(shape).items():
        trial = Trial(runtime, ops, name, *sizes)
        with ops.compiling():
            for count in tokens:
                trial.ours(count)
        times = {n: [trial.time(side, n) for side in (trial.ours, trial.cublas)] for n in tokens}
        print(json.dumps({"weight": name, "ours and cuBLAS": times}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
