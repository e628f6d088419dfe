"""What the two matmuls in Gluon share: fetching tiles by TMA, multiplying, and finishing the sums.

A ring is (descriptor, buffers) in shared memory. A turn is one tile of columns. A place is a tile's
first token, its first 64 rows of the weight, counted in 64s, and its split.

Sizes in Gluon are powers of two, so a tile of 192 tokens is a head of 128 and a tail of 64, each
with a ring and an accumulator.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import Tensor, numpy_type
from sluice.kernels.triton_ops.linear.epilogue import Epilogue, activate, epilogue_of, soft_cap
from sluice.kernels.triton_ops.linear.tuning import MatmulTile

ROWS = gl.constexpr(64)  # of the weight, that a group of four warps multiplies
BANDED = 2048  # tokens that go through the weight together, to share the L2 cache
THIRD = 75 << 10  # the most shared memory with which three programs fit a processor
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class MatmulSizes(NamedTuple):
    """The compile-time sizes of a matmul and of its tiles."""

    epilogue: Epilogue
    OUTPUTS: gl.constexpr
    GATED: gl.constexpr
    TOKENS: gl.constexpr  # in a tile
    GROUPS: gl.constexpr  # of four warps
    ROW_TILES: gl.constexpr
    BAND: gl.constexpr  # in tiles of tokens
    SPLITS: gl.constexpr
    FOLDS: gl.constexpr
    STEPS: gl.constexpr  # turns in a split
    TURNS: gl.constexpr  # in a tile: a split's, or those of all its folds
    SCALE_BLOCK: gl.constexpr  # that of `Linear`
    SCALE_STRIDE: gl.constexpr
    CRAMPED: gl.constexpr  # storing a whole tile through 4 KiB would keep a third program out


def matmul_sizes(out: Tensor, linear: Linear, tile: MatmulTile) -> MatmulSizes:
    outputs, (rows, inputs) = out.shape[-1], linear.weight.shape
    steps = triton.cdiv(inputs, tile.splits * tile.folds * tile.columns)
    row_bytes = tile.stages * tile.columns * numpy_type(linear.weight).itemsize
    ring = (tile.tokens + tile.rows) * row_bytes
    sizes = (
        outputs, rows != outputs, tile.tokens, tile.rows // ROWS.value,
        triton.cdiv(rows, tile.rows), triton.cdiv(BANDED, tile.tokens), tile.splits, tile.folds,
        steps, steps * tile.folds, linear.scale_block, triton.cdiv(inputs, tile.columns),
        ring + 2048 < THIRD <= ring + 4096,
    )  # fmt: skip
    return MatmulSizes(epilogue_of(linear), *map(gl.constexpr, sizes))


def describe(
    tensor: Tensor, shape: list[int], strides: list[int], block: list[int]
) -> TensorDescriptor:
    itemsize = numpy_type(tensor).itemsize
    layout = gl.NVMMASharedLayout(min(block[-1] * itemsize, 128), 8 * itemsize, rank=len(block))
    return TensorDescriptor(tensor, shape, strides, block, layout)


def describe_tokens(
    x: Tensor, tile: MatmulTile
) -> tuple[TensorDescriptor, TensorDescriptor | None]:
    """Describe x for a tile's head, and for its tail if it has one."""
    head, shape, strides = 1 << (tile.tokens.bit_length() - 1), list(x.shape), [x.shape[1], 1]
    tail = tile.tokens - head
    return (
        describe(x, shape, strides, [head, tile.columns]),
        describe(x, shape, strides, [tail, tile.columns]) if tail else None,
    )


