"""The ops of `ops.py` as launches of the CPU's kernels, in fp32, on the runtime's tensors.

A forward pass depends only on its number of tokens and on memory, so the thread pool can replay it.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from sluice.kernels.cpu_ops import attention, elementwise, matmul, moe, steps
from sluice.kernels.cpu_ops.jit.compiler import Definition
from sluice.kernels.cpu_ops.jit.target import Target, host_target
from sluice.kernels.cpu_ops.jit.thread_pool import KernelThreadPool, threads_for
from sluice.kernels.cpu_ops.packed import STRIP, Packed
from sluice.kernels.cpu_ops.sampler_launcher import KernelSampler
from sluice.kernels.layers import AttentionLayer, Experts, Heads, Linear, Norm
from sluice.kernels.ops import SCORE_TOKENS, ExtraOps, Shape
from sluice.kernels.reference.extras import HostExtras
from sluice.kernels.runtime.base import FP8, Runtime, Tensor
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.routes import choices_of
from sluice.kernels.state.rows import Bounds, Rows, Step
from sluice.kernels.state.tables import Tables

ELEMENT_WORK = 8  # a pass over an element takes about as long as so many multiply-adds
TYPICAL_CONTEXT = 256  # a replayed launch cannot know the real one


class CpuBatch(NamedTuple):
    """A step's number of tokens and its KV pool."""

    tokens: int
    pool: KvPool


