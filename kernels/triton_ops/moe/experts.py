"""The experts' grouped matmuls, over the pairs that `routing.py` lists for each expert.

    gated   [pairs, inner]  from  x [tokens, hidden]
    down    [pairs, hidden] from  that, times each pair's weight

A program takes a tile of one expert's pairs past some weight rows. The grid allows for the worst
spread of tokens, and spare programs end at once. As [chosen, tokens, hidden], the second result is
split-K partials, so the next norm combines the experts. No sum's order depends on the step.

On Hopper, 16-bit weights have faster kernels for many tokens and for a lone one, beside this file.
"""

from collections.abc import Callable

import triton
import triton.language as tl

from sluice.kernels.layers import Experts, Linear
from sluice.kernels.ops import Input, SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.triton_ops.buffers import Buffers
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.epilogue import activate, epilogue_of
from sluice.kernels.triton_ops.linear.matmul import dot
from sluice.kernels.triton_ops.linear.quantize import quantize, with_scales
from sluice.kernels.triton_ops.moe.hopper_experts import multiply_many
from sluice.kernels.triton_ops.moe.hopper_weights import can_describe
from sluice.kernels.triton_ops.moe.routing import COUNT_STRIDE, ExpertPairs
from sluice.kernels.triton_ops.moe.tuning import MANY_TOKENS, tune_experts


