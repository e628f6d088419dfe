"""Choosing each token's experts, and grouping the tokens by expert.

    logits   [SPLITS, tokens, experts] in fp32: split-K partials. A shared gate's come after them.
    weights  [chosen * tokens] in fp32. A token's n-th choice is pair n * tokens + token.
    members  [experts, most tokens]: each expert's pairs, in no order
    counts   [experts, COUNT_STRIDE]: how many they are
    choices  [tokens, chosen], or None: each token's experts, best first

A lone token needs no grouping: there are no `members`, and `counts` lists its experts instead.
Tokens from `used` on are padding, and choose nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.layers import Experts
from sluice.kernels.runtime.base import Pointer, Tensor, numpy_type
from sluice.kernels.triton_ops.buffers import Buffers
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.read_ahead import fetch
from sluice.kernels.triton_ops.sampling.pivots import SIGN, key_of

SPLITS = tl.constexpr(4)  # at every size, so that a token's logits do not depend on its step
COUNT_STRIDE = tl.constexpr(32)  # a cache line each, as every token adds to them at once
GATE_COLUMNS = tl.constexpr(16)  # copies of the shared gate's logit, to keep rows aligned
LOWEST = tl.constexpr(-1e30)


class ExpertPairs(NamedTuple):
    """The step's (token, choice) pairs, listed by expert, and their routing weights."""

    counts: Tensor
    members: Tensor | None
    weights: Tensor
    shared_weights: Tensor | None  # [tokens]: of the shared experts, if they have a gate


class RouterArguments(NamedTuple):
    """A step's router logits and the layer's `Routing`, as the kernels take them."""

    logits: Tensor
    logit_bias: Tensor | None
    score_bias: Tensor | None
    output_scales: Tensor | None
    WIDTH: tl.constexpr  # of a token's logits
    PADDED: tl.constexpr  # EXPERTS, up to a power of two
    EXPERTS: tl.constexpr
    CHOSEN: tl.constexpr
    SIGMOID: tl.constexpr
    GROUPS: tl.constexpr
    CHOSEN_GROUPS: tl.constexpr
    NORMALIZE: tl.constexpr
    SCALE: tl.constexpr


