"""The sums that need the state: a kernel that carries it through a prefill, and one for decodes.

A program has ROWS rows of one head's state [value, key], so its tiles are [ROWS, GRID tokens], and
each product's result is the next one's left side, in registers. The two kernels share every sum.
Only the tensor cores add, so no bit depends on ROWS or on the warps.

The tensor cores read the state rounded to the model's type. In bf16, a head's memory is that
rounded matrix, followed by the 16 bits that each entry lacks. So a decode reads half of the state,
and the rest only once a grid line.

A decoding program is a short chain of loads that wait for each other. So on Hopper it first fetches
into the L2 cache what a later program will read, which keeps the card's memory busy.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.delta.solve import product
from sluice.kernels.triton_ops.delta.spans import (
    GRID,
    PREFILLS,
    SPAN_DRAFTS,
    SPAN_WIDTH,
    SPANS,
    find_chunk,
    load_span,
)
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.linear.read_ahead import fetch


@triton.jit
def delta_prefill(
    out, matrices, mixed, spilled, solved, factors, totals, spans, states,
    KEYS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = mixed.dtype.element_ty
    head, rows = _own_rows(DV, ROWS)
    cells, token = rows[:, None] * DK + tl.arange(0, DK)[None, :], tl.arange(0, GRID)
    await_inputs(OVERLAP)
    for index in range(tl.program_id(1), tl.load(totals + PREFILLS), tl.num_programs(1)):
        row, origin, held, end, first = load_span(spans, index, states)
        if end > 0:
            matrix = matrices + (row * KEYS * GROUP + head) * DV * DK
            state = _load_state(matrix, cells, DV * DK, dtype)
            for is_rest in range(2):  # the whole chunks, and then any part of one
                lower = is_rest * (end // GRID)
                upper = (end + is_rest * (GRID - 1)) // GRID
                for chunk in tl.range(lower, upper, num_stages=STAGES):
                    at = chunk * GRID + token
                    live, new = at < end, (at >= held) & (at < end)
                    buffers = mixed, spilled, solved, factors
                    tiles = _find_tiles(
                        buffers, row, first + chunk, first, head, KEYS, GROUP, DK, DV
                    )
                    outputs, errors, keys = _read(state.to(dtype), tiles, rows, live, new)
                    _store_outputs(out, outputs, origin + at, new, head, rows, KEYS * GROUP, DV)
                    state = _fold(state, _changes(errors, tiles), keys, tiles)
                if (is_rest == 0) & (end >= GRID):
                    _store_state(matrix, cells, state, DV * DK, dtype)


@triton.jit(do_not_specialize=["ahead"])
def delta_decode(
    out, matrices, mixed, spilled, solved, factors, totals, spans, states,
    KEYS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    ROWS: tl.constexpr, SLICE: tl.constexpr, ahead, OVERLAP: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = mixed.dtype.element_ty
    head, rows = _own_rows(DV, ROWS)
    at, start = tl.arange(0, GRID), tl.load(totals + PREFILLS) + tl.program_id(1)
    last, turns = tl.load(totals + SPANS) - 1, tl.num_programs(1)
    for index in range(start, last + 1, turns):
        row, origin, held, end, chunk = load_span(spans, index, states)
        drafts = tl.load(spans + index * SPAN_WIDTH + SPAN_DRAFTS)
        matrix = matrices + (row * KEYS * GROUP + head) * DV * DK
        if OVERLAP and dtype == tl.bfloat16:
            later = tl.where(index + turns <= last, index + turns, start + ahead)
            span = load_span(spans, tl.minimum(later, last), states)
            arrays = matrices, mixed, solved, factors
            _fetch_span(arrays, span, later <= last, head, KEYS, GROUP, DK, DV, ROWS)
            _fetch_half(matrix + DV * DK // 2, end == GRID, DK, DV, ROWS)
        if end > 0:
            rounded = _load_rounded(matrix, rows[:, None] * DK + tl.arange(0, DK)[None, :], dtype)
            await_inputs(OVERLAP)  # only an earlier step has written the state
            live, new = at < end, (at >= held) & (at < end)
            buffers = mixed, spilled, solved, factors
            tiles = _find_tiles(buffers, row, chunk, chunk, head, KEYS, GROUP, DK, DV)
            outputs, errors, _ = _read(rounded, tiles, rows, live, new)
            _store_outputs(out, outputs, origin + at, new, head, rows, KEYS * GROUP, DV)
            for draft in range(end, held + 1 + drafts):
                line = out + ((origin + draft) * KEYS * GROUP + head) * DV
                tl.store(line + rows, tl.zeros([ROWS], dtype))  # it is rejected unread
            if end == GRID:
                changes = _changes(errors, tiles)
                for first in range(0, DK, SLICE):  # in slices, to leave registers to more programs
                    columns = first + tl.arange(0, SLICE)[None, :]
                    cells = rows[:, None] * DK + columns
                    state = _load_state(matrix, cells, DV * DK, dtype)
                    state = _fold(state, changes, tl.load(tiles[1] + columns), tiles)
                    _store_state(matrix, cells, state, DV * DK, dtype)
    await_inputs(OVERLAP)


@triton.jit
def _fetch_span(
    arrays, span, wanted, head,
    KEYS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Fetch this program's share of a span. The n-th also has the n-th token's keys and values."""
    CHANNELS: tl.constexpr = KEYS * (2 * DK + GROUP * DV)
    matrices, mixed, solved, factors = arrays
    row, _, _, end, chunk = span
    _fetch_half(matrices + (row * KEYS * GROUP + head) * DV * DK, wanted, DK, DV, ROWS)
    token, entry = tl.program_id(0), tl.cast(chunk, tl.int64) * KEYS * GROUP + head
    line = mixed + (row * GRID + token) * CHANNELS + KEYS * DK
    fetch(line, 2 * (CHANNELS - KEYS * DK), _is_thread(32) & wanted & (token < end))
    fetch(solved + entry * 2 * GRID * GRID, 2 * GRID * GRID, _is_thread(64) & wanted)
    fetch(factors + entry * 3 * GRID, 4 * 3 * GRID, _is_thread(96) & wanted)


