"""The seeded sampler, which `draw.py` defines. Greedy, filtered and plain rows share its launches.

adjust         adjusted rows only: a copy of their logits, changed
_summarize     every chunk of every row, in one read of the logits
find_cuts      filtered rows only: the pivot of min-p, top-k and top-p
share_round    flat filtered rows only: the search for the pivot on many SMs, a launch a round
_weigh_kept    filtered rows only: each chunk's mass above the pivot, and its ties
_draw          a chunk, a token within it, and its logprob; with no speculation, the row's new state
append_tokens  with speculation: the rows' new state, as far as their drafts were right

The kernels for adjusted and for filtered rows are launched only in a step that has such a row.
"""

import triton
import triton.language as tl

from sluice.kernels.runtime.base import Pointer, Runtime, Tensor
from sluice.kernels.state.rows import Bounds
from sluice.kernels.state.tables import Tables
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.sampling.adjust import adjust
from sluice.kernels.triton_ops.sampling.kept_counts import kept_of, take_ties
from sluice.kernels.triton_ops.sampling.logits import (
    ABSENT,
    CHUNK,
    CUT_WIDTH,
    DRAWN,
    GROUP,
    REPORTED,
    add_up,
    clamp,
    is_finite,
    is_kept,
    load_cut,
    load_logits,
    load_summary,
    row_of,
    sampling_of,
    source_of,
    summary_of,
    weight_of,
)
from sluice.kernels.triton_ops.sampling.logprobs import report, report_ids, score
from sluice.kernels.triton_ops.sampling.pivots import ROUND_BITS, WAYS
from sluice.kernels.triton_ops.sampling.top_filter import SHARE, find_cuts, share_round
from sluice.kernels.triton_ops.step.append_tokens import (
    append,
    append_tokens,
    load_endings,
    store_progress,
)
from sluice.kernels.triton_ops.step.columns import (
    DRAWN_TOKEN,
    DRAWN_WIDTH,
    LOGPROB_IDS_WIDTH,
    MODE_PROCESSED,
    MODE_RAW,
    NON_FINITE,
    ROW_CHOICE,
    ROW_COMPUTED,
    ROW_DONE,
    ROW_LENGTH,
    ROW_MODE,
    ROW_NUM_LOGPROB_IDS,
    ROW_SEED_HIGH,
    ROW_SEED_LOW,
    ROW_TOP_LOGPROBS,
    RUN_COUNT,
    RUN_OFFSET,
    RUN_ROW,
    RUN_WIDTH,
)


