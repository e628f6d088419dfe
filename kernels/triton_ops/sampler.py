"""The seeded sampler, which `draw.py` defines. Greedy, filtered and plain rows share its launches.

adjust        adjusted rows only: their logits, changed, in fp32
_summarize    every chunk of every row, in one read of the logits
find_cuts     filtered rows only: the pivot of min-p, top-k and top-p
_weigh_kept   filtered rows only: each chunk's mass again, over the kept tokens
_draw         a chunk, a token within it, and its logprob
settle        the rows' new state, and their drafts

A kernel that no row of the step needs is not launched.
"""

import triton
import triton.language as tl

from sluice.kernels.rows import Bounds
from sluice.kernels.runtime.base import DType, Pointer, Runtime, Tensor
from sluice.kernels.tables import Tables
from sluice.kernels.triton_ops.adjust import adjust
from sluice.kernels.triton_ops.columns import (
    DRAWN_TOKEN,
    DRAWN_WIDTH,
    MODE_PROCESSED,
    MODE_RAW,
    ROW_CHOICE,
    ROW_COMPUTED,
    ROW_DONE,
    ROW_LENGTH,
    ROW_MODE,
    ROW_SEED_HIGH,
    ROW_SEED_LOW,
    ROW_TOP_LOGPROBS,
    RUN_COUNT,
    RUN_OFFSET,
    RUN_WIDTH,
)
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.logits import (
    ABSENT,
    CHUNK,
    DRAWN,
    GROUP,
    REPORTED,
    add_up,
    clamp,
    is_kept,
    load_cut,
    load_logits,
    load_summary,
    row_of,
    sampling_of,
    source_of,
    summary_of,
)
from sluice.kernels.triton_ops.logprobs import report, score
from sluice.kernels.triton_ops.settle import settle
from sluice.kernels.triton_ops.top_filter import find_cuts

SIGNIFICANT_BITS = {"bfloat16": 16, "float16": 20, "float32": 32}  # once widened to fp32; even


