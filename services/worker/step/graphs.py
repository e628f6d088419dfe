"""The functions that make up a step, run eagerly or replayed from CUDA graphs.

    a plain step      forward ─▶ sample
    an adjusted one   forward ─▶ logits ─▶ (the host sends masks) ─▶ sample_adjusted

They are captured apart: a forward pass depends on the number of tokens, and the head only on the
number of runs. Prompts are scored last, outside the graphs. A forward pass over images is not
replayed either.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sluice.kernels.ops import SCORE_TOKENS, Ops, Shape
from sluice.kernels.runtime.base import Graph, Runtime, Tensor
from sluice.kernels.state.kv_pool import KvPool
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.models.mixer import ImageInputs

StepFunction = Callable[..., None]


class Graphs:
    """Runs the forward pass, the head and the sampler, from CUDA graphs once they are captured."""

    def __init__(self, model: DecoderModel, ops: Ops, pool: KvPool) -> None:
        self.model = model
        self.ops = ops
        self.pool = pool
        # Where graphs are used, every size leaves these at one address, as views of one buffer.
        self._hidden: list[Tensor] = []
        self._logits: Tensor = None
        self._graphs: dict[tuple[str, tuple[Any, ...], bool], Graph] = {}
        self._hidden_of: dict[Shape, list[Tensor]] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def forward(self, shape: Shape, images: ImageInputs | None = None) -> None:
        if images:
            self._hidden = self.model.forward(self.ops, self.ops.prepare(shape, self.pool), images)
            return
        self._run(self._forward, shape)
        if self._graphs:
            self._hidden = self._hidden_of[shape]

    def score(self, start: int, end: int) -> None:
        """Compute prompt logprobs for a slice of the last forward pass's tokens."""
        self.ops.adapters.view_slice(start, end)
        hidden = self.model.finish(self.ops, *(x[start:end] for x in self._hidden))
        self.ops.score(hidden, start, self.model.head)

    def sample(self, runs: int, filtered: bool) -> None:
        """Run the head and the sampler, for a step with no masks, biases or penalties."""
        self._run(self._sample, runs, filtered)

    def logits(self, runs: int) -> None:
        """Run the head alone, for `sample_adjusted` to follow."""
        self._run(self._make_logits, runs)

    def sample_adjusted(self, runs: int, filtered: bool) -> None:
        """Apply masks, biases and penalties to the logits, and sample."""
        self._run(self._sample_adjusted, runs, filtered)

    def warm_up(self) -> None:
        """Compile every kernel and allocate every buffer that a step can need."""
        with self.ops.compiling():
            self.allocate()
            self._score_every_size()
            self.ops.extras.compile(self.pool)
            self.ops.lookups.compile()
        self.allocate()
        self._score_every_size()

    def allocate(self) -> None:
        """Run every function at every size on padding, as sizes differ in kernels and buffers."""
        self.ops.stage(self.ops.rows.advance([], []))
        short = Graphs(self.model.abridged(), self.ops, self.pool)
        for function, args in short.functions():
            function(*args)
        short.score(0, 1)

    def capture(self, runtime: Runtime) -> None:
        """Capture a CUDA graph of every function at every size."""
        for function, args in self.functions():
            key = function.__name__, args, self.ops.adapters.is_on
            self._graphs[key] = runtime.capture(partial(function, *args))
            if isinstance(args[0], Shape):
                self._hidden_of[args[0]] = self._hidden

    def functions(self) -> Iterator[tuple[StepFunction, tuple[Any, ...]]]:
        """Yield every function at every size, with the adapters' kernels and then without."""
        for _ in self.ops.adapters.modes():
            yield from self._functions()

    def _score_every_size(self) -> None:
        """Score each multiple of 16 rows: scoring may give the head more rows than sampling."""
        short = Graphs(self.model.abridged(), self.ops, self.pool)
        largest = max(self.ops.shapes()[0], key=lambda shape: shape.tokens)
        for _ in self.ops.adapters.modes():
            short.forward(largest)
            for num_rows in range(16, min(largest.tokens, SCORE_TOKENS) + 1, 16):
                short.score(0, num_rows)

    def _functions(self) -> Iterator[tuple[StepFunction, tuple[Any, ...]]]:
        shapes, run_counts = self.ops.shapes()
        for shape in shapes:
            yield self._forward, (shape,)
        for runs in run_counts:
            yield self._make_logits, (runs,)
            for filtered in (True, False):
                yield self._sample_adjusted, (runs, filtered)
                yield self._sample, (runs, filtered)

    def _run(self, function: StepFunction, *args: Any) -> None:
        if self._graphs:
            self._graphs[function.__name__, args, self.ops.adapters.is_on].replay()
        else:
            function(*args)

    def _forward(self, shape: Shape) -> None:
        self._hidden = self.model.forward(self.ops, self.ops.prepare(shape, self.pool))

    def _sample(self, runs: int, filtered: bool) -> None:
        self._make_logits(runs)
        self.ops.sample(self._logits, False, filtered)

    def _make_logits(self, runs: int) -> None:
        hidden = self.model.finish(self.ops, *self.ops.last_tokens(self._hidden, runs))
        self._logits = self.ops.logits(hidden, self.model.head)

    def _sample_adjusted(self, runs: int, filtered: bool) -> None:
        self.ops.sample(self._logits, True, filtered)
