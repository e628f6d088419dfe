"""Linear layers on Hopper, in Gluon, Triton's lower level. `matmul.py` has the shapes.

A program keeps rings of tiles in shared memory, which TMA fills while the tensor cores
drain them. It fills one with weights before its input exists, so the card's memory stays busy
through the small kernels between two matmuls.

A ring is (descriptor, buffers). A turn is one tile of columns. Sizes in Gluon are powers of two, so
a tile of 192 tokens is a `head` of 128 and a `tail` of 64, each with a ring and an accumulator.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import Tensor, numpy_type
from sluice.kernels.triton_ops.launch import Launcher
from sluice.kernels.triton_ops.linear.epilogue import Epilogue, activate, epilogue_of, soft_cap
from sluice.kernels.triton_ops.linear.hopper_norm import (
    PendingNorm,
    make_room,
    norm_into,
    write_back,
)
from sluice.kernels.triton_ops.linear.read_ahead import Pieces, fetch_ahead
from sluice.kernels.triton_ops.linear.tuning import MatmulTile

BAND = gl.constexpr(8)  # tiles of tokens that go through the weight together, to share the L2 cache
MOST_WARMED = 8  # tokens. More leave no room in shared memory
MOST_BUFFERED = 1 << 14  # elements of a result that wait in shared memory


class MatmulSizes(NamedTuple):
    """The compile-time sizes of a matmul and of its tiles."""

    epilogue: Epilogue
    OUTPUTS: gl.constexpr
    GATED: gl.constexpr
    TOKENS: gl.constexpr  # in a tile
    ROW_TILES: gl.constexpr
    SPLITS: gl.constexpr
    FOLDS: gl.constexpr
    STEPS: gl.constexpr  # turns in a split
    TURNS: gl.constexpr  # in a tile: a split's, or those of all its folds
    REFILLS: gl.constexpr  # whether a program may have more turns than stages
    WARMS: gl.constexpr  # 1 if the ring of tokens has a spare buffer, for `_warm`
    SCALE_BLOCK: gl.constexpr  # that of `Linear`
    SCALE_STRIDE: gl.constexpr


@gluon.jit(do_not_specialize=["tokens", "number", "spacing", "size"])
def _hopper_matmul(
    out, out_tiles, head, tail, pending, weight, token_scales, scales, bias, tokens,
    following, number, spacing, size, product, STAGES: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """Multiply this program's tiles in turn, refilling the rings as it goes.

    The weight's descriptor is [rows / 16, 2, 8, inputs]: a thread holds rows 8 apart, so with GATED
    the second axis is gate and up. `out_tiles` describes `out`, if tiles are many. With a `pending`
    norm there is no `head`, and its ring holds the whole token.
    """
    ROWS: gl.constexpr = 16 * weight.block_type.shape[0]
    TYPE: gl.constexpr = out.dtype.element_ty
    weights = _ring(weight, STAGES, ROWS)
    if pending is None:
        heads = _ring(head, STAGES + product.WARMS, head.block_type.shape[0])
    tails = None if tail is None else _ring(tail, STAGES, tail.block_type.shape[0])
    out_ring = None if out_tiles is None else _ring(out_tiles, 1, out_tiles.block_type.shape[-2])
    BARRIERS: gl.constexpr = STAGES + product.WARMS
    filled = gl.allocate_shared_memory(gl.int64, [BARRIERS, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(BARRIERS):
        mbarrier.init(filled.index(index), 1)
    hopper.fence_async_shared()
    tiles = gl.cdiv(tokens, product.TOKENS) * product.ROW_TILES * product.SPLITS
    turns = gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0)) * product.TURNS
    FETCHED: gl.constexpr = product.TOKENS if pending is None else 0

    gdc_launch_dependents()
    if product.WARMS:
        _warm(heads, filled.index(STAGES))
    for ahead in range(gl.minimum(turns, STAGES)):
        place = _place(ahead, tokens, product)
        _fetch_weights(weights, filled, ahead, place, True, product, FETCHED)
    if following is not None and not product.REFILLS:
        fetch_ahead(following, number, spacing, size, _threads())
    if pending is None:
        gdc_wait()
        for ahead in range(gl.minimum(turns, STAGES)):
            place = _place(ahead, tokens, product)
            _fetch_tokens(heads, tails, filled, ahead, place, True, product)
    else:
        vector, factors_of_norm = make_room(pending, weight.dtype, weights[1].shape[2])
        gdc_wait()
        heads, kept = (weight, vector), norm_into(vector, factors_of_norm, pending)

    coming = _place(STAGES - 1, tokens, product)
    for begun in range(0, turns, product.TURNS):
        place = _place(begun, tokens, product)
        total = _no_folds(ROWS, heads, TYPE, product)
        if tail is not None:
            rest_total = _no_folds(ROWS, tails, TYPE, product)
        for first in range(begun, begun + product.TURNS, product.STEPS):
            is_first = (first == begun) & (place[2] == 0)
            acc = _zeros(ROWS, heads)
            if product.FOLDS == 1:  # folds leave no registers to keep them in
                factors = _load_scales(token_scales, scales, acc, place, 0, tokens, product)
            shift = _load_bias(bias, acc, place, is_first, product)
            if tail is not None:
                rest = _zeros(ROWS, tails)
            for turn in range(first, first + product.STEPS):
                stage, block = turn % STAGES, place[2] * product.STEPS + turn - begun
                slot = stage if pending is None else block
                if product.SCALE_BLOCK:
                    scale = _load_block_scales(scales, acc, place, block, product)
                mbarrier.wait(filled.index(stage), turn // STAGES % 2)
                if product.SCALE_BLOCK:
                    part = _multiply(weights, stage, heads, slot, gl.zeros_like(acc), False)
                elif tail is None:
                    acc = hopper.warpgroup_mma_wait(
                        1, [_multiply(weights, stage, heads, slot, acc)]
                    )
                else:
                    both = (
                        _multiply(weights, stage, heads, slot, acc),
                        _multiply(weights, stage, tails, slot, rest),
                    )
                    acc, rest = hopper.warpgroup_mma_wait(2, both)
                if product.REFILLS:
                    refill = turn - 1 + STAGES  # the slot of the turn before this one is free now
                    wanted = (turn > 0) & (refill < turns)
                    if refill % product.TURNS == 0:
                        coming = _place(refill, tokens, product)
                    _fetch_weights(weights, filled, refill, coming, wanted, product, FETCHED)
                    if pending is None:
                        _fetch_tokens(heads, tails, filled, refill, coming, wanted, product)
                    if following is not None:
                        now = gl.where(refill == turns, number, 0)
                        fetch_ahead(following, now, spacing, size, _threads())
                if product.SCALE_BLOCK:
                    acc += hopper.warpgroup_mma_wait(0, [part]) * scale
            acc = hopper.warpgroup_mma_wait(0, [acc])
            if product.FOLDS > 1:
                factors = _load_scales(token_scales, scales, acc, place, 0, tokens, product)
            total = _fold(total, acc, factors, shift, TYPE, product)
            if tail is not None:
                HEAD: gl.constexpr = head.block_type.shape[0]
                rest = hopper.warpgroup_mma_wait(0, [rest])
                more = _load_scales(token_scales, scales, rest, place, HEAD, tokens, product)
                shift_too = _load_bias(bias, rest, place, is_first, product)
                rest_total = _fold(rest_total, rest, more, shift_too, TYPE, product)
        _finish(out, out_ring, total, place, 0, tokens, product)
        if tail is not None:
            _finish(out, None, rest_total, place, head.block_type.shape[0], tokens, product)
    if pending is not None:
        write_back(kept, pending)
    if product.WARMS:
        mbarrier.wait(filled.index(STAGES), 0)
    if out_tiles is not None:
        tma.store_wait(0)


@gluon.jit
def _warm(ring, barrier):
    """Fetch anything into a ring's spare buffer, so that TMA has the descriptor when it counts."""
    source, buffers = ring
    mbarrier.expect(barrier, source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [0, 0], barrier, buffers.index(buffers.shape[0] - 1))


