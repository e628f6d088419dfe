"""The ops in Paddle, for the CPU, in fp32. Indices and row state are NumPy over the same memory."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, cast

import numpy as np
import paddle

from sluice.kernels import fp8
from sluice.kernels.drafts import HeadOps, LookupOps
from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.layers import Activation, Branch, Columns, Experts, Linear, Norm, as_branch
from sluice.kernels.mixers.base import build_mixers
from sluice.kernels.ops import ExtraOps, MixerOps, MixerSpec, Shape, TokenInput
from sluice.kernels.reference import moe
from sluice.kernels.reference.arrays import to_paddle
from sluice.kernels.reference.extras import HostExtras
from sluice.kernels.reference.heads import HostHeads
from sluice.kernels.reference.lookups import HostLookups
from sluice.kernels.reference.lora import ReferenceAdapters
from sluice.kernels.reference.places import Places, find_places
from sluice.kernels.reference.sampler import ReferenceSampler
from sluice.kernels.runtime.base import Runtime, Tensor
from sluice.kernels.state.adapters import TokenView
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.rows import Bounds, Rows, Run, Step
from sluice.kernels.state.tables import Tables


@dataclass
class PaddleBatch:
    """A step's places and its KV pool, and what each mixer has worked out for all its layers."""

    at: Places
    pool: KvPool
    plans: dict[Any, Any] = field(default_factory=dict)


