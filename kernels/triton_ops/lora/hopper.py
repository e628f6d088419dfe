"""The kernels of `dense.py` on Hopper, in Gluon, with next to no shared memory.

A matmul fills a processor's shared memory. These can wait beside it with their weights in
registers, and they let the next matmul start to fetch its own at once. Operands are loaded as the
tensor cores hold them, 16 bytes a thread, and tokens are the narrow side of a product.

The terms of a sum go in another order than in `dense.py`, so a card keeps to one of the two.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sluice.kernels.triton_ops.linear.epilogue import activate, soft_cap
from sluice.kernels.triton_ops.linear.split_k import load_partials
from sluice.kernels.triton_ops.lora.dense import find_columns, find_part, find_slot

MOST_LINES = gl.constexpr(32)  # of B in registers


@gluon.jit(do_not_specialize=["first_part", "tokens"])
def hopper_shrink(
    low, x, token_scales, store, entries, tiles, order, first_part, tokens, sizes,
    SPLITS: gl.constexpr, SHARE: gl.constexpr, LINES: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """As `lora_shrink`, with an equal part of the SHARE for each warp, along a first axis."""
    WARPS: gl.constexpr = gl.num_warps()
    WIDTH: gl.constexpr = sizes.PARTS * sizes.RANK
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.SliceLayout(0, gl.DotOperandLayout(0, SUMS, 8))
    RIGHT: gl.constexpr = gl.SliceLayout(0, gl.DotOperandLayout(1, SUMS, 8))
    TOTAL: gl.constexpr = gl.SliceLayout(0, SUMS)
    gdc_launch_dependents()
    slot, _ = find_slot(tiles)
    token, present = _find_tokens(tiles, order, sizes.TOKENS, RIGHT, 1)
    target, wanted = _find_tokens(tiles, order, sizes.TOKENS, TOTAL, 1)
    first_line = gl.program_id(0) % (WIDTH // LINES) * LINES
    split = gl.program_id(0) // (WIDTH // LINES)
    a, _, rank = find_part(store, entries, slot, first_part + first_line // sizes.RANK, sizes)
    if first_line % sizes.RANK < rank:
        line = first_line % sizes.RANK + _along(LINES, LEFT, 0)
        acc = gl.zeros([WARPS, LINES, sizes.TOKENS], gl.float32, SUMS)
        for first in gl.static_range(0, SHARE // WARPS, sizes.COLUMNS):
            start = split * SHARE + first
            lines = _load_turn(a, line, line < rank, start, 1, SPLITS, SHARE, sizes)
            if first == 0:
                gdc_wait()
            vectors = _load_turn(x, token, present, start, 0, SPLITS, SHARE, sizes)
            if sizes.TOKENS > 8 or tokens > 0:  # a branch, or the loads go out in turns
                acc = mma_v2(lines, vectors.to(lines.dtype), acc)
        total = gl.sum(acc, 0)
        if token_scales is not None:
            total *= gl.load(token_scales + target, wanted, 0)
        place = (split * tokens + target) * WIDTH + first_line + _along(LINES, TOTAL, 0)
        gl.store(low + place, total, wanted)
    elif gl.program_id(0) + gl.program_id(1) == 0:
        gdc_wait()


@gluon.jit
def _load_turn(
    matrix, row, wanted, start, AXIS: gl.constexpr, SPLITS: gl.constexpr, SHARE: gl.constexpr, sizes
):
    """Load each warp's columns of some rows. The columns go along AXIS."""
    PLANE: gl.constexpr = row.type.layout
    warp = _along(gl.num_warps(), gl.SliceLayout(2, PLANE.parent), 0)[:, :, None]
    column = start + warp * (SHARE // gl.num_warps())
    column += _along(sizes.COLUMNS, PLANE, AXIS)[None, :, :]
    inside = (column < sizes.INPUTS) | (SPLITS * SHARE == sizes.INPUTS)
    sources = matrix + row[None, :, :] * sizes.INPUTS + column
    return gl.load(sources, wanted[None, :, :] & inside, 0.0)


@gluon.jit(do_not_specialize=["first_part", "tokens"])
def hopper_expand(
    out, base, low, store, entries, tiles, order, first_part, tokens, epilogue, sizes, widths,
    ALIGN: gl.constexpr, STRIDE: gl.constexpr, BASE_SPLITS: gl.constexpr, SPLITS: gl.constexpr,
    GATED: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """As `lora_expand`. A warp takes 64 columns at a time."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    gl.static_assert(64 * gl.num_warps() <= sizes.COLUMNS)
    ROWS: gl.constexpr = _by_rows(sizes.TOKENS, sizes.COLUMNS, gl.num_warps())
    gdc_launch_dependents()
    slot, count = find_slot(tiles)
    token, present = _find_tokens(tiles, order, sizes.TOKENS, ROWS, 0)
    source, wanted = _find_tokens(tiles, order, sizes.TOKENS, gl.DotOperandLayout(1, SUMS, 2), 1)
    part, start, width, first = find_columns(widths, ALIGN, sizes.COLUMNS, GATED)
    _, b, rank = find_part(store, entries, slot, first_part + part, sizes)
    if GATED:
        _, up_b, up_rank = find_part(store, entries, slot, first_part + 1, sizes)
    if (count > 0) & ((rank > 0) | (GATED or BASE_SPLITS > 1 or epilogue.CAP != 0)):
        own = low + source * (sizes.PARTS * sizes.RANK) + part * sizes.RANK
        factors = b, rank, width, first, own, wanted, tokens
        weights = _load_b(factors, 0, sizes)
        if GATED:
            up_factors = up_b, up_rank, width, first, own + sizes.RANK, wanted, tokens
            up_weights = _load_b(up_factors, 0, sizes)
        column = first + _along(sizes.COLUMNS, ROWS, 1)
        inside, results = present & (column < width), base + token * STRIDE + start + column
        gdc_wait()
        result = load_partials(results, inside, tokens * STRIDE, BASE_SPLITS)
        lows = _load_lows(factors, 0, SPLITS, sizes)
        if GATED:
            up = gl.load(results + width, inside, 0).to(gl.float32)
            up_lows = _load_lows(up_factors, 0, SPLITS, sizes)
        result += _delta(weights, lows, factors, SPLITS, sizes)
        if GATED:
            up += _delta(up_weights, up_lows, up_factors, SPLITS, sizes)
            result = activate(result, up, epilogue)
        place = token * (STRIDE // (1 + GATED)) + start + column
        gl.store(out + place, soft_cap(result, epilogue), inside)
    elif gl.program_id(0) + gl.program_id(1) == 0:
        gdc_wait()


@gluon.constexpr_function
def _by_rows(rows, columns, warps):
    """The layout of [rows, columns] in which a thread has 8 neighbouring columns of the rows that
    the tensor cores give it: 2n and 2n + 1 of every 8."""

    def steps(axis, start, end):
        sizes = (1 << n for n in range(start.bit_length() - 1, end.bit_length() - 1))
        return [[0, size] if axis else [size, 0] for size in sizes]

    registers = steps(1, 1, 8) + steps(0, 1, 2) + steps(0, 8, rows) + steps(1, 64 * warps, columns)
    lanes = steps(0, 2, 8) + steps(1, 8, 64)
    return gl.DistributedLinearLayout(
        registers, lanes, steps(1, 64, 64 * warps), [], [rows, columns]
    )


@gluon.jit
def _load_b(factors, begun, sizes):
    """Load some lines of B as a left operand, whose rows are the columns in another order."""
    LINES: gl.constexpr = min(sizes.RANK, MOST_LINES)
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = _by_rows(LINES, sizes.COLUMNS, WARPS)
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
    b, rank, width, first, _, _, _ = factors
    line, column = begun + _along(LINES, ROWS, 0), first + _along(sizes.COLUMNS, ROWS, 1)
    lines = gl.load(b + line * width + column, (line < rank) & (column < width), 0.0)
    lines = lines.reshape([LINES, sizes.COLUMNS // (64 * WARPS), WARPS, 8, 4, 2])
    lines = lines.permute([1, 4, 2, 5, 3, 0]).reshape([sizes.COLUMNS, LINES])
    return gl.convert_layout(lines, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


@gluon.jit
def _load_lows(factors, begun, SPLITS: gl.constexpr, sizes):
    """Lines are loaded in pairs. Past an odd rank, the shrink has written a 0."""
    _, rank, _, _, own, wanted, tokens = factors
    LAYOUT: gl.constexpr = own.type.layout
    line = begun + _along(min(sizes.RANK, MOST_LINES), LAYOUT, 0)
    inside = wanted & (line < (rank + 1) // 2 * 2)
    return load_partials(own + line, inside, tokens * (sizes.PARTS * sizes.RANK), SPLITS)


@gluon.jit
def _delta(weights, lows, factors, SPLITS: gl.constexpr, sizes):
    """Multiply the lines that are loaded and any further ones, and put the columns in order."""
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = lows.type.layout.parent
    ROWS: gl.constexpr = _by_rows(sizes.TOKENS, sizes.COLUMNS, WARPS)
    acc = gl.zeros([sizes.COLUMNS, sizes.TOKENS], gl.float32, SUMS)
    acc = mma_v2(weights, lows.to(weights.dtype), acc)
    if sizes.RANK > MOST_LINES:
        for begun in range(MOST_LINES, factors[1], MOST_LINES):
            more = _load_lows(factors, begun, SPLITS, sizes).to(weights.dtype)
            acc = mma_v2(_load_b(factors, begun, sizes), more, acc)
    acc = acc.reshape([sizes.COLUMNS // (64 * WARPS), 4, WARPS, 2, 8, sizes.TOKENS])
    acc = acc.permute([5, 0, 2, 4, 1, 3]).reshape([sizes.TOKENS, sizes.COLUMNS])
    return gl.convert_layout(acc, ROWS, assert_trivial=True)


@gluon.jit
def _find_tokens(tiles, order, TOKENS: gl.constexpr, LAYOUT: gl.constexpr, AXIS: gl.constexpr):
    tile, member = tiles + 3 * gl.program_id(1), _along(TOKENS, LAYOUT, AXIS)
    present = member < gl.load(tile + 2)
    return gl.load(order + gl.load(tile + 1) + member, present, 0).to(gl.int64), present


@gluon.jit
def _along(SIZE: gl.constexpr, LAYOUT: gl.constexpr, AXIS: gl.constexpr):
    """Count along one of two axes."""
    return gl.expand_dims(gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)