@gluon.jit
def _threads():
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _ring(source, STAGES: gl.constexpr, HEIGHT: gl.constexpr):
    WIDTH: gl.constexpr = source.block_type.shape[source.layout.rank - 1]
    layout: gl.constexpr = gl.NVMMASharedLayout(128, source.layout.element_bitwidth)
    return source, gl.allocate_shared_memory(source.dtype, [STAGES, HEIGHT, WIDTH], layout)


@gluon.jit
def _place(turn, tokens, product):
    """Find the first token, the tile of weight rows and the split of this program's turn."""
    tile = gl.program_id(0) + turn // product.TURNS * gl.num_programs(0)
    split, tile = tile % product.SPLITS, tile // product.SPLITS
    if product.TOKENS <= 64:  # which then are all, and a division is slow
        return tile * 0, tile, split
    else:
        first, within = tile // (BAND * product.ROW_TILES) * BAND, tile % (BAND * product.ROW_TILES)
        size = gl.maximum(gl.minimum(gl.cdiv(tokens, product.TOKENS) - first, BAND), 1)
        return (first + within % size) * product.TOKENS, within // size, split


@gluon.jit
def _fetch_weights(weights, filled, turn, place, wanted, product, TOKENS: gl.constexpr):
    """Fetch a turn's weights, and have its barrier expect so many tokens too."""
    weight, buffers = weights
    COLUMNS: gl.constexpr = buffers.shape[2]
    stage = turn % buffers.shape[0]
    row_bytes: gl.constexpr = COLUMNS * weight.layout.element_bitwidth // 8
    mbarrier.expect(filled.index(stage), (buffers.shape[1] + TOKENS) * row_bytes, wanted)
    target = buffers.index(stage)._reinterpret(weight.dtype, weight.block_type.shape, weight.layout)
    column = (place[2] * product.STEPS + turn % product.TURNS) * COLUMNS
    corner = [place[1] * weight.block_type.shape[0], 0, 0, column]
    tma.async_copy_global_to_shared(weight, corner, filled.index(stage), target, wanted)


