"""The seeded sampler, which `draw.py` defines. Greedy, filtered and plain rows share its launches.

_summarize    every chunk of every row, in one read of the logits
find_cuts     filtered rows only: the pivot of top-k and top-p
_weigh_kept   filtered rows only: each chunk's mass again, over the kept tokens
_draw         a chunk, a token within it, its logprob, and the row's new state
"""

import triton
import triton.language as tl

from sluice.kernels import draw
from sluice.kernels.rows import Bounds
from sluice.kernels.runtime.base import DType, Runtime, Tensor
from sluice.kernels.tables import Tables
from sluice.kernels.triton_ops.columns import (
    DRAWN_FINISH,
    DRAWN_LOGPROB,
    DRAWN_TOKEN,
    DRAWN_TOP_LOGPROBS,
    DRAWN_TOP_TOKENS,
    DRAWN_WIDTH,
    FINISH_LENGTH,
    FINISH_STOP,
    ROW_CHOICE,
    ROW_COMPUTED,
    ROW_DONE,
    ROW_LENGTH,
    ROW_LIMIT,
    ROW_SEED_HIGH,
    ROW_SEED_LOW,
    ROW_STOP_IDS,
    ROW_TOP_LOGPROBS,
    ROW_WIDTH,
    RUN_COUNT,
    RUN_ROW,
    RUN_WIDTH,
)
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.logits import (
    ABSENT,
    CHUNK,
    GROUP,
    is_kept,
    load_logits,
    load_summary,
    row_of,
    sampling_of,
)
from sluice.kernels.triton_ops.top_filter import find_cuts

LOWEST_LOGPROB = tl.constexpr(draw.LOWEST_LOGPROB)
SIGNIFICANT_BITS = {"bfloat16": 16, "float16": 20, "float32": 32}  # once widened to fp32; even


