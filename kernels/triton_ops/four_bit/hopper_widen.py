"""Widening 4-bit codes in registers, in Gluon, straight into the left operand of the tensor cores.

All arithmetic is on `pairs`: words that hold two neighbouring columns as 16-bit floats. The layout
of kernels/four_bit.py gives each thread its own, so no value moves between threads, and the
compiler checks that. A word of 8 codes takes 15 instructions in INT4, and 17 in FP4.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

BOTH = gl.constexpr(0x10001)  # times this, a 16-bit number fills both halves of a word


@gluon.jit
def load_turn(
    codes, scales, MMA: gl.constexpr, TYPE: gl.constexpr, KIND: gl.constexpr, GATED: gl.constexpr
):
    """Load a stage's words, and for each pair its scale and its zero point, from shared memory."""
    ROWS: gl.constexpr = codes.shape[0]
    PAIRS: gl.constexpr = 4 * codes.shape[1]
    WORDS: gl.constexpr = gl.DotOperandLayout(0, MMA, 1)
    stored = _load_scales(scales, gl.zeros([ROWS, PAIRS], gl.uint32, WORDS), GATED)
    if KIND == "asymmetric":
        scale = _spread_half(stored, 0x1010)
        zero = _float_op("add", _spread_half(stored, 0x3232), _magic(stored, TYPE), TYPE)
    elif KIND == "symmetric":
        scale, zero = stored * BOTH, _magic(stored, TYPE) + 8 * BOTH
    else:  # bf16's E2M1 is 2**112 times smaller than fp16's, so its scale is that much larger
        scale = stored * (BOTH << 7) if TYPE.is_fp16() else stored * (BOTH << 4) + (224 << 7) * BOTH
        zero = scale
    TIMES: gl.constexpr = PAIRS // stored.shape[1]
    words = codes.load(WORDS).to(gl.uint32, bitcast=True)
    return words, _repeat(scale, TIMES, 1, WORDS), _repeat(zero, TIMES, 1, WORDS)


@gluon.jit
def widen_words(words, scale, zero, MMA: gl.constexpr, TYPE: gl.constexpr, KIND: gl.constexpr):
    """Turn words [rows, n] into the weights [rows, 8n]."""
    WORDS: gl.constexpr = gl.DotOperandLayout(0, MMA, 1)
    source = _repeat(gl.convert_layout(words, WORDS, assert_trivial=True), 4, 4, WORDS)
    nibble = (gl.arange(0, source.shape[1], gl.SliceLayout(0, WORDS)).to(gl.uint32) // 4 % 4)[None]
    if KIND != "fp4":  # as the last bits of the magic number, a code adds itself to it
        pairs = gl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;", "=r,r,r",
            [source >> 4 * nibble, _magic(source, TYPE)], gl.uint32, is_pure=True, pack=1,
        )  # fmt: skip
        pairs = _float_op("sub", pairs, gl.convert_layout(zero, WORDS, assert_trivial=True), TYPE)
    elif TYPE.is_fp16():
        source >>= 4 * nibble
        pairs = source << 9 & 0x0E00 * BOTH | source << 12 & 0x8000 * BOTH
    else:  # one product puts a code both where its magnitude belongs and where its sign does
        odd = nibble % 2 * 4
        code = source >> nibble // 2 * 8 & (gl.full_like(odd, 15 * BOTH) << odd)
        pairs = code * (gl.full_like(odd, 0x1040) >> odd) & 0x81C0 * BOTH
    pairs = _float_op("mul", pairs, gl.convert_layout(scale, WORDS, assert_trivial=True), TYPE)
    twice = gl.join(pairs, pairs).reshape([pairs.shape[0], 2 * pairs.shape[1]])
    twice = gl.convert_layout(twice, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r", [twice], TYPE.value, is_pure=True, pack=2
    )


@gluon.jit
def split_columns(x, PARTS: gl.constexpr):
    """Cut a tensor in registers into a tuple of equal ranges of its columns."""
    if PARTS == 1:
        return (x,)
    else:
        halves = gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]))
        return split_columns(halves[0], PARTS // 2) + split_columns(halves[1], PARTS // 2)


@gluon.jit
def _load_scales(buffer, pairs, GATED: gl.constexpr):
    """Load [bands, groups * 16] as the bits of [rows, groups], in the threads that have `pairs`.

    With GATED the gate's bands come first. The way back from the result gives the load's layout.
    """
    ROWS: gl.constexpr = pairs.shape[0]
    GROUPS: gl.constexpr = buffer.shape[1] // 16
    HALVES: gl.constexpr = 2 if GATED else 1
    BANDS: gl.constexpr = ROWS // 16 // HALVES
    by_group = pairs.reshape([ROWS, GROUPS, pairs.shape[1] // GROUPS])
    result = gl.zeros([ROWS, GROUPS], gl.uint32, gl.SliceLayout(2, by_group.type.layout))
    stored = result.reshape([BANDS, 2, HALVES, 8, GROUPS]).permute([2, 0, 4, 1, 3])
    values = buffer.load(stored.reshape(buffer.shape).type.layout)
    if values.dtype.is_floating():
        values = values.to(gl.uint16, bitcast=True)
    values = values.to(gl.uint32).reshape([HALVES, BANDS, GROUPS, 2, 8])
    return values.permute([1, 3, 0, 4, 2]).reshape([ROWS, GROUPS])


@gluon.jit
def _repeat(x, TIMES: gl.constexpr, RUN: gl.constexpr, LAYOUT: gl.constexpr):
    """Repeat each RUN columns so many times, which only gives registers more names."""
    ROWS: gl.constexpr = x.shape[0]
    RUNS: gl.constexpr = x.shape[1] // RUN
    blank = gl.zeros([ROWS, x.shape[1] * TIMES], x.dtype, LAYOUT).reshape([ROWS, RUNS, TIMES, RUN])
    ONCE: gl.constexpr = gl.SliceLayout(2, blank.type.layout)
    once = gl.convert_layout(x.reshape([ROWS, RUNS, RUN]), ONCE, assert_trivial=True)
    repeated = gl.broadcast(once[:, :, None, :], blank)[0].reshape([ROWS, x.shape[1] * TIMES])
    return gl.convert_layout(repeated, LAYOUT, assert_trivial=True)


@gluon.jit
def _magic(like, TYPE: gl.constexpr):
    """Make pairs of the power of two whose last bit is worth 1: 1024 in fp16, and 128 in bf16."""
    return gl.full_like(like, (0x6400 if TYPE.is_fp16() else 0x4300) * BOTH)


@gluon.jit
def _spread_half(word, BYTES: gl.constexpr):
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, 0, $2;", "=r,r,r", [word, gl.full_like(word, BYTES)], gl.uint32,
        is_pure=True, pack=1,
    )  # fmt: skip


@gluon.jit
def _float_op(NAME: gl.constexpr, a, b, TYPE: gl.constexpr):
    ASM: gl.constexpr = NAME + (".rn.f16x2" if TYPE.is_fp16() else ".rn.bf16x2") + " $0, $1, $2;"
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [a, b], gl.uint32, is_pure=True, pack=1)
