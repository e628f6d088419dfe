"""Where a step's time goes on a card, kernel by kernel, with no server. It needs PyTorch.

    python -m benchmarks.step SHAPE[:LAYERS[:FORMAT]] LOAD...

A SHAPE is one of `benchmarks.shapes`, and a FORMAT is awq or mxfp4, which leaves attention alone.
A LOAD is ROWSxCONTEXT, then +TOKENS if each row has more than one to compute, or /SHARED if groups
of 16 rows share a prefix: 1x256 2x0+4096 256x2176/2048.
Kernels overlap, so each is charged from the end of the one before it to its own end.
"""

import json
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import torch

from benchmarks.shapes import shape_of, write_shape
from sluice.kernels.runtime.base import Runtime
from sluice.kernels.runtime.select import select_runtime
from sluice.kernels.state.kv_pool import KvPool
from sluice.services.worker.backends.select import select_backend
from sluice.services.worker.builder import WorkerBuilder
from sluice.services.worker.weights.load import dummy_reader, fill_parameters
from sluice.shared.protocol.messages import Admit, ChoiceParams
from sluice.shared.settings import Settings

BLOCK, GROUP, MOST_STEPS = 16, 16, 128
FORMATS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}


class Load(NamedTuple):
    """The rows of a step."""

    rows: int
    context: int
    tokens: int = 1
    shared: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        rows, context, tokens, shared = re.findall(r"(\d+)x(\d+)\+?(\d*)/?(\d*)", text)[0]
        return cls(int(rows), int(context), int(tokens or 1), int(shared or 0))

    @property
    def limit(self) -> int:
        return self.context + self.tokens + MOST_STEPS

    def tables(self) -> list[list[int]]:
        """List each row's blocks."""
        shared, own = self.shared // BLOCK, -(-self.limit // BLOCK) - self.shared // BLOCK
        firsts = [(1 + n // GROUP * shared, 1 + n * own) for n in range(self.rows)]
        after = firsts[-1][0] + shared - 1
        return [[*range(a, a + shared), *range(after + b, after + b + own)] for a, b in firsts]


class Stepper:
    """A model of random weights over a pool of random KV."""

    def __init__(self, runtime: Runtime, shape: str, loads: list[Load]) -> None:
        name, layers, format, *_ = f"{shape}::".split(":")
        config = shape_of(name, int(layers or 0))
        if format:
            config["quantization_config"] = FORMATS[format]
        with tempfile.TemporaryDirectory() as folder:
            write_shape(config, Path(folder), tokenizer=False)
            settings = Settings(model=folder)
            builder = WorkerBuilder(settings, select_backend(settings, runtime, True), Path(folder))
        model = builder.allocate_model("Give fewer layers.")
        if format:
            fill_parameters(model.params, dummy_reader(model.params), progress=False)
        else:  # much sooner, on the card
            for tensor in {id(p.tensor): p.tensor for p in model.params.named.values()}.values():
                tensor.normal_(std=0.02) if tensor.ndim > 1 else tensor.fill_(1)
        self.runtime, self.graphs = runtime, builder.build_graphs(model)
        blocks = max(load.tables()[-1][-1] for load in loads)
        self.graphs.pool = KvPool(runtime.device, model.layout, blocks, self.graphs.pool.states)
        memory, noise = self.graphs.pool.memory, runtime.empty([1 << 24], builder.dtype).normal_()
        for at in range(0, memory.nbytes, noise.nbytes):
            size = min(noise.nbytes, memory.nbytes - at)
            runtime.device.copy(memory.address + at, noise.data_ptr(), size)

    def compile(self, load: Load) -> None:
        self._admit(load)
        with self.graphs.ops.compiling():
            self._launcher(load)()

    def capture(self, load: Load) -> Callable[[], None]:
        """Return a function that runs the load's next step as a worker does, from a graph."""
        self._admit(load)
        launch = self._launcher(load)
        launch()
        graph = self.runtime.capture(launch)
        self._admit(load)

        def step() -> None:
            if load.tokens > 1:
                self._admit(load)
            self._launcher(load)
            graph.replay()

        return step

    def _launcher(self, load: Load) -> Callable[[], None]:
        """Stage a step, and return what launches its kernels."""
        graphs, ops = self.graphs, self.graphs.ops
        shape, runs = ops.stage(ops.rows.advance([*range(load.rows)], [load.tokens] * load.rows))

        def launch() -> None:
            graphs.forward(shape)
            graphs.sample(runs, filtered=False)

        return launch

    def _admit(self, load: Load) -> None:
        rows, length = self.graphs.ops.rows, load.context + load.tokens
        rows.reset()
        for row, blocks in enumerate(load.tables()):
            tokens, params = [*range(row, row + length)], ChoiceParams(MOST_STEPS, seed=row)
            admit = Admit(row, 0, tokens, load.context, load.limit, blocks, params, length)
            # Layers with a window use the same blocks, as any KV will do.
            admit.window_blocks = [one for one in blocks for _ in range(1, rows.bounds.groups)]
            rows.admit(admit)


def step_microseconds(runtime: Runtime, step: Callable[[], None], steps: int) -> float:
    """Time so many steps, after half as many again have filled the queue."""
    start, end = runtime.device.event(), runtime.device.event()
    for index in range(-(-steps // 2), -steps, -1):
        if index == 0:
            start.record()
        step()
    end.record()
    end.wait()
    return 1e6 * end.seconds_since(start) / steps


def profile(step: Callable[[], None], steps: int) -> dict[str, str]:
    """Give each kernel's launches in a step and its mean µs.

    Kernels are numbered from a layer's
    rope on. Those before the first, and in the last layer and the head, are "outer".
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    kernels = [one for one in events if one.device_type() == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda one: one.start_ns() + one.duration_ns())
    times, seen, last = defaultdict(list), Counter[str](), 0
    place = "outer "
    for kernel in kernels:
        name, end = kernel.name().lstrip("_"), kernel.start_ns() + kernel.duration_ns()
        if name in ("rope_kv", "gather"):
            seen, place = Counter(), "outer " * (name == "gather")
        seen[name] += 1
        times[f"{place}{name} {seen[name]}"].append((end - max(last, kernel.start_ns())) / 1e3)
        last = end
    return {
        name: f"{len(all_) / steps:.3g} x {sum(all_) / len(all_):.1f}"
        for name, all_ in times.items()
    }


def main(shape: str, *texts: str) -> None:
    runtime, loads = select_runtime("torch", "cuda"), [Load.parse(text) for text in texts]
    stepper = Stepper(runtime, shape, loads)
    for text, load in zip(texts, loads, strict=True):
        stepper.compile(load)
        step, steps = stepper.capture(load), 4 if load.tokens > 1 else 48
        line = {"shape": shape, "load": text, "µs": round(step_microseconds(runtime, step, steps))}
        print(json.dumps(line | profile(step, 3), ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