@triton.jit(do_not_specialize=["tokens"])
def _expert_matmul(
    out, x, token_scales, weight, bias, scales, epilogue, shared, delta,
    counts, members, weights, shared_weights, tokens,
    EXPERTS: tl.constexpr, MOST_TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    GATED: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    expert, pair, present = find_pairs(counts, members, EXPERTS, MOST_TOKENS, TOKENS)
    if expert < EXPERTS:
        if not GATED:
            share = tl.load(weights + pair, present, 0)
        source = pair % tokens if GATED else pair
        lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        if GATED:  # a thread holds rows 8 apart, so those are an output's gate and up
            row = (2 * expert + lane // 8 % 2) * OUTPUTS + (lane // 16 * 8 + lane % 8) % OUTPUTS
        else:
            row = expert * OUTPUTS + lane % OUTPUTS
        result = _product(
            x + source * INPUTS, present, weight, scales, row, INPUTS, SCALE_BLOCK, COLUMNS,
            out.dtype.element_ty.is_fp32(),
        )  # fmt: skip
        if scales is not None:
            result *= tl.load(token_scales + source, present, 0)
        if bias is not None:
            result += tl.load(bias + row).to(tl.float32)[None, :]
        if delta is not None:
            result += tl.load(
                delta + (pair - expert) * (1 + GATED) * OUTPUTS + row[None, :], present, 0
            )
        if GATED:
            gate, up = tl.split(result.reshape([TOKENS, ROWS // 16, 2, 8]).permute([0, 1, 3, 2]))
            result = activate(gate, up, epilogue).reshape([TOKENS, ROWS // 2])
        output = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        inside = present & (output < OUTPUTS)
        if shared is not None:  # goes with each token's first choice
            plus = tl.load(shared + pair * OUTPUTS + output, inside & (pair < tokens), 0)
            if shared_weights is not None:
                plus *= tl.load(shared_weights + pair, present & (pair < tokens), 0)
            result = tl.fma(result, share, plus.to(tl.float32))
        elif not GATED:
            result *= share
        tl.store(out + pair * OUTPUTS + output, result, inside)


@triton.jit
def find_pairs(
    counts, members, EXPERTS: tl.constexpr, MOST_TOKENS: tl.constexpr, TOKENS: tl.constexpr
):
    """Find this program's expert, which is none from EXPERTS on, its pairs, and which exist."""
    member = tl.arange(0, TOKENS)[:, None]
    if members is None:  # a lone token, with a tile for each of its experts
        expert, present = tl.load(counts + tl.program_id(1)), member < 1
        pair = tl.zeros_like(member) + tl.program_id(1)
    else:
        expert, first, count = _find_tile(counts, tl.program_id(1), EXPERTS, TOKENS)
        present = first + member < count
        pair = tl.load(members + expert * MOST_TOKENS + first + member, present, 0)
    return expert, pair.to(tl.int64), present


@triton.jit
def _find_tile(counts, tile, EXPERTS: tl.constexpr, TOKENS: tl.constexpr):
    """Find a tile's expert, its first member, and how many members the expert has."""
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    count = tl.load(counts + expert * COUNT_STRIDE, expert < EXPERTS, 0)
    tiles = tl.cdiv(count, TOKENS)
    before = tl.cumsum(tiles) <= tile
    found = tl.sum(before.to(tl.int32))
    first = (tile - tl.sum(tl.where(before, tiles, 0))) * TOKENS
    return found, first, tl.sum(tl.where(expert == found, count, 0))


@triton.jit
def _product(
    x, present, weight, scales, row,
    INPUTS: tl.constexpr, SCALE_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, IN_FP32: tl.constexpr,
):  # fmt: skip
    """Multiply tokens by weight rows, into [tokens, rows].

    Tensor cores want 64 rows on the left, so few tokens go on the right.
    """
    FEW: tl.constexpr = x.shape[0] < 64
    weight += row[:, None].to(tl.int64) * INPUTS
    acc = _either_way(tl.zeros([x.shape[0], row.shape[0]], tl.float32), FEW)
    for first in range(0, INPUTS, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (column < INPUTS) | (INPUTS % COLUMNS == 0)
        rows = tl.load(weight + column, inside, 0.0, eviction_policy="evict_first" if FEW else "")
        vectors = tl.load(x + column, inside & present, 0.0)
        left, right = (rows, tl.trans(vectors)) if FEW else (vectors, tl.trans(rows))
        if SCALE_BLOCK:  # which is COLUMNS
            factors = tl.load(scales + row // COLUMNS * (INPUTS // COLUMNS) + first // COLUMNS)
            acc += dot(left, right, None, IN_FP32) * _either_way(factors[None, :], FEW)
        else:
            acc = dot(left, right, acc, IN_FP32)
    acc = _either_way(acc, FEW)
    if scales is not None and not SCALE_BLOCK:
        acc *= tl.load(scales + row)[None, :]
    return acc


@triton.jit
def _either_way(x, TRANSPOSED: tl.constexpr):
    return tl.trans(x) if TRANSPOSED else x


def mix_experts(
    launch: Launcher,
    buffer: Buffers,
    x: Tensor,
    experts: Experts,
    shared: Tensor | None,
    groups: ExpertPairs,
    delta_of: Callable[[Tensor, Linear], Tensor | None],
) -> SplitKPartials:
    """`delta_of` computes what adapters add to a layer for each pair, if anything."""
    (tokens, hidden), count, chosen = x.shape, experts.routing.experts, experts.routing.chosen
    pairs, most = chosen * tokens, buffer.most_tokens
    most_pairs, begun = chosen * most, min(pairs, count)

    def multiply(
        out: Tensor, x: Input, linear: Linear, plus: Tensor | None, delta: Tensor | None
    ) -> None:
        device, is_plain = buffer.runtime.device, linear.bias is None and delta is None
        if pairs > MANY_TOKENS * count and is_plain and can_describe(device, linear, count, 64):
            multiply_many(launch, device.processors, out, x, linear, plus, groups, tokens)
            return
        tile = tune_experts(device, pairs / count, linear)
        outputs, rows, inputs = out.shape[1], linear.weight.shape[0] // count, x.shape[1]
        grid = triton.cdiv(rows, tile.rows), begun + (pairs - begun) // tile.tokens
        launch(
            _expert_matmul, grid, out, *with_scales(x), linear.weight, linear.bias, linear.scales,
            epilogue_of(linear), plus, delta, *groups, tokens, count, most, outputs, inputs,
            rows != outputs, linear.scale_block, tile.tokens, tile.rows, tile.columns,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def as_input(x: Tensor, linear: Linear, name: str, max_height: int) -> Input:
        if linear.scales is None:
            return x
        quantize(launch, narrow := buffer.in_fp8(x, name, max_height), x)
        return narrow

    gated = buffer("experts gated", pairs, experts.down.weight.shape[1], most_pairs)
    inputs = as_input(x, experts.gate_up, "fp8", 0)
    multiply(gated, inputs, experts.gate_up, None, delta_of(x, experts.gate_up))
    partials = buffer("experts down", pairs, hidden, most_pairs)
    inputs = as_input(gated, experts.down, "fp8 pairs", most_pairs)
    multiply(partials, inputs, experts.down, shared, delta_of(gated, experts.down))
    return partials.view([chosen, tokens, hidden])