@gluon.jit
def _fetch_tokens(heads, tails, filled, turn, place, wanted, product):
    stage = turn % (filled.shape[0] - product.WARMS)
    column = (place[2] * product.STEPS + turn % product.TURNS) * heads[1].shape[2]
    barrier, corner = filled.index(stage), [place[0], column]
    tma.async_copy_global_to_shared(heads[0], corner, barrier, heads[1].index(stage), wanted)
    if tails is not None:
        corner = [place[0] + heads[1].shape[1], column]
        tma.async_copy_global_to_shared(tails[0], corner, barrier, tails[1].index(stage), wanted)


@gluon.jit
def _zeros(ROWS: gl.constexpr, ring):
    TOKENS: gl.constexpr = ring[1].shape[1]
    shape: gl.constexpr = [16, TOKENS, 256 // ring[0].layout.element_bitwidth]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], shape)
    return gl.zeros([ROWS, TOKENS], gl.float32, layout)


@gluon.jit
def _multiply(weights, stage, ring, slot, acc, ADDS: gl.constexpr = True):
    vectors = ring[1].index(slot).permute([1, 0])
    return hopper.warpgroup_mma(weights[1].index(stage), vectors, acc, use_acc=ADDS, is_async=True)


@gluon.jit
def _weight_rows(acc, place, product):
    lane = gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))[:, None]
    row = place[1] * acc.shape[0] + lane
    if product.GATED:
        output = gl.minimum(row // 16 * 8 + row % 8, product.OUTPUTS - 1)
        return output + row // 8 % 2 * product.OUTPUTS
    else:
        return gl.minimum(row, product.OUTPUTS - 1)


@gluon.jit
def _load_scales(token_scales, scales, acc, place, OFFSET: gl.constexpr, tokens, product):
    if scales is None:
        return ()
    else:
        lane = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
        token = place[0] + OFFSET + lane
        by_token = gl.load(token_scales + token, token < tokens, 0)
        if product.SCALE_BLOCK:
            return (by_token,)
        else:
            return by_token, gl.load(scales + _weight_rows(acc, place, product))


@gluon.jit
def _load_bias(bias, acc, place, is_first, product):
    if bias is None:
        return ()
    else:
        return (gl.load(bias + _weight_rows(acc, place, product), is_first, 0),)


@gluon.jit
def _load_block_scales(scales, acc, place, block, product):
    first = _weight_rows(acc, place, product) // product.SCALE_BLOCK * product.SCALE_STRIDE
    return gl.load(scales + first + gl.minimum(block, product.SCALE_STRIDE - 1))


@gluon.jit
def _no_folds(ROWS: gl.constexpr, ring, TYPE: gl.constexpr, product):
    """Start a sum of folds. That of two fits the result's type, in half of the registers."""
    return _zeros(ROWS, ring).to(TYPE if product.FOLDS == 2 else gl.float32)


@gluon.jit
def _fold(total, acc, factors, shift, TYPE: gl.constexpr, product):
    """Finish a split, and add it to those before it."""
    for index in gl.static_range(len(factors)):
        acc *= factors[index]
    for index in gl.static_range(len(shift)):
        acc += shift[index].to(gl.float32)
    if product.FOLDS == 1:
        return acc
    else:
        return (total.to(gl.float32) + acc.to(TYPE).to(gl.float32)).to(total.dtype)


@gluon.jit
def _finish(out, out_ring, acc, place, OFFSET: gl.constexpr, tokens, product):
    ROWS: gl.constexpr = acc.shape[0]
    TOKENS: gl.constexpr = acc.shape[1]
    if product.GATED:
        gate, up = gl.split(acc.reshape([ROWS // 16, 2, 8, TOKENS]).permute([0, 2, 3, 1]))
        acc = activate(gate, up, product.epilogue).reshape([ROWS // 2, TOKENS])
    result = soft_cap(acc, product.epilogue).to(out.dtype.element_ty).permute([1, 0])
    corner = place[0] + OFFSET, place[1] * result.shape[1]
    if out_ring is None:
        _store(out + place[2] * tokens * product.OUTPUTS, result, corner, tokens, product)
    else:
        _send(out_ring, result, corner, place[2])


@gluon.jit
def _store(out, result, corner, tokens, product):
    if result.dtype.primitive_bitwidth == 16 and result.shape[0] > 8:  # 16 bytes a thread
        wide: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [1, 0])
        result = gl.convert_layout(result, wide)
    LAYOUT: gl.constexpr = result.type.layout
    token = corner[0] + gl.arange(0, result.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    output = corner[1] + gl.arange(0, result.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    inside = (token < tokens) & (output < product.OUTPUTS)
    gl.store(out + token * product.OUTPUTS + output, result, inside)


@gluon.jit
def _send(out_ring, result, corner, split):
    """Store a result by TMA, in halves if it must, so that the next tile need not wait for it."""
    out, buffer = out_ring[0], out_ring[1].index(0)
    if result.shape[0] == buffer.shape[0]:
        pieces = (result,)
    else:
        halves = result.reshape([2, result.shape[0] // 2, result.shape[1]])
        pieces = gl.split(halves.permute([1, 2, 0]))
    for piece in gl.static_range(len(pieces)):
        tma.store_wait(0)
        buffer.store(pieces[piece])
        hopper.fence_async_shared()
        first = corner[0] + piece * buffer.shape[0]
        if out.layout.rank == 2:
            tma.async_copy_shared_to_global(out, [first, corner[1]], buffer)
        else:
            source = buffer._reinterpret(out.dtype, out.block_type.shape, out.layout)
            tma.async_copy_shared_to_global(out, [split, first, corner[1]], source)


def hopper_matmul(
    launch: Launcher,
    out: Tensor,
    x: Tensor | PendingNorm,
    token_scales: Tensor | None,
    linear: Linear,
    tile: MatmulTile,
    ahead: Pieces | None,
) -> None:
    (tokens, outputs), (rows, inputs) = out.shape[-2:], linear.weight.shape
    gated, most = rows != outputs, 1 << (tile.tokens.bit_length() - 1)
    pending = x.arguments() if isinstance(x, PendingNorm) else None
    head, tail = (
        _describe(x, list(x.shape), [inputs, 1], [size, tile.columns])
        if size and not pending
        else None
        for size in (most, tile.tokens - most)
    )
    strides = [8 * inputs, outputs * inputs] if gated else [16 * inputs, 8 * inputs]
    weight = _describe(
        linear.weight, [rows // 16, 2, 8, inputs], [*strides, inputs, 1],
        [tile.rows // 16, 2, 8, tile.columns],
    )  # fmt: skip
    out_tiles, width = None, tile.rows // (1 + gated)
    if tokens > tile.tokens and width >= 64 and numpy_type(out).itemsize == 2:
        rank, piece = len(out.shape), [1, min(most, MOST_BUFFERED // width), width]
        strides = [tokens * outputs, outputs, 1]
        out_tiles = _describe(out, list(out.shape), strides[-rank:], piece[-rank:])
    row_tiles = triton.cdiv(rows, tile.rows)
    steps = triton.cdiv(inputs, tile.splits * tile.folds * tile.columns)
    tiles = triton.cdiv(tokens, tile.tokens) * row_tiles * tile.splits
    programs = min(tiles, tile.programs)
    refills = tile.tokens > 64 or triton.cdiv(tiles, programs) * steps * tile.folds > tile.stages
    sizes = (
        outputs, gated, tile.tokens, row_tiles, tile.splits, tile.folds, steps, steps * tile.folds,
        refills, int(tile.tokens <= MOST_WARMED and not pending), linear.scale_block,
        triton.cdiv(inputs, tile.columns),
    )  # fmt: skip
    launch(
        _hopper_matmul, (programs,), out, out_tiles, head, tail, pending, weight, token_scales,
        linear.scales, linear.bias, tokens, *(ahead or (None, 0, 0, 0)),
        MatmulSizes(epilogue_of(linear), *map(gl.constexpr, sizes)), tile.stages,
        num_warps=tile.warps, maxnreg=128 if pending else None,  # or its loads go out in turns
    )  # fmt: skip


def _describe(
    tensor: Tensor, shape: list[int], strides: list[int], block: list[int]
) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(128, 8 * numpy_type(tensor).itemsize, rank=len(block))
    return TensorDescriptor(tensor, shape, strides, block, layout)
