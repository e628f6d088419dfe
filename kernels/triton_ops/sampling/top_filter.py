"""Min-p, top-k and top-p with no sort: find the pivot, the smallest logit that is kept.

    logits  [runs, vocabulary]
    maxima  [runs, groups]: the best logit in each group of 32 tokens
    listed  [runs, groups]: scratch for the groups that can matter
    cuts    [runs, CUT_WIDTH]: the pivot, how many of its ties are kept, and the search for both.
            `kept_counts.py` adds the id of the last of those ties
    shares  [runs, programs, WAYS]: scratch for what each program of a shared round has weighed

Top-k searches by count, and top-p by mass (`pivots.py`). The same search over the maxima alone
gives a lower bound, so only the few groups above it are read again. Min-p needs no search: its
pivot lies a fixed way below the best logit.

`find_cuts` does all that in one program a row. If the distribution is too flat for a good bound,
the list is long, and it leaves its last search open. Each launch of `share_round` then takes that
search one round further, on many SMs. The programs' sums are added in a fixed order.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.sampling.logits import (
    ABSENT,
    CUT_PIVOT,
    CUT_SEARCH,
    CUT_TIES,
    CUT_WIDTH,
    DRAWN,
    GROUP,
    TOO_EARLY,
    load_float,
    load_summary,
    row_of,
    sampling_of,
    source_of,
    store_float,
    weight_of,
)
from sluice.kernels.triton_ops.sampling.pivots import (
    WAYS,
    close,
    key_of,
    marks,
    narrow,
    value_of,
    weigh,
)
from sluice.kernels.triton_ops.step.columns import (
    ROW_MIN_P,
    ROW_TOP_K,
    ROW_TOP_P,
)

SHARE = tl.constexpr(256)  # the most groups that one program takes in the last search
LANES = tl.constexpr(256)  # maxima in one pass of the listing

# The columns of an open search: its bracket, its goal, the list's length, and the programs done.
LOW, HIGH, ABOVE, BEST, SCALE, TARGET, COUNT, ARRIVED = (
    tl.constexpr(CUT_SEARCH.value + column) for column in range(8)
)


@triton.jit
def find_cuts(
    logits, adjusted, summary, maxima, listed, cuts, rows, runs,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(0)
    row = row_of(rows, runs, run)
    await_inputs(OVERLAP)
    chunk_best, chunk_mass = load_summary(summary, run, DRAWN, VOCAB, PADDED_CHUNKS)
    _, filtered, scale = sampling_of(row)
    if filtered:
        GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
        source = source_of(logits, adjusted, row, run, VOCAB)
        maxima += run * GROUPS
        listed += run * GROUPS
        top_k, top_p = tl.load(row + ROW_TOP_K).to(tl.float32), load_float(row + ROW_TOP_P)
        min_p = load_float(row + ROW_MIN_P)
        best = tl.max(chunk_best)
        mass = tl.sum(tl.exp((chunk_best - best) * scale + chunk_mass))
        top_p_alone = (top_k == 0) & (min_p == 0)

        # Nothing at the floor is kept: it is masked, under min-p, or so light that a vocabulary
        # of such tokens would weigh less than top-p drops.
        least = tl.where(top_p_alone, (1 - top_p) * mass / (2 * VOCAB), min_p)
        lowest = tl.minimum(tl.maximum(best + tl.log(least) / scale, TOO_EARLY), best)
        floor, top = key_of(lowest) - 1, key_of(best)
        low, goal = floor, _goal(top_k > 0, top_k, top_p * mass, best, scale)
        if (top_k > 0) | top_p_alone:
            low = close((maxima, None, tl.cdiv(GROUPS, GROUP)), (low, top, 0.0), goal, GROUPS)[0]
        count = _list_groups(listed, maxima, value_of(low), GROUPS)
        pile, cut = (source, listed, count), (value_of(low), tl.where(low == floor, 0.0, VOCAB))

        if (top_p < 1) & (top_k > 0):
            bracket = close(pile, (low, top, 0.0), goal, VOCAB)
            low, cut = bracket[0], _tighten(cut, bracket, goal)
        if (top_p < 1) & ~top_p_alone:  # top-p goes by the mass that the others have left
            mass = tl.sum(weigh(pile, cut[0][None], (best, scale), 0, 1, VOCAB))
            mass += cut[1] * weight_of(cut[0], best, scale)

        # The last search is top-p's, or else top-k's. Min-p alone starts with it closed.
        goal = _goal(top_p >= 1, top_k, top_p * mass, best, scale)
        bracket = low, tl.where((top_p < 1) | (top_k > 0), top, low), tl.zeros([], tl.float32)
        if count <= SHARE:
            bracket = close(pile, bracket, goal, VOCAB)
        cuts += run * CUT_WIDTH
        _save(cuts, cut, bracket, goal)
        store_float(cuts + BEST, best)
        store_float(cuts + SCALE, goal[1])
        store_float(cuts + TARGET, goal[2])
        tl.store(cuts + COUNT, count)


@triton.jit
def share_round(
    logits, adjusted, listed, shares, cuts, rows, runs,
    VOCAB: tl.constexpr, SHARES: tl.constexpr, PADDED_SHARES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    share, run = tl.program_id(0), tl.program_id(1)
    cuts += run * CUT_WIDTH
    low, high = tl.load(cuts + LOW), tl.load(cuts + HIGH)
    if low < high:
        source = source_of(logits, adjusted, row_of(rows, runs, run), run, VOCAB)
        pile = source, listed + run * tl.cdiv(VOCAB, GROUP), tl.load(cuts + COUNT)
        best, scale = load_float(cuts + BEST), load_float(cuts + SCALE)
        goal = best, scale, load_float(cuts + TARGET)
        bracket = low, high, load_float(cuts + ABOVE)
        cut = load_float(cuts + CUT_PIVOT), load_float(cuts + CUT_TIES)
        weights = weigh(pile, marks(low, high), goal, share, SHARES, VOCAB)
        scratch = shares + run * SHARES * WAYS + tl.arange(0, WAYS)
        tl.store(scratch + share * WAYS, weights)
        tl.debug_barrier()  # all threads have stored before one of them says so
        if tl.atomic_add(cuts + ARRIVED, 1, sem="acq_rel") == SHARES - 1:  # the last one finishes
            every = tl.arange(0, PADDED_SHARES)[:, None]
            parts = tl.load(
                scratch[None, :] + every * WAYS, every < SHARES, 0.0, cache_modifier=".cg"
            )
            _save(cuts, cut, narrow(bracket, low, tl.sum(parts, 0), goal), goal)
            tl.store(cuts + ARRIVED, 0)


@triton.jit
def _goal(by_count, count, mass, best, scale):
    target = tl.maximum(tl.where(by_count, count, mass), 1.0)  # the best token weighs 1, and stays
    return best, tl.where(by_count, 0.0, scale), target


@triton.jit
def _tighten(cut, bracket, goal):
    """Take the stricter of a cut, as (pivot, how many ties are kept), and a closed search's."""
    pivot = value_of(bracket[1])
    each = tl.maximum(weight_of(pivot, goal[0], goal[1]), 1e-30)
    ties = tl.ceil(tl.div_rn(goal[2] - bracket[2], each))
    return pivot, tl.where(pivot == cut[0], tl.minimum(ties, cut[1]), ties)


