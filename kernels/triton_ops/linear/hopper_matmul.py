"""Linear layers of few tokens on Hopper, in Gluon, Triton's lower level.

A program of four warps keeps rings of tiles in shared memory, which TMA fills while the tensor
cores drain them. It fills one with weights before its input exists, so the card's memory stays busy
through the small kernels between two matmuls. `matmul.py` has the shapes, and `hopper_tiles.py`
the terms.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.triton_ops.launch import Launcher
from sluice.kernels.triton_ops.linear.hopper_norm import (
    PendingNorm,
    make_room,
    norm_into,
    write_back,
)
from sluice.kernels.triton_ops.linear.hopper_tiles import (
    ROWS,
    await_products,
    count_turns,
    describe_tokens,
    describe_weight,
    end_split,
    fetch_tokens,
    fetch_weights,
    find_place,
    load_bias,
    load_block_scales,
    load_scales,
    make_barriers,
    make_ring,
    matmul_sizes,
    multiply,
    store_result,
    to_result,
    zeros,
)
from sluice.kernels.triton_ops.linear.tuning import MatmulTile

MOST_WARMED = 8  # tokens. More leave no room in shared memory


@gluon.jit(do_not_specialize=["tokens"])
def _hopper_matmul(
    out, head, tail, pending, weight, token_scales, scales, bias, tokens, product,
    STAGES: gl.constexpr, REFILLS: gl.constexpr, WARMS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """Multiply this program's tiles in turn. It REFILLS if it may have more turns than stages.

    With a `pending` norm there is no `head`, and its ring holds the whole token. WARMS is 1 if that
    ring has a spare buffer, for `_warm`.
    """
    TYPE: gl.constexpr = out.dtype.element_ty
    FETCHED: gl.constexpr = product.TOKENS if pending is None else 0
    weights = make_ring(weight, STAGES, ROWS)
    if pending is None:
        rings = (make_ring(head, STAGES + WARMS, head.block_type.shape[0]),)  # type: tuple
    if tail is not None:
        rings += (make_ring(tail, STAGES, tail.block_type.shape[0]),)
    filled = make_barriers(STAGES + WARMS, 1)
    hopper.fence_async_shared()
    turns = count_turns(tokens, product)

    gdc_launch_dependents()
    if WARMS:
        _warm(rings[0], filled.index(STAGES))
    for ahead in range(gl.minimum(turns, STAGES)):
        place = find_place(ahead, tokens, product)
        fetch_weights(weights, filled, ahead, place, True, product, FETCHED)
    if pending is None:
        gdc_wait()
        for ahead in range(gl.minimum(turns, STAGES)):
            place = find_place(ahead, tokens, product)
            fetch_tokens(rings, filled, ahead, place, True, product, STAGES)
    else:
        vector, factors_of_norm = make_room(pending, weight.dtype, weights[1].shape[2])
        gdc_wait()
        rings, kept = ((weight, vector),), norm_into(vector, factors_of_norm, pending)

    coming = find_place(STAGES - 1, tokens, product)
    for first in range(0, turns, product.TURNS):
        place, accs = find_place(first, tokens, product), zeros(rings)
        factors = load_scales(token_scales, scales, accs[0], place, tokens, product)
        shift = load_bias(bias, accs[0], place, place[2] == 0, product)
        for turn in range(first, first + product.TURNS):
            stage, block = turn % STAGES, place[2] * product.STEPS + turn - first
            slot = stage if pending is None else block
            if product.SCALE_BLOCK:
                scale = load_block_scales(scales, accs[0], place, block, product)
            mbarrier.wait(filled.index(stage), turn // STAGES % 2)
            if product.SCALE_BLOCK:
                parts = multiply(weights[1].index(stage), rings, slot, accs, False)
            else:
                accs = await_products(multiply(weights[1].index(stage), rings, slot, accs), 1)
            if REFILLS:
                refill = turn - 1 + STAGES  # the slot of the turn before this one is free now
                wanted = (turn > 0) & (refill < turns)
                if refill % product.TURNS == 0:
                    coming = find_place(refill, tokens, product)
                fetch_weights(weights, filled, refill, coming, wanted, product, FETCHED)
                if pending is None:
                    fetch_tokens(rings, filled, refill, coming, wanted, product, STAGES)
            if product.SCALE_BLOCK:
                accs = (accs[0] + await_products(parts, 0)[0] * scale,)
        accs = await_products(accs, 0)
        result = to_result(end_split(accs[0], factors, shift), TYPE, product)
        store_result(out, result, place, tokens, product)
        if tail is not None:
            rest = place[0] + head.block_type.shape[0], place[1], place[2]
            more = load_scales(token_scales, scales, accs[1], rest, tokens, product)
            acc = end_split(accs[1], more, load_bias(bias, accs[1], rest, rest[2] == 0, product))
            store_result(out, to_result(acc, TYPE, product), rest, tokens, product)
    if pending is not None:
        write_back(kept, pending)
    if WARMS:
        mbarrier.wait(filled.index(STAGES), 0)


@gluon.jit
def _warm(ring, barrier):
    """Fetch anything into a ring's spare buffer, so that TMA has the descriptor when it counts."""
    source, buffers = ring
    mbarrier.expect(barrier, source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [0, 0], barrier, buffers.index(buffers.shape[0] - 1))


def hopper_matmul(
    launch: Launcher,
    out: Tensor,
    x: Tensor | PendingNorm,
    token_scales: Tensor | None,
    linear: Linear,
    tile: MatmulTile,
) -> None:
    (tokens, outputs), sizes = out.shape[-2:], matmul_sizes(out, linear, tile)
    pending = x.arguments() if isinstance(x, PendingNorm) else None
    head, tail = (None, None) if pending else describe_tokens(x, tile)
    tiles = tile.count(tokens, linear.weight.shape[0])
    programs = min(tiles, tile.programs)
    refills = tile.tokens > 64 or triton.cdiv(tiles, programs) * sizes.TURNS.value > tile.stages
    launch(
        _hopper_matmul, (programs,), out, head, tail, pending,
        describe_weight(linear.weight, outputs, tile), token_scales, linear.scales, linear.bias,
        tokens, sizes, tile.stages, refills, int(tile.tokens <= MOST_WARMED and not pending),
        num_warps=tile.warps, maxnreg=128 if pending else None,  # or its loads go out in turns
    )  # fmt: skip