@triton.jit
def _summarize(
    logits, adjusted, summary, maxima, rows, runs,
    VOCAB: tl.constexpr, EXACT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    chunk, run = tl.program_id(0), tl.program_id(1)
    GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    group = chunk * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    row = row_of(rows, runs, run)
    source = source_of(logits, adjusted, row, run, VOCAB)
    x = load_logits(source, ids, ids < VOCAB)
    _, filtered, scale = sampling_of(row)
    group_best = tl.max(x, 1)
    best = tl.max(group_best)
    mass = tl.log(add_up(tl.exp((x - best) * scale), EXACT))
    bests, masses = summary_of(summary, run, DRAWN, VOCAB)
    tl.store(bests + chunk, best)
    tl.store(masses + chunk, mass)
    if filtered:
        tl.store(maxima + run * GROUPS + group, group_best, group < GROUPS)
    if (tl.load(row + ROW_MODE) == MODE_RAW) & (source[2] | (scale != 1)):
        if source[2]:
            x = clamp(tl.load(source[0] + ids, ids < VOCAB, 0).to(tl.float32), ids < VOCAB)
            best = tl.max(x)
        mass = tl.log(add_up(tl.exp(x - best), EXACT))
    bests, masses = summary_of(summary, run, REPORTED, VOCAB)
    tl.store(bests + chunk, best)
    tl.store(masses + chunk, mass)


@triton.jit
def _weigh_kept(
    logits, adjusted, summary, cuts, rows, runs, VOCAB: tl.constexpr, OVERLAP: tl.constexpr
):
    await_inputs(OVERLAP)
    chunk, run = tl.program_id(0), tl.program_id(1)
    row = row_of(rows, runs, run)
    _, filtered, scale = sampling_of(row)
    if filtered:
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        x = load_logits(source_of(logits, adjusted, row, run, VOCAB), ids, ids < VOCAB)
        bests, masses = summary_of(summary, run, DRAWN, VOCAB)
        weights = tl.exp((x - tl.load(bests + chunk)) * scale)
        mass = tl.log(tl.sum(tl.where(is_kept(x, ids, load_cut(cuts, run)), weights, 0.0)))
        tl.store(masses + chunk, mass)
        _bests, masses = summary_of(summary, run, REPORTED, VOCAB)
        tl.store(masses + chunk, mass, tl.load(row + ROW_MODE) == MODE_PROCESSED)


@triton.jit
def _draw(
    logits, adjusted, summary, cuts, rows, runs, drawn,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr, EXACT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    run = tl.program_id(0)
    row = row_of(rows, runs, run)
    source = source_of(logits, adjusted, row, run, VOCAB)
    drawn += run * DRAWN_WIDTH
    live, length = tl.load(row + ROW_DONE) == 0, tl.load(row + ROW_LENGTH)
    computed = tl.load(row + ROW_COMPUTED) + tl.load(runs + run * RUN_WIDTH + RUN_COUNT)
    greedy, filtered, scale = sampling_of(row)
    position = length + tl.load(runs + run * RUN_WIDTH + RUN_OFFSET)
    if live & (computed == length):
        chunk_best, chunk_mass = load_summary(summary, run, DRAWN, VOCAB, PADDED_CHUNKS)
        report_best, report_mass = load_summary(summary, run, REPORTED, VOCAB, PADDED_CHUNKS)
        best, cut = tl.max(chunk_best), load_cut(cuts, run)

        noise = _gumbel(row, tl.arange(0, PADDED_CHUNKS), position, 0)
        merit = (chunk_best - best) * scale + chunk_mass + noise
        first = tl.argmax(tl.where(greedy, chunk_best, merit), 0) * CHUNK
        ids = first + tl.arange(0, CHUNK)
        x = load_logits(source, ids, ids < VOCAB)
        allowed = (ids < VOCAB) & (is_kept(x, ids, cut) | (filtered == 0))
        merits = (x - best) * scale + _gumbel(row, ids, position, 1)
        merits = tl.where(allowed, merits, -float("inf"))
        token = first + tl.argmax(tl.where(greedy, x, merits), 0)
        tl.store(drawn + DRAWN_TOKEN, token)

        mode = tl.load(row + ROW_MODE)
        report(
            drawn, (source[0], source[1], source[2] & (mode != MODE_RAW)), token,
            tl.load(row + ROW_TOP_LOGPROBS), report_best, report_mass,
            tl.where(mode == MODE_RAW, 1.0, scale),
            (tl.where(filtered & (mode == MODE_PROCESSED), cut[0], ABSENT), cut[1]),
            VOCAB, PADDED_CHUNKS, EXACT,
        )  # fmt: skip
    else:
        tl.store(drawn + DRAWN_TOKEN, -1)


@triton.jit
def _gumbel(row, index, position, LEVEL: tl.constexpr):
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
    def __init__(
        self,
        runtime: Runtime,
        launch: Launcher,
        tables: Tables,
        bounds: Bounds,
        vocab: int,
        dtype: DType,
        deterministic: bool = False,
    ) -> None:
        self.exact = deterministic  # so that scoring, laid out otherwise, finds the same masses
        self.launch = launch
        self.tables = tables
        self.context = bounds.context
        self.speculation = bounds.speculation
        self.bits = SIGNIFICANT_BITS[dtype]
        self.chunks, groups = triton.cdiv(vocab, CHUNK.value), triton.cdiv(vocab, GROUP.value)
        self.padded_chunks = max(triton.next_power_of_2(self.chunks), 2)
        runtime.device.require(4 * bounds.runs * vocab, "the sampler", "Lower --max-num-seqs.")
        self.adjusted = runtime.zeros([bounds.runs, vocab], "float32")
        self.summary = runtime.zeros([bounds.runs, 2, 2, self.chunks], "float32")
        self.maxima = runtime.zeros([bounds.runs, groups], "float32")
        self.listed = runtime.zeros([bounds.runs, groups], "int32")
        self.cuts = runtime.zeros([bounds.runs, 2], "int32")

    def __call__(self, logits: Tensor, filtered: bool) -> None:
        (count, vocab), launch, padded = logits.shape, self.launch, self.padded_chunks
        rows, runs, tokens, drawn = self._pointers("rows", "runs", "tokens", "drawn")
        inputs, cuts, exact = (logits, self.adjusted, self.summary), self.cuts, self.exact
        launch(_summarize, (self.chunks, count), *inputs, self.maxima, rows, runs, vocab, exact)
        if filtered:
            launch(
                find_cuts, (count,), *inputs, self.maxima, self.listed, cuts, rows, runs,
                vocab, padded, self.bits, num_warps=16,
            )  # fmt: skip
            launch(_weigh_kept, (self.chunks, count), *inputs, cuts, rows, runs, vocab)
        launch(_draw, (count,), *inputs, cuts, rows, runs, drawn, vocab, padded, exact, num_warps=8)
        launch(
            settle, (count,), rows, runs, tokens, drawn, self.context, *self.speculation,
            num_warps=8 if self.speculation.tokens else 1,
        )  # fmt: skip

    def adjust(self, logits: Tensor) -> None:
        count, vocab = logits.shape
        tables = self._pointers("rows", "runs", "tokens", "biases", "masks", "mask_lines")
        self.launch(
            adjust, (self.chunks, count), logits, self.adjusted, *tables, vocab, self.context
        )

    def score(self, logits: Tensor, first: int) -> None:
        count, vocab = logits.shape
        self.launch(
            score, (count,), logits, self.adjusted, *self._pointers("targets", "scores"), first,
            vocab, self.padded_chunks, EXACT=self.exact, num_warps=8,
        )  # fmt: skip

    def _pointers(self, *names: str) -> list[Pointer]:
        return [self.tables[name].pointer for name in names]
