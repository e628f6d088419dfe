"""The ops as Triton launches, over buffers that never move, so that a graph can replay them."""

from bisect import bisect_left
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from sluice.kernels.ops import SCORE_LINES, AttentionLayer, Heads, Input, Linear, Norm, Shape, Sums
from sluice.kernels.pool import Pool
from sluice.kernels.rows import Bounds, Rows, Run, Step
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES, DType, Runtime, Tensor
from sluice.kernels.sparse import Experts
from sluice.kernels.tables import Tables
from sluice.kernels.triton_ops.attention import Attention
from sluice.kernels.triton_ops.attention_work import SMALLEST_GROUP, AttentionWork
from sluice.kernels.triton_ops.elementwise import add_bias, gate, gather
from sluice.kernels.triton_ops.exact_tuning import tune_exact_attention
from sluice.kernels.triton_ops.experts import expert_matmul
from sluice.kernels.triton_ops.launch import Launcher
from sluice.kernels.triton_ops.matmul import Matmul
from sluice.kernels.triton_ops.norm import add_norm
from sluice.kernels.triton_ops.prepare import PER_TOKEN_TABLES, prepare
from sluice.kernels.triton_ops.quantize import Quantized, quantize, with_scales
from sluice.kernels.triton_ops.rope_kv import rope_kv
from sluice.kernels.triton_ops.routing import COUNT_STRIDE, SPLITS, Groups, route
from sluice.kernels.triton_ops.sampler import Sampler
from sluice.kernels.triton_ops.segment_work import SegmentWork
from sluice.kernels.triton_ops.sparse_tuning import tune_experts
from sluice.kernels.triton_ops.tuning import (
    MOST_SPLIT_LINES,
    MatmulTile,
    tune_attention,
)
from sluice.kernels.triton_ops.upload import Uploader


@dataclass(frozen=True)
class TritonBatch:
    shape: Shape
    pool: Pool


def buckets(largest: int) -> list[int]:
    """The sizes to pad to: 1, 2, 4, 8, every 16 to 256, every 64 to 1024, then 8 to a doubling."""
    sizes, size = [], 1
    while size < largest:
        sizes.append(size)
        size += min(size, 16) if size < 256 else max(64, 1 << (size.bit_length() - 4))
    return [*sizes, largest]


