"""The tables that tell the delta net's kernels their work. A span is a row's runs in one step.

    positions   | held from earlier steps | this step's tokens and drafts |
                0, the row's grid line    held                           end

The host knows no position for sure, so it gives a span room for the most chunks that it can touch,
and the kernels find `held` in the row state. The tables then serve a step that repeats its runs.
"""

from enum import IntEnum

import numpy as np
import triton
import triton.language as tl

from sluice.kernels.mixers.delta import TAPS
from sluice.kernels.state import rows
from sluice.kernels.state.rows import Step, expand
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH


class SpanColumn(IntEnum):
    """The columns of the table of spans. Prefills come first, as they take longest."""

    ROW = 0
    TOKEN = 1  # its first, among the step's
    COUNT = 2  # without drafts
    DRAFTS = 3
    CHUNK = 4  # its first, in the buffers by chunk
    WIDTH = 5


GRID, TAIL = tl.constexpr(rows.GRID), tl.constexpr(TAPS - 1)
SPAN_ROW, SPAN_TOKEN, SPAN_COUNT, SPAN_DRAFTS, SPAN_CHUNK, SPAN_WIDTH = (
    tl.constexpr(column.value) for column in SpanColumn
)
PREFILLS, SPANS, CHUNKS = map(tl.constexpr, range(3))  # the entries of the table of totals


def most_chunks(tokens: int, spans: int) -> int:
    return min((tokens + spans * 2 * (rows.GRID - 1)) // rows.GRID, tokens)


def plan_spans(step: Step) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Make a step's tables: the totals, the spans, and each chunk's span."""
    firsts = np.flatnonzero(np.broadcast_to(step.offsets, step.rows.shape) == 0)
    firsts = firsts[np.argsort(-step.counts[firsts], kind="stable")]
    counts, drafts = step.counts[firsts], np.broadcast_to(step.drafts, step.rows.shape)[firsts]
    chunks = (counts + 2 * (rows.GRID - 1)) // rows.GRID
    columns = step.rows[firsts], step.starts[firsts], counts, drafts, np.cumsum(chunks) - chunks
    owners, _ = expand(chunks)
    return [int((counts > 1).sum()), len(firsts), len(owners)], np.stack(columns, axis=1), owners


@triton.jit
def load_span(spans, index, states):
    """Load a span's row, the step's token that would lie at its line, held, end and first chunk.

    It ends before the drafts that `row_states.py` rejects. In a row that is done, end is 0.
    """
    span = spans + index * SPAN_WIDTH
    row = tl.load(span + SPAN_ROW)
    held = tl.load(states + row * ROW_WIDTH + ROW_COMPUTED) % GRID
    drafts = tl.minimum(tl.load(span + SPAN_DRAFTS), tl.maximum(GRID - 2 - held, 0))
    end = held + tl.load(span + SPAN_COUNT) + drafts
    end = tl.where(tl.load(states + row * ROW_WIDTH + ROW_DONE) == 0, end, 0)
    origin = tl.load(span + SPAN_TOKEN) - held
    return row.to(tl.int64), origin.to(tl.int64), held, end, tl.load(span + SPAN_CHUNK)


@triton.jit
def find_chunk(mixed, spilled, row, chunk, first, CHANNELS: tl.constexpr):
    """Point to a chunk's convolved tokens. A span's first chunk is the row's own, and lasts."""
    own, later = mixed + row * GRID * CHANNELS, spilled + tl.cast(chunk, tl.int64) * GRID * CHANNELS
    return tl.where(chunk == first, own, later)
