"""The 4-bit matmul on Hopper, in Gluon, for dense layers and experts. `tiles.py` has its shapes.

One warp has TMA fill rings of codes, scales and tokens in shared memory, a turn's columns at a
time. Each of the CONSUMERS, a warpgroup, has its own rows of the tile, and they share its tokens.
One widens STEP columns into registers while the tensor cores multiply the last. A dense layer's
rings fill with weights before its input exists, so the card's memory stays busy between two
matmuls. A program takes tiles in turn, and the rings run on while it stores one.

A warpgroup's product takes about as long for 8 tokens as for 64, and as its weights take to arrive.
So few tokens are multiplied BY_WARP, with the older instruction, which gives the same bits.

The loop over turns has no branch, or the assembler would wait for each product before the next.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.runtime.base import Pointer, Tensor, numpy_type
from sluice.kernels.triton_ops.four_bit.hopper_widen import load_turn, split_columns, widen_words
from sluice.kernels.triton_ops.four_bit.tiles import (
    end_split,
    find_tile,
    gate_rows,
    load_delta,
    load_terms,
    pair_of,
    place_of,
    weigh_pairs,
    weight_rows,
)
from sluice.kernels.triton_ops.four_bit.tuning import FourBitTile

FETCHING_REGISTERS = gl.constexpr(24)


@gluon.jit(do_not_specialize=["tokens", "token_tiles", "row_tiles", "splits", "turns"])
def hopper_four_bit(
    out, x, codes, scales, factors, bias, tiles, pairs, shares, shared, shared_weights, delta,
    epilogue, tokens, outputs, token_tiles, row_tiles, splits, turns,
    KIND: gl.constexpr, GROUP: gl.constexpr, GATED: gl.constexpr, FOLDS: gl.constexpr,
    BAND: gl.constexpr, STAGES: gl.constexpr, STEP: gl.constexpr, CONSUMERS: gl.constexpr,
    BY_WARP: gl.constexpr, REGISTERS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """Share out the work. `x`, `codes` and `scales` are from `describe`. `turns` are a split's."""
    ROWS: gl.constexpr = 16 * codes.block_type.shape[0]
    rings = (
        _ring(codes, STAGES * CONSUMERS, ROWS), _ring(scales, STAGES * CONSUMERS, ROWS // 16),
        _ring(x, STAGES, x.block_type.shape[0]),
    )  # fmt: skip
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(STAGES):
        mbarrier.init(filled.index(index), 1)
        mbarrier.init(emptied.index(index), CONSUMERS)
    hopper.fence_async_shared()
    gdc_launch_dependents()
    work = tokens, outputs, token_tiles, row_tiles, splits, turns
    sources = codes, scales, x
    EACH: gl.constexpr = (REGISTERS + (REGISTERS - FETCHING_REGISTERS) // CONSUMERS) // 8 * 8
    gl.warp_specialize(
        [
            (_multiply_tiles, (PART, out, work, factors, bias, tiles, pairs, shares, shared,
                shared_weights, delta, epilogue, rings, filled, emptied,
                KIND, GATED, FOLDS, BAND, STEP, BY_WARP))
            if PART < CONSUMERS else
            (_fetch_tiles, (sources, work, tiles, pairs, rings, filled, emptied,
                GROUP, GATED, FOLDS, BAND))
            for PART in (0, 1, 2, 3)[: CONSUMERS + 1]
        ],
        [4, 4, 1][-CONSUMERS:],
        [EACH, EACH, FETCHING_REGISTERS][-CONSUMERS:],
    )  # fmt: skip


@gluon.jit
def _multiply_tiles(
    PART: gl.constexpr, out, work, factors, bias, tiles, pairs, shares, shared, shared_weights,
    delta, epilogue, rings, filled, emptied,
    KIND: gl.constexpr, GATED: gl.constexpr, FOLDS: gl.constexpr, BAND: gl.constexpr,
    STEP: gl.constexpr, BY_WARP: gl.constexpr,
):  # fmt: skip
    tokens, outputs, token_tiles, row_tiles, splits, turns = work
    ROWS: gl.constexpr = rings[0].shape[1]
    TOKENS: gl.constexpr = rings[2].shape[1]
    TYPE: gl.constexpr = out.dtype.element_ty
    MMA: gl.constexpr = gl.NVMMADistributedLayout(
        [2 if BY_WARP else 3, 0], [gl.num_warps(), 1], [16, 8] if BY_WARP else [16, TOKENS, 16]
    )
    gdc_wait()
    cursor = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), token_tiles * row_tiles * splits, gl.num_programs(0)):
        token_tile, tile, split = place_of(number, token_tiles, row_tiles, splits, BAND)
        expert, start, count = find_tile(tiles, pairs, tokens, token_tile, TOKENS)
        tile = tile * (rings[0].shape[0] // filled.shape[0]) + PART
        if count > 0:
            lane = tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, MMA))[:, None]
            row = weight_rows(lane, expert, outputs, GATED)
            total = gl.zeros([ROWS, TOKENS], TYPE if FOLDS == 2 else gl.float32, MMA)
            for fold in range(FOLDS):
                terms = load_terms(factors, bias, row, split + fold == 0)
                acc, cursor = _product(
                    rings, filled, emptied, cursor, turns, PART, MMA, KIND, GATED, STEP
                )
                total = end_split(total, acc, terms, TYPE, FOLDS)
            if shares is not None or delta is not None:
                member = gl.arange(0, TOKENS, gl.SliceLayout(0, MMA))[None, :]
                pair = pair_of(pairs, start + member, member < count)
            if delta is not None:
                total += load_delta(delta, pair, member < count, row, expert, (1 + GATED) * outputs)
            result = gate_rows(total, epilogue) if GATED else total
            if shares is not None:
                result = weigh_pairs(
                    result, pair, member < count, lane, shares, shared, shared_weights, tokens,
                    outputs,
                )  # fmt: skip
            _store(
                out + (split * tokens).to(gl.int64) * outputs, result.to(TYPE),
                None if shares is None else pairs, start, count, tile, outputs,
            )  # fmt: skip


