"""The steps of a pooling model, which gives an embedding or scores for each prompt.

They are prefill steps with no sampler. The host knows every length, so it advances the rows itself.
A prompt's end is reported as one token, 0, whose `Extras` carry the vector.

The hidden states are the same bits in any step. A mode that reads all of them adds them up on the
host, in the order of their positions, so its result does not follow the chunks either.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sluice.kernels.ops import Ops, Shape
from sluice.kernels.runtime.base import Tensor, numpy_type
from sluice.kernels.runtime.device import Device
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.rows import NON_FINITE, Drawn, Finish, PlanError, Row
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.step.grammars import GrammarCompiler
from sluice.services.worker.step.graphs import Graphs, StepFunction
from sluice.services.worker.step.runner import LaunchedStep, ModelRunner, StepOutputBuffers
from sluice.shared.model.pooling import PoolingConfig, PoolingMode
from sluice.shared.protocol.messages import Extras, Plan, Result

ADDED_TOKENS = 64  # at a time, so that their copy in float64 stays in the CPU's cache


class PoolingGraphs(Graphs):
    """Runs the forward pass, and then the rest of the model for the tokens that are pooled."""

    def __init__(self, model: DecoderModel, ops: Ops, pool: KvPool, pooling: PoolingConfig) -> None:
        super().__init__(model, ops, pool)
        self.pooling = pooling

    def outputs(self, runs: int) -> Tensor:
        """Return every token's final state, or else the state or the scores of each run's last.

        Under graphs only the tensor's address, width and type hold.
        """
        if self.pooling.reads_every_token:
            return self._hidden[0]
        self.logits(runs)
        return self._logits

    def warm_up(self) -> None:
        with self.ops.compiling():
            self.allocate()
        self.allocate()

    def allocate(self) -> None:
        self.ops.stage(self.ops.rows.advance([], []))
        short = PoolingGraphs(self.model.abridged(), self.ops, self.pool, self.pooling)
        for function, args in short.functions():
            function(*args)

    def _functions(self) -> Iterator[tuple[StepFunction, tuple[Any, ...]]]:
        shapes, run_counts = self.ops.shapes()
        yield from ((self._forward, (shape,)) for shape in shapes)
        if not self.pooling.reads_every_token:
            yield from ((self._make_logits, (runs,)) for runs in run_counts)

    def _forward(self, shape: Shape) -> None:
        super()._forward(shape)
        if self.pooling.reads_every_token:
            self._hidden = [self.model.finish(self.ops, *self._hidden)]

    def _make_logits(self, runs: int) -> None:
        hidden = self.model.finish(self.ops, *self.ops.last_tokens(self._hidden, runs))
        self._logits = self.ops.logits(hidden, self.model.head) if self.pooling.labels else hidden


class PromptPool:
    """One prompt's vector in each mode, as far as its tokens have come."""

    def __init__(self, modes: tuple[PoolingMode, ...]) -> None:
        self._modes = modes
        self._count = 0
        self._vectors: dict[PoolingMode, np.ndarray] = {}

    def add(self, states: np.ndarray) -> bool:
        """Take the next tokens' states [tokens, width]. False if any is not finite."""
        for first in range(0, len(states), ADDED_TOKENS):
            part = states[first : first + ADDED_TOKENS].astype(np.float32)
            if not np.isfinite(part).all():
                return False
            for mode in dict.fromkeys(self._modes):
                self._vectors[mode] = self._pooled(mode, part)
            self._count += len(part)
        return True

    def vector(self) -> bytes:
        """Return the modes' vectors end to end, in float32."""
        count = self._count
        divisors = {"mean": count, "mean_sqrt_len_tokens": count**0.5}
        divisors["weightedmean"] = count * (count + 1) / 2
        parts = [self._vectors[mode] / divisors.get(mode, 1) for mode in self._modes]
        return np.concatenate(parts).astype("<f4").tobytes()

    def _pooled(self, mode: PoolingMode, part: np.ndarray) -> np.ndarray:
        before = self._vectors.get(mode)
        if mode == "lasttoken":
            return part[-1]
        if mode == "cls":
            return part[0] if before is None else before
        terms = part.astype(np.float64)
        if mode == "weightedmean":
            terms *= self._count + 1 + np.arange(len(part))[:, None]
        join = np.maximum if mode == "max" else np.add
        if before is not None:
            join(before, terms[0], out=terms[0])
        return join.reduce(terms, axis=0)  # row by row: NumPy adds in pairs only along rows