class PaddleOps:
    """The reference op set."""

    def __init__(
        self, runtime: Runtime, bounds: Bounds, specs: Iterable[MixerSpec[Any]], vocab: int
    ) -> None:
        self.runtime = runtime
        self.bounds = bounds
        self.tables = Tables(runtime.device, bounds.table_shapes(vocab))
        self.rows = Rows(self.tables, bounds)
        self._runs = self.tables.host_view("runs")
        self._sampler = ReferenceSampler(self.tables)
        self.extras: ExtraOps = HostExtras(self.rows, self._sampler.last)
        self.lookups: LookupOps = HostLookups(self.rows)
        self.heads: HeadOps = HostHeads(self)
        self.adapters = ReferenceAdapters(
            runtime.device,
            self.tables,
            bounds.lora,
            bounds.rows,
            "float32",
            self.tables.apply_writes,
        )
        self.num_runs = 0
        self._mixers = build_mixers(self, specs, "paddle")

    def shapes(self) -> tuple[list[Shape], list[int]]:
        return [], []  # nothing is padded or compiled

    def compiling(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stage(self, step: Step) -> tuple[Shape, int]:
        self.num_runs = len(step.rows)
        self.rows.write_runs(step, self.num_runs)
        self.adapters.stage(step.rows, step.counts, step.num_tokens, self.num_runs)
        self.tables.apply_writes()
        return Shape(step.num_tokens, "mixed"), self.num_runs

    def prepare(self, shape: Shape, pool: KvPool) -> PaddleBatch:
        self.adapters.view = TokenView.TOKENS
        return PaddleBatch(find_places(self.tables, self.num_runs), pool)

    def replace_inputs(
        self, batch: PaddleBatch, name: TokenInput, first: int, new: np.ndarray
    ) -> None:
        getattr(batch.at, name)[first : first + len(new)] = new

    def mixer(self, spec: MixerSpec[MixerOps]) -> MixerOps:
        return cast(MixerOps, self._mixers[spec])

    def result(self, name: str, values: np.ndarray) -> Tensor:
        """Make a tensor of what an op in NumPy has computed."""
        return to_paddle(values)

    def embed(self, batch: PaddleBatch, table: Tensor, scale: float = 1.0) -> Tensor:
        return paddle.gather(table, to_paddle(batch.at.ids)) * scale

    def embed_layers(
        self, batch: PaddleBatch, table: Tensor, scale: float, projected: Tensor, norm: Norm
    ) -> Tensor:
        normed = rms_norm(projected.reshape([-1, norm.weight.shape[0]]), norm)
        return self.embed(batch, table, scale) + normed.reshape(projected.shape)

    def add_norm(
        self,
        residual: Tensor,
        x: Tensor | Branch | None,
        norm: Norm | None,
        reader: Linear | None = None,
    ) -> Tensor:
        if (branch := as_branch(x)).x is not None:
            residual.add_(_value_of(branch))
        if branch.scale is not None:
            residual.multiply_(branch.scale)
        return residual if norm is None else rms_norm(residual, norm)

    def add_branches(self, first: Branch, second: Branch) -> Tensor:
        return _value_of(first) + _value_of(second)

    def add_partials(self, out: Tensor, partials: Tensor) -> None:
        self.runtime.upload(out, reduce(np.add, self.runtime.download(partials)))

    def sum_ranks(self, x: Tensor) -> None:
        pass

    def linear(self, x: Tensor, linear: Linear, *routed: Any) -> Tensor:
        out = self._multiply(x, linear)
        if target := self.adapters.active(linear.lora):
            return out + to_paddle(self.adapters.delta(x.numpy(), target, *routed))
        return out

    def _multiply(self, x: Tensor, linear: Linear) -> Tensor:
        weight = linear.weight
        if isinstance(weight, FourBitWeight):
            if weight.order is not None:
                every = x.numpy() if weight.gathered is None else np.hstack(weight.gathered.numpy())
                x = to_paddle(every.take(weight.order.numpy()[0], axis=1))
            weight = to_paddle(weight.download(self.runtime))
        elif linear.scales is not None:  # rounded as on a card, and slower than without FP8
            values = fp8.dequantize(self.runtime.download(weight), linear.scales.numpy())
            x, weight = to_paddle(fp8.round_tokens(x.numpy())), to_paddle(values)
        out = paddle.matmul(x, weight, transpose_y=True)
        return out if linear.bias is None else out + linear.bias

    linear_partials = linear

    def gated_linear(self, x: Tensor, linear: Linear, *routed: Any) -> Tensor:
        gate, up = paddle.split(self.linear(x, linear, *routed), 2, axis=1)
        return _activate(gate, up, linear.activation)

    def gated_by(self, x: Tensor, linear: Linear, up: Columns) -> Tensor:
        ups = up.of[:, up.start : up.start + up.width].contiguous()
        return _activate(self.linear(x, linear), ups, linear.activation)

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        shared: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        routed = rms_norm(residual, experts.router_norm) if experts.router_norm else x
        out, chosen = moe.mix(self, x, routed, experts)
        if self.bounds.routes:
            self.tables.host_view("choices")[experts.layer, : chosen.size] = chosen.ravel()
        if shared is None:
            return out
        if experts.shared_gate is not None:
            gate = Linear(experts.shared_gate, lora=experts.gate_lora)
            shared = shared * self.linear(routed, gate).sigmoid()
        return out + shared

    def last_tokens(self, tensors: list[Tensor], runs: int) -> list[Tensor]:
        self.adapters.view = TokenView.RUNS
        last = to_paddle(self._runs[:runs, Run.LAST_TOKEN])
        return [paddle.gather(x, last) for x in tensors]

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        logits = self.linear(hidden, head)
        return paddle.tanh(logits / head.cap) * head.cap if head.cap else logits

    def sample(self, logits: Tensor, adjusted: bool = False, filtered: bool = True) -> None:
        self._sampler.sample(np.from_dlpack(logits))

    def score(self, hidden: Tensor, first: int, head: Linear) -> None:
        self._sampler.score(np.from_dlpack(self.logits(hidden, head)), first)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    square = (x * x).mean(axis=-1, keepdim=True)
    x = x * (paddle.rsqrt(square + norm.eps) + (square - square))  # see `Norm`
    return x * (norm.gain if norm.weight is None else (norm.weight + norm.offset) * norm.gain)


def _value_of(branch: Branch) -> Tensor:
    return rms_norm(branch.x, branch.norm) if branch.norm else branch.x


def _activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    slope, cubic, limit, shift = activation
    if limit:
        gate, up = gate.clip(max=limit), up.clip(-limit, limit)
    return (
        gate * (gate * (gate * gate * cubic + slope if cubic else slope)).sigmoid() * (up + shift)
    )