class CommonOps:
    """All but attention. `tables` are the shapes of those that attention adds."""

    def __init__(
        self,
        runtime: Runtime,
        bounds: Bounds,
        vocab: int,
        dtype: DType,
        tables: dict[str, tuple[int, int]],
        deterministic: bool = False,
    ) -> None:
        self.deterministic = deterministic
        self.runtime = runtime
        self.bounds = bounds
        self.vocab = vocab
        self.dtype = dtype
        self.launch = Launcher(overlap=runtime.device.capability >= (9, 0))
        tables = tables | dict.fromkeys(PER_TOKEN_TABLES, (bounds.tokens, 1)) | {"used": (1, 1)}
        self.tables = Tables(runtime.device, bounds.table_shapes(vocab) | tables)
        self.rows = Rows(self.tables, bounds)
        self.uploader = Uploader(runtime.device, self.tables)
        self.matmul = Matmul(runtime, self.launch, dtype == "float32", deterministic)
        self.sampler = Sampler(
            runtime, self.launch, self.tables, bounds, vocab, dtype, deterministic
        )
        self._token_buckets, self._run_buckets = buckets(bounds.tokens), buckets(bounds.runs)
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._by_address: dict[int, Tensor] = {}

    def shapes(self) -> tuple[list[Shape], list[int]]:
        sizes = sorted({*self._token_buckets, *self._run_buckets}, reverse=True)
        return [Shape(tokens, "mixed") for tokens in sizes], self._run_buckets[::-1]

    def compiling(self) -> AbstractContextManager[None]:
        return self.launch.compiling()

    def stage(self, step: Step) -> tuple[Shape, int]:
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
        shape = self._plan_attention(step, tokens)
        self.uploader.flush()
        return shape, runs

    def prepare(self, shape: Shape, pool: Pool) -> TritonBatch:
        prepare(self.tables, self.bounds, shape.tokens)
        return TritonBatch(shape, pool)

    def embed(self, batch: TritonBatch, table: Tensor) -> Tensor:
        out = self._buffer("embed", batch.shape.tokens, table.shape[1])
        gather(self.launch, out, table, self.tables["ids"])
        return out

    def add_norm(
        self, residual: Tensor, x: Sums | None, norm: Norm, reader: Linear | None = None
    ) -> Input:
        wants_fp8 = reader is not None and self._takes_fp8(residual, reader)
        out = self._fp8_buffer(residual) if wants_fp8 else self._buffer("norm", *residual.shape)
        add_norm(self.launch, out, residual, x, norm)
        return out

    def linear(self, x: Input, linear: Linear) -> Tensor:
        return self._linear(self._buffer("linear", x.shape[0], linear.weight.shape[0]), x, linear)

    def linear_sums(self, x: Input, linear: Linear) -> Sums:
        tile = self.matmul.tile(x, linear, "sums")
        if tile is None or tile.splits == 1 or linear.bias is not None:
            return self.linear(x, linear)
        shape = [tile.splits, x.shape[0], linear.weight.shape[0]]
        lines, width = shape[0] * shape[1], shape[2]
        if self.deterministic:  # large steps are split too, so the sums are kept narrow
            sums = self._buffer("halves", lines, width, tile.splits * self.bounds.tokens)
        else:
            sums = self._buffer("sums", lines, width, MOST_SPLIT_LINES, "float32")
        sums = sums.view(shape)
        self._multiply(sums, x, linear, tile)
        return sums

    def gated_linear(self, x: Input, linear: Linear) -> Tensor:
        out = self._buffer("gated", x.shape[0], linear.weight.shape[0] // 2)
        if linear.bias is None and (tile := self.matmul.tile(x, linear, "gated")):
            self._multiply(out, x, linear, tile)
        else:
            gate(self.launch, out, self.linear(x, linear))
        return out

    def experts(self, x: Tensor, experts: Experts, shared: Tensor | None = None) -> Sums:
        (tokens, hidden), routing, most = x.shape, experts.routing, self.bounds.tokens
        count, pairs, most_pairs = routing.experts, routing.chosen * tokens, routing.chosen * most
        groups = Groups(
            self._buffer("counts", count, COUNT_STRIDE.value, count, "int32"),
            self._buffer("members", count, most, count, "int32"),
            self._buffer("pair weights", pairs, 1, most_pairs, "float32"),
        )
        logits = self._buffer("router", tokens, SPLITS.value * count, dtype="float32")
        route(self.launch, groups, logits, x, experts, self.tables["used"].pointer)

        def multiply(name: str, x: Tensor, linear: Linear, width: int, plus: Tensor) -> Tensor:
            out = self._buffer(name, pairs, width, most_pairs)
            if linear.scales is not None:
                plain, x = x, self._fp8_buffer(x, f"{name} ", x.shape[0] // tokens * most)
                quantize(self.launch, x, plain)
            tile = tune_experts(self.runtime.device, pairs / count, linear)
            expert_matmul(self.launch, out, x, linear, groups, tokens, tile, plus)
            return out

        gated = multiply("experts gated", x, experts.gate_up, experts.down.weight.shape[1], None)
        sums = multiply("experts down", gated, experts.down, hidden, shared)
        return sums.view([routing.chosen, tokens, hidden])

    def last_tokens(self, tensors: list[Tensor], runs: int) -> list[Tensor]:
        copies = []
        for index, x in enumerate(tensors):
            copies.append(self._buffer(f"last {index}", runs, x.shape[1], self.bounds.runs))
            gather(self.launch, copies[-1], x, self.tables["runs"], Run.LAST_TOKEN.value)
        return copies

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        return self._linear(self._logits_buffer(hidden.shape[0]), hidden, head)

    def sample(self, logits: Tensor, adjusted: bool = False, filtered: bool = True) -> None:
        if adjusted:
            self.sampler.adjust(logits)
        self.sampler(logits, filtered)

    def score(self, hidden: Tensor, first: int, head: Linear) -> None:
        if self.deterministic:
            self.sampler.score(self.logits(hidden, head), first)
            return
        logits = self._logits_buffer(hidden.shape[0])
        self.runtime.matmul(hidden, head.weight, logits)  # of any height, with nothing to compile
        if head.bias is not None:
            add_bias(self.launch, logits, head.bias)
        self.sampler.score(logits, first)

    def _plan_attention(self, step: Step, tokens: int) -> Shape:
        return Shape(tokens, "mixed")

    def _logits_buffer(self, lines: int) -> Tensor:
        return self._buffer("logits", lines, self.vocab, max(self.bounds.runs, SCORE_LINES))

    def _linear(self, out: Tensor, x: Input, linear: Linear) -> Tensor:
        if tile := self.matmul.tile(x, linear, "plain"):
            self._multiply(out, x, linear, tile)
        else:
            self.runtime.matmul(x, linear.weight, out)
        if linear.bias is not None:
            add_bias(self.launch, out, linear.bias)
        return out

    def _multiply(self, out: Tensor, x: Input, linear: Linear, tile: MatmulTile) -> None:
        if self._takes_fp8(x, linear) and not isinstance(x, Quantized):
            plain, x = x, self._fp8_buffer(x)
            quantize(self.launch, x, plain)
        values, scales = with_scales(x)
        self.matmul(out, self._to_whole_tiles(values, tile), linear, tile, scales)

    def _takes_fp8(self, x: Input, linear: Linear) -> bool:
        """One token is multiplied as it is, which saves a launch, unless deterministic."""
        return linear.scales is not None and (x.shape[0] > 1 or self.deterministic)

    def _to_whole_tiles(self, x: Tensor, tile: MatmulTile) -> Tensor:
        """With more lines of its buffer, as the copy engine is slow at padding a tile itself."""
        if tile.programs and (buffer := self._by_address.get(x.data_ptr())) is not None:
            tokens, width = x.shape
            lines = min(-(-tokens // tile.tokens) * tile.tokens, buffer.shape[0] // width)
            return self.runtime.view(buffer, [lines, width])
        return x

    def _fp8_buffer(self, like: Tensor, prefix: str = "", most_lines: int = 0) -> Quantized:
        tokens, width = like.shape
        scales = self._buffer(f"{prefix}token scales", tokens, 1, most_lines, "float32")
        return Quantized(self._buffer(f"{prefix}fp8", tokens, width, most_lines, FP8), scales)

    def _buffer(
        self, name: str, lines: int, width: int, most_lines: int = 0, dtype: DType | None = None
    ) -> Tensor:
        """The first lines of a buffer, which is made at its full size on first use."""
        if (name, width) not in self._buffers:
            size, dtype = (most_lines or self.bounds.tokens) * width, dtype or self.dtype
            self.runtime.device.require(
                size * NUMPY_TYPES[dtype].itemsize,
                "a step's buffers",
                "Lower --max-num-batched-tokens or --max-num-seqs.",
            )
            buffer = self._buffers[name, width] = self.runtime.zeros([size], dtype)
            self._by_address[buffer.data_ptr()] = buffer
        return self.runtime.view(self._buffers[name, width], [lines, width])


class TritonOps(CommonOps):
    def __init__(
        self,
        runtime: Runtime,
        bounds: Bounds,
        heads: Heads,
        vocab: int,
        dtype: DType,
        cache_dtype: DType | None = None,
        deterministic: bool = False,
    ) -> None:
        self.heads = heads
        tune = tune_exact_attention if deterministic else tune_attention
        tuning = tune(runtime.device, heads, cache_dtype or dtype)
        self.work = (SegmentWork if deterministic else AttentionWork)(bounds, heads, tuning)
        super().__init__(runtime, bounds, vocab, dtype, self.work.table_shapes(), deterministic)
        self._attention = Attention(runtime, self.launch, self.tables, self.work, heads)

    def shapes(self) -> tuple[list[Shape], list[int]]:
        runs = self._run_buckets[::-1]
        return [
            *(Shape(tokens, "mixed") for tokens in self._token_buckets[:0:-1]),
            *(Shape(tokens, "shared") for tokens in runs if tokens >= SMALLEST_GROUP),
            *(Shape(tokens, "decode") for tokens in runs),
        ], runs

    def rope_kv(self, batch: TritonBatch, qkv: Sums, layer: AttentionLayer) -> Tensor:
        queries = self._buffer("queries", qkv.shape[-2], self.heads.queries * self.heads.width)
        rope_kv(self.launch, queries, qkv, self.tables, batch.pool, layer, self.heads)
        return queries

    def attention(self, batch: TritonBatch, queries: Tensor, layer: AttentionLayer) -> Tensor:
        out = self._buffer("attention", *queries.shape)
        self._attention(out, queries, batch.shape, batch.pool, layer)
        return out

    def _plan_attention(self, step: Step, tokens: int) -> Shape:
        return self.work.write(self.rows, step, tokens)


def _pad(size: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, size)]