@triton.jit
def _save(cuts, cut, bracket, goal):
    if bracket[0] >= bracket[1]:
        cut = _tighten(cut, bracket, goal)
    store_float(cuts + CUT_PIVOT, cut[0])
    store_float(cuts + CUT_TIES, cut[1])
    tl.store(cuts + LOW, bracket[0])
    tl.store(cuts + HIGH, bracket[1])
    store_float(cuts + ABOVE, bracket[2])


@triton.jit
def _list_groups(listed, maxima, bound, GROUPS: tl.constexpr):
    """List the groups whose maximum is above a bound, and return how many they are.

    Each lane lists the groups that it has looked at, so only the lanes' totals need a scan.
    """
    lane = tl.arange(0, LANES)
    found = tl.zeros([LANES], tl.int32)
    for first in tl.static_range(0, GROUPS, LANES):
        wanted = tl.load(maxima + first + lane, first + lane < GROUPS, ABSENT) > bound
        found += wanted.to(tl.int32)
    place = tl.cumsum(found) - found
    for first in tl.static_range(0, GROUPS, LANES):
        wanted = tl.load(maxima + first + lane, first + lane < GROUPS, ABSENT) > bound
        tl.store(listed + place, first + lane, wanted)
        place += wanted.to(tl.int32)
    tl.debug_barrier()  # other threads read the list
    return tl.sum(found)
