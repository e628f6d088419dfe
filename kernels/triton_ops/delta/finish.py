"""The delta net's last kernel: the gated norm of its outputs, and keeping the rows' inputs.

A program has HEADS heads of one token. The programs of the n-th token also move the n-th span's
inputs into its row's states, COLUMNS channels each, as by now the old ones have all been read.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.delta.spans import GRID, SPANS, TAIL, find_chunk, load_span
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.rms import inverse_rms
from sluice.kernels.triton_ops.step.columns import ROW_DONE, ROW_WIDTH

LINES = tl.constexpr(4)  # tokens in one copy, which covers a tail


@triton.jit
def finish_delta(
    out, mixed, spilled, wide, narrow, tails, recents, weight, token_rows, totals, spans, states,
    EPS: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr,
    INPUT: tl.constexpr, CHANNELS: tl.constexpr, VALUES: tl.constexpr, DV: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, GATES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, part = tl.program_id(0), tl.program_id(1)
    head, column = part * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, DV)[None, :]
    inside = head < VALUES
    live = inside & (tl.load(states + tl.load(token_rows + token) * ROW_WIDTH + ROW_DONE) == 0)
    scale = tl.load(weight + column).to(tl.float32)
    keeps = token < tl.load(totals + SPANS)
    row, origin, held, end, first = load_span(spans, tl.where(keeps, token, 0), states)
    await_inputs(OVERLAP)
    own = out + (token.to(tl.int64) * VALUES + head) * DV + column
    gates = wide + token.to(tl.int64) * WIDE + CHANNELS + head * DV + column
    x = tl.load(own, live, 0).to(tl.float32)
    gate = tl.load(gates, live, 0).to(tl.float32)
    normed = x * inverse_rms(tl.sum(x * x, 1, keep_dims=True) / DV, EPS) * scale
    tl.store(own, normed * gate * tl.sigmoid(gate), inside)

    if keeps & (end > 0):
        tail, recent = tails + row * TAIL * INPUT, recents + row * GRID * INPUT
        step, line = wide + origin * WIDE, end // GRID * GRID
        columns, start = part * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.maximum(held, line)
        if line > 0:
            at = line - TAIL + tl.arange(0, LINES)[:, None]
            lines = tl.where(at < held, recent + at * INPUT, step + at * WIDE)
            wanted = (at < line) & (columns < CHANNELS)
            x_before = tl.load(lines + columns, wanted)
            tl.store(tail + (at - line + TAIL) * INPUT + columns, x_before, wanted)
            tl.debug_barrier()  # the tail may have come from where the next inputs go
            last = find_chunk(mixed, spilled, row, first + end // GRID, first, CHANNELS)
            _copy(
                mixed + row * GRID * CHANNELS,
                last,
                0,
                end - line,
                columns,
                CHANNELS,
                CHANNELS,
                CHANNELS,
            )
        recent -= line * INPUT
        _copy(recent, step, start, end, columns, CHANNELS, INPUT, WIDE)
        if part == 0:
            gate_columns = tl.arange(0, GATES)[None, :]
            _copy(
                recent + CHANNELS,
                narrow + origin * NARROW,
                start,
                end,
                gate_columns,
                2 * VALUES,
                INPUT,
                NARROW,
            )


@triton.jit
def _copy(target, source, start, end, columns, count, TO: tl.constexpr, FROM: tl.constexpr):
    """Copy some lines' columns below `count`. Lines lie TO and FROM elements apart."""
    for first in range(start, end, LINES):
        at = first + tl.arange(0, LINES)[:, None]
        wanted = (at < end) & (columns < count)
        tl.store(target + at * TO + columns, tl.load(source + at * FROM + columns, wanted), wanted)
