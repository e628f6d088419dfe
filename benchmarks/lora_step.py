"""What 8 adapters of rank 16 add to a forward pass on a card, with no server. It needs PyTorch.

    python -m benchmarks.lora_step SHAPE:LAYERS LOAD...

The arguments are those of `benchmarks.step`. The adapters are on every linear layer but the head.
"""

import json
import os
import statistics
import sys
from functools import partial

import numpy as np

from benchmarks.step import Load, Stepper, profile, step_microseconds
from sluice.kernels.runtime.base import Graph
from sluice.kernels.runtime.select import select_runtime
from sluice.kernels.state.adapters import NO_ADAPTER, UNIT

ADAPTERS, RANK, ROUNDS = 8, 16, 5


def fill_slots(stepper: Stepper) -> None:
    ops, parts = stepper.graphs.ops, stepper.graphs.model.scope.params.lora
    entries, end = np.zeros((len(parts.named), 3), np.int64), 0
    for name, part in parts.named.items():
        a, b = part.sizes(RANK)
        entries[part.number] = end // UNIT, (end + a) // UNIT, RANK * (name != "lm_head")
        end += a + b
    values = stepper.runtime.download(stepper.runtime.empty([end], ops.dtype).normal_(std=0.03))
    for slot in range(ADAPTERS):
        ops.adapters.fill(slot, entries, values)
    ops.uploader.flush()
    stepper.runtime.device.synchronize()


def capture_forward(stepper: Stepper, load: Load, adapted: bool) -> Graph:
    ops, rows = stepper.graphs.ops, np.arange(load.rows)
    stepper._admit(load)
    ops.adapters.by_row[rows] = rows % ADAPTERS if adapted else NO_ADAPTER
    shape, _ = ops.stage(ops.rows.advance(rows.tolist(), [load.tokens] * load.rows))
    forward = partial(stepper.graphs.forward, shape)
    forward()
    return stepper.runtime.capture(forward)


def main(shape: str, *texts: str) -> None:
    os.environ |= {"SLUICE_ENABLE_LORA": "1", "SLUICE_MAX_LORAS": str(ADAPTERS)}
    runtime, loads = select_runtime("torch", "cuda"), [Load.parse(text) for text in texts]
    fill_slots(stepper := Stepper(runtime, shape, loads))
    for text, load in zip(texts, loads, strict=True):
        graphs = [capture_forward(stepper, load, adapted) for adapted in (False, True)]
        times = [[step_microseconds(runtime, g.replay, 4) for g in graphs] for _ in range(ROUNDS)]
        base, adapted = map(statistics.median, zip(*times, strict=True))
        line = {"load": text, "µs": round(base), "with adapters": round(adapted)}
        print(json.dumps(line | profile(graphs[1].replay, 2), ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
