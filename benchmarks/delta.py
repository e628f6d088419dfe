"""The gated delta net in bf16 at Qwen3.5-9B's sizes, as shares of the card's measured ceilings.

    python benchmarks/delta.py

Times are for one layer, between its two projections. Inputs and states are random, and decoding
rows stand at every distance from a grid line. The bytes are those of the projections, the outputs
and one read of each state in fp32. The FLOPs are the recurrence's, 6 for each entry of a state.
"""

from collections.abc import Callable

import torch
from sparse import ceilings, random, report
from timing import microseconds

from sluice.kernels.layers import Columns, Norm
from sluice.kernels.mixers.delta import TAPS, DeltaHeads, DeltaLayer
from sluice.kernels.runtime.base import Runtime
from sluice.kernels.runtime.select import select_runtime
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.row_states import RowStates
from sluice.kernels.state.rows import GRID, Bounds
from sluice.kernels.triton_ops.delta.mixer import TritonDelta
from sluice.kernels.triton_ops.op_set import TritonOps
from sluice.shared.protocol.messages import Admit, ChoiceParams

HEADS, LAYERS = DeltaHeads(keys=16, values=32, key_width=128, value_width=128), 4
BOUNDS = Bounds(rows=256, context=8448, block_size=16, tokens=8192)
OUTPUTS = HEADS.values * HEADS.value_width
WIDE, NARROW = HEADS.channels + OUTPUTS, 2 * HEADS.values
CASES = {
    "decode 1": [1],
    "decode 32": [1] * 32,
    "decode 256": [1] * 256,
    "prefill 1 x 8192": [8192],
    "prefill 2 x 4096": [4096] * 2,
    "prefill 16 x 512": [512] * 16,
    "decode 255, prefill 512": [1] * 255 + [512],
}


class Layers:
    """A few layers, which take turns so that no state is found in the card's cache."""

    def __init__(self, runtime: Runtime, bounds: Bounds = BOUNDS) -> None:
        self.runtime, layout = runtime, CacheLayout(bounds.block_size, "bfloat16")
        layout.declare("keys", 1, 16)
        self.layers = [
            DeltaLayer(
                HEADS,
                HEADS.declare_states(layout, f"layer {number}", "bfloat16"),
                random(HEADS.channels, 1, TAPS) / 2,
                random(HEADS.values).float() - 2,
                random(HEADS.values).float(),
                Norm(random(HEADS.value_width), 1e-6),
            )
            for number in range(LAYERS)
        ]
        states = RowStates(runtime.device, layout.states.values(), bounds.rows)
        noise = random(states.memory.nbytes // 2)
        runtime.device.copy(states.memory.address, noise.data_ptr(), noise.nbytes)
        self.pool = KvPool(runtime.device, layout, 1, states)
        self.ops = TritonOps(runtime, bounds, [HEADS], 64, "bfloat16")
        self.mixer = TritonDelta(self.ops, HEADS)
        self._inputs = random(bounds.tokens, WIDE + NARROW)
        self._outputs = random(bounds.tokens, OUTPUTS)

    def stage(self, counts: list[int]) -> None:
        rows = self.ops.rows
        rows.reset()
        for row, count in enumerate(counts):
            cached = (row + GRID // 2) % GRID if count == 1 else 0
            length = cached + count
            blocks = [1] * (length // rows.bounds.block_size + 1)
            rows.admit(Admit(row, 0, [0] * length, cached, length + 1, blocks, ChoiceParams(1), 1))
        shape, _ = self.ops.stage(rows.advance(list(range(len(counts))), counts))
        self.batch = self.ops.prepare(shape, self.pool)

    def kernels(self) -> dict[str, Callable[[DeltaLayer], object]]:
        """List the whole op, and then its kernels."""
        mixer, batch, out = self.mixer, self.batch, self._outputs
        wide, narrow = Columns(self._inputs, 0, WIDE), Columns(self._inputs, WIDE, NARROW)
        return {
            "whole": lambda layer: mixer.delta_net(batch, wide, narrow, layer),
            "convolve": lambda layer: mixer.convolve(batch, wide, layer),
            "solve": lambda layer: mixer.solve(batch, narrow, layer),
            "prefill": lambda layer: mixer.prefill(batch, out, layer),
            "decode": lambda layer: mixer.decode(batch, out, layer),
            "finish": lambda layer: mixer.finish(batch, out, wide, narrow, layer),
        }

    def time(self, kernel: Callable[[DeltaLayer], object]) -> float:
        turns = self.layers * 6
        return microseconds(self.runtime, lambda: list(map(kernel, turns))) / len(turns)


def measure(layers: Layers, counts: list[int], card: dict[str, float]) -> dict[str, float]:
    layers.stage(counts)
    times = {f"{name}_us": layers.time(kernel) for name, kernel in layers.kernels().items()}
    entries, whole = OUTPUTS * HEADS.key_width, times["whole_us"]
    moved = 4 * entries * len(counts) + 2 * (WIDE + NARROW + OUTPUTS) * sum(counts)
    return times | {
        "share_of_bandwidth": moved / whole / 1e6 / card["tb_s"],
        "share_of_flops": 6 * entries * sum(counts) / whole / 1e6 / card["tflop_s"],
    }


def main() -> None:
    runtime = select_runtime("torch", "cuda")
    torch.manual_seed(0)
    report("ceilings", card := ceilings(runtime))
    layers = Layers(runtime)
    for case, counts in CASES.items():
        report(case, measure(layers, counts, card))


if __name__ == "__main__":
    main()
