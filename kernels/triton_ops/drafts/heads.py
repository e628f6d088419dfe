"""The ops of `HeadOps` as Triton kernels.

held     [rows + 1, 2]: a row's COMPUTED and DONE
carried  [rows + 1, most drafts, width]: the hidden state from which each draft was guessed
summary  [runs, 2, chunks]: each chunk's best logit, and the log of its mass relative to that
"""

import weakref
from typing import Any

import triton
import triton.language as tl

from sluice.kernels.layers import Norm
from sluice.kernels.runtime.base import Pointer, Tensor
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.linear.quantize import warps_for
from sluice.kernels.triton_ops.mixer import TritonBatch
from sluice.kernels.triton_ops.sampling.logits import (
    ABSENT,
    CHUNK,
    clamp,
    row_of,
    sampling_of,
    weight_of,
)
from sluice.kernels.triton_ops.sampling.sampler import gumbel
from sluice.kernels.triton_ops.step.columns import (
    ROW_COMPUTED,
    ROW_DONE,
    ROW_LENGTH,
    ROW_LIMIT,
    ROW_WIDTH,
    RUN_COUNT,
    RUN_DRAFTS,
    RUN_OFFSET,
    RUN_ROW,
    RUN_WIDTH,
)
from sluice.kernels.triton_ops.step.norm import load_factors, norm_arguments, normed

BLOCK = tl.constexpr(256)


