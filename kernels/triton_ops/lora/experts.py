"""What adapters add to the experts' matmuls: delta [pairs, parts * WIDTH], which those then read.

A program takes one part for a tile of one expert's pairs, and goes through the adapters that these
have. The experts give programs enough, so the inputs are not split.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.lora.dense import find_part
from sluice.kernels.triton_ops.moe.experts import _find_tile, find_pairs
from sluice.kernels.triton_ops.moe.routing import COUNT_STRIDE

NO_SLOT = tl.constexpr(1 << 30)


@triton.jit(do_not_specialize=["first_part", "tokens"])
def lora_experts(
    out, x, store, entries, slots, counts, members, first_part, tokens, sizes,
    EXPERTS: tl.constexpr, MOST_TOKENS: tl.constexpr, WIDTH: tl.constexpr, SORTED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """x has a row for each token or each pair. If SORTED, the pairs go by expert, as in 4 bits."""
    await_inputs(OVERLAP)
    expert, pair, present = find_pairs(counts, members, EXPERTS, MOST_TOKENS, sizes.TOKENS)
    if expert < EXPERTS:
        own = tl.load(slots + pair % tokens, present, NO_SLOT)
        row = pair % tokens if sizes.PARTS == 2 else pair
        if SORTED and members is not None:
            row = _sorted_rows(counts, expert, EXPERTS, sizes.TOKENS)
        sources = x + row * sizes.INPUTS
        targets = out + (pair * sizes.PARTS + tl.program_id(0)) * WIDTH
        line, lane = tl.arange(0, sizes.RANK)[:, None], tl.arange(0, sizes.COLUMNS)[None, :]
        slot = tl.min(own)
        while slot < NO_SLOT:
            a, b, rank = find_part(store, entries, slot, first_part + tl.program_id(0), sizes)
            a += (expert * rank + line) * sizes.INPUTS
            b += (expert * rank + line) * WIDTH
            acc = tl.zeros([sizes.TOKENS, sizes.RANK], tl.float32)
            for first in range(0, tl.where(rank > 0, sizes.INPUTS, 0), sizes.COLUMNS):
                inside = first + lane < sizes.INPUTS
                lines = tl.load(a + first + lane, inside & (line < rank), 0.0)
                vectors = tl.load(sources + first + lane, inside & (own == slot), 0.0)
                acc = tl.dot(vectors, tl.trans(lines), acc, input_precision="ieee")
            lows = acc.to(out.dtype.element_ty)
            for first in range(0, WIDTH, sizes.COLUMNS):
                inside = first + lane < WIDTH
                weights = tl.load(b + first + lane, inside & (line < rank), 0.0)
                delta = tl.dot(lows, weights, input_precision="ieee")
                tl.store(targets + first + lane, delta, inside & (own == slot))
            slot = tl.min(tl.where(own > slot, own, NO_SLOT))


@triton.jit
def _sorted_rows(counts, expert, EXPERTS: tl.constexpr, TOKENS: tl.constexpr):
    each = tl.arange(0, triton.next_power_of_2(EXPERTS))
    start = tl.sum(tl.load(counts + each * COUNT_STRIDE, each < expert, 0))
    _, first, _ = _find_tile(counts, tl.program_id(1), EXPERTS, TOKENS)
    return (start + first + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
