"""The 4-bit matmul for any card, for dense layers and experts. `tiles.py` has its shapes.

A weight is widened to the model's type, with one rounding, and then multiplied as any other. So a
large step may also widen all of it first, and get the same bits from the 16-bit matmul.
"""

import triton
import triton.language as tl

from sluice.kernels.four_bit import E5M3_OFFSET, E5M3_SHIFT, FourBitWeight
from sluice.kernels.runtime.base import Tensor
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
from sluice.kernels.triton_ops.launch import Launcher, await_inputs

SCALE_OFFSET, SCALE_SHIFT = tl.constexpr(E5M3_OFFSET), tl.constexpr(E5M3_SHIFT)
MAGIC, MAGIC_BITS = tl.constexpr(2.0**23), tl.constexpr(0x4B000000)  # its last bit is worth 1


@triton.jit
def _plus_magic(code):
    """Compute MAGIC + code in fp32, at four times the rate of a conversion."""
    return (code | MAGIC_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _load_weights(
    codes, scales, row, first, inputs,
    KIND: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Widen some rows, from column `first` on, to [rows, COLUMNS] in fp32. Zeros lie beyond."""
    ROWS: tl.constexpr = row.shape[0]
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    row, word = row.to(tl.int64), first // 8 + tl.arange(0, COLUMNS // 8)[None, :]
    words = tl.load(codes + row * (inputs // 8) + word, word < inputs // 8, 0)
    column = tl.arange(0, 32).reshape([1, 1, 4, 4, 2])
    code = words.reshape([ROWS, COLUMNS // 32, 1, 4, 1]) >> column // 8 * 4 + column % 2 * 16 & 15
    code = code.reshape([ROWS, GROUPS, COLUMNS // GROUPS])
    group = first // GROUP + tl.arange(0, GROUPS)[None, :]
    place, inside = (row // 16 * (inputs // GROUP) + group) * 16 + row % 16, group < inputs // GROUP
    if KIND == "fp4":
        byte = tl.load(scales + place, inside, 0).to(tl.int32)
        scale = (byte + SCALE_OFFSET << SCALE_SHIFT).to(tl.float32, bitcast=True)
        bits = ((code & 7) << 9 | (code & 8) << 12).to(tl.int16)
        value = bits.to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "asymmetric":
        scale = tl.load(scales + 2 * place, inside, 0).to(tl.float32)
        zero = tl.load(scales + 2 * place + 1, inside, 0).to(tl.float32)
        value = _plus_magic(code) - (zero + MAGIC)[:, :, None]
    else:
        scale = tl.load(scales + place, inside, 0).to(tl.float32)
        value = _plus_magic(code) - (8 + MAGIC)
    return (value * scale[:, :, None]).reshape([ROWS, COLUMNS])


@triton.jit(do_not_specialize=["tokens", "token_tiles", "row_tiles", "splits"])
def four_bit_matmul(
    out, x, codes, scales, factors, bias, tiles, pairs, shares, shared, shared_weights, delta,
    epilogue, tokens, outputs, token_tiles, row_tiles, splits, inputs,
    KIND: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, FOLDS: tl.constexpr,
    BAND: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    TYPE: tl.constexpr = x.dtype.element_ty
    token_tile, tile, split = place_of(tl.program_id(0), token_tiles, row_tiles, splits, BAND)
    expert, start, count = find_tile(tiles, pairs, tokens, token_tile, TOKENS)
    if count > 0:
        row = weight_rows(tile * ROWS + tl.arange(0, ROWS)[:, None], expert, outputs, GATED)
        member = tl.arange(0, TOKENS)[None, :]
        present, target = member < count, (start + member).to(tl.int64)
        tile_x = x + (member if GATED and tiles is not None and pairs is None else target) * inputs
        share, total = inputs // (splits * FOLDS), tl.zeros([ROWS, TOKENS], tl.float32)
        for fold in range(FOLDS):
            begin, acc = (split + fold) * share, tl.zeros([ROWS, TOKENS], tl.float32)
            for first in range(begin, begin + share, COLUMNS):
                weights = _load_weights(codes, scales, row, first, inputs, KIND, GROUP, COLUMNS)
                column = tl.multiple_of(first, 32) + tl.arange(0, COLUMNS)[:, None]
                vectors = tl.load(tile_x + column, present & (column < inputs), 0.0)
                acc = tl.dot(weights.to(TYPE), vectors, acc, input_precision="ieee")
            total = end_split(total, acc, load_terms(factors, bias, row, begin == 0), TYPE, FOLDS)

        if delta is not None:
            pair = pair_of(pairs, target, present)
            total += load_delta(delta, pair, present, row, expert, (1 + GATED) * outputs)
        if GATED:
            total = gate_rows(total, epilogue)
        output = tile * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
        if shares is not None:
            target = pair_of(pairs, target, present).to(tl.int64)
            total = weigh_pairs(
                total, target, present, output, shares, shared, shared_weights, tokens, outputs
            )
        place = (split * tokens + target) * outputs + output
        tl.store(out + place, total, present & (output < outputs))


@triton.jit
def widen_weight(
    out, codes, scales, inputs, KIND: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None], tl.program_id(0) * COLUMNS
    weights = _load_weights(codes, scales, row, first, inputs, KIND, GROUP, COLUMNS)
    column = first + tl.arange(0, COLUMNS)[None, :]
    await_inputs(OVERLAP)
    tl.store(out + row.to(tl.int64) * inputs + column, weights, column < inputs)


@triton.jit
def hold_back(OVERLAP: tl.constexpr):
    """Hold the next kernel back until the last has ended, as a matmul reads its weight at once."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


def widen(launch: Launcher, out: Tensor, weight: FourBitWeight) -> None:
    """Write an INT4 weight to `out` in the model's type, ready for a matmul to read."""
    (rows, inputs), format, columns = weight.shape, weight.format, 512
    launch(
        widen_weight, (triton.cdiv(inputs, columns), rows // 16), out, weight.codes, weight.scales,
        inputs, format.kind, format.group, columns,
    )  # fmt: skip
    launch(hold_back, (1,), num_warps=1)