@triton.jit
def _hold(rows, held, ROWS: tl.constexpr, SWAPS: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < 2 * ROWS
    own = rows + index // 2 * ROW_WIDTH + tl.where(index % 2 == 0, ROW_COMPUTED, ROW_DONE)
    now, before = tl.load(own, inside), tl.load(held + index, inside)
    tl.store(held + index, now, inside)
    if SWAPS:
        tl.store(own, before, inside)


@triton.jit(do_not_specialize=["count"])
def _next_ids(
    ids, rows, tokens, token_rows, token_offsets, count,
    CONTEXT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < count
    row = tl.load(token_rows + token, inside, 0)
    live = inside & (tl.load(rows + row * ROW_WIDTH + ROW_DONE) == 0)
    after = tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED) + tl.load(token_offsets + token, live, 0)
    after = tl.minimum(after + 1, CONTEXT - 1)
    tl.store(ids + token, tl.load(tokens + row * CONTEXT + after, live, 0), inside)


@triton.jit(do_not_specialize=["start"])
def _place(
    out, x, norm, start,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = column < WIDTH
    values = tl.load(x + token * WIDTH + column, inside, 0).to(tl.float32)
    if norm is not None:
        values = normed(values, load_factors(norm, column, inside), norm, WIDTH)
    tl.store(out + token * STRIDE + start + column, values, inside)


@triton.jit
def _gather_carried(
    out, carried, token_rows, token_offsets,
    DEPTHS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token, column = tl.program_id(0), tl.arange(0, PADDED)
    depth = tl.minimum(tl.load(token_offsets + token), DEPTHS - 1)
    carried += (tl.load(token_rows + token) * DEPTHS + depth) * WIDTH
    values = tl.load(carried + column, column < WIDTH)
    tl.store(out + token * WIDTH + column, values, column < WIDTH)


@triton.jit
def _weigh(
    summary, logits, columns, rows, runs,
    VOCAB: tl.constexpr, COLUMNS: tl.constexpr, FIRST: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    chunk, run = tl.program_id(0), tl.program_id(1)
    if _guessed_at(rows, runs, run, FIRST) >= 0:
        _, _, scale = sampling_of(row_of(rows, runs, run))
        x = _load_chunk(logits + run.to(tl.int64) * COLUMNS, columns, chunk, VOCAB)
        summary += 2 * run * tl.num_programs(0) + chunk
        best = tl.max(x)
        tl.store(summary, best)
        tl.store(summary + tl.num_programs(0), tl.log(tl.sum(weight_of(x, best, scale))))


@triton.jit
def _choose(
    tokens, carried, hidden, summary, logits, columns, rows, runs,
    VOCAB: tl.constexpr, COLUMNS: tl.constexpr, FIRST: tl.constexpr, CONTEXT: tl.constexpr,
    DEPTHS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PADDED_CHUNKS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    await_inputs(OVERLAP)
    run = tl.program_id(0)
    position = _guessed_at(rows, runs, run, FIRST)
    if position >= 0:
        row, index = row_of(rows, runs, run), tl.load(runs + run * RUN_WIDTH + RUN_ROW)
        greedy, _, scale = sampling_of(row)
        chunk = tl.arange(0, PADDED_CHUNKS)
        chunk_best = tl.load(summary + 2 * run * CHUNKS + chunk, chunk < CHUNKS, ABSENT)
        mass = tl.load(summary + (2 * run + 1) * CHUNKS + chunk, chunk < CHUNKS, -float("inf"))
        best = tl.max(chunk_best)
        merit = (chunk_best - best) * scale + mass + gumbel(row, chunk, position, 0)
        chosen = tl.argmax(tl.where(greedy, chunk_best, merit), 0)
        x = _load_chunk(logits + run.to(tl.int64) * COLUMNS, columns, chosen, VOCAB)
        merits = (x - best) * scale + gumbel(row, chosen * CHUNK + tl.arange(0, CHUNK), position, 1)
        token = chosen * CHUNK + tl.argmax(tl.where(greedy, x, merits), 0)
        tl.store(tokens + index * CONTEXT + position, tl.minimum(token, VOCAB - 1))

        column = tl.arange(0, PADDED)
        carried += (index * DEPTHS + position - tl.load(row + ROW_LENGTH)) * WIDTH
        values = tl.load(hidden + run * WIDTH + column, column < WIDTH)
        tl.store(carried + column, values, column < WIDTH)


@triton.jit
def _guessed_at(rows, runs, run, FIRST: tl.constexpr):
    """Find the position of the draft that a run guesses, or -1 if that one is not wanted."""
    row, own = row_of(rows, runs, run), runs + run * RUN_WIDTH
    position = tl.load(row + ROW_COMPUTED) + tl.load(own + RUN_OFFSET)
    position += tl.load(own + RUN_COUNT) + 1
    depth = position - tl.load(row + ROW_LENGTH)
    wanted = depth == 0 if FIRST else (depth > 0) & (depth < tl.load(own + RUN_DRAFTS))
    wanted &= (position < tl.load(row + ROW_LIMIT)) & (tl.load(row + ROW_DONE) == 0)
    return tl.where(wanted, position, -1)


@triton.jit
def _load_chunk(logits, columns, chunk, VOCAB: tl.constexpr):
    column = chunk * CHUNK + tl.arange(0, CHUNK)
    present = column < VOCAB
    if columns is not None:
        column = tl.load(columns + column, present, -1)
        present = column >= 0
    return clamp(tl.load(logits + column, present, 0).to(tl.float32), present)


class TritonHeads:
    """Launches the kernels around a draft head's layer. Their buffers are made on first use."""

    def __init__(self, ops: Any) -> None:
        self._ops = weakref.proxy(ops)
        self._launch, self._buffer, self._bounds = ops.launch, ops.buffer, ops.bounds

    def hold_progress(self) -> None:
        self._hold(swaps=False)

    def swap_progress(self) -> None:
        self._hold(swaps=True)

    def take_next_ids(self, batch: TritonBatch) -> None:
        tables = self._pointers("ids", "rows", "tokens", "token_rows", "token_offsets")
        grid = (triton.cdiv(batch.shape.tokens, BLOCK.value),)
        self._launch(_next_ids, grid, *tables, batch.shape.tokens, self._bounds.context)

    def keep(self, x: Tensor, column: int, width: int, norm: Norm | None = None) -> None:
        self._place(self.features(x.shape[0], width), column, x, norm)

    def features(self, tokens: int, width: int) -> Tensor:
        return self._buffer("draft features", tokens, width)

    def carried(self, tokens: int, width: int) -> Tensor:
        out = self._buffer("draft inputs", tokens, width, 2 * self._bounds.runs)  # with padding
        self._launch(
            _gather_carried, (tokens,), out, self._carried(width),
            *self._pointers("token_rows", "token_offsets"),
            self._bounds.speculation.tokens, width, triton.next_power_of_2(width),
        )  # fmt: skip
        return out

    def join(self, left: Tensor, left_norm: Norm, right: Tensor, right_norm: Norm) -> Tensor:
        tokens, width = left.shape
        out = self._buffer("joined", tokens, 2 * width)
        self._place(out, 0, left, left_norm)
        self._place(out, width, right, right_norm)
        return out

    def start_residual(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        out = self._buffer("embed", *x.shape, dtype="float32")  # which has been read by now
        self._place(out, 0, x, norm)
        return out

    def choose(self, logits: Tensor, hidden: Tensor, columns: Tensor | None, first: bool) -> None:
        (runs, width), bounds, sampler = hidden.shape, self._bounds, self._ops.sampler
        summary = self._buffer("draft summary", runs, 2 * sampler.chunks, bounds.runs, "float32")
        inputs = summary, logits, columns, *self._pointers("rows", "runs")
        sizes = self._ops.vocab, logits.shape[1], first
        self._launch(_weigh, (sampler.chunks, runs), *inputs, *sizes)
        self._launch(
            _choose, (runs,), *self._pointers("tokens"), self._carried(width), hidden, *inputs,
            *sizes, bounds.context, bounds.speculation.tokens, width,
            triton.next_power_of_2(width), sampler.padded_chunks, num_warps=8,
        )  # fmt: skip

    def _hold(self, swaps: bool) -> None:
        rows = self._bounds.rows  # the dummy row stays done
        held = self._buffer("held progress", rows, 2, rows, "int32")
        grid = (triton.cdiv(2 * rows, BLOCK.value),)
        self._launch(_hold, grid, *self._pointers("rows"), held, rows, swaps)

    def _place(self, out: Tensor, start: int, x: Tensor, norm: Norm | None) -> None:
        (tokens, width), padded = x.shape, triton.next_power_of_2(x.shape[1])
        self._launch(
            _place, (tokens,), out, x, norm_arguments(norm), start, out.shape[1], width, padded,
            num_warps=warps_for(padded),
        )  # fmt: skip

    def _carried(self, width: int) -> Tensor:
        height = (self._bounds.rows + 1) * self._bounds.speculation.tokens
        return self._buffer("carried", height, width, height)

    def _pointers(self, *names: str) -> list[Pointer]:
        return [self._ops.tables[name].pointer for name in names]
