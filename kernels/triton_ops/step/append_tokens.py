"""The end of a step: append each row's draws, and check its drafts (`kernels/drafts.py`).

One program has a row's first run, and with it the runs of its drafts. With no speculation a row
has one run, so the kernel that draws its token also appends it, from the same parts.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.columns import (
    DRAWN_FINISH,
    DRAWN_GUESSED,
    DRAWN_TOKEN,
    DRAWN_WIDTH,
    FINISH_LENGTH,
    FINISH_STOP,
    NON_FINITE,
    ROW_COMPUTED,
    ROW_DONE,
    ROW_GRID,
    ROW_LENGTH,
    ROW_LIMIT,
    ROW_STOP_IDS,
    ROW_WIDTH,
    RUN_COUNT,
    RUN_DRAFTS,
    RUN_OFFSET,
    RUN_ROW,
    RUN_WIDTH,
)


@triton.jit
def append_tokens(rows, runs, tokens, drawn, CONTEXT: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    run = runs + tl.program_id(0) * RUN_WIDTH
    row = rows + tl.load(run + RUN_ROW) * ROW_WIDTH
    tokens += tl.load(run + RUN_ROW) * CONTEXT
    drawn += tl.program_id(0) * DRAWN_WIDTH
    if (tl.load(run + RUN_OFFSET) == 0) & (tl.load(row + ROW_DONE) == 0):
        computed = tl.load(row + ROW_COMPUTED) + tl.load(run + RUN_COUNT)
        length, endings, finish = tl.load(row + ROW_LENGTH), load_endings(row), 0
        goes_on, grid = computed == length, tl.load(row + ROW_GRID)
        for offset in range(tl.load(run + RUN_DRAFTS) + 1):
            entry = drawn + offset * DRAWN_WIDTH
            token, guess = tl.load(entry + DRAWN_TOKEN), tl.load(tokens + length, goes_on, -1)
            tl.debug_barrier()  # every thread must have read what one of them now changes
            if (token == NON_FINITE) & (goes_on | (offset == 0)):  # a wrong draft's does no harm
                finish, goes_on = FINISH_STOP, token != NON_FINITE
            elif goes_on:
                finish = append(tokens, length, token, endings, entry)
                computed = length
                length += 1
                goes_on = (token == guess) & (finish == 0) & (length % grid >= 2)
                tl.store(entry + DRAWN_GUESSED, tl.where(goes_on & (offset == 0), 1, 0))
            else:
                tl.store(entry + DRAWN_TOKEN, -1)
        store_progress(row, computed, length, finish)


@triton.jit
def load_endings(row):
    stop_ids = tl.load(row + ROW_STOP_IDS + tl.arange(0, ROW_WIDTH - ROW_STOP_IDS))
    return tl.load(row + ROW_LIMIT), stop_ids


@triton.jit
def append(tokens, length, token, endings, entry):
    """Append a token to its row. Return its `Finish`, and write that to its entry of `drawn`."""
    limit, stop_ids = endings
    tl.store(tokens + length, token)
    finish = tl.where(length + 1 == limit, FINISH_LENGTH, 0)
    finish = tl.where(tl.max((stop_ids == token).to(tl.int32)) > 0, FINISH_STOP, finish)
    tl.store(entry + DRAWN_FINISH, finish)
    return finish


@triton.jit
def store_progress(row, computed, length, finish):
    tl.store(row + ROW_COMPUTED, computed)
    tl.store(row + ROW_LENGTH, length)
    tl.store(row + ROW_DONE, tl.where(finish != 0, 1, 0))


@triton.jit
def position_drawn(rows, runs, drawn, run):
    """Find where a run's token lies in its row, once it has been appended."""
    own, later = runs + run * RUN_WIDTH, tl.arange(0, 32)
    in_row = later <= tl.load(own + RUN_DRAFTS) - tl.load(own + RUN_OFFSET)
    kept = tl.load(drawn + (run + later) * DRAWN_WIDTH + DRAWN_TOKEN, in_row, -1) >= 0
    length = tl.load(rows + tl.load(own + RUN_ROW) * ROW_WIDTH + ROW_LENGTH)
    return length - tl.sum(kept.to(tl.int32))


@triton.jit
def goes_on_from(rows, runs, drawn, run):
    """Tell whether this is the first run of a row that has just drawn, and is not done."""
    own = runs + run * RUN_WIDTH
    live = tl.load(rows + tl.load(own + RUN_ROW) * ROW_WIDTH + ROW_DONE) == 0
    drew = tl.load(drawn + run * DRAWN_WIDTH + DRAWN_TOKEN) >= 0
    return live & drew & (tl.load(own + RUN_OFFSET) == 0)
