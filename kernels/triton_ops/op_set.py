"""The ops of `ops.py` as Triton launches."""

from bisect import bisect_left
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import numpy as np

from sluice.kernels.drafts import HeadOps, LookupOps
from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.layers import Branch, Columns, Experts, Linear, Norm, as_branch
from sluice.kernels.mixers.base import build_mixers
from sluice.kernels.ops import (
    SCORE_TOKENS,
    ExtraOps,
    Input,
    MixerOps,
    MixerSpec,
    Shape,
    SplitKPartials,
    TokenInput,
)
from sluice.kernels.runtime.base import DType, Runtime, Tensor, numpy_type
from sluice.kernels.state.adapters import TokenView
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.routes import choices_of
from sluice.kernels.state.rows import Bounds, Rows, Run, Step
from sluice.kernels.state.tables import Tables
from sluice.kernels.triton_ops.buffers import Buffers
from sluice.kernels.triton_ops.drafts.heads import TritonHeads
from sluice.kernels.triton_ops.drafts.lookups import TritonLookups
from sluice.kernels.triton_ops.extras import TritonExtras
from sluice.kernels.triton_ops.four_bit.launcher import FourBitMatmul
from sluice.kernels.triton_ops.launch import Launcher
from sluice.kernels.triton_ops.linear.hopper_norm import PendingNorm
from sluice.kernels.triton_ops.linear.matmul import Matmul
from sluice.kernels.triton_ops.linear.quantize import Quantized, quantize, with_scales
from sluice.kernels.triton_ops.linear.tuning import MOST_SPLIT_ROWS, MOST_SPLITS, MatmulTile
from sluice.kernels.triton_ops.lora.adapters import TritonAdapters
from sluice.kernels.triton_ops.mixer import TritonBatch, TritonMixer
from sluice.kernels.triton_ops.moe.experts import mix_experts
from sluice.kernels.triton_ops.moe.hopper_lone import mix_lone_token, suits_lone_kernels
from sluice.kernels.triton_ops.moe.routing import route
from sluice.kernels.triton_ops.sampling.sampler import Sampler
from sluice.kernels.triton_ops.step.elementwise import add_partials, gate, gather
from sluice.kernels.triton_ops.step.metadata_reuse import ReusableMetadata
from sluice.kernels.triton_ops.step.norm import add_norm, embed_layers
from sluice.kernels.triton_ops.step.prepare import PER_TOKEN_TABLES, prepare
from sluice.kernels.triton_ops.step.upload import Uploader


def buckets(largest: int) -> list[int]:
    """List the padded sizes: 1, 2, 4, 8, every 16 to 256, every 64 to 1024, then 8 a doubling.

    From 4096 on there are 16 a doubling, which start at a large matmul's tile of 256 tokens.
    """
    sizes, size = [], 1
    while size < largest:
        sizes.append(size)
        spacing = (1 << size.bit_length()) // (16 if size < 4096 else 32)
        size += min(size, 16) if size < 256 else max(64, spacing)
    return [*sizes, largest]