def describe_weight(weight: Tensor, outputs: int, tile: MatmulTile) -> TensorDescriptor:
    """Describe a weight as [rows / 16, 2, 8, inputs].

    A thread holds rows 8 apart, so in a gated weight the second axis is gate and up.
    """
    rows, inputs = weight.shape
    strides = [8 * inputs, outputs * inputs] if rows != outputs else [16 * inputs, 8 * inputs]
    block = [ROWS.value // 16, 2, 8, tile.columns]
    return describe(weight, [rows // 16, 2, 8, inputs], [*strides, inputs, 1], block)


@gluon.jit
def make_ring(source, STAGES: gl.constexpr, HEIGHT: gl.constexpr):
    WIDTH: gl.constexpr = source.block_type.shape[source.layout.rank - 1]
    SWIZZLED: gl.constexpr = source.layout.swizzle_byte_width
    layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLED, source.layout.element_bitwidth)
    return source, gl.allocate_shared_memory(source.dtype, [STAGES, HEIGHT, WIDTH], layout)


@gluon.jit
def make_barriers(NUMBER: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [NUMBER, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(NUMBER):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def count_turns(tokens, product):
    """Count the turns of all of this program's tiles."""
    tiles = gl.cdiv(tokens, product.TOKENS) * product.ROW_TILES * product.SPLITS
    return gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0)) * product.TURNS


@gluon.jit
def find_place(turn, tokens, product):
    BAND: gl.constexpr = product.BAND
    tile = gl.program_id(0) + turn // product.TURNS * gl.num_programs(0)
    split, tile = tile % product.SPLITS, tile // product.SPLITS
    if product.TOKENS <= 64:  # which then are all, and a division is slow
        return tile * 0, tile * product.GROUPS, split
    else:
        first, within = tile // (BAND * product.ROW_TILES) * BAND, tile % (BAND * product.ROW_TILES)
        size = gl.maximum(gl.minimum(gl.cdiv(tokens, product.TOKENS) - first, BAND), 1)
        return (first + within % size) * product.TOKENS, within // size * product.GROUPS, split


@gluon.jit
def fetch_weights(weights, filled, turn, place, wanted, product, TOKENS: gl.constexpr):
    """Fetch a turn's weights, and have its barrier expect so many tokens too."""
    weight, buffers = weights
    COLUMNS: gl.constexpr = buffers.shape[2]
    stage = turn % (buffers.shape[0] // product.GROUPS)
    row_bytes: gl.constexpr = COLUMNS * weight.layout.element_bitwidth // 8
    mbarrier.expect(filled.index(stage), (product.GROUPS * ROWS + TOKENS) * row_bytes, wanted)
    column = (place[2] * product.STEPS + turn % product.TURNS) * COLUMNS
    for group in gl.static_range(product.GROUPS):
        buffer = buffers.index(stage * product.GROUPS + group)
        target = buffer._reinterpret(weight.dtype, weight.block_type.shape, weight.layout)
        corner = [(place[1] + group) * weight.block_type.shape[0], 0, 0, column]
        tma.async_copy_global_to_shared(weight, corner, filled.index(stage), target, wanted)


@gluon.jit
def fetch_tokens(rings, filled, turn, place, wanted, product, STAGES: gl.constexpr):
    """Fetch a turn's tokens into the head's ring, and the tail's if there is one."""
    HEAD: gl.constexpr = rings[0][1].shape[1]
    COLUMNS: gl.constexpr = rings[0][1].shape[2]
    stage = turn % STAGES
    column = (place[2] * product.STEPS + turn % product.TURNS) * COLUMNS
    for part in gl.static_range(len(rings)):
        corner, target = [place[0] + part * HEAD, column], rings[part][1].index(stage)
        tma.async_copy_global_to_shared(rings[part][0], corner, filled.index(stage), target, wanted)


@gluon.jit
def zeros(rings, TYPE: gl.constexpr = gl.float32):
    """Make an accumulator [ROWS, tokens] for each ring of tokens."""
    accs = ()  # type: tuple
    for part in gl.static_range(len(rings)):
        accs += (_zeros(rings[part]).to(TYPE),)
    return accs


@gluon.jit
def _zeros(ring):
    TOKENS: gl.constexpr = ring[1].shape[1]
    shape: gl.constexpr = [16, TOKENS, 256 // ring[0].layout.element_bitwidth]
    return gl.zeros([ROWS, TOKENS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], shape))


@gluon.jit
def multiply(weights, rings, slot, accs, ADDS: gl.constexpr = True):
    """Start multiplying a buffer of weights by each ring's tokens."""
    started = ()  # type: tuple
    for part in gl.static_range(len(rings)):
        vectors = rings[part][1].index(slot).permute([1, 0])
        acc = accs[part] if ADDS else gl.zeros_like(accs[part])
        started += (hopper.warpgroup_mma(weights, vectors, acc, use_acc=ADDS, is_async=True),)
    return started


@gluon.jit
def await_products(accs, PENDING: gl.constexpr):
    """Wait until the products of at most so many turns are pending."""
    if len(accs) == 1:
        return (hopper.warpgroup_mma_wait(PENDING, accs),)
    else:
        return hopper.warpgroup_mma_wait(2 * PENDING, accs)


@gluon.jit
def _weight_rows(acc, place, product):
    row = place[1] * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout))[:, None]
    if product.GATED:
        output = gl.minimum(row // 16 * 8 + row % 8, product.OUTPUTS - 1)
        return output + row // 8 % 2 * product.OUTPUTS
    else:
        return gl.minimum(row, product.OUTPUTS - 1)


@gluon.jit
def load_scales(token_scales, scales, acc, place, tokens, product):
    """Load FP8's factors for a split's sums, if there are any."""
    if scales is None:
        return ()
    else:
        BY_TOKEN: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
        # Many are loaded once each and then shared, as their addresses would take the registers.
        LOADED: gl.constexpr = ONE_EACH if product.GROUPS > 1 else BY_TOKEN
        token = place[0] + gl.arange(0, acc.shape[1], LOADED)
        by_token = gl.convert_layout(gl.load(token_scales + token, token < tokens, 0), BY_TOKEN)
        by_token = by_token[None, :]
        if product.SCALE_BLOCK:
            return (by_token,)
        else:
            return by_token, gl.load(scales + _weight_rows(acc, place, product))


@gluon.jit
def load_block_scales(scales, acc, place, block, product):
    first = _weight_rows(acc, place, product) // product.SCALE_BLOCK * product.SCALE_STRIDE
    return gl.load(scales + first + gl.minimum(block, product.SCALE_STRIDE - 1))


@gluon.jit
def load_bias(bias, acc, place, is_first, product):
    if bias is None:
        return ()
    else:
        return (gl.load(bias + _weight_rows(acc, place, product), is_first, 0),)


@gluon.jit
def end_split(acc, factors, shift):
    """Apply what `load_scales` and `load_bias` gave."""
    for index in gl.static_range(len(factors)):
        acc *= factors[index]
    for index in gl.static_range(len(shift)):
        acc += shift[index].to(gl.float32)
    return acc


@gluon.jit
def to_result(acc, TYPE: gl.constexpr, product):
    """Apply the epilogue to sums, giving [tokens, outputs]."""
    TOKENS: gl.constexpr = acc.shape[1]
    if product.GATED:
        gate, up = gl.split(acc.reshape([ROWS // 16, 2, 8, TOKENS]).permute([0, 2, 3, 1]))
        acc = activate(gate, up, product.epilogue).reshape([ROWS // 2, TOKENS])
    return soft_cap(acc, product.epilogue).to(TYPE).permute([1, 0])


@gluon.jit
def store_result(out, result, place, tokens, product):
    TOKENS: gl.constexpr = result.shape[0]
    if product.CRAMPED and not product.GATED and result.dtype.primitive_bitwidth == 16:
        halves = gl.split(result.reshape([TOKENS, ROWS // 16, 2, 8]).permute([0, 1, 3, 2]))
        for half in gl.static_range(2):
            _store(out, halves[half].reshape([TOKENS, ROWS // 2]), place, tokens, product, 2, half)
    else:
        _store(out, result, place, tokens, product, 1, 0)


@gluon.jit
def _store(out, result, place, tokens, product, PARTS: gl.constexpr, PART: gl.constexpr):
    """Store one of so many parts of a tile, which take its columns in turns of 8."""
    if result.dtype.primitive_bitwidth == 16 and result.shape[0] > 8:  # 16 bytes a thread
        result = gl.convert_layout(result, gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
    LAYOUT: gl.constexpr = result.type.layout
    WIDTH: gl.constexpr = result.shape[1]
    token = place[0] + gl.arange(0, result.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    output = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    if PARTS > 1:
        output = (output // 8 * PARTS + PART) * 8 + output % 8
        output = gl.max_contiguous(gl.multiple_of(output, [1, 8]), [1, 8])
    output += place[1] * (WIDTH * PARTS)
    out += place[2] * tokens * product.OUTPUTS
    inside = (token < tokens) & (output < product.OUTPUTS)
    gl.store(out + token * product.OUTPUTS + output, result, inside)
