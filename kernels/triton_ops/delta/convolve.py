"""The delta net's short convolution and its SiLU, for the step's new tokens.

A program has COLUMNS channels of one chunk, and slides along its tokens. It adds no two threads'
numbers, so its tile changes no bit.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.delta.spans import CHUNKS, GRID, TAIL, find_chunk, load_span
from sluice.kernels.triton_ops.launch import await_inputs


@triton.jit
def convolve_delta(
    mixed, spilled, wide, tails, recents, convolution, totals, spans, owners, states,
    WIDE: tl.constexpr, INPUT: tl.constexpr, CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < CHANNELS
    cell = tl.program_id(0) * COLUMNS * 4 + tl.arange(0, COLUMNS * 4)
    taps = tl.load(convolution + cell, cell < CHANNELS * 4, 0)
    even, odd = tl.split(tl.reshape(taps, [COLUMNS, 2, 2]))
    first_tap, third_tap = tl.split(even.to(tl.float32))
    second_tap, own_tap = tl.split(odd.to(tl.float32))
    for chunk in range(tl.program_id(1), tl.load(totals + CHUNKS), tl.num_programs(1)):
        row, origin, held, end, first = load_span(spans, tl.load(owners + chunk), states)
        line = (chunk - first) * GRID
        start = tl.maximum(held, line)
        await_inputs(OVERLAP)
        if start < end:
            step, out = (
                wide + origin * WIDE,
                find_chunk(mixed, spilled, row, chunk, first, CHANNELS),
            )
            sources = step, recents + row * GRID * INPUT, tails + (row + 1) * TAIL * INPUT, held
            a = tl.load(_input(sources, start - 3, WIDE, INPUT) + column, inside).to(tl.float32)
            b = tl.load(_input(sources, start - 2, WIDE, INPUT) + column, inside).to(tl.float32)
            c = tl.load(_input(sources, start - 1, WIDE, INPUT) + column, inside).to(tl.float32)
            # The sums so far of the next three tokens. Triton would not pipeline a shift of inputs.
            third = c * first_tap
            second = tl.fma(c, second_tap, b * first_tap)
            total = tl.fma(c, third_tap, tl.fma(b, second_tap, a * first_tap))
            for at in tl.range(start, tl.minimum(end, line + GRID), num_stages=STAGES):
                x = tl.load(step + at * WIDE + column, inside).to(tl.float32)
                total = tl.fma(x, own_tap, total)
                tl.store(out + (at - line) * CHANNELS + column, total * tl.sigmoid(total), inside)
                total, second = tl.fma(x, third_tap, second), tl.fma(x, second_tap, third)
                third = x * first_tap
    await_inputs(OVERLAP)


@triton.jit
def _input(sources, at, WIDE: tl.constexpr, INPUT: tl.constexpr):
    """Point to the input at a position from the row's line."""
    step, recent, tail_end, held = sources
    kept = tl.where(at < 0, tail_end, recent) + at * INPUT
    return tl.where(at < held, kept, step + at * WIDE)