class CpuOps:
    """The CPU's op set for grouped-query attention."""

    def __init__(
        self,
        runtime: Runtime,
        bounds: Bounds,
        heads: Heads,
        vocab: int,
        target: Target | None = None,
        threads: int | None = None,
    ) -> None:
        self.runtime = runtime
        self.heads = heads
        self.bounds = bounds
        self.thread_pool = KernelThreadPool(
            target or host_target(), threads or threads_for(runtime.device.processors)
        )
        self.tables = Tables(runtime.device, bounds.table_shapes(vocab))
        self.rows = Rows(self.tables, bounds)
        # For each of the step's tokens: its id, its position, and where its row's blocks begin.
        self._step = np.zeros((3, bounds.tokens), np.int32)
        self._ids, self._positions, self._row_starts = (array.ctypes.data for array in self._step)
        self._placing = (
            *(array.ctypes.data for array in self._step),
            *(self.tables[name].pointer.address for name in ("runs", "rows", "tokens")),
            bounds.context,
            bounds.blocks_per_row,
        )
        self._sampler = KernelSampler(self.tables, bounds, self.thread_pool, vocab)
        self.extras: ExtraOps = HostExtras(self.rows, self._sampler.last)
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._views: dict[tuple[str, int], Tensor] = {}  # the last that was taken of each

    def shapes(self) -> tuple[list[Shape], list[int]]:
        return [Shape(1, "mixed")], [1]  # nothing is padded, and all sizes share their kernels

    def compiling(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stage(self, step: Step) -> tuple[Shape, int]:
        runs, tokens = len(step.rows), step.num_tokens
        self.rows.write_runs(step, max(runs, 1))
        indices, values = self.tables.take_writes()
        self.tables.memory.host_view(np.int32)[indices] = values
        self._step[:, 0] = 0, -1, 0  # what a step with no runs warms up on
        self.thread_pool.launch(steps.place, runs, 0, *self._placing)
        return Shape(tokens, "mixed"), runs

    def prepare(self, shape: Shape, pool: KvPool) -> CpuBatch:
        return CpuBatch(shape.tokens, pool)

    def embed(self, batch: CpuBatch, table: Tensor) -> Tensor:
        table, tokens, width = self._packed(table), batch.tokens, table.shape[1]
        out = self._buffer("embed", tokens, width)
        arguments = out.data_ptr(), table.address, self._ids, width
        self._each_token(matmul.embed, tokens, width, *arguments, dtype=table.stored)
        return out

    def add_norm(
        self, residual: Tensor, x: Tensor | None, norm: Norm, reader: Linear | None = None
    ) -> Tensor:
        tokens, width = residual.shape
        out = self._buffer("add_norm", tokens, width)
        arrays = addresses(out, residual, x, norm.weight)
        self._each_token(elementwise.add_norm, tokens, width, *arrays, width, width, norm.eps)
        return out

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return self._multiply(x, linear, self._buffer("linear", x.shape[0], linear.weight.shape[0]))

    def linear_partials(self, x: Tensor, linear: Linear) -> Tensor:
        return self._multiply(
            x, linear, self._buffer("partials", x.shape[0], linear.weight.shape[0])
        )

    def gated_linear(self, x: Tensor, linear: Linear) -> Tensor:
        tokens, outputs = x.shape[0], linear.weight.shape[0]
        both = self._multiply(x, linear, self._buffer("gate_up", tokens, outputs))
        return self._gate(both, self._buffer("gated", tokens, outputs // 2))

    def rope_kv(self, batch: CpuBatch, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        (tokens, pool), heads = batch, self.heads
        out = self._buffer("queries", tokens, heads.queries * heads.width)
        norms = [norm.weight if norm else None for norm in (layer.query_norm, layer.key_norm)]
        self._each_token(
            attention.rope_kv,
            tokens,
            qkv.shape[1],
            *addresses(out, qkv),
            *self._paging(pool),
            *addresses(pool.pointer(layer.keys), pool.pointer(layer.values), layer.kv_scales),
            *addresses(layer.rope, *norms),
            layer.query_norm.eps if layer.query_norm else 0,
            heads.queries,
            heads.kv,
            width=heads.width,
            interleaved=layer.interleaved,
            block_size=self.bounds.block_size,
            dtype=pool.layout.dtype,
        )
        return out

    def attention(self, batch: CpuBatch, queries: Tensor, layer: AttentionLayer) -> Tensor:
        (tokens, pool), heads = batch, self.heads
        out = self._buffer("attention", tokens, heads.queries * heads.width)
        self.thread_pool.launch(
            attention.paged_attention,
            tokens * heads.kv,
            tokens * heads.queries * heads.width * 2 * TYPICAL_CONTEXT,
            *addresses(out, queries),
            *self._paging(pool),
            *addresses(pool.pointer(layer.keys), pool.pointer(layer.values), layer.kv_scales),
            tokens,
            heads.kv,
            self.bounds.block_size * heads.width,
            heads.width**-0.5,
            0,
            self.bounds.context,
            group=heads.group,
            width=heads.width,
            value_width=heads.width,
            block_size=self.bounds.block_size,
            dtype=pool.layout.dtype,
        )
        return out

    def experts(self, x: Tensor, experts: Experts, shared: Tensor | None = None) -> Tensor:
        (tokens, hidden), plan = x.shape, experts.routing
        pairs, inner = tokens * plan.chosen, experts.down.weight.shape[1]
        most = self.bounds.tokens * plan.chosen

        def by_pair(name: str, width: int) -> Tensor:
            return self._buffer(f"experts' {name}", pairs, width, most)

        logits = self._buffer("router", tokens, plan.experts)
        self._multiply(x, Linear(experts.router), logits)
        choices = choices_of(self.rows, experts.layer) or by_pair("choices", 1)
        weights, places = by_pair("weights", 1), by_pair("places", 1)
        arrays = addresses(choices, weights, logits, experts.bias)
        self._each_token(moe.route, tokens, plan.experts * plan.chosen, *arrays, routing=plan)
        count = min(plan.experts, pairs) + pairs // matmul.GROUP
        groups = self._buffer("groups", count, 3, plan.experts + most // matmul.GROUP)
        arrays = addresses(places, groups, choices)
        self.thread_pool.launch(moe.sort, 1, 0, *arrays, pairs, count, experts=plan.experts)
        inputs, out = by_pair("inputs", hidden), self._buffer("experts", tokens, hidden)
        arrays = addresses(inputs, x, places)
        self._each_token(moe.spread, pairs, hidden, *arrays, hidden, plan.chosen)

        both = self._multiply(inputs, experts.gate_up, by_pair("gate_up", 2 * inner), groups, most)
        gated = self._gate(both, by_pair("gated", inner))
        outputs = self._multiply(gated, experts.down, inputs, groups, most)
        arrays = addresses(out, outputs, places, weights, shared)
        self._each_token(moe.mix, tokens, hidden * plan.chosen, *arrays, hidden, plan.chosen)
        return out

    def last_tokens(self, tensors: list[Tensor], runs: int) -> list[Tensor]:
        outs = [self._buffer(f"last {n}", runs, x.shape[1]) for n, x in enumerate(tensors)]
        for out, x in zip(outs, tensors, strict=True):
            arrays, width = addresses(out, x, self.tables["runs"].pointer), x.shape[1]
            self._each_token(elementwise.last_tokens, runs, width, *arrays, width)
        return outs

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        most = max(self.bounds.runs, SCORE_TOKENS)
        out = self._buffer("logits", hidden.shape[0], head.weight.shape[0], most)
        return self._multiply(hidden, head, out)

    def sample(self, logits: Tensor, adjusted: bool = False, filtered: bool = True) -> None:
        self._sampler.sample(logits, adjusted)

    def score(self, hidden: Tensor, first: int, head: Linear) -> None:
        self._sampler.score(self.logits(hidden, head), first)

    def _multiply(
        self, x: Tensor, linear: Linear, out: Tensor, groups: Tensor | None = None, most: int = 0
    ) -> Tensor:
        """Compute a linear layer into `out`. With `groups`, each takes its own expert's weight."""
        weight, (tokens, inputs), outputs = self._packed(linear.weight), x.shape, out.shape[1]
        if weight.stored == FP8:
            rounded = self._buffer(f"fp8 {most}", tokens, inputs, most)
            self._each_token(matmul.round_to_fp8, tokens, inputs, *addresses(rounded, x), inputs)
            x = rounded
        wide = STRIP * self.thread_pool.target.panel
        strips = -(-outputs // wide) + (groups is not None and outputs % wide > 0)
        self.thread_pool.launch(
            matmul.matmul,
            strips * (-(-tokens // matmul.GROUP) if groups is None else groups.shape[0]),
            tokens * outputs * inputs,
            *addresses(out, x),
            weight.address,
            *addresses(linear.bias, linear.scales, groups),
            tokens,
            outputs,
            inputs,
            strips,
            linear.scale_block,
            dtype=weight.stored,
        )
        return out

    def _gate(self, both: Tensor, out: Tensor) -> Tensor:
        tokens, width = out.shape
        self._each_token(elementwise.gate, tokens, 2 * width, *addresses(out, both), width)
        return out

    def _each_token(
        self, kernel: Definition, tokens: int, width: int, /, *arguments: float, **constants: Any
    ) -> None:
        self.thread_pool.launch(
            kernel, tokens, tokens * width * ELEMENT_WORK, *arguments, **constants
        )

    def _paging(self, pool: KvPool) -> tuple[int, ...]:
        blocks = self.tables["blocks"].pointer.address
        return self._positions, self._row_starts, blocks, pool.layout.block_elements

    def _packed(self, weight: Tensor) -> Packed:
        """Pack a weight for one call, unless it is packed: a worker's are, as they load."""
        if isinstance(weight, Packed):
            return weight
        values = self.runtime.download(weight)
        dtype = FP8 if values.itemsize == 1 else "float32"
        packed = Packed(self.runtime, values.shape, dtype, self.thread_pool.target.panel)
        packed.write(values)
        return packed

    def _buffer(self, name: str, height: int, width: int, most: int = 0) -> Tensor:
        """View a named buffer, which never moves. Its pages are only taken as they are used."""
        key = name, width
        if (view := self._views.get(key)) is not None and view.shape[0] == height:
            return view
        if key not in self._buffers:
            self._buffers[key] = self.runtime.empty(
                [(most or self.bounds.tokens) * width], "float32"
            )
        self._views[key] = self.runtime.view(self._buffers[key], [height, width])
        return self._views[key]


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
