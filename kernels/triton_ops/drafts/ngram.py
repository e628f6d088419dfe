"""N-gram drafts, as `reference/ngram.py` defines them. One program scans one row's tokens."""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.append_tokens import goes_on_from
from sluice.kernels.triton_ops.step.columns import ROW_LENGTH, ROW_WIDTH, RUN_ROW, RUN_WIDTH

SCAN = tl.constexpr(2048)  # tokens in one pass of the search


@triton.jit
def follow_ngrams(
    rows, runs, tokens, drawn, CONTEXT: tl.constexpr,
    DRAFTS: tl.constexpr, SHORTEST: tl.constexpr, LONGEST: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.load(runs + tl.program_id(0) * RUN_WIDTH + RUN_ROW)
    if goes_on_from(rows, runs, drawn, tl.program_id(0)):
        tokens += row * CONTEXT
        length = tl.load(rows + row * ROW_WIDTH + ROW_LENGTH)
        merits = tl.zeros([SCAN], tl.int32)  # of a match: first its length, then where it ends
        for first in range(0, length - 1, SCAN):
            end = first + tl.arange(0, SCAN)
            same, matched = end < length - 1, tl.zeros([SCAN], tl.int32)
            for back in tl.static_range(LONGEST):
                inside = (end < length - 1) & (end >= back)
                last = tl.load(tokens + length - 1 - back, length > back, -2)
                same &= tl.load(tokens + end - back, inside, -1) == last
                matched += same.to(tl.int32)
            merits = tl.maximum(merits, tl.where(matched >= SHORTEST, matched * CONTEXT + end, 0))
        best, ahead = tl.max(merits), tl.arange(0, 16)
        start = best % CONTEXT + 1
        found = (ahead < DRAFTS) & (best > 0)
        drafts = tl.load(tokens + start + ahead % tl.maximum(length - start, 1), found, 0)
        tl.store(tokens + length + ahead, drafts, (ahead < DRAFTS) & (length + ahead < CONTEXT))
