"""The ops of `ops.py` as launches of the CPU's kernels, in fp32, on the runtime's tensors.

A forward pass depends only on its number of tokens and on memory, so the thread pool can replay it,
unless a mixer runs its reference form.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, cast

import numpy as np

from sluice.kernels.cpu_ops import elementwise, matmul, moe, steps
from sluice.kernels.cpu_ops.jit.compiler import Definition
from sluice.kernels.cpu_ops.jit.target import Target, host_target
from sluice.kernels.cpu_ops.jit.thread_pool import KernelThreadPool, threads_for
from sluice.kernels.cpu_ops.lora import SortedPairs, add_adapters
from sluice.kernels.cpu_ops.packed import STRIP, Packed
from sluice.kernels.cpu_ops.sampler_launcher import KernelSampler
from sluice.kernels.drafts import HeadOps, LookupOps
from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.layers import Branch, Columns, Experts, Linear, Norm, as_branch
from sluice.kernels.mixers.base import build_mixers
from sluice.kernels.ops import SCORE_TOKENS, ExtraOps, MixerOps, MixerSpec, Shape, TokenInput
from sluice.kernels.reference.extras import HostExtras
from sluice.kernels.reference.heads import HostHeads
from sluice.kernels.reference.lookups import HostLookups
from sluice.kernels.reference.places import Places, find_places
from sluice.kernels.runtime.base import FP8, DType, Runtime, Tensor, numpy_type
from sluice.kernels.state.adapters import AdapterState, TokenView
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.routes import choices_of
from sluice.kernels.state.rows import Bounds, Rows, Step
from sluice.kernels.state.tables import Tables

ELEMENT_WORK = 8  # a pass over an element takes about as long as so many multiply-adds


@dataclass
class CpuBatch:
    """A step's numbers of tokens and of runs, and its KV pool."""

    tokens: int
    runs: int
    pool: KvPool
    tables: Tables

    @cached_property
    def at(self) -> Places:
        """The step's places, for the mixers that run their reference form."""
        return find_places(self.tables, self.runs)