@triton.jit
def _summarize(logits, summary, maxima, rows, runs, VOCAB: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    chunk, chunks, run = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    group = chunk * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x = load_logits(logits + run.to(tl.int64) * VOCAB, ids, ids < VOCAB)
    _, filtered, scale = sampling_of(row_of(rows, runs, run))
    group_best = tl.max(x, 1)
    best = tl.max(group_best)
    summary += run * 3 * chunks + chunk
    tl.store(summary, best)
    tl.store(summary + chunks, tl.log(tl.sum(tl.exp(x - best))))
    tl.store(summary + 2 * chunks, tl.log(tl.sum(tl.exp((x - best) * scale))))
    if filtered:
        tl.store(maxima + run * GROUPS + group, group_best, group < GROUPS)


@triton.jit
def _weigh_kept(logits, summary, cuts, rows, runs, VOCAB: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    chunk, chunks, run = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    _, filtered, scale = sampling_of(row_of(rows, runs, run))
    if filtered:
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        x = load_logits(logits + run.to(tl.int64) * VOCAB, ids, ids < VOCAB)
        summary += run * 3 * chunks + chunk
        weights = tl.where(is_kept(x, ids, cuts, run), tl.exp((x - tl.load(summary)) * scale), 0.0)
        tl.store(summary + 2 * chunks, tl.log(tl.sum(weights)))


@triton.jit
def _draw(
    logits, summary, cuts, rows, runs, tokens, drawn,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr, CONTEXT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    run = tl.program_id(0)
    row = row_of(rows, runs, run)
    logits += run.to(tl.int64) * VOCAB
    drawn += run * DRAWN_WIDTH
    live, length = tl.load(row + ROW_DONE) == 0, tl.load(row + ROW_LENGTH)
    computed = tl.load(row + ROW_COMPUTED) + tl.load(runs + run * RUN_WIDTH + RUN_COUNT)
    greedy, filtered, scale = sampling_of(row)
    tl.debug_barrier()  # every thread must have read the row before one of them changes it
    tl.store(row + ROW_COMPUTED, computed, live)
    if live & (computed == length):
        chunk_best, raw_mass, kept_mass = load_summary(summary, run, VOCAB, PADDED_CHUNKS)
        best = tl.max(chunk_best)
        log_total = tl.log(tl.sum(tl.exp(chunk_best - best + raw_mass)))

        noise = _gumbel(row, tl.arange(0, PADDED_CHUNKS), length, 0)
        merit = (chunk_best - best) * scale + kept_mass + noise
        first = tl.argmax(tl.where(greedy, chunk_best, merit), 0) * CHUNK
        ids = first + tl.arange(0, CHUNK)
        x = load_logits(logits, ids, ids < VOCAB)
        allowed = (ids < VOCAB) & (is_kept(x, ids, cuts, run) | (filtered == 0))
        merits = tl.where(allowed, (x - best) * scale + _gumbel(row, ids, length, 1), -float("inf"))
        token = first + tl.argmax(tl.where(greedy, x, merits), 0)

        logit = tl.max(tl.where(ids == token, x, ABSENT))
        tl.store(drawn + DRAWN_TOKEN, token)
        tl.store(drawn + DRAWN_LOGPROB, _logprob_bits(logit, best, log_total))
        _top_logprobs(logits, drawn, row, chunk_best, best, log_total, VOCAB, PADDED_CHUNKS)
        tl.store(tokens + tl.load(runs + run * RUN_WIDTH + RUN_ROW) * CONTEXT + length, token)
        tl.store(drawn + DRAWN_FINISH, _lengthen(row, token, length + 1))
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


@triton.jit
def _logprob_bits(logit, best, log_total):
    return tl.maximum(logit - best - log_total, LOWEST_LOGPROB).to(tl.int32, bitcast=True)


@triton.jit
def _top_logprobs(
    logits, drawn, row, chunk_best, best, log_total,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr,
):  # fmt: skip
    """Take the best token that is left, and lower its chunk's best to the next one there."""
    last_logit, last_token = best, -1
    for rank in range(tl.load(row + ROW_TOP_LOGPROBS)):
        chunk = tl.argmax(chunk_best, 0)
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        x = load_logits(logits, ids, ids < VOCAB)
        x = tl.where((x < last_logit) | ((x == last_logit) & (ids > last_token)), x, ABSENT)
        last_logit, last_token = tl.max(x), chunk * CHUNK + tl.argmax(x, 0)
        tl.store(drawn + DRAWN_TOP_TOKENS + rank, last_token)
        tl.store(drawn + DRAWN_TOP_LOGPROBS + rank, _logprob_bits(last_logit, best, log_total))
        runner_up = tl.max(tl.where(ids == last_token, ABSENT, x))
        chunk_best = tl.where(tl.arange(0, PADDED_CHUNKS) == chunk, runner_up, chunk_best)


@triton.jit
def _lengthen(row, token, length):
    stop_ids = tl.load(row + ROW_STOP_IDS + tl.arange(0, ROW_WIDTH - ROW_STOP_IDS))
    finish = tl.where(length == tl.load(row + ROW_LIMIT), FINISH_LENGTH, 0)
    finish = tl.where(tl.max((stop_ids == token).to(tl.int32)) > 0, FINISH_STOP, finish)
    tl.store(row + ROW_LENGTH, length)
    tl.store(row + ROW_DONE, (finish != 0).to(tl.int32))
    return finish


class Sampler:
    def __init__(
        self,
        runtime: Runtime,
        launch: Launcher,
        tables: Tables,
        bounds: Bounds,
        vocab: int,
        dtype: DType,
    ) -> None:
        self.launch = launch
        self.tables = tables
        self.context = bounds.context
        self.bits = SIGNIFICANT_BITS[dtype]
        self.chunks, groups = triton.cdiv(vocab, CHUNK.value), triton.cdiv(vocab, GROUP.value)
        self.summary = runtime.zeros([bounds.runs, 3, self.chunks], "float32")
        self.maxima = runtime.zeros([bounds.runs, groups], "float32")
        self.listed = runtime.zeros([bounds.runs, groups], "int32")
        self.cuts = runtime.zeros([bounds.runs, 2], "int32")

    def __call__(self, logits: Tensor) -> None:
        (count, vocab), launch, summary, cuts = logits.shape, self.launch, self.summary, self.cuts
        rows, runs, tokens, drawn = (
            self.tables[name].pointer for name in ["rows", "runs", "tokens", "drawn"]
        )
        padded = max(triton.next_power_of_2(self.chunks), 2)
        launch(_summarize, (self.chunks, count), logits, summary, self.maxima, rows, runs, vocab)
        launch(
            find_cuts, (count,), logits, summary, self.maxima, self.listed, cuts, rows, runs,
            vocab, padded, self.bits, num_warps=16,
        )  # fmt: skip
        launch(_weigh_kept, (self.chunks, count), logits, summary, cuts, rows, runs, vocab)
        launch(
            _draw, (count,), logits, summary, cuts, rows, runs, tokens, drawn,
            vocab, padded, self.context, num_warps=8,
        )  # fmt: skip
