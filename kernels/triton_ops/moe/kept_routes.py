"""Moving routed experts into the KV pool, and out to the host. `state/routes.py` has the shapes.

A program has one token. The pool is read as int32, whatever the type of its KV.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.launch import await_inputs


@triton.jit
def pack_routes(
    region, choices, slots,
    LAYERS: tl.constexpr, CHOSEN: tl.constexpr, MOST_TOKENS: tl.constexpr, BITS: tl.constexpr,
    WORDS: tl.constexpr, PADDED_WORDS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_WORDS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token, word = tl.program_id(0), tl.arange(0, PADDED_WORDS)
    part = tl.arange(0, 32 // BITS)[None, :]
    item = word[:, None] * (32 // BITS) + part
    choices += (item // CHOSEN * MOST_TOKENS + token) * CHOSEN + item % CHOSEN
    ids = tl.load(choices, item < LAYERS * CHOSEN, 0)
    region += _place_of(tl.load(slots + token), WORDS, BLOCK_SIZE, BLOCK_WORDS)
    tl.store(region + word, tl.sum(ids << (part * BITS), 1), word < WORDS)


@triton.jit
def gather_routes(
    out, wanted, region, slots,
    WORDS: tl.constexpr, PADDED_WORDS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_WORDS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    index, word = tl.program_id(0), tl.arange(0, PADDED_WORDS)
    slot = tl.load(wanted + index)
    slot = tl.where(slot < 0, tl.load(slots + (-1 - slot), slot < 0, 0), slot)
    region += _place_of(slot, WORDS, BLOCK_SIZE, BLOCK_WORDS)
    out += index.to(tl.int64) * WORDS
    tl.store(out + word, tl.load(region + word, word < WORDS), word < WORDS)


@triton.jit
def _place_of(slot, WORDS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_WORDS: tl.constexpr):
    return (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_WORDS + slot % BLOCK_SIZE * WORDS
