"""Linear layers on Hopper, in Gluon, Triton's lower level. `matmul.py` has the shapes.

A program keeps rings of tiles in shared memory, which the copy engine fills while the tensor cores
drain them. It fills one with weights before its input exists, so the card's memory stays busy
through the small kernels between two matmuls.

A ring is (descriptor, buffers). A turn is one tile of columns. Sizes in Gluon are powers of two, so
a tile of 192 tokens is a `head` of 128 and a `tail` of 64, each with a ring and sums of its own.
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
from sluice.kernels.triton_ops.tuning import MatmulTile

BAND = gl.constexpr(8)  # tiles of tokens that go through the weight together, to share the L2 cache
MOST_LEAVING = 1 << 14  # elements of a result that wait in shared memory


class Product(NamedTuple):
    """Each field is a constexpr."""

    OUTPUTS: gl.constexpr
    GATED: gl.constexpr
    TOKENS: gl.constexpr  # in a tile
    LINE_TILES: gl.constexpr
    SPLITS: gl.constexpr
    STEPS: gl.constexpr  # turns in a split
    SCALE_BLOCK: gl.constexpr  # that of `Linear`
    SCALE_STRIDE: gl.constexpr


@gluon.jit(do_not_specialize=["tokens"])
def _hopper_matmul(
    out, out_tiles, head, tail, weight, token_scales, scales, tokens, product,
    STAGES: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """The weight's descriptor is [lines / 16, 2, 8, inputs]: a thread holds lines 8 apart, so with
    GATED the second axis is gate and up. `out_tiles` describes `out`, if tiles are many.
    """
    LINES: gl.constexpr = 16 * weight.block_type.shape[0]
    lines, heads = _ring(weight, STAGES, LINES), _ring(head, STAGES, head.block_type.shape[0])
    tails = None if tail is None else _ring(tail, STAGES, tail.block_type.shape[0])
    leaving = None if out_tiles is None else _ring(out_tiles, 1, out_tiles.block_type.shape[-2])
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(filled.index(slot), 1)
    hopper.fence_async_shared()
    tiles = gl.cdiv(tokens, product.TOKENS) * product.LINE_TILES * product.SPLITS
    turns = gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0)) * product.STEPS

    gdc_launch_dependents()
    for ahead in range(gl.minimum(turns, STAGES)):
        _fetch_lines(lines, filled, ahead, _place(ahead, tokens, product), True, product)
    gdc_wait()
    for ahead in range(gl.minimum(turns, STAGES)):
        _fetch_tokens(heads, tails, filled, ahead, _place(ahead, tokens, product), True, product)

    coming = _place(STAGES - 1, tokens, product)
    for begun in range(0, turns, product.STEPS):
        place = _place(begun, tokens, product)
        total = _no_sums(LINES, heads)
        factors = _load_scales(token_scales, scales, total, place, 0, tokens, product)
        if tail is not None:
            rest = _no_sums(LINES, tails)
        for turn in range(begun, begun + product.STEPS):
            if product.SCALE_BLOCK:
                block = place[2] * product.STEPS + turn - begun
                scale = _load_block_scales(scales, total, place, block, product)
            mbarrier.wait(filled.index(turn % STAGES), turn // STAGES % 2)
            if product.SCALE_BLOCK:
                part = _multiply(lines, heads, turn, gl.zeros_like(total), False)
            elif tail is None:
                total = hopper.warpgroup_mma_wait(1, [_multiply(lines, heads, turn, total, True)])
            else:
                both = (
                    _multiply(lines, heads, turn, total, True),
                    _multiply(lines, tails, turn, rest, True),
                )
                total, rest = hopper.warpgroup_mma_wait(2, both)
            refill = turn - 1 + STAGES  # the slot of the turn before this one is free now
            wanted = (turn > 0) & (refill < turns)
            if refill % product.STEPS == 0:
                coming = _place(refill, tokens, product)
            _fetch_lines(lines, filled, refill, coming, wanted, product)
            _fetch_tokens(heads, tails, filled, refill, coming, wanted, product)
            if product.SCALE_BLOCK:
                total += hopper.warpgroup_mma_wait(0, [part]) * scale
        _finish(out, leaving, total, factors, place, 0, tokens, product)
        if tail is not None:
            HEAD: gl.constexpr = head.block_type.shape[0]
            more = _load_scales(token_scales, scales, rest, place, HEAD, tokens, product)
            _finish(out, None, rest, more, place, HEAD, tokens, product)
    if out_tiles is not None:
        tma.store_wait(0)


@gluon.jit
def _ring(source, STAGES: gl.constexpr, HEIGHT: gl.constexpr):
    WIDTH: gl.constexpr = source.block_type.shape[source.layout.rank - 1]
    layout: gl.constexpr = gl.NVMMASharedLayout(128, source.layout.element_bitwidth)
    return source, gl.allocate_shared_memory(source.dtype, [STAGES, HEIGHT, WIDTH], layout)


@gluon.jit
def _place(turn, tokens, product):
    """The first token, the tile of lines and the split that this program works on in a turn."""
    tile = gl.program_id(0) + turn // product.STEPS * gl.num_programs(0)
    split, tile = tile % product.SPLITS, tile // product.SPLITS
    first, within = tile // (BAND * product.LINE_TILES) * BAND, tile % (BAND * product.LINE_TILES)
    size = gl.maximum(gl.minimum(gl.cdiv(tokens, product.TOKENS) - first, BAND), 1)
    return (first + within % size) * product.TOKENS, within // size, split


@gluon.jit
def _fetch_lines(lines, filled, turn, place, wanted, product):
    weight, buffers = lines
    COLUMNS: gl.constexpr = buffers.shape[2]
    slot = turn % buffers.shape[0]
    line_bytes: gl.constexpr = COLUMNS * weight.layout.element_bitwidth // 8
    mbarrier.expect(filled.index(slot), (buffers.shape[1] + product.TOKENS) * line_bytes, wanted)
    target = buffers.index(slot)._reinterpret(weight.dtype, weight.block_type.shape, weight.layout)
    column = (place[2] * product.STEPS + turn % product.STEPS) * COLUMNS
    corner = [place[1] * weight.block_type.shape[0], 0, 0, column]
    tma.async_copy_global_to_shared(weight, corner, filled.index(slot), target, wanted)


@gluon.jit
def _fetch_tokens(heads, tails, filled, turn, place, wanted, product):
    slot = turn % filled.shape[0]
    column = (place[2] * product.STEPS + turn % product.STEPS) * heads[1].shape[2]
    barrier, corner = filled.index(slot), [place[0], column]
    tma.async_copy_global_to_shared(heads[0], corner, barrier, heads[1].index(slot), wanted)
    if tails is not None:
        corner = [place[0] + heads[1].shape[1], column]
        tma.async_copy_global_to_shared(tails[0], corner, barrier, tails[1].index(slot), wanted)


@gluon.jit
def _no_sums(LINES: gl.constexpr, ring):
    TOKENS: gl.constexpr = ring[1].shape[1]
    shape: gl.constexpr = [16, TOKENS, 256 // ring[0].layout.element_bitwidth]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], shape)
    return gl.zeros([LINES, TOKENS], gl.float32, layout)


@gluon.jit
def _multiply(lines, ring, turn, total, ADDS: gl.constexpr):
    slot = turn % lines[1].shape[0]
    vectors = ring[1].index(slot).permute([1, 0])
    return hopper.warpgroup_mma(lines[1].index(slot), vectors, total, use_acc=ADDS, is_async=True)


@gluon.jit
def _weight_lines(total, place, product):
    lane = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))[:, None]
    line = place[1] * total.shape[0] + lane
    if product.GATED:
        output = gl.minimum(line // 16 * 8 + line % 8, product.OUTPUTS - 1)
        return output + line // 8 % 2 * product.OUTPUTS
    else:
        return gl.minimum(line, product.OUTPUTS - 1)


@gluon.jit
def _load_scales(token_scales, scales, total, place, OFFSET: gl.constexpr, tokens, product):
    if scales is None:
        return ()
    else:
        lane = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))[None, :]
        token = place[0] + OFFSET + lane
        by_token = gl.load(token_scales + token, token < tokens, 0)
        if product.SCALE_BLOCK:
            return (by_token,)
        else:
            return by_token, gl.load(scales + _weight_lines(total, place, product))


@gluon.jit
def _load_block_scales(scales, total, place, block, product):
    first = _weight_lines(total, place, product) // product.SCALE_BLOCK * product.SCALE_STRIDE
    return gl.load(scales + first + gl.minimum(block, product.SCALE_STRIDE - 1))


@gluon.jit
def _finish(out, leaving, total, factors, place, OFFSET: gl.constexpr, tokens, product):
    LINES: gl.constexpr = total.shape[0]
    TOKENS: gl.constexpr = total.shape[1]
    total = hopper.warpgroup_mma_wait(0, [total])
    for index in gl.static_range(len(factors)):
        total *= factors[index]
    if product.GATED:
        gate, up = gl.split(total.reshape([LINES // 16, 2, 8, TOKENS]).permute([0, 2, 3, 1]))
        total = gl.fdiv(gate * up, 1 + gl.exp(-gate)).reshape([LINES // 2, TOKENS])
    result = total.to(out.dtype.element_ty).permute([1, 0])
    corner = place[0] + OFFSET, place[1] * result.shape[1]
    if leaving is None:
        _store(out + place[2] * tokens * product.OUTPUTS, result, corner, tokens, product)
    else:
        _send(leaving, result, corner, place[2])


@gluon.jit
def _store(out, result, corner, tokens, product):
    if result.dtype.primitive_bitwidth == 16:  # 16 bytes a thread
        wide: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [1, 0])
        result = gl.convert_layout(result, wide)
    LAYOUT: gl.constexpr = result.type.layout
    token = corner[0] + gl.arange(0, result.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    output = corner[1] + gl.arange(0, result.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    inside = (token < tokens) & (output < product.OUTPUTS)
    gl.store(out + token * product.OUTPUTS + output, result, inside)


@gluon.jit
def _send(leaving, result, corner, split):
    """Through shared memory, in halves if it must, so that the next tile need not wait for it."""
    out, buffer = leaving[0], leaving[1].index(0)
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
    x: Tensor,
    token_scales: Tensor | None,
    linear: Linear,
    tile: MatmulTile,
) -> None:
    (tokens, outputs), (lines, inputs) = out.shape[-2:], linear.weight.shape
    gated, most = lines != outputs, 1 << (tile.tokens.bit_length() - 1)
    head, tail = (
        _describe(x, list(x.shape), [inputs, 1], [size, tile.columns]) if size else None
        for size in (most, tile.tokens - most)
    )
    strides = [8 * inputs, outputs * inputs] if gated else [16 * inputs, 8 * inputs]
    weight = _describe(
        linear.weight, [lines // 16, 2, 8, inputs], [*strides, inputs, 1],
        [tile.lines // 16, 2, 8, tile.columns],
    )  # fmt: skip
    out_tiles, width = None, tile.lines // (1 + gated)
    if tokens > tile.tokens and width >= 64 and numpy_type(out).itemsize == 2:
        rank, piece = len(out.shape), [1, min(most, MOST_LEAVING // width), width]
        steps = [tokens * outputs, outputs, 1]
        out_tiles = _describe(out, list(out.shape), steps[-rank:], piece[-rank:])
    line_tiles = triton.cdiv(lines, tile.lines)
    sizes = (
        outputs, gated, tile.tokens, line_tiles, tile.splits,
        triton.cdiv(inputs, tile.splits * tile.columns),
        linear.scale_block, triton.cdiv(inputs, tile.columns),
    )  # fmt: skip
    programs = min(triton.cdiv(tokens, tile.tokens) * line_tiles * tile.splits, tile.programs)
    launch(
        _hopper_matmul, (programs,), out, out_tiles, head, tail, weight, token_scales,
        linear.scales, tokens, Product(*map(gl.constexpr, sizes)), tile.stages,
        num_warps=tile.warps,
    )  # fmt: skip


def _describe(
    tensor: Tensor, shape: list[int], strides: list[int], block: list[int]
) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(128, 8 * numpy_type(tensor).itemsize, rank=len(block))
    return TensorDescriptor(tensor, shape, strides, block, layout)