class CpuOps:
    """The CPU's op set."""

    def __init__(
        self,
        runtime: Runtime,
        bounds: Bounds,
        specs: Iterable[MixerSpec[Any]],
        vocab: int,
        target: Target | None = None,
        threads: int | None = None,
    ) -> None:
        self.runtime = runtime
        self.bounds = bounds
        self.thread_pool = KernelThreadPool(
            target or host_target(), threads or threads_for(runtime.device.processors)
        )
        self.tables = Tables(runtime.device, bounds.table_shapes(vocab))
        self.rows = Rows(self.tables, bounds)
        # For each of the step's tokens: its id, its position, where its row's blocks begin, and
        # its position in the rope.
        self._step = np.zeros((4, bounds.tokens), np.int32)
        by_token = [array.ctypes.data for array in self._step]
        self._ids, self.positions, self.row_starts, self.rope_positions = by_token
        self._placing = (
            *by_token,
            *(self.tables[n].pointer.address for n in ("runs", "rows", "tokens", "rope_shifts")),
            bounds.context,
            bounds.blocks_per_row,
        )
        self._sampler = KernelSampler(self.tables, bounds, self.thread_pool, vocab)
        self.extras: ExtraOps = HostExtras(self.rows, self._sampler.last)
        self.lookups: LookupOps = HostLookups(self.rows)
        self.heads: HeadOps = HostHeads(self)
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._views: dict[tuple[str, int], Tensor] = {}  # the last that was taken of each
        self.adapters = AdapterState(
            runtime.device,
            self.tables,
            bounds.lora,
            bounds.rows,
            "float32",
            self.tables.apply_writes,
        )
        self.num_runs = 0
        self._mixers = build_mixers(self, specs, "kernels")
        self.is_replayable = all("kernels" in spec.forms for spec in self._mixers)

    def shapes(self) -> tuple[list[Shape], list[int]]:
        return [Shape(1, "mixed")], [1]  # nothing is padded, and all sizes share their kernels

    def compiling(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stage(self, step: Step) -> tuple[Shape, int]:
        runs, tokens = len(step.rows), step.num_tokens
        self.num_runs = runs
        self.rows.write_runs(step, max(runs, 1))
        self.adapters.stage(step.rows, step.counts, tokens, runs)
        self.tables.apply_writes()
        self._step[:, 0] = 0, -1, 0, 0  # what a step with no runs warms up on
        self.thread_pool.launch(steps.place, runs, 0, *self._placing)
        return Shape(tokens, "mixed"), runs

    def prepare(self, shape: Shape, pool: KvPool) -> CpuBatch:
        self.adapters.view = TokenView.TOKENS
        return CpuBatch(shape.tokens, self.num_runs, pool, self.tables)

    def replace_inputs(
        self, batch: CpuBatch, name: TokenInput, first: int, new: np.ndarray
    ) -> None:
        self._step[0 if name == "ids" else 3, first : first + len(new)] = new

    def embed(self, batch: CpuBatch, table: Tensor, scale: float = 1.0) -> Tensor:
        return self._embed("embed", batch, table, scale)

    def embed_layers(
        self, batch: CpuBatch, table: Tensor, scale: float, projected: Tensor, norm: Norm
    ) -> Tensor:
        out, normed = (
            self._embed("embed layers", batch, table, scale),
            self._norm("layers", projected, norm),
        )
        self._add(out, normed)
        return out

    def add_norm(
        self,
        residual: Tensor,
        x: Tensor | Branch | None,
        norm: Norm | None,
        reader: Linear | None = None,
    ) -> Tensor:
        branch = as_branch(x)
        if norm and not branch.norm and branch.scale is None:
            return self._norm("add_norm", residual, norm, branch.x)
        if branch.x is not None:
            self._add(residual, self._norm("branch", branch.x, branch.norm), branch.scale)
        return self._norm("add_norm", residual, norm)

    def add_branches(self, first: Branch, second: Branch) -> Tensor:
        out = self._norm("branches", first.x, first.norm)
        self._add(out, self._norm("branch", second.x, second.norm))
        return out

    def add_partials(self, out: Tensor, partials: Tensor) -> None:
        self.runtime.upload(out, reduce(np.add, self.runtime.download(partials)))

    def sum_ranks(self, x: Tensor) -> None:
        pass

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return self.multiply(x, linear, self.buffer("linear", x.shape[0], linear.weight.shape[0]))

    def linear_partials(self, x: Tensor, linear: Linear) -> Tensor:
        return self.multiply(x, linear, self.buffer("partials", x.shape[0], linear.weight.shape[0]))

    def gated_linear(self, x: Tensor, linear: Linear) -> Tensor:
        tokens, outputs = x.shape[0], linear.weight.shape[0]
        both = self.multiply(x, linear, self.buffer("gate_up", tokens, outputs))
        return self._gate(both, self.buffer("gated", tokens, outputs // 2), linear)

    def gated_by(self, x: Tensor, linear: Linear, up: Columns) -> Tensor:
        out = self.multiply(x, linear, self.buffer("gated by", x.shape[0], up.width))
        arguments = out.data_ptr(), up.of.data_ptr() + 4 * up.start, up.width, up.of.shape[1]
        self.each_token(elementwise.gate_by, *out.shape, *arguments, activation=linear.activation)
        return out

    def mixer(self, spec: MixerSpec[MixerOps]) -> MixerOps:
        return cast(MixerOps, self._mixers[spec])

    def result(self, name: str, values: np.ndarray) -> Tensor:
        """Make a tensor of what an op in NumPy has computed."""
        out = self.buffer(name, *values.shape)
        self.runtime.upload(out, values)
        return out

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        shared: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        (tokens, hidden), plan = x.shape, experts.routing
        pairs, inner = tokens * plan.chosen, experts.down.weight.shape[1]
        most = self.bounds.tokens * plan.chosen

        def by_pair(name: str, width: int) -> Tensor:
            return self.buffer(f"experts' {name}", pairs, width, most)

        logits = self.buffer("router", tokens, plan.experts)
        routed = self._norm("routed", residual, experts.router_norm) if experts.router_norm else x
        router = Linear(experts.router, experts.router_bias, lora=experts.router_lora)
        self.multiply(routed, router, logits)
        gates = None
        if experts.shared_gate is not None:
            gates = self.buffer("shared gate", tokens, 1)
            self.multiply(routed, Linear(experts.shared_gate, lora=experts.gate_lora), gates)
        choices = choices_of(self.rows, experts.layer) or by_pair("choices", 1)
        weights, places = by_pair("weights", 1), by_pair("places", 1)
        arrays = addresses(choices, weights, logits, experts.bias, experts.output_scales)
        self.each_token(moe.route, tokens, plan.experts * plan.chosen, *arrays, routing=plan)
        count = min(plan.experts, pairs) + pairs // matmul.GROUP
        groups = self.buffer("groups", count, 3, plan.experts + most // matmul.GROUP)
        arrays = addresses(places, groups, choices)
        self.thread_pool.launch(moe.sort, 1, 0, *arrays, pairs, count, experts=plan.experts)
        inputs, out = by_pair("inputs", hidden), self.buffer("experts", tokens, hidden)
        arrays = addresses(inputs, x, places)
        self.each_token(moe.spread, pairs, hidden, *arrays, hidden, plan.chosen)

        order = places, choices, plan.chosen
        both = by_pair("gate_up", 2 * inner)
        self.multiply(inputs, experts.gate_up, both, groups, most, order)
        gated = self._gate(both, by_pair("gated", inner), experts.gate_up)
        outputs = self.multiply(gated, experts.down, inputs, groups, most, order)
        arrays = addresses(out, outputs, places, weights, shared, gates)
        self.each_token(moe.mix, tokens, hidden * plan.chosen, *arrays, hidden, plan.chosen)
        return out

    def last_tokens(self, tensors: list[Tensor], runs: int) -> list[Tensor]:
        self.adapters.view = TokenView.RUNS
        outs = [self.buffer(f"last {n}", runs, x.shape[1]) for n, x in enumerate(tensors)]
        for out, x in zip(outs, tensors, strict=True):
            arrays, width = addresses(out, x, self.tables["runs"].pointer), x.shape[1]
            self.each_token(elementwise.last_tokens, runs, width, *arrays, width)
        return outs

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        most = max(self.bounds.runs, SCORE_TOKENS)
        out = self.buffer("logits", hidden.shape[0], head.weight.shape[0], most)
        self.multiply(hidden, head, out)
        if head.cap:
            self.each_token(
                elementwise.soft_cap, *out.shape, out.data_ptr(), out.shape[1], head.cap
            )
        return out

    def sample(self, logits: Tensor, adjusted: bool = False, filtered: bool = True) -> None:
        self._sampler.sample(logits, adjusted)

    def score(self, hidden: Tensor, first: int, head: Linear) -> None:
        self._sampler.score(self.logits(hidden, head), first)

    def multiply(
        self,
        x: Tensor,
        linear: Linear,
        out: Tensor,
        groups: Tensor | None = None,
        most: int = 0,
        pairs: SortedPairs | None = None,
    ) -> Tensor:
        """Compute a linear layer into `out`. With `groups`, each takes its own expert's weight."""
        self._multiply(x, linear, out, groups, most)
        add_adapters(self.thread_pool, self.adapters, out, x, linear.lora, pairs)
        return out

    def _multiply(
        self, x: Tensor, linear: Linear, out: Tensor, groups: Tensor | None, most: int
    ) -> None:
        four_bit = linear.weight if isinstance(linear.weight, FourBitWeight) else None
        weight = self._packed(four_bit.codes if four_bit else linear.weight)
        (tokens, inputs), outputs = x.shape, out.shape[1]
        count = -(-tokens // matmul.GROUP) if groups is None else groups.shape[0]
        if four_bit and four_bit.order is not None:
            source = x if four_bit.gathered is None else four_bit.gathered
            x = self.buffer(f"reordered {most}", tokens, inputs, most)
            parts = four_bit.order.shape[0] * outputs // weight.shape[0]
            self.thread_pool.launch(
                matmul.reorder, count, tokens * inputs * ELEMENT_WORK,
                *addresses(x, source, four_bit.order, groups), tokens, inputs, parts,
            )  # fmt: skip
        if weight.stored == FP8:
            rounded = self.buffer(f"fp8 {most}", tokens, inputs, most)
            self.each_token(matmul.round_to_fp8, tokens, inputs, *addresses(rounded, x), inputs)
            x = rounded
        wide = STRIP * self.thread_pool.target.panel
        strips = -(-outputs // wide) + (groups is not None and outputs % wide > 0)
        self.thread_pool.launch(
            matmul.matmul,
            strips * count,
            tokens * outputs * inputs,
            *addresses(out, x),
            weight.address,
            *addresses(linear.bias, four_bit.scales if four_bit else linear.scales, groups),
            tokens,
            outputs,
            inputs,
            strips,
            linear.scale_block,
            *addresses(four_bit.factors if four_bit else None),
            dtype=weight.stored,
            four_bit=four_bit and four_bit.format,
        )

    def _embed(self, name: str, batch: CpuBatch, table: Tensor, scale: float) -> Tensor:
        table, tokens, width = self._packed(table), batch.tokens, table.shape[1]
        out = self.buffer(name, tokens, width)
        arguments = out.data_ptr(), table.address, self._ids, width, scale
        self.each_token(matmul.embed, tokens, width, *arguments, dtype=table.stored)
        return out

    def _norm(self, name: str, x: Tensor, norm: Norm | None, plus: Tensor | None = None) -> Tensor:
        """Add `plus` into x, and norm each of its slices of the norm's width, if there is one."""
        if norm is None:
            return x
        out, width = self.buffer(name, *x.shape), norm.weight.shape[0]
        self.each_token(
            elementwise.add_norm, x.shape[0] * x.shape[1] // width, width,
            *addresses(out, x, plus, norm.weight), width, width, norm.eps,
            offset=norm.offset, gain=norm.gain,
        )  # fmt: skip
        return out

    def _add(self, total: Tensor, x: Tensor, scale: Tensor | None = None) -> None:
        self.each_token(elementwise.add, *x.shape, *addresses(total, x, scale), x.shape[1])

    def _gate(self, both: Tensor, out: Tensor, linear: Linear) -> Tensor:
        arguments = *addresses(out, both), out.shape[1]
        self.each_token(elementwise.gate, *both.shape, *arguments, activation=linear.activation)
        return out

    def each_token(
        self, kernel: Definition, tokens: int, width: int, /, *arguments: float, **constants: Any
    ) -> None:
        self.thread_pool.launch(
            kernel, tokens, tokens * width * ELEMENT_WORK, *arguments, **constants
        )

    def _packed(self, weight: Tensor) -> Packed:
        """Pack a weight for one call, unless it is packed: a worker's are, as they load."""
        if isinstance(weight, Packed):
            return weight
        values = self.runtime.download(weight)
        dtype = cast(DType, numpy_type(weight).name)
        packed = Packed(self.runtime, values.shape, dtype, self.thread_pool.target.panel)
        packed.write(values)
        return packed

    def buffer(self, name: str, height: int, width: int, most: int = 0) -> Tensor:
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