@gluon.jit
def _product(
    rings, filled, emptied, cursor, turns,
    PART: gl.constexpr, MMA: gl.constexpr, KIND: gl.constexpr, GATED: gl.constexpr,
    STEP: gl.constexpr,
):  # fmt: skip
    """Multiply the next turns in the rings. Return their sums [rows, tokens], and the cursor."""
    ROWS: gl.constexpr = rings[0].shape[1]
    TOKENS: gl.constexpr = rings[2].shape[1]
    TYPE: gl.constexpr = rings[2].dtype
    STEPS: gl.constexpr = rings[2].shape[2] // STEP
    CONSUMERS: gl.constexpr = rings[0].shape[0] // filled.shape[0]
    BY_WARP: gl.constexpr = MMA.version[0] == 2
    # Beside other consumers, a product that outlasts its turn makes the assembler wait for all.
    DRAINS: gl.constexpr = BY_WARP or CONSUMERS > 1
    gl.static_assert(
        DRAINS or STEPS > 1, "a step's registers must differ from those still being multiplied"
    )
    acc = gl.zeros([ROWS, TOKENS], gl.float32, MMA)
    for turn in range(gl.maximum(turns, 1)):
        stage = cursor[0]
        mbarrier.wait(filled.index(stage), cursor[1])
        own = stage * CONSUMERS + PART
        words, scale, zero = load_turn(
            rings[0].index(own), rings[1].index(own), MMA, TYPE, KIND, GATED
        )
        steps = split_columns(words, STEPS), split_columns(scale, STEPS), split_columns(zero, STEPS)
        for step in gl.static_range(STEPS):
            left = widen_words(steps[0][step], steps[1][step], steps[2][step], MMA, TYPE, KIND)
            right = rings[2].index(stage).slice(step * STEP, STEP, dim=1).permute([1, 0])
            if BY_WARP:
                acc = mma_v2(left, right.load(gl.DotOperandLayout(1, MMA, 2)), acc)
            else:
                acc = hopper.warpgroup_mma(left, right, acc, is_async=True)
                acc = hopper.warpgroup_mma_wait(0 if DRAINS and step == STEPS - 1 else 1, [acc])
            if step == 0 and not DRAINS:  # the turn before this one has left its stage
                _give_back_last(emptied, cursor, turn > 0)
        cursor = _advance(cursor, filled)
        if DRAINS:
            _give_back_last(emptied, cursor, True)
    if not DRAINS:
        acc = hopper.warpgroup_mma_wait(0, [acc])
        _give_back_last(emptied, cursor, True)
    return acc, cursor


