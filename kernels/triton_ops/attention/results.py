"""Where a tile's queries come from, and where its results go: the output, or partials.

    queries, out  [tokens, query heads * width]
    partials      [max_partials, query heads, width] in fp32: a result's weighted sum of values...
    masses        [max_partials, query heads, 2]: ...its best score, and its sum of weights

`lanes` is (each query's head within its group, whether it is present, the columns as [1, width]).
`scratch` is (partials, masses, each query's leading partial, lanes). Kernels in Gluon use all this
too, in the layout of their lanes.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.softmax import NO_SCORE, fold, normalizer


@triton.jit
def _heads(index, lanes, geometry):
    """Number each query's head among those of all tokens, or of all partials."""
    return (index * geometry.KV_HEADS + tl.program_id(0)) * geometry.GROUP + lanes[0]


@triton.jit
def _vectors(base, heads, present, column, geometry):
    addresses = base + (heads.to(tl.int64) * geometry.WIDTH)[:, None] + column
    return addresses, present[:, None] & (column < geometry.WIDTH)


@triton.jit
def load_queries(queries, token, lanes, geometry):
    heads = _heads(token, lanes, geometry)
    addresses, inside = _vectors(queries, heads, lanes[1], lanes[2], geometry)
    return tl.load(addresses, inside, 0)


@triton.jit
def store_output(out, token, lanes, result, sinks, kv_scales, geometry):
    addresses, inside = _vectors(out, _heads(token, lanes, geometry), lanes[1], lanes[2], geometry)
    head = tl.program_id(0) * geometry.GROUP + tl.where(lanes[1], lanes[0], 0)
    factor = normalizer(result[1], result[2], sinks, head, kv_scales)
    tl.store(addresses, (result[0] * factor[:, None]).to(out.dtype.element_ty), inside)


@triton.jit
def store_partial(scratch, index, result, geometry):
    """Store a result as the partial so far from the leading one."""
    partials, masses, lead, lanes = scratch
    heads, present = _heads(lead + index, lanes, geometry), lanes[1]
    addresses, inside = _vectors(partials, heads, present, lanes[2], geometry)
    tl.store(addresses, result[0], inside)
    tl.store(masses + 2 * heads, result[1], present)
    tl.store(masses + 2 * heads + 1, result[2], present)


@triton.jit
def load_partial(scratch, index, exists, geometry):
    """Load the partial so far from the leading one, or an empty result."""
    partials, masses, lead, lanes = scratch
    heads, present = _heads(lead + index, lanes, geometry), lanes[1] & exists
    addresses, inside = _vectors(partials, heads, present, lanes[2], geometry)
    # Other programs wrote these, so read past this processor's cache.
    return (
        tl.load(addresses, inside, 0, cache_modifier=".cg"),
        tl.load(masses + 2 * heads, present, NO_SCORE, cache_modifier=".cg"),
        tl.load(masses + 2 * heads + 1, present, 0, cache_modifier=".cg"),
    )


@triton.jit
def fold_partials(scratch, start, end, geometry, AT_ONCE: tl.constexpr):
    folded = load_partial(scratch, start, start < end, geometry)
    for first in range(start + 1, end, AT_ONCE):
        loaded = ()  # type: tuple
        for ahead in tl.static_range(AT_ONCE):
            loaded += (load_partial(scratch, first + ahead, first + ahead < end, geometry),)
        for ahead in tl.static_range(AT_ONCE):
            folded = fold(folded, loaded[ahead])
    return folded


@triton.jit
def end_segment(folded, result, position, lead_end, scratch, geometry):
    """Fold the segment of this position if it leads, or else store it as a partial."""
    if position < lead_end:
        folded = fold(folded, result)
    else:
        store_partial(scratch, 1 + (position - lead_end) // geometry.SEGMENT, result, geometry)
    return folded
