"""Suffix drafts, as `reference/suffix.py` defines them. One warp has one token at a time.

Learning and drafting are separate launches, so no program reads an entry that another is writing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.reference import suffix
from sluice.kernels.runtime.base import Pointer, Tensor
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.append_tokens import goes_on_from, position_drawn
from sluice.kernels.triton_ops.step.columns import (
    DRAWN_TOKEN,
    DRAWN_WIDTH,
    ROW_LENGTH,
    ROW_LIMIT,
    ROW_WIDTH,
    RUN_ROW,
    RUN_WIDTH,
)

LEVELS, WAYS, WINDOW = map(tl.constexpr, (len(suffix.LENGTHS), suffix.WAYS, suffix.WINDOW))
TAG_BITS, TAG_MASK = tl.constexpr(suffix.TAG_BITS), tl.constexpr(2**suffix.TAG_BITS - 1)
BUCKET_BITS, BUCKET_MASK = tl.constexpr(suffix.BUCKET_BITS), tl.constexpr(2**suffix.BUCKET_BITS - 1)
FIRST_MIXER, SECOND_MIXER = map(tl.constexpr, suffix.MIXERS)
PACKED_LENGTHS = tl.constexpr(sum(size << 8 * n for n, size in enumerate(suffix.LENGTHS)))


class Corpus(NamedTuple):
    """The records and their index, and the rows' tokens and scopes."""

    records: Tensor
    entries: Tensor  # of the index: int64, in the memory of an int32 tensor
    tokens: Pointer
    scopes: Pointer
    HISTORY: tl.constexpr
    CONTEXT: tl.constexpr


@triton.jit(do_not_specialize=["record"])
def learn_prompts(corpus, spans, record, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    span = spans + 4 * tl.program_id(1)
    row, start, end = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    first = record + tl.load(span + 3) - start
    for position in range(start + tl.program_id(0), end, tl.num_programs(0)):
        _learn(corpus, row, position, first + position)


@triton.jit(do_not_specialize=["record"])
def learn_draws(corpus, rows, runs, drawn, record, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    run = tl.program_id(0)
    if tl.load(drawn + run * DRAWN_WIDTH + DRAWN_TOKEN) >= 0:
        row = tl.load(runs + run * RUN_WIDTH + RUN_ROW)
        _learn(corpus, row, position_drawn(rows, runs, drawn, run), record + run)


@triton.jit(do_not_specialize=["end", "depth"])
def follow_suffixes(corpus, rows, runs, drawn, end, depth, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    row = tl.load(runs + tl.program_id(0) * RUN_WIDTH + RUN_ROW)
    if goes_on_from(rows, runs, drawn, tl.program_id(0)):
        length = tl.load(rows + row * ROW_WIDTH + ROW_LENGTH)
        limit, scope = tl.load(rows + row * ROW_WIDTH + ROW_LIMIT), tl.load(corpus.scopes + row)
        lane = tl.arange(0, LEVELS * WAYS)
        for position in range(length, tl.minimum(length + depth, limit)):
            bucket, tag = _hash(corpus, row, position, lane // WAYS)
            entry = tl.load(bucket + lane % WAYS)
            record = entry >> TAG_BITS
            counts = ((entry & TAG_MASK) == tag) & (record >= end - corpus.HISTORY)
            seen = corpus.records + 2 * (record % corpus.HISTORY)
            token, owner = tl.load(seen, counts, 0), tl.load(seen + 1, counts, 0)
            counts &= owner == scope
            token, weight = tl.where(counts, token, 0), counts.to(tl.int32) << (lane // WAYS)
            votes = tl.sum(tl.where(token[:, None] == token[None, :], weight[None, :], 0), 1)
            best = tl.max(tl.where(votes == tl.max(votes), token, 0))
            tl.store(corpus.tokens + row * corpus.CONTEXT + position, best)
            tl.debug_barrier()  # the next suffixes end with it


@triton.jit
def _learn(corpus, row, position, record):
    seen = corpus.records + 2 * (record % corpus.HISTORY)
    tl.store(seen, tl.load(corpus.tokens + row * corpus.CONTEXT + position))
    tl.store(seen + 1, tl.load(corpus.scopes + row))
    bucket, tag = _hash(corpus, row, position, tl.arange(0, LEVELS))
    tl.atomic_max(bucket + record % WAYS, (record << TAG_BITS) | tag, sem="relaxed")


@triton.jit
def _hash(corpus, row, position, level):
    """Point to the buckets of the suffixes of these levels before a position, and give the tags."""
    back = tl.arange(0, WINDOW)
    token = tl.load(corpus.tokens + row * corpus.CONTEXT + position - 1 - back, back < position, -1)
    terms = _mix(token.to(tl.int64) * WINDOW + back)
    lengths = (tl.full([], PACKED_LENGTHS, tl.int64) >> (8 * level).to(tl.int64)) & 255
    sums = tl.sum(tl.where(back[None, :] < lengths[:, None], terms[None, :], 0), 1)
    keys = _mix(sums + tl.load(corpus.scopes + row))
    index = corpus.entries.to(tl.pointer_type(tl.int64))
    bucket = (keys & BUCKET_MASK) % (2 * corpus.HISTORY)
    return index + bucket * WAYS, (keys >> BUCKET_BITS) & TAG_MASK


@triton.jit
def _mix(x):
    x = (x + 1) * FIRST_MIXER
    x = (x ^ (x >> 29)) * SECOND_MIXER
    return x ^ (x >> 32)