@gluon.jit
def _give_back_last(emptied, cursor, wanted):
    """Free the stage before the cursor's, once all warps are done with it.

    A variable cannot keep that stage: Triton does not carry one through a loop if the first pass
    leaves it with the value that it had before.
    """
    gl.thread_barrier()
    stage = gl.where(cursor[0] == 0, emptied.shape[0], cursor[0]) - 1
    mbarrier.arrive(emptied.index(stage), pred=wanted)


@gluon.jit
def _fetch_tiles(
    sources, work, tiles, pairs, rings, filled, emptied,
    GROUP: gl.constexpr, GATED: gl.constexpr, FOLDS: gl.constexpr, BAND: gl.constexpr,
):  # fmt: skip
    tokens, outputs, token_tiles, row_tiles, splits, turns = work
    TOKENS: gl.constexpr = rings[2].shape[1]
    COLUMNS: gl.constexpr = rings[2].shape[2]
    early = gl.minimum(FOLDS * turns, filled.shape[0] if tiles is None else 0)
    _, tile, split = place_of(gl.program_id(0), token_tiles, row_tiles, splits, BAND)
    for turn in range(early):
        _fetch_weights(sources, rings, filled, turn, 0, tile, split * turns + turn, GROUP, GATED)
    gdc_wait()
    cursor = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), token_tiles * row_tiles * splits, gl.num_programs(0)):
        token_tile, tile, split = place_of(number, token_tiles, row_tiles, splits, BAND)
        expert, start, count = find_tile(tiles, pairs, tokens, token_tile, TOKENS)
        if GATED and tiles is not None and pairs is None:  # a lone token's experts all read it
            start *= 0
        for turn in range(split * turns, (split + gl.where(count > 0, FOLDS, 0)) * turns):
            stage, first_row = cursor[0], expert * outputs * (2 if GATED else 1)
            mbarrier.wait(emptied.index(stage), cursor[1] ^ 1)
            if early <= 0:
                _fetch_weights(sources, rings, filled, stage, first_row, tile, turn, GROUP, GATED)
            _fetch(sources[2], [start, turn * COLUMNS], rings[2].index(stage), filled.index(stage))
            cursor, early = _advance(cursor, filled), early - 1


@gluon.jit
def _ring(source, STAGES: gl.constexpr, HEIGHT: gl.constexpr):
    WIDTH: gl.constexpr = source.block_type.shape[source.layout.rank - 1]
    layout: gl.constexpr = gl.NVMMASharedLayout(
        source.layout.swizzle_byte_width, source.layout.element_bitwidth
    )
    return gl.allocate_shared_memory(source.dtype, [STAGES, HEIGHT, WIDTH], layout)


@gluon.jit
def _advance(cursor, filled):
    """Move a cursor, which is a stage and its barriers' phase, to the next stage."""
    is_last = cursor[0] == filled.shape[0] - 1
    return gl.where(is_last, 0, cursor[0] + 1), cursor[1] ^ is_last.to(gl.int32)


