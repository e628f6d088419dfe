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
from sluice.kernels.triton_ops.linear.split_k import load_partials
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
    counts, members, weights, shared_weights, logits, router_bias, bias, output_scales, used,
    choices,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr, NORMALIZE: tl.constexpr, SCALE: tl.constexpr,
    MOST_TOKENS: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, tokens = tl.program_id(0), tl.num_programs(0)
    expert = tl.arange(0, PADDED)
    exists = expert < EXPERTS
    is_used = token < tl.load(used)
    await_inputs(OVERLAP)
    if is_used:
        LOGITS: tl.constexpr = EXPERTS + (shared_weights is not None) * GATE_COLUMNS
        logits += token * LOGITS
        x = load_partials(logits + expert, exists, tokens * LOGITS, SPLITS)
        if shared_weights is not None:
            gate = load_partials(logits + EXPERTS, token >= 0, tokens * LOGITS, SPLITS)
            tl.store(shared_weights + token, tl.sigmoid(gate))
        if router_bias is not None:
            x += tl.load(router_bias + expert, exists, 0).to(tl.float32)
        if SIGMOID:
            scores = tl.sigmoid(x)
        else:
            scores = tl.where(exists, tl.exp(x - tl.max(tl.where(exists, x, LOWEST))), 0)
            scores /= tl.sum(scores)
        merit = scores if bias is None else scores + tl.load(bias + expert, exists, 0)
        merit = tl.where(merit > LOWEST, merit, LOWEST)  # even NaN must choose experts that exist
        merit = tl.where(exists, merit, -float("inf"))
        if CHOSEN_GROUPS < GROUPS:
            merit = _in_best_groups(merit, expert // (EXPERTS // GROUPS), GROUPS, CHOSEN_GROUPS)
        place = _places(merit, CHOSEN)
        chosen = place < CHOSEN
        if NORMALIZE:
            scores /= tl.sum(tl.where(chosen, scores, 0)) + 1e-20
        if output_scales is not None:
            scores *= tl.load(output_scales + expert, exists, 0).to(tl.float32)
        pair = place * tokens + token
        tl.store(weights + pair, scores * SCALE, chosen)
        if members is None:
            tl.store(counts + pair, expert, chosen)
        else:
            index = tl.atomic_add(counts + expert * COUNT_STRIDE, 1, chosen, sem="relaxed")
            tl.store(members + expert * MOST_TOKENS + index, pair, chosen)
        if choices is not None:
            tl.store(choices + token * CHOSEN + place, expert, chosen)


@triton.jit
def _places(merit, COUNT: tl.constexpr):
    """Rank the best COUNT merits from 0 on. All others get COUNT."""
    index = tl.arange(0, merit.shape[0])
    place = tl.full(merit.shape, COUNT, tl.int32)
    merit = key_of(merit)  # a warp finds the largest integer in one instruction
    for turn in tl.static_range(COUNT):
        best = tl.min(tl.where(merit == tl.max(merit), index, merit.shape[0]))
        place = tl.where(index == best, turn, place)
        merit = tl.where(index == best, SIGN, merit)
    return place


@triton.jit
def _in_best_groups(merit, group, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr):
    within = group[None, :] == tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    table = tl.where(within, merit[None, :], -float("inf"))
    first, at = tl.max(table, 1, return_indices=True)
    others = tl.arange(0, merit.shape[0])[None, :] != at[:, None]
    second = tl.max(tl.where(others, table, -float("inf")), 1)
    kept = within & (_places(first + second, CHOSEN_GROUPS) < CHOSEN_GROUPS)[:, None]
    return tl.max(tl.where(kept, table, -float("inf")), 0)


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
    (tokens, width), routing, most = x.shape, experts.routing, buffer.most_tokens
    count, chosen = routing.experts, routing.chosen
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
    outputs = count + is_gated * GATE_COLUMNS.value
    logits = buffer("router", tokens, SPLITS.value * outputs, dtype="float32")
    # A router in fp32 has one kernel for all sizes: in tf32x3, two tiles gave different bits.
    is_narrow = numpy_type(experts.router).itemsize == 2
    tile = (64, 64, 64) if tokens > 256 and is_narrow else (16, 16, 128)
    grid = triton.cdiv(tokens, tile[0]), triton.cdiv(outputs, tile[1]), SPLITS.value
    launch(
        _router_logits, grid, logits, groups.counts if tokens > 1 else None, x, experts.router,
        experts.shared_gate, tokens, count, width, *tile,
        num_warps=4 if tile[0] > 16 else 2, num_stages=5,
    )  # fmt: skip
    if adapt:
        adapt(x, experts, logits, outputs)
    launch(
        _route, (tokens,), *groups, logits, experts.router_bias, experts.bias,
        experts.output_scales, used, choices,
        routing.experts, routing.chosen, routing.scoring == "sigmoid", routing.groups,
        routing.chosen_groups, routing.normalize, routing.scale, most,
        triton.next_power_of_2(routing.experts), num_warps=1,
    )  # fmt: skip
    return groups