@triton.jit(do_not_specialize=["tokens"])
def _router_logits(
    logits, counts, x, router, shared_gate, tokens, EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Compute the router's logits as split-K partials, and clear the experts' counts."""
    LOGITS: tl.constexpr = EXPERTS + (shared_gate is not None) * GATE_COLUMNS
    SHARE: tl.constexpr = (WIDTH + SPLITS * 128 - 1) // (SPLITS * 128) * 128
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    expert, split = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    starts = router + expert[:, None] % EXPERTS * WIDTH
    if shared_gate is not None:
        starts = tl.where(expert[:, None] < EXPERTS, starts, shared_gate)
    if OVERLAP:  # which only cards with a bulk copy engine have
        begin = tl.minimum(split * SHARE, WIDTH)
        size = tl.minimum(SHARE, WIDTH - begin) * (router.dtype.element_ty.primitive_bitwidth // 8)
        fetch(starts + begin, size, (tl.program_id(0) == 0) & (size > 0) & (WIDTH % 8 == 0))
    await_inputs(OVERLAP)
    if counts is not None:
        tl.store(
            counts + expert * COUNT_STRIDE, 0, (expert < EXPERTS) & (tl.program_id(0) + split == 0)
        )
    acc = tl.zeros([TOKENS, ROWS], tl.float32)
    for first in range(0, SHARE, COLUMNS):
        column = split * SHARE + first + tl.arange(0, COLUMNS)[None, :]
        rows = tl.load(starts + column, column < WIDTH, 0)
        vectors = tl.load(x + token * WIDTH + column, (token < tokens) & (column < WIDTH), 0)
        acc = tl.dot(vectors.to(rows.dtype), tl.trans(rows), acc, input_precision="ieee")
    logits += (split * tokens + token) * LOGITS + expert[None, :]
    tl.store(logits, acc, (token < tokens) & (expert[None, :] < LOGITS))


@triton.jit
def _route(
    counts, members, weights, shared_weights, router, used, choices,
    MOST_TOKENS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, tokens = tl.program_id(0), tl.num_programs(0)
    expert = tl.arange(0, router.PADDED)
    is_used = token < tl.load(used)
    await_inputs(OVERLAP)
    if is_used:
        if shared_weights is not None:
            tl.store(shared_weights + token, weigh_shared(router, token, tokens))
        place, shares = choose_experts(router, token, tokens, expert)
        chosen, pair = place < router.CHOSEN, place * tokens + token
        tl.store(weights + pair, shares, chosen)
        if members is None:
            tl.store(counts + pair, expert, chosen)
        else:
            index = tl.atomic_add(counts + expert * COUNT_STRIDE, 1, chosen, sem="relaxed")
            tl.store(members + expert * MOST_TOKENS + index, pair, chosen)
        if choices is not None:
            tl.store(choices + token * router.CHOSEN + place, expert, chosen)


@triton.jit
def choose_experts(router, token, tokens, expert):
    """Rank a token's experts as `_places` does, and weigh them. No bit depends on the layout."""
    scores, merit = _score(router, token, tokens, expert)
    exists, place = expert < router.EXPERTS, _places(merit, expert, router.CHOSEN)
    if router.NORMALIZE:
        scores /= _exact_sum(tl.where(place < router.CHOSEN, scores, 0)) + 1e-20
    if router.output_scales is not None:
        scores *= tl.load(router.output_scales + expert, exists, 0).to(tl.float32)
    return place, scores * router.SCALE


@triton.jit
def find_choice(router, token, tokens, expert, choice):
    """Find the expert that `choose_experts` gives this place, in as few rounds as that takes."""
    merit, best = key_of(_score(router, token, tokens, expert)[1]), 0
    for _ in range(choice + 1):
        best, merit = _take_best(merit, expert)
    return best


@triton.jit
def _score(router, token, tokens, expert):
    """Compute each expert's score, which weighs it, and its merit, by which it is chosen."""
    exists = expert < router.EXPERTS
    x = _load_logits(router, token, tokens, expert, exists)
    if router.logit_bias is not None:
        x += tl.load(router.logit_bias + expert, exists, 0).to(tl.float32)
    if router.SIGMOID:  # a rough division ends in a product, which a compiler may fuse or not
        scores = tl.div_rn(1.0, 1 + tl.exp(-x))
    else:
        scores = tl.where(exists, tl.exp(x - tl.max(tl.where(exists, x, LOWEST))), 0)
        IS_BY_LOGIT: tl.constexpr = router.score_bias is None and router.GROUPS == 1
        if not (IS_BY_LOGIT and router.NORMALIZE):  # or the sum would cancel
            scores = tl.div_rn(scores, _exact_sum(scores))
    if router.score_bias is not None:
        merit = scores + tl.load(router.score_bias + expert, exists, 0)
    else:
        merit = scores if router.SIGMOID or router.GROUPS > 1 else x
    merit = tl.where(merit > LOWEST, merit, LOWEST)  # even NaN must choose experts that exist
    merit = tl.where(exists, merit, -float("inf"))
    if router.CHOSEN_GROUPS < router.GROUPS:
        group = expert // (router.EXPERTS // router.GROUPS)
        merit = _in_best_groups(merit, group, router.GROUPS, router.CHOSEN_GROUPS)
    return scores, merit


@triton.jit
def weigh_shared(router, token, tokens):
    return tl.sigmoid(_load_logits(router, token, tokens, router.EXPERTS, tokens > 0))


@triton.jit
def _load_logits(router, token, tokens, column, inside):
    """Add the splits in order. They are read past the L1 cache, as a reader may not have waited."""
    first = router.logits + token * router.WIDTH + column
    total = tl.load(first, inside, 0, cache_modifier=".cg")
    for split in tl.static_range(1, SPLITS):
        total += tl.load(first + split * tokens * router.WIDTH, inside, 0, cache_modifier=".cg")
    return total


@triton.jit
def _exact_sum(scores):
    """Add scores in fixed point, where their order is of no account. A NaN gives NaN."""
    exponent = tl.maximum(tl.max(scores.to(tl.int32, bitcast=True) & (255 << 23)), 47 << 23)
    peak = exponent.to(tl.float32, bitcast=True)  # the largest power of two, from 2 ** -80 on
    scaled = scores * ((294 - (exponent >> 23)) << 23).to(tl.float32, bitcast=True)  # 2**40 / peak
    total = tl.sum(scaled.to(tl.int64)).to(tl.float32) * 2.0**-40 * peak
    return tl.where(peak < float("inf"), total, float("nan"))


@triton.jit
def _places(merit, index, COUNT: tl.constexpr):
    """Rank the best COUNT merits from 0 on. All others get COUNT."""
    place, merit = index * 0 + COUNT, key_of(merit)
    for turn in tl.static_range(COUNT):
        best, merit = _take_best(merit, index)
        place = tl.where(index == best, turn, place)
    return place


@triton.jit
def _take_best(keys, index):
    """Find the first of the largest keys, and strike it. A warp does each in one instruction."""
    best = tl.min(tl.where(keys == tl.max(keys), index, keys.shape[0]))
    return best, tl.where(index == best, SIGN, keys)


@triton.jit
def _in_best_groups(merit, group, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr):
    index = tl.arange(0, triton.next_power_of_2(GROUPS))
    within = group[None, :] == index[:, None]
    table = tl.where(within, merit[None, :], -float("inf"))
    first, at = tl.max(table, 1, return_indices=True)
    others = tl.arange(0, merit.shape[0])[None, :] != at[:, None]
    second = tl.max(tl.where(others, table, -float("inf")), 1)
    kept = within & (_places(first + second, index, CHOSEN_GROUPS) < CHOSEN_GROUPS)[:, None]
    return tl.max(tl.where(kept, table, -float("inf")), 0)


def router_arguments(buffer: Buffers, tokens: int, experts: Experts) -> RouterArguments:
    """Describe a layer's routing, over logits that are still to be computed."""
    routing = experts.routing
    width = routing.experts + (experts.shared_gate is not None) * GATE_COLUMNS.value
    constants = (
        width, triton.next_power_of_2(routing.experts), routing.experts, routing.chosen,
        routing.scoring == "sigmoid", routing.groups, routing.chosen_groups, routing.normalize,
        float(routing.scale),
    )  # fmt: skip
    logits = buffer("router", tokens, SPLITS.value * width, dtype="float32")
    tensors = logits, experts.router_bias, experts.bias, experts.output_scales
    return RouterArguments._make([*tensors, *map(tl.constexpr, constants)])


def compute_logits(
    launch: Launcher, router: RouterArguments, x: Tensor, experts: Experts, counts: Tensor | None
) -> None:
    tokens, width = x.shape
    # A router in fp32 has one kernel for all sizes: in tf32x3, two tiles gave different bits.
    is_narrow = numpy_type(experts.router).itemsize == 2
    tile = (64, 64, 64) if tokens > 256 and is_narrow else (16, 16, 128)
    grid = triton.cdiv(tokens, tile[0]), triton.cdiv(router.WIDTH.value, tile[1]), SPLITS.value
    launch(
        _router_logits, grid, router.logits, counts, x, experts.router, experts.shared_gate,
        tokens, experts.routing.experts, width, *tile,
        num_warps=4 if tile[0] > 16 else 2, num_stages=5,
    )  # fmt: skip


def route(
    launch: Launcher,
    buffer: Buffers,
    x: Tensor,
    experts: Experts,
    used: Pointer,
    choices: Pointer | None,
    adapt: Callable[[Tensor, Experts, Tensor, int], None] | None = None,
) -> ExpertPairs:
    """`adapt` takes x, the experts, the logits and their width, and may add to those."""
    tokens, most = x.shape[0], buffer.most_tokens
    count, chosen = experts.routing.experts, experts.routing.chosen
    is_gated = experts.shared_gate is not None
    groups = ExpertPairs(
        buffer("counts", count, COUNT_STRIDE.value, count, "int32"),
        buffer("members", count, most, count, "int32"),
        buffer("pair weights", chosen * tokens, 1, chosen * most, "float32"),
        buffer("shared weights", tokens, 1, dtype="float32") if is_gated else None,
    )
    if tokens == 1:
        own = buffer(f"lone token's of {count}", 1, chosen, 1, "int32")
        groups = groups._replace(counts=own, members=None)
    router = router_arguments(buffer, tokens, experts)
    compute_logits(launch, router, x, experts, groups.counts if tokens > 1 else None)
    if adapt:
        adapt(x, experts, router.logits, router.WIDTH.value)
    launch(_route, (tokens,), *groups, router, used, choices, most, num_warps=1)
    return groups