class TritonOps:
    """Triton's op set."""

    def __init__(
        self,
        runtime: Runtime,
        bounds: Bounds,
        specs: Iterable[MixerSpec[Any]],
        vocab: int,
        dtype: DType,
        cache_dtype: DType | None = None,
    ) -> None:
        self.runtime = runtime
        self.bounds = bounds
        self.vocab = vocab
        self.dtype = dtype
        self.cache_dtype = cache_dtype or dtype
        self.launch = Launcher(overlap=runtime.device.has_dependent_launch)
        self.buffer = Buffers(runtime, bounds.tokens, dtype)
        self._mixers: dict[Any, TritonMixer[Any]] = build_mixers(self, specs, "triton")
        tables = dict.fromkeys(PER_TOKEN_TABLES, (bounds.tokens, 1)) | {"used": (1, 1)}
        for mixer in self._mixers.values():
            tables |= mixer.table_shapes()
        self.tables = Tables(runtime.device, bounds.table_shapes(vocab) | tables)
        self.rows = Rows(self.tables, bounds)
        self.uploader = Uploader(runtime.device, self.tables)
        self.matmul = Matmul(runtime, self.launch, dtype == "float32")
        self.four_bit = FourBitMatmul(self.launch, self.buffer, self.matmul)
        self.sampler = Sampler(runtime, self.launch, self.tables, bounds, vocab)
        self._token_buckets, self._run_buckets = buckets(bounds.tokens), buckets(bounds.runs)
        self.extras: ExtraOps = TritonExtras(self.rows, self.sampler)
        self.lookups: LookupOps = TritonLookups(runtime, self.launch, self.rows)
        self.heads: HeadOps = TritonHeads(self)
        self.adapters = TritonAdapters(self.rows, self.launch, self.buffer, self.uploader.flush)
        self._readers = runtime.zeros([1], "int32")
        self._reusable: ReusableMetadata | None = None

    def shapes(self) -> tuple[list[Shape], list[int]]:
        runs, cascades = self._run_buckets[::-1], any(m.cascades for m in self._mixers.values())
        return [
            *(Shape(tokens, "mixed") for tokens in self._token_buckets[:0:-1]),
            *(Shape(tokens, "cascade") for tokens in runs if cascades and tokens > 2),
            *(Shape(tokens, "decode") for tokens in runs),
        ], runs

    def compiling(self) -> AbstractContextManager[None]:
        return self.launch.compiling()

    def stage(self, step: Step) -> tuple[Shape, int]:
        if not (self._reusable and self._reusable.covers(self.rows, step)):
            self._reusable = ReusableMetadata(self.rows, step, *self._write_step(step))
        self.uploader.flush()
        return self._reusable.staged

    def prepare(self, shape: Shape, pool: KvPool) -> TritonBatch:
        self.adapters.view = TokenView.TOKENS
        prepare(self.tables, self.bounds, shape.tokens)
        return TritonBatch(shape, pool)

    def replace_inputs(
        self, batch: TritonBatch, name: TokenInput, first: int, new: np.ndarray
    ) -> None:
        table = self.tables[name.removeprefix("rope_")]
        self.runtime.device.copy(table.pointer.address + 4 * first, new.ctypes.data, new.nbytes)

    def embed(self, batch: TritonBatch, table: Tensor, scale: float = 1.0) -> Tensor:
        out = self.buffer("embed", batch.shape.tokens, table.shape[1], dtype="float32")
        gather(self.launch, out, table, self.tables["ids"], scale=scale)
        return out

    def embed_layers(
        self, batch: TritonBatch, table: Tensor, scale: float, projected: Tensor, norm: Norm
    ) -> Tensor:
        out = self.buffer("embed layers", *projected.shape)
        embed_layers(self.launch, out, table, self.tables["ids"].pointer, scale, projected, norm)
        return out

    def add_norm(
        self,
        residual: Tensor,
        x: SplitKPartials | Branch | None,
        norm: Norm | None,
        reader: Linear | None = None,
    ) -> Input:
        branch, wants_fp8 = as_branch(x), reader is not None and reader.format.rounds_inputs
        if reader and norm and residual.shape[0] == 1 and not branch.norm and branch.scale is None:
            pending = PendingNorm(residual, branch.x, norm, self._readers)
            if not self.adapters.is_on and self._matmul_of(reader).tile(pending, reader).norms:
                return pending
        out = self.buffer.in_fp8(residual) if wants_fp8 else self.buffer("norm", *residual.shape)
        add_norm(self.launch, out, residual, residual, branch, norm)
        return out

    def add_branches(self, first: Branch, second: Branch) -> Tensor:
        tokens, width = first.x.shape[-2:]
        total = self.buffer("branches", tokens, width, dtype="float32")
        add_norm(self.launch, None, total, None, first, None)
        add_norm(self.launch, None, total, total, second, None)
        return total

    def add_partials(self, out: Tensor, partials: Tensor) -> None:
        add_partials(self.launch, out, partials)

    def sum_ranks(self, x: Tensor) -> None:
        pass

    def linear(self, x: Input, linear: Linear) -> Tensor:
        out = self.buffer("linear", x.shape[0], linear.weight.shape[0])
        return self.linear_into(out, x, linear)

    def linear_into(self, out: Tensor, x: Input, linear: Linear) -> Tensor:
        """Compute a linear layer into `out`, gated if that has half as many outputs."""
        base, low = out, self.adapters.shrink(x, linear.lora)
        if low is not None and out.shape[1] != linear.weight.shape[0]:
            base = self.buffer("gate and up", x.shape[0], linear.weight.shape[0])
        plain = linear if low is None else linear._replace(cap=0.0)
        self._multiply(base, x, plain, self._matmul_of(linear).tile(x, linear))
        if low is not None:
            self.adapters.expand(out, base, low, linear)
        return out

    def linear_partials(self, x: Input, linear: Linear) -> SplitKPartials:
        tile = self._matmul_of(linear).tile(x, linear, True)
        tokens, width = x.shape[0], linear.weight.shape[0]
        most = max(self.bounds.tokens, min(MOST_SPLITS * self.bounds.tokens, MOST_SPLIT_ROWS))
        partials = self.buffer("partials", tile.splits * tokens, width, most)
        if tile.splits > 1:
            partials = partials.view([tile.splits, tokens, width])
        low = self.adapters.shrink(x, linear.lora)
        self._multiply(partials, x, linear, tile)
        if low is None:
            return partials
        total = self.buffer("partials", tokens, width, most)  # in the first split's place
        self.adapters.expand(total, partials, low, linear)
        return total

    def gated_linear(self, x: Input, linear: Linear) -> Tensor:
        out = self.buffer("gated", x.shape[0], linear.weight.shape[0] // 2)
        return self.linear_into(out, x, linear)

    def gated_by(self, x: Input, linear: Linear, up: Columns) -> Tensor:
        out = self.linear_into(self.buffer("gated by", x.shape[0], up.width), x, linear)
        gate(self.launch, out, up, linear)
        return out

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        shared: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> SplitKPartials:
        is_lone = not self.adapters.is_on and suits_lone_kernels(self.runtime.device, x, experts)
        if isinstance(x, PendingNorm) and not is_lone:
            x = self.add_norm(x.residual, x.x, x.norm)
        routed = x
        if experts.router_norm:
            routed = self.buffer("routed", *x.shape)
            add_norm(self.launch, routed, residual, residual, Branch(None), experts.router_norm)
        used, choices = self.tables["used"].pointer, choices_of(self.rows, experts.layer)
        if is_lone:
            return mix_lone_token(self.launch, self.buffer, x, routed, experts, shared, choices)
        adapt = self.adapters.add_to_router
        pairs = route(self.launch, self.buffer, routed, experts, used, choices, adapt)
        delta_of = partial(self.adapters.expert_delta, experts, pairs, x.shape[0])
        if self.four_bit in map(self._matmul_of, (experts.gate_up, experts.down)):
            return self.four_bit.experts(x, experts, shared, pairs, delta_of)
        return mix_experts(self.launch, self.buffer, x, experts, shared, pairs, delta_of)

    def mixer(self, spec: MixerSpec[MixerOps]) -> MixerOps:
        return cast(MixerOps, self._mixers[spec])

    def last_tokens(self, tensors: list[Tensor], runs: int) -> list[Tensor]:
        copies, self.adapters.view = [], TokenView.RUNS
        for index, x in enumerate(tensors):
            own = cast(DType, numpy_type(x).name)  # the residual's is not the model's
            copies.append(
                self.buffer(f"last {own} {index}", runs, x.shape[1], self.bounds.runs, own)
            )
            gather(self.launch, copies[-1], x, self.tables["runs"], Run.LAST_TOKEN.value)
        return copies

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        most = max(self.bounds.runs, SCORE_TOKENS)
        out = self.buffer("logits", hidden.shape[0], head.weight.shape[0], most, "float32")
        return self.linear_into(out, hidden, head)

    def sample(self, logits: Tensor, adjusted: bool = False, filtered: bool = True) -> None:
        if adjusted:
            self.sampler.adjust(logits)
        self.sampler(logits, filtered)

    def score(self, hidden: Tensor, first: int, head: Linear) -> None:
        self.sampler.score(self.logits(hidden, head), first)

    def _write_step(self, step: Step) -> tuple[Shape, int]:
        used = step.num_tokens
        if used:
            runs = _pad(len(step.rows), self._run_buckets)
            tokens = runs if used == len(step.rows) else _pad(used, self._token_buckets)
        else:  # all padding, as far as any shape reads
            runs, tokens = self.bounds.runs, self.bounds.tokens
        token_rows = np.full(tokens, self.bounds.dummy_row, np.int32)
        token_rows[:used] = np.repeat(step.rows, step.counts)
        self.tables.write("token_rows", token_rows)
        row_starts = np.repeat(step.starts - step.offsets, step.counts)
        self.tables.write("token_offsets", np.arange(used) - row_starts)
        self.tables.write("used", [used])
        self.rows.write_runs(step, runs)
        self.adapters.stage(step.rows, step.counts, tokens, runs)
        cascades = [mixer.plan(step, tokens) for mixer in self._mixers.values()]
        if (step.counts > 1).any():
            return Shape(tokens, "mixed"), runs
        return Shape(tokens, "cascade" if any(cascades) else "decode"), runs

    def _multiply(self, out: Tensor, x: Input, linear: Linear, tile: MatmulTile) -> None:
        if isinstance(pending := x, PendingNorm):
            if tile.norms and (x.x is None or x.x.data_ptr() != out.data_ptr()):
                self.matmul(out, x, linear, tile)
                pending.x = None
                return
            x, pending.x = self.add_norm(x.residual, x.x, x.norm), None
        if linear.format.rounds_inputs and not isinstance(x, Quantized):
            plain, x = x, self.buffer.in_fp8(x)
            quantize(self.launch, x, plain)
        values, scales = with_scales(x)
        self._matmul_of(linear)(out, self.buffer.to_whole_tiles(values, tile), linear, tile, scales)

    def _matmul_of(self, linear: Linear) -> Matmul | FourBitMatmul:
        return self.four_bit if isinstance(linear.weight, FourBitWeight) else self.matmul


def _pad(size: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, size)]