@triton.jit
def _fetch_half(half, wanted, DK: tl.constexpr, DV: tl.constexpr, ROWS: tl.constexpr):
    """Fetch this program's rows of one half of a head's memory."""
    first = tl.program_id(0) % (DV // ROWS) * ROWS
    fetch(half + first * DK // 2, 2 * ROWS * DK, _is_thread(0) & wanted)


@triton.jit
def _is_thread(number: tl.constexpr):
    THREADS: tl.constexpr = 32 * tl.extra.cuda.num_warps()
    return tl.arange(0, THREADS) == number % THREADS


@triton.jit
def _own_rows(DV: tl.constexpr, ROWS: tl.constexpr):
    """Find this program's head, and its rows of that head's state."""
    first = tl.program_id(0) % (DV // ROWS) * ROWS
    return tl.program_id(0) // (DV // ROWS), first + tl.arange(0, ROWS)


@triton.jit
def _find_tiles(
    buffers, row, chunk, first, head,
    KEYS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
):  # fmt: skip
    """Point to a head's share of a chunk: queries, keys and values by token, solved and factors."""
    CHANNELS: tl.constexpr = KEYS * (2 * DK + GROUP * DV)
    (mixed, spilled, solved, factors) = buffers
    token, entry = tl.arange(0, GRID), tl.cast(chunk, tl.int64) * KEYS * GROUP + head
    lines = find_chunk(mixed, spilled, row, chunk, first, CHANNELS) + token[:, None] * CHANNELS
    queries = lines + head // GROUP * DK
    square = solved + entry * 2 * GRID * GRID + token[:, None] * GRID + token[None, :]
    values = lines + 2 * KEYS * DK + head * DV
    return queries, queries + KEYS * DK, values, square, factors + entry * 3 * GRID


@triton.jit
def _read(rounded, tiles, rows, live, new):
    """Compute a chunk's outputs, and R, by how much the state misses each value. Add the keys."""
    query_lines, key_lines, value_lines, square, factors = tiles
    columns, token = tl.arange(0, rounded.shape[1])[None, :], tl.arange(0, GRID)[None, :]
    # In this order, every load is under way before the first barrier.
    query_factors, key_factors = tl.load(factors + token), tl.load(factors + GRID + token)
    queries = tl.load(query_lines + columns, new[:, None], 0)
    keys = tl.load(key_lines + columns, live[:, None], 0)
    weights = tl.load(square)
    values = tl.load(value_lines + rows[None, :], live[:, None], 0)
    # Triton copies a tile ahead of its chunk only for a product, so a product transposes this one.
    identity = tl.where(tl.arange(0, GRID)[:, None] == token, 1.0, 0.0).to(values.dtype)
    values = product(tl.trans(values), identity)
    guesses, outputs = product(rounded, tl.trans(keys)), product(rounded, tl.trans(queries))
    errors = tl.fma(guesses, -key_factors, values).to(rounded.dtype)
    return product(errors, tl.trans(weights), outputs * query_factors), errors, keys


@triton.jit
def _changes(errors, tiles):
    """Compute what each key of a whole chunk adds to the state at the next line."""
    return product(errors, tl.trans(tl.load(tiles[3] + GRID * GRID))).to(errors.dtype)


@triton.jit
def _fold(state, changes, keys, tiles):
    state = product(changes, keys, state * tl.load(tiles[4] + 3 * GRID - 1))
    if keys.dtype == tl.bfloat16:  # an odd number is no tie, so what rounding takes fits 16 bits
        state = (state.to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True)
    return state


@triton.jit
def _store_outputs(out, outputs, tokens, new, head, rows, HEADS: tl.constexpr, DV: tl.constexpr):
    lines = out + (tokens[:, None] * HEADS + head) * DV
    tl.store(lines + rows[None, :], tl.trans(outputs.to(out.dtype.element_ty)), new[:, None])


@triton.jit
def _load_rounded(matrix, cells, dtype: tl.constexpr):
    if dtype == tl.bfloat16:
        matrix = matrix.to(tl.pointer_type(tl.bfloat16))
    return tl.load(matrix + cells, eviction_policy="evict_first").to(dtype)


@triton.jit
def _load_state(matrix, cells, SIZE: tl.constexpr, dtype: tl.constexpr):
    if dtype == tl.bfloat16:
        halves = matrix.to(tl.pointer_type(tl.int16)) + cells
        bits = (tl.load(halves).to(tl.int32) << 16) + tl.load(halves + SIZE).to(tl.int32)
        state = bits.to(tl.float32, bitcast=True)
    else:
        state = tl.load(matrix + cells)
    return state


@triton.jit
def _store_state(matrix, cells, state, SIZE: tl.constexpr, dtype: tl.constexpr):
    tl.debug_barrier()  # every thread must have read what another now changes
    if dtype == tl.bfloat16:
        halves = matrix.to(tl.pointer_type(tl.int16)) + cells
        tl.store(halves, state.to(tl.bfloat16).to(tl.int16, bitcast=True))
        tl.store(halves + SIZE, state.to(tl.int32, bitcast=True).to(tl.int16))
    else:
        tl.store(matrix + cells, state)
