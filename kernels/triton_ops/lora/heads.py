"""What adapters add where latent attention applies its up-projection, head by head.

A program takes one head of a tile of `dense.py`. A `HeadFactor` says which columns it multiplies.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.lora.dense import find_part, find_tile
from sluice.kernels.triton_ops.mla.inputs import token_start


@triton.jit(do_not_specialize=["part"])
def lora_heads(
    out, x, store, entries, tiles, order, part, sizes, down, up,
    HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Add x times `down` times `up` to `out`. Those are `HeadFactor`s, as compile-time tuples."""
    slot, _, token, present = find_tile(tiles, order, sizes.TOKENS)
    a, b, rank = find_part(store, entries, slot, part, sizes)
    await_inputs(OVERLAP)
    if rank > 0:
        head, lane = tl.program_id(0), tl.arange(0, sizes.COLUMNS)[None, :]
        sources = token_start(x, token) + head * (x.WIDTH // HEADS)
        targets = token_start(out, token) + head * (out.WIDTH // HEADS)
        acc = tl.zeros([sizes.TOKENS, sizes.RANK], tl.float32)
        for first in range(0, down.width, sizes.COLUMNS):
            vectors = tl.load(sources + first + lane, present & (first + lane < down.width), 0.0)
            lines = _load_factor(a, b, rank, first + lane, down, sizes)
            acc = tl.dot(vectors, tl.trans(lines), acc, input_precision="ieee")
        for first in range(0, up.width, sizes.COLUMNS):
            lines = _load_factor(a, b, rank, first + lane, up, sizes)
            inside = present & (first + lane < up.width)
            delta = tl.dot(acc.to(lines.dtype), lines, input_precision="ieee")
            result = tl.load(targets + first + lane, inside, 0.0).to(tl.float32)
            tl.store(targets + first + lane, result + tl.where(inside, delta, 0.0), inside)


@triton.jit
def _load_factor(a, b, rank, column, factor, sizes):
    line = tl.arange(0, sizes.RANK)[:, None]
    starts = (b if factor.is_b else a) + factor.start + tl.program_id(0) * factor.step
    inside = (line < rank) & (column < factor.width)
    return tl.load(starts + line * factor.stride + column, inside, 0.0)