@gluon.jit
def _fetch_weights(
    sources, rings, filled, stage, first_row, tile, turn, GROUP: gl.constexpr, GATED: gl.constexpr
):
    """Fetch a turn's codes and scales, and have its barrier expect its tokens too."""
    codes, scales, x = sources
    COLUMNS: gl.constexpr = rings[2].shape[2]
    CONSUMERS: gl.constexpr = rings[0].shape[0] // filled.shape[0]
    EACH: gl.constexpr = codes.block_type.nbytes + scales.block_type.nbytes
    barrier = filled.index(stage)
    mbarrier.expect(barrier, CONSUMERS * EACH + x.block_type.nbytes)
    for part in gl.static_range(CONSUMERS):
        band = first_row // 16 + (tile * CONSUMERS + part) * scales.block_type.shape[1]
        block, own = 2 * band if GATED else band, stage * CONSUMERS + part
        _fetch(codes, [block, 0, 0, turn * (COLUMNS // 8)], rings[0].index(own), barrier)
        _fetch(scales, [0, band, turn * COLUMNS // GROUP * 16], rings[1].index(own), barrier)


@gluon.jit
def _fetch(source, corner, stage, barrier):
    target = stage._reinterpret(source.dtype, source.block_type.shape, source.layout)
    tma.async_copy_global_to_shared(source, corner, barrier, target)


@gluon.jit
def _store(out, sums, pairs, start, count, tile, outputs):
    result = sums.permute([1, 0])
    if result.shape[0] > 8:  # 16 bytes a thread
        LANES: gl.constexpr = 4 if result.shape[1] == 32 else 8
        wide: gl.constexpr = gl.BlockedLayout(
            [1, 8], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0]
        )
        result = gl.convert_layout(result, wide)
    LAYOUT: gl.constexpr = result.type.layout
    member = gl.arange(0, result.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    output = tile * result.shape[1] + gl.arange(0, result.shape[1], gl.SliceLayout(0, LAYOUT))[None]
    target = pair_of(pairs, start + member, member < count).to(gl.int64)
    gl.store(out + target * outputs + output, result, (member < count) & (output < outputs))


def describe(
    x: Tensor, weight: FourBitWeight, outputs: int, gated: bool, tile: FourBitTile
) -> list[TensorDescriptor]:
    """Describe x, the codes and the scales to TMA. `outputs` are those of one expert.

    The codes are [rows / 16, 2, 8, words], whose second axis with `gated` is the gate and `up`.
    The scales are [2 or 1, bands, groups * 16], whose first is.
    """
    (rows, inputs), format, halves = weight.shape, weight.format, 1 + gated
    words, width = inputs // 8, inputs // format.group * 16
    bands = tile.rows // tile.consumers // 16
    if gated:  # the last expert's `up` is only reached as a second half
        rows -= outputs
    blocks, strides = (rows // 8, [8, outputs, 1]) if gated else (rows // 16, [16, 8, 1])
    scales, bits = weight.scales, 8 * numpy_type(weight.scales).itemsize
    if format.kind == "asymmetric":  # a scale and its zero point as one word
        scales, bits = Pointer(scales.data_ptr(), "int32"), 32
    return [
        TensorDescriptor(
            x, list(x.shape), [inputs, 1], [tile.tokens, tile.columns],
            gl.NVMMASharedLayout(128, 16),
        ),
        TensorDescriptor(
            weight.codes, [blocks, 2, 8, words], [*(stride * words for stride in strides), 1],
            [bands, 2, 8, tile.columns // 8],
            gl.NVMMASharedLayout(min(tile.columns // 2, 128), 32, rank=4),
        ),
        TensorDescriptor(
            scales, [halves, rows // 16, width], [outputs // 16 * width, width, 1],
            [halves, bands // halves, triton.cdiv(tile.columns, format.group) * 16],
            gl.NVMMASharedLayout(0, bits, rank=3),
        ),
    ]  # fmt: skip
