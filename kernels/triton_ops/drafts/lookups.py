"""The ops of `LookupOps` as Triton launches. They read and write pinned host memory themselves."""

import numpy as np
import triton
import triton.language as tl

from sluice.kernels.drafts import FIRST_RECORD
from sluice.kernels.reference.suffix import WAYS
from sluice.kernels.runtime.base import Pointer, Runtime
from sluice.kernels.state.rows import Rows
from sluice.kernels.triton_ops.drafts import ngram, suffix
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.step.columns import (
    ROW_COMPUTED,
    ROW_DONE,
    ROW_WIDTH,
    RUN_OFFSET,
    RUN_ROW,
    RUN_WIDTH,
)

PROMPT_PROGRAMS = 256  # for each prompt


@triton.jit
def _list_drafts(out, rows, runs, tokens, CONTEXT: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    run = runs + tl.program_id(0) * RUN_WIDTH
    row = tl.load(run + RUN_ROW)
    position = tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED) + tl.load(run + RUN_OFFSET)
    live = tl.load(rows + row * ROW_WIDTH + ROW_DONE) == 0
    tl.store(out + tl.program_id(0), tl.load(tokens + row * CONTEXT + position, live, 0))


class TritonLookups:
    """Launches the kernels that look drafts up, and owns the index of suffixes."""

    def __init__(self, runtime: Runtime, launch: Launcher, rows: Rows) -> None:
        self._launch, self._context, self._own = (
            launch,
            rows.bounds.context,
            rows.bounds.speculation,
        )
        self._rows, self._runs, self._tokens, self._drawn, scopes = (
            rows.tables[name].pointer for name in ("rows", "runs", "tokens", "drawn", "scopes")
        )
        self._corpus: suffix.Corpus | None = None
        if self._own.method == "suffix":
            words = 2 * self._own.history, 2 * self._own.history * WAYS * 2
            fix = "Lower suffix_decoding_max_cached_tokens in --speculative-config."
            runtime.device.require(4 * sum(words), "the index of suffixes", fix)
            records, entries = (runtime.zeros([size], "int32") for size in words)
            sizes = map(tl.constexpr, (self._own.history, self._context))
            self._corpus = suffix.Corpus(records, entries, self._tokens, scopes, *sizes)

    def compile(self) -> None:
        if not self._own.tokens:
            return
        self.list_drafts(np.zeros(1, np.int32))
        if self._own.method == "ngram":
            self.follow_ngrams(1)
        elif self._own.method == "suffix":
            self.learn_prompts(np.array([[0, 0, 1, 0]], np.int32), FIRST_RECORD)
            self.learn_draws(1, FIRST_RECORD)
            self.follow_suffixes(1, FIRST_RECORD, 1)

    def list_drafts(self, out: np.ndarray) -> None:
        self._launch(
            _list_drafts, (len(out),), Pointer(out.ctypes.data, "int32"), self._rows, self._runs,
            self._tokens, self._context, num_warps=1,
        )  # fmt: skip

    def follow_ngrams(self, runs: int) -> None:
        self._launch(
            ngram.follow_ngrams, (runs,), self._rows, self._runs, self._tokens, self._drawn,
            self._context, self._own.tokens, self._own.shortest, self._own.longest, num_warps=8,
        )  # fmt: skip

    def learn_prompts(self, spans: np.ndarray, record: int) -> None:
        grid = min(int(spans[:, 2].max()), PROMPT_PROGRAMS), len(spans)
        listed = Pointer(spans.ctypes.data, "int32")
        self._launch(suffix.learn_prompts, grid, self._corpus, listed, record, num_warps=1)

    def learn_draws(self, runs: int, record: int) -> None:
        tables = self._corpus, self._rows, self._runs, self._drawn
        self._launch(suffix.learn_draws, (runs,), *tables, record, num_warps=1)

    def follow_suffixes(self, runs: int, record: int, depth: int) -> None:
        tables = self._corpus, self._rows, self._runs, self._drawn
        self._launch(suffix.follow_suffixes, (runs,), *tables, record, depth, num_warps=1)