@triton.jit
def _summarize(
    logits, adjusted, summary, peaks, maxima, rows, runs,
    VOCAB: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    chunk, run = tl.program_id(0), tl.program_id(1)
    GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    group = chunk * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    row = row_of(rows, runs, run)
    await_inputs(OVERLAP)
    source, mode = source_of(logits, adjusted, row, run, VOCAB), tl.load(row + ROW_MODE)
    _, filtered, scale = sampling_of(row)
    x = load_logits(source, ids, ids < VOCAB)
    group_best = tl.max(x, 1)
    best = tl.max(group_best)
    mass = tl.log(add_up(weight_of(x, best, scale)))
    bests, masses = summary_of(summary, run, DRAWN, VOCAB)
    tl.store(bests + chunk, best)
    tl.store(masses + chunk, mass)
    if filtered:
        tl.store(maxima + run * GROUPS + group, group_best, group < GROUPS)
    if source[2] | ((mode == MODE_RAW) & (scale != 1)):
        peak = best
        if source[2]:
            x = clamp(tl.load(source[0] + ids, ids < VOCAB, 0).to(tl.float32), ids < VOCAB)
            peak = tl.max(x)
            tl.store(peaks + run * tl.num_programs(0) + chunk, peak)
        if mode == MODE_RAW:
            best, mass = peak, tl.log(add_up(weight_of(x, peak, 1.0)))
    bests, masses = summary_of(summary, run, REPORTED, VOCAB)
    tl.store(bests + chunk, best)
    tl.store(masses + chunk, mass)


@triton.jit
def _weigh_kept(
    logits, adjusted, summary, cuts, kept, rows, runs, VOCAB: tl.constexpr, OVERLAP: tl.constexpr
):
    chunk, run = tl.program_id(0), tl.program_id(1)
    row = row_of(rows, runs, run)
    await_inputs(OVERLAP)
    source = source_of(logits, adjusted, row, run, VOCAB)
    best = tl.load(summary_of(summary, run, DRAWN, VOCAB)[0] + chunk)
    pivot = load_cut(cuts, run)[0]
    _, filtered, scale = sampling_of(row)
    mass, tied = 0.0, 0.0
    if filtered & (best >= pivot):
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        x = load_logits(source, ids, ids < VOCAB)
        mass = tl.sum(tl.where(x > pivot, weight_of(x, best, scale), 0.0))
        tied = tl.sum((x == pivot).to(tl.float32))
    masses, ties = kept_of(kept, run, VOCAB)
    tl.store(masses + chunk, mass)
    tl.store(ties + chunk, tied)


@triton.jit
def _draw(
    logits, adjusted, summary, peaks, cuts, kept, rows, runs, tokens, drawn,
    logprob_ids, id_logprobs,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr, CONTEXT: tl.constexpr,
    APPENDS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(0)
    row, own = row_of(rows, runs, run), runs + run * RUN_WIDTH
    count, offset = tl.load(own + RUN_COUNT), tl.load(own + RUN_OFFSET)
    tokens += tl.load(own + RUN_ROW) * CONTEXT
    drawn += run * DRAWN_WIDTH
    logprob_ids += tl.load(own + RUN_ROW) * LOGPROB_IDS_WIDTH
    await_inputs(OVERLAP)
    # These loads come before any branch, so that they all travel at once.
    chunk_best, chunk_mass = load_summary(summary, run, DRAWN, VOCAB, PADDED_CHUNKS)
    report_best, report_mass = load_summary(summary, run, REPORTED, VOCAB, PADDED_CHUNKS)
    chunk, chunks = tl.arange(0, PADDED_CHUNKS), (VOCAB + CHUNK - 1) // CHUNK
    chunk_peak = tl.load(peaks + run * chunks + chunk, chunk < chunks, ABSENT)
    live, length = tl.load(row + ROW_DONE) == 0, tl.load(row + ROW_LENGTH)
    computed, endings = tl.load(row + ROW_COMPUTED) + count, load_endings(row)
    mode, top_logprobs = tl.load(row + ROW_MODE), tl.load(row + ROW_TOP_LOGPROBS)
    num_ids = tl.load(row + ROW_NUM_LOGPROB_IDS)
    source = source_of(logits, adjusted, row, run, VOCAB)
    greedy, filtered, scale = sampling_of(row)
    tl.debug_barrier()  # every thread must have read the row before one of them changes it
    finite = is_finite(tl.where(source[2], chunk_peak, chunk_best))
    if live & finite & (computed == length):
        cut = tl.full([], ABSENT, tl.float32), tl.zeros([], tl.int32)
        if filtered:
            chunk_mass, cut = take_ties(
                source, kept, cuts, run, chunk_best, scale, VOCAB, PADDED_CHUNKS
            )
        best, position = tl.max(chunk_best), length + offset

        noise = gumbel(row, chunk, position, 0)
        merit = (chunk_best - best) * scale + chunk_mass + noise
        first = tl.argmax(tl.where(greedy, chunk_best, merit), 0) * CHUNK
        ids = first + tl.arange(0, CHUNK)
        x = load_logits(source, ids, ids < VOCAB)
        merits = (x - best) * scale + gumbel(row, ids, position, 1)
        merits = tl.where((ids < VOCAB) & is_kept(x, ids, cut), merits, -float("inf"))
        token = first + tl.argmax(tl.where(greedy, x, merits), 0)
        tl.store(drawn + DRAWN_TOKEN, token)

        reported = source[0], source[1], source[2] & (mode != MODE_RAW)
        softmax = report(
            drawn, reported, token, top_logprobs,
            report_best, tl.where(mode == MODE_PROCESSED, chunk_mass, report_mass),
            tl.where(mode == MODE_RAW, 1.0, scale),
            (tl.where(mode == MODE_PROCESSED, cut[0], ABSENT), cut[1]),
            VOCAB, PADDED_CHUNKS,
        )  # fmt: skip
        if num_ids > 0:
            report_ids(
                id_logprobs + run * LOGPROB_IDS_WIDTH, logprob_ids, num_ids, reported, softmax
            )
        if APPENDS:
            store_progress(row, length, length + 1, append(tokens, length, token, endings, drawn))
    else:
        tl.store(drawn + DRAWN_TOKEN, tl.where(live & ~finite, NON_FINITE, -1))
        if APPENDS:
            tl.store(row + ROW_COMPUTED, computed, live)
            tl.store(row + ROW_DONE, 1, live & ~finite)


@triton.jit
def gumbel(row, index, position, LEVEL: tl.constexpr):
    zeros = tl.zeros_like(index).to(tl.uint32)
    bits, _, _, _ = tl.philox_impl(
        index.to(tl.uint32),
        zeros + position.to(tl.uint32),
        zeros + tl.load(row + ROW_CHOICE).to(tl.uint32),
        zeros + LEVEL,
        tl.load(row + ROW_SEED_LOW).to(tl.uint32, bitcast=True),
        tl.load(row + ROW_SEED_HIGH).to(tl.uint32, bitcast=True),
    )
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


class Sampler:
    """Launches the kernels for sampling and prompt logprobs, and owns their scratch buffers."""

    def __init__(
        self,
        runtime: Runtime,
        launch: Launcher,
        tables: Tables,
        bounds: Bounds,
        vocab: int,
    ) -> None:
        self.launch = launch
        self.tables = tables
        self.context = bounds.context
        self.speculation = bounds.speculation
        self.chunks, groups = triton.cdiv(vocab, CHUNK.value), triton.cdiv(vocab, GROUP.value)
        self.padded_chunks = max(triton.next_power_of_2(self.chunks), 2)
        self.sharers = triton.cdiv(groups, SHARE.value)
        runtime.device.require(4 * bounds.runs * vocab, "the sampler", "Lower --max-num-seqs.")
        self.adjusted = runtime.zeros([bounds.runs, vocab], "float32")
        self.summary = runtime.zeros([bounds.runs, 2, 2, self.chunks], "float32")
        self.peaks = runtime.zeros([bounds.runs, self.chunks], "float32")
        self.maxima = runtime.zeros([bounds.runs, groups], "float32")
        self.listed = runtime.zeros([bounds.runs, groups], "int32")
        self.cuts = runtime.zeros([bounds.runs, CUT_WIDTH.value], "int32")
        self.shares = runtime.zeros([bounds.runs, self.sharers, WAYS.value], "float32")
        self.kept = runtime.zeros([bounds.runs, 2, self.chunks], "float32")
        self.last_logits: Tensor = None  # under graphs, all sizes are views of one buffer

    def __call__(self, logits: Tensor, filtered: bool) -> None:
        """Draw each due run's token, and append it to its row. Any row may be `filtered`."""
        (count, vocab), launch, self.last_logits = logits.shape, self.launch, logits
        rows, runs, tokens, drawn = self._pointers("rows", "runs", "tokens", "drawn")
        inputs = logits, self.adjusted, self.summary, self.peaks
        launch(_summarize, (self.chunks, count), *inputs, self.maxima, rows, runs, vocab)
        if filtered:
            self._filter(logits)
        launch(
            _draw, (count,), *inputs, self.cuts, self.kept, rows, runs, tokens, drawn,
            *self._pointers("logprob_ids", "id_logprobs"),
            vocab, self.padded_chunks, self.context, APPENDS=not self.speculation.tokens,
            num_warps=8,
        )  # fmt: skip
        if self.speculation.tokens:
            launch(append_tokens, (count,), rows, runs, tokens, drawn, self.context, num_warps=1)

    def adjust(self, logits: Tensor) -> None:
        count, vocab = logits.shape
        tables = self._pointers("rows", "runs", "tokens", "biases", "masks", "mask_indices")
        self.launch(
            adjust, (self.chunks, count), logits, self.adjusted, *tables, vocab, self.context
        )

    def score(self, logits: Tensor, first: int) -> None:
        (count, vocab), self.last_logits = logits.shape, logits
        self.launch(
            score, (count,), logits, self.adjusted, *self._pointers("targets", "scores"), first,
            vocab, self.padded_chunks, num_warps=8,
        )  # fmt: skip

    def _filter(self, logits: Tensor) -> None:
        (count, vocab), launch = logits.shape, self.launch
        source, tables = (logits, self.adjusted), self._pointers("rows", "runs")
        launch(
            find_cuts, (count,), *source, self.summary, self.maxima, self.listed, self.cuts,
            *tables, vocab, self.padded_chunks, num_warps=8,
        )  # fmt: skip
        rounds = triton.cdiv(32, ROUND_BITS) if self.sharers > 1 else 0
        for _ in range(rounds):
            launch(
                share_round, (self.sharers, count), *source, self.listed, self.shares, self.cuts,
                *tables, vocab, self.sharers, triton.next_power_of_2(self.sharers), num_warps=8,
            )  # fmt: skip
        launch(
            _weigh_kept, (self.chunks, count), *source, self.summary, self.cuts, self.kept,
            *tables, vocab,
        )  # fmt: skip

    def _pointers(self, *names: str) -> list[Pointer]:
        return [self.tables[name].pointer for name in names]
