"""The triangular system of each chunk, which needs no state, for all of a step's chunks at once.

A program is one warp, and has one chunk of `members` value heads that share a key head. For each
head, it writes:

    solved   [2, GRID, GRID]    what turns R into outputs, and into the state's changes
    factors  [3, GRID] in fp32  those of Q S', of K S' and of S

Queries and keys keep their lengths, which these divide by. That saves a rounding. One compiled
kernel serves every step, as the order of its running sum follows the compiler's layout.
"""

import triton
import triton.language as tl

from sluice.kernels.mixers import delta
from sluice.kernels.triton_ops.delta.spans import CHUNKS, GRID, find_chunk, load_span
from sluice.kernels.triton_ops.launch import await_inputs

LENGTH_EPS = tl.constexpr(delta.LENGTH_EPS)
LEVELS = tl.constexpr(GRID.value.bit_length() - 1)


@triton.jit(do_not_specialize=["members"])
def solve_delta(
    solved, factors, mixed, spilled, narrow, recents, log_rates, decay_bias,
    totals, spans, owners, states, members, NARROW: tl.constexpr, INPUT: tl.constexpr,
    KEYS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = KEYS * (2 * DK + GROUP * DV)
    first_head, token = tl.program_id(0) * members, tl.arange(0, GRID)
    for chunk in range(tl.program_id(1), tl.load(totals + CHUNKS), tl.num_programs(1)):
        row, origin, held, end, first = load_span(spans, tl.load(owners + chunk), states)
        line = (chunk - first) * GRID
        await_inputs(OVERLAP)
        if line < end:
            at = line + token
            live, new = at < end, (at >= held) & (at < end)
            kept = recents + (row * GRID + at) * INPUT + CHANNELS
            gates = tl.where(at < held, kept, narrow + (origin + at) * NARROW)
            pointers = gates, gates + KEYS * GROUP, log_rates, decay_bias
            upcoming = _load_gates(pointers, first_head, live)
            queries = find_chunk(mixed, spilled, row, chunk, first, CHANNELS)
            queries += token[:, None] * CHANNELS + first_head // GROUP * DK
            products = _compare(queries, queries + KEYS * DK, new, live, DK)
            for head in range(first_head, first_head + members):
                own = upcoming
                upcoming = _load_gates(pointers, tl.minimum(head + 1, KEYS * GROUP - 1), live)
                entry = tl.cast(chunk, tl.int64) * KEYS * GROUP + head
                square, factor = solved + entry * 2 * GRID * GRID, factors + entry * 3 * GRID
                _solve(square, factor, products, own, line + GRID <= end, DK)
    await_inputs(OVERLAP)


@triton.jit
def _load_gates(pointers, head, live):
    b, a, log_rates, decay_bias = pointers
    rate, bias = tl.load(log_rates + head), tl.load(decay_bias + head)
    return tl.load(b + head, live, 0), tl.load(a + head, live, 0), rate, bias


@triton.jit
def _compare(query_lines, key_lines, new, live, DK: tl.constexpr):
    """Compute Q K' and K K', and one over the lengths of the queries and of the keys."""
    SLICE: tl.constexpr = min(DK, 32)
    reads = tl.zeros([GRID, GRID], tl.float32)
    overlaps, squares = reads, reads
    for first in tl.range(0, DK, SLICE, num_stages=DK // SLICE + 1):  # all load at once
        columns = first + tl.arange(0, SLICE)[None, :]
        queries = tl.load(query_lines + columns, new[:, None], 0)
        keys = tl.load(key_lines + columns, live[:, None], 0)
        reads = product(queries, tl.trans(keys), reads)
        overlaps = product(keys, tl.trans(keys), overlaps)
        squares = product(queries, tl.trans(queries), squares)
    return reads, overlaps, _inverse_lengths(squares), _inverse_lengths(overlaps)


@triton.jit
def _solve(square, factor, products, gates, is_whole, DK: tl.constexpr):
    """Write one value head's entries of `solved` and `factors`."""
    dtype: tl.constexpr = square.dtype.element_ty
    reads, overlaps, query_scale, key_scale = products
    b, a, log_rate, bias = gates
    token, beta = tl.arange(0, GRID), tl.sigmoid(b.to(tl.float32))
    sums = tl.cumsum(-tl.exp(log_rate) * _softplus(a.to(tl.float32) + bias), 0)
    causal = token[:, None] >= token[None, :]
    between = tl.where(causal, tl.exp(sums[:, None] - sums[None, :]), 0) * key_scale[None, :]
    inverse = _invert(overlaps * (beta * key_scale)[:, None] * between, dtype)
    outputs = _small_product(reads * query_scale[:, None] * between, inverse, dtype)

    square += token[:, None] * GRID + token[None, :]
    tl.store(square, outputs * (beta * DK**-0.5)[None, :])
    if is_whole:
        to_end = tl.exp(tl.sum(tl.where(token == GRID - 1, sums, 0)) - sums) * key_scale
        tl.store(square + GRID * GRID, to_end[:, None] * inverse * beta[None, :])
    since_line = tl.exp(sums)
    tl.store(factor + token, since_line * query_scale * DK**-0.5)
    tl.store(factor + GRID + token, since_line * key_scale)
    tl.store(factor + 2 * GRID + token, since_line)


@triton.jit
def product(a, b, total=None):
    """Multiply two tiles, adding to any total in fp32. Tiles in fp32 are not rounded."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _inverse_lengths(products):
    token = tl.arange(0, GRID)
    return tl.rsqrt(tl.sum(tl.where(token[:, None] == token[None, :], products, 0), 1) + LENGTH_EPS)


@triton.jit
def _softplus(x):
    """Compute log(1 + exp(x)). A slow head's is tiny, where the card's logarithm is too coarse."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x < 0, 0, x) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit
def _invert(matrix, dtype: tl.constexpr):
    """Invert I + the part below the diagonal, in blocks that double, whose entries stay small."""
    later, earlier = tl.arange(0, GRID)[:, None], tl.arange(0, GRID)[None, :]
    apart = tl.where(later > earlier, later ^ earlier, 0)
    inverse = tl.where(later == earlier, 1, tl.where(apart == 1, -matrix, 0))
    for level in tl.static_range(1, LEVELS):
        quarter = tl.where(apart >> level == 1, matrix, 0)
        inverse -= _small_product(_small_product(inverse, quarter, dtype), inverse, dtype)
    return inverse


@triton.jit
def _small_product(a, b, dtype: tl.constexpr):
    """Multiply tiles whose entries are at most 1, which fp16 holds 8 times as finely as bf16."""
    if dtype != tl.float32:
        a, b = a.to(tl.float16), b.to(tl.float16)
    return product(a, b)
