"""Bias, penalties, min_tokens and a grammar's mask, applied to a copy of a row's logits in fp32.

    logits, adjusted  [runs, vocabulary]
    biases            [rows, MAX_LOGIT_BIAS, 2]: an id and its bias
    masks             [runs, vocabulary / 32]: a bit a token; mask_indices [runs] picks one, or -1

A program has one chunk of the vocabulary. It scans the row's biases and tokens for those that fall
in its chunk, and scatters them there, with its own output as the scratch. So penalties keep no
counts between steps, and the scan reads well under 1% of what attention does for the same tokens.
"""

import triton
import triton.language as tl

from sluice.kernels.reference import draw
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.sampling.logits import (
    CHUNK,
    FLOOR,
    TOO_EARLY,
    clamp,
    is_adjusted,
    load_float,
)
from sluice.kernels.triton_ops.step.columns import (
    BIASES_WIDTH,
    ROW_DONE,
    ROW_FREQUENCY,
    ROW_LENGTH,
    ROW_MIN_LENGTH,
    ROW_NUM_BIASES,
    ROW_PENALISED,
    ROW_PRESENCE,
    ROW_PROMPT_LENGTH,
    ROW_REPETITION,
    ROW_STOP_IDS,
    ROW_WIDTH,
    RUN_OFFSET,
    RUN_ROW,
    RUN_WIDTH,
)

LOWEST_ALLOWED = tl.constexpr(draw.LOWEST_ALLOWED)
IN_PROMPT = tl.constexpr(1 << 30)  # a flag above a token's count in the output
SCAN = tl.constexpr(1024)


@triton.jit
def adjust(
    logits, adjusted, rows, runs, tokens, biases, masks, mask_indices,
    VOCAB: tl.constexpr, CONTEXT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    first, run = tl.program_id(0) * CHUNK, tl.program_id(1)
    index = tl.load(runs + run * RUN_WIDTH + RUN_ROW)
    row = rows + index * ROW_WIDTH
    if is_adjusted(row) & (tl.load(row + ROW_DONE) == 0):
        # The drafts before this run count as drawn: it is kept only if they are.
        length = tl.load(row + ROW_LENGTH) + tl.load(runs + run * RUN_WIDTH + RUN_OFFSET)
        ids = first + tl.arange(0, CHUNK)
        inside = ids < VOCAB
        adjusted += run.to(tl.int64) * VOCAB
        scratch = adjusted.to(tl.pointer_type(tl.int32))
        x = tl.load(logits + run.to(tl.int64) * VOCAB + ids, inside, 0).to(tl.float32)
        x = clamp(x, inside)
        if tl.load(row + ROW_NUM_BIASES) > 0:
            x += _spread_biases(scratch, row, biases + index * BIASES_WIDTH, first, ids, inside)
        if tl.load(row + ROW_PENALISED) != 0:
            tally = _tally(scratch, row, tokens + index * CONTEXT, length, first, ids, inside)
            x = _penalise(x, tally, row)
        x = tl.where(x > LOWEST_ALLOWED, x, LOWEST_ALLOWED)
        if length < tl.load(row + ROW_MIN_LENGTH):
            for column in range(ROW_STOP_IDS, ROW_WIDTH):
                x = tl.where(ids == tl.load(row + column), TOO_EARLY, x)
        mask = tl.load(mask_indices + run)
        if mask >= 0:
            words = tl.load(masks + mask * ((VOCAB + 31) // 32) + ids // 32, inside, 0)
            x = tl.where((words >> (ids % 32)) & 1 != 0, x, FLOOR)
        tl.store(adjusted + ids, x, inside)


@triton.jit
def _spread_biases(scratch, row, biases, first, ids, inside):
    _clear(scratch, ids, inside)
    entry = tl.arange(0, BIASES_WIDTH // 2)
    token = tl.load(biases + 2 * entry, entry < tl.load(row + ROW_NUM_BIASES), -1)
    ours = (token >= first) & (token < first + CHUNK)
    tl.store(scratch + token, tl.load(biases + 2 * entry + 1, ours, 0), ours)
    return _read_back(scratch, ids, inside).to(tl.float32, bitcast=True)


@triton.jit
def _tally(scratch, row, tokens, length, first, ids, inside):
    _clear(scratch, ids, inside)
    prompt_length = tl.load(row + ROW_PROMPT_LENGTH)
    for start in range(0, length, SCAN):
        position = start + tl.arange(0, SCAN)
        token = tl.load(tokens + position, position < length, -1)
        ours = (token >= first) & (token < first + CHUNK)
        tl.atomic_or(scratch + token, IN_PROMPT, ours & (position < prompt_length), "relaxed")
        tl.atomic_add(scratch + token, 1, ours & (position >= prompt_length), "relaxed")
    return _read_back(scratch, ids, inside)


@triton.jit
def _penalise(x, tally, row):
    repetition = load_float(row + ROW_REPETITION)
    x = tl.where(tally != 0, tl.where(x > 0, x / repetition, x * repetition), x)
    count = (tally & (IN_PROMPT - 1)).to(tl.float32)
    penalty = load_float(row + ROW_PRESENCE) + load_float(row + ROW_FREQUENCY) * count
    return tl.where(count > 0, x - penalty, x)


@triton.jit
def _clear(scratch, ids, inside):
    tl.store(scratch + ids, 0, inside)
    tl.debug_barrier()


@triton.jit
def _read_back(scratch, ids, inside):
    tl.debug_barrier()
    values = tl.load(scratch + ids, inside, 0, cache_modifier=".cg")  # atomics pass by the L1 cache
    tl.debug_barrier()
    return values
