"""The 4-bit matmuls at Qwen3-8B's and gpt-oss-20b's sizes, beside those in bf16, on a card.

    python benchmarks/four_bit.py

Times are for one layer's matmuls, each with the norm that adds up its partials, and for experts
with their routing. Weights are random, and take turns so that none is found in the card's cache.
Shares are of the card's measured ceilings. The bytes are those of the weights that a step reads.
"""

import math
from functools import cache

import torch
from sparse import ceilings, random, report
from timing import microseconds

from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.layers import Experts, Linear, Routing, clamped_swiglu
from sluice.kernels.runtime.base import Runtime
from sluice.kernels.runtime.select import select_runtime
from sluice.kernels.state.rows import Bounds
from sluice.kernels.triton_ops.op_set import TritonOps
from sluice.shared.model.weight_formats import FACTORS, SCALES, WIDE, FourBit, WeightFormat

AWQ, NVFP4, MXFP4 = FourBit("asymmetric", 128), FourBit("fp4", 16), FourBit("fp4", 32)
DENSE = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (24576, 4096), "down": (4096, 12288)}
EXPERTS, CHOSEN, WIDTH = 32, 4, 2880
TOKENS = [1, 8, 32, 64, 128, 256, 1024, 8192]
LAYERS = 4


class FourBitBench:
    """An op set, and a few layers of each shape and format."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.ops = TritonOps(runtime, Bounds(1, 16, 16, max(TOKENS)), [], 64, "bfloat16")
        self.weights = cache(self._weights)

    def dense(self, format: WeightFormat, tokens: int) -> float:
        ops, (qkv, o, gate_up, down) = self.ops, (self.weights(format, *s) for s in DENSE.values())
        x, residual = self.input(tokens, 4096), random(tokens, 4096).float()
        projected = random(tokens, 6144).float()

        def layers() -> None:
            for n in range(LAYERS):
                ops.add_norm(projected, ops.linear_partials(x, qkv[n]), None)
                ops.add_norm(residual, ops.linear_partials(x, o[n]), None)
                gated = ops.gated_linear(x, gate_up[n])
                ops.add_norm(residual, ops.linear_partials(gated, down[n]), None)

        return microseconds(self.runtime, layers) / LAYERS

    def experts(self, format: WeightFormat, tokens: int) -> float:
        x, residual = self.input(tokens, WIDTH), random(tokens, WIDTH).float()
        self.ops.tables.write("used", [tokens])
        self.ops.uploader.flush()
        ups, downs = (self.weights(format, parts * EXPERTS * WIDTH, WIDTH) for parts in (2, 1))
        mixtures = [
            Experts(
                Routing(EXPERTS, CHOSEN),
                random(EXPERTS, WIDTH),
                up._replace(activation=clamped_swiglu(1.702, 7)),
                down,
            )
            for up, down in zip(ups, downs, strict=True)
        ]

        def layers() -> None:
            for mixture in mixtures:
                self.ops.add_norm(residual, self.ops.experts(x, mixture), None)

        return microseconds(self.runtime, layers) / LAYERS

    def input(self, tokens: int, width: int) -> torch.Tensor:
        return self.ops.buffer("input", tokens, width).normal_()

    def _weights(self, format: WeightFormat, rows: int, inputs: int) -> list[Linear]:
        return [Linear(random_weight(format, rows, inputs)) for _ in range(LAYERS)]


def random_weight(format: WeightFormat, rows: int, inputs: int) -> torch.Tensor | FourBitWeight:
    if not isinstance(format, FourBit):
        return random(rows, inputs).mul_(0.02)
    shapes = {suffix: shape for suffix, (shape, _) in format.tensors(rows, inputs).items()}
    codes = torch.randint(-(2**31), 2**31, shapes[""], dtype=torch.int32, device="cuda")
    if format.kind == "fp4":
        scales = torch.randint(232, 248, shapes[SCALES], dtype=torch.uint8, device="cuda")
        return FourBitWeight(format, codes, scales, torch.full(shapes[FACTORS], 3e-3).cuda())
    scales = random(*shapes[SCALES]).uniform_(0.003, 0.006)
    scales[..., 1] = 8
    return FourBitWeight(format, codes, scales)


def bytes_a_weight(format: WeightFormat) -> float:
    sizes = {None: 2, "uint8": 1, "int32": 4, "float32": 4}
    tensors = format.tensors(4096, 4096).values()
    return sum(math.prod(shape) * sizes[dtype] for shape, dtype in tensors) / 4096**2


def main() -> None:
    runtime = select_runtime("torch", "cuda")
    bench, card = FourBitBench(runtime), ceilings(runtime)
    report("card", card)
    dense, expert = sum(map(math.prod, DENSE.values())), 3 * WIDTH**2
    for tokens in TOKENS:
        chosen = EXPERTS * (1 - (1 - CHOSEN / EXPERTS) ** tokens)  # on average
        for name, run, formats, read, multiplied in [
            ("8B", bench.dense, (AWQ, NVFP4), dense, dense),
            ("gpt-oss-20b's experts", bench.experts, (MXFP4,), chosen * expert, CHOSEN * expert),
        ]:
            wide = run(WIDE, tokens)
            for format in formats:
                took = run(format, tokens)
                figures = {
                    "us": took,
                    "bf16_us": wide,
                    "share_of_bandwidth": read * bytes_a_weight(format) / took / 1e6 / card["tb_s"],
                    "share_of_flops": 2 * tokens * multiplied / took / 1e6 / card["tflop_s"],
                }
                report(f"{name} in {format.name}, {tokens} tokens", figures)


if __name__ == "__main__":
    main()