@dataclass
class PooledStep(LaunchedStep):
    """A launched step of a pooling model."""

    pools: list[PromptPool]  # these three are by run
    states: list[np.ndarray]  # in pinned memory
    ends_prompt: list[bool]


class PoolingRunner(ModelRunner):
    """Runs a pooling model's plans."""

    def __init__(
        self, device: Device, graphs: PoolingGraphs, grammars: GrammarCompiler, vocab_size: int
    ) -> None:
        super().__init__(device, graphs, grammars, vocab_size)
        self._outputs, self._pooling = graphs.outputs, graphs.pooling
        self._pools: dict[int, PromptPool] = {}  # by row. A new request replaces the last one's

    def launch(self, plan: Plan) -> PooledStep:
        self._change_rows(plan)
        step = self.rows.advance(plan.rows, plan.counts)
        admitted = self._start_pools(plan)
        for row, computed in zip(plan.rows, (step.contexts - step.counts).tolist(), strict=True):
            if row not in admitted:
                self.rows.tables.write("rows", [computed], row, Row.COMPUTED)
        buffers, states = self._free_buffers.get(), []
        buffers.start.record()
        self._states.launch(plan, buffers.arrays)
        shape, runs = self.graphs.ops.stage(step)
        if plan.rows:
            self.graphs.forward(shape)
            counts = plan.counts if self._pooling.reads_every_token else [1] * len(plan.rows)
            states = self._download_states(self._outputs(runs), counts, buffers)
        buffers.end.record()
        return PooledStep(
            plan, buffers, step.rows, self._serials[step.rows], np.zeros_like(step.rows), [], {},
            {}, None, None, [self._pools[row] for row in plan.rows], states,
            self.rows.draws(step).tolist(),
        )  # fmt: skip

    def collect(self, launched: LaunchedStep) -> Result:
        """Fill in `drawn` as a sampler would have, and give each of its tokens a vector."""
        assert isinstance(launched, PooledStep)
        launched.buffers.end.wait()
        drawn, extras = launched.buffers.drawn[: len(launched.rows)], []
        drawn[:], drawn[:, Drawn.FINISH] = 0, Finish.LENGTH
        for run, pool in enumerate(launched.pools):
            if not pool.add(launched.states[run]):
                drawn[run, Drawn.TOKEN] = NON_FINITE
            elif launched.ends_prompt[run]:
                extras.append(Extras(vector=pool.vector()))
            else:
                drawn[run, Drawn.TOKEN] = -1
        result = super().collect(launched)
        result.extras = extras
        return result

    def _start_pools(self, plan: Plan) -> set[int]:
        for admit in plan.admit:
            if admit.limit != len(admit.tokens) + 1:
                raise PlanError(f"row {admit.row} is to generate, and this model pools")
            if admit.cached and self._pooling.reads_every_token:
                raise PlanError(f"row {admit.row} is to pool tokens that are cached")
            self._pools[admit.row] = PromptPool(self._pooling.modes)
        return {admit.row for admit in plan.admit}

    def _download_states(
        self, outputs: Tensor, counts: list[int], buffers: StepOutputBuffers
    ) -> list[np.ndarray]:
        """Queue the copy of the first rows of `outputs`. Return each run's `counts` of them."""
        dtype, width, height = numpy_type(outputs), outputs.shape[1], sum(counts)
        words = buffers.arrays.empty("pooled", -(-height * width * dtype.itemsize // 4))
        states = words.view(dtype)[: height * width].reshape(height, width)
        self.device.copy(states.ctypes.data, outputs.data_ptr(), states.nbytes)
        return np.split(states, np.cumsum(counts)[:-1])
