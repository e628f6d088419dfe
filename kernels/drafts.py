"""The ops that make drafts, as protocols. `services/worker/drafters/` has the drafters over them.

A row's drafts are written past its end, in the table `tokens`. A step may then run some of them
too, each as a run of its own, and the sampler keeps their draws for as long as each equals the
draft that the next was computed from. A draw depends on the seed and the position alone
(`reference/draw.py`), so the output is the very one that the row would have made token by token.

Drafts must be the same on every rank, so no op's result may depend on a race.
"""

from typing import Any, Protocol

import numpy as np

from sluice.kernels.layers import Norm
from sluice.kernels.runtime.base import Tensor

FIRST_RECORD = 1 << 32  # so that Triton takes every record's number for an int64


class LookupOps(Protocol):
    """The ops that look drafts up in text. They are never captured.

    Their arrays are int32 in pinned host memory. `runs` is the number of the step's runs.
    """

    def compile(self) -> None:
        """Compile the kernels. Call it only within `Ops.compiling`."""

    def list_drafts(self, out: np.ndarray) -> None:
        """Before `sample`, list the draft that each run computes, in out [runs]."""

    def follow_ngrams(self, runs: int) -> None:
        """After `sample`, draft for each row that drew, from its text (`reference/ngram.py`)."""

    def learn_prompts(self, spans: np.ndarray, record: int) -> None:
        """After `stage`, add rows' tokens to the index of suffixes (`reference/suffix.py`).

        A line of `spans` is a row, a start, an end, and how far past `record` its records begin.
        """

    def learn_draws(self, runs: int, record: int) -> None:
        """After `sample`, add the tokens that were kept. Each run has a record, from this on."""

    def follow_suffixes(self, runs: int, record: int, depth: int) -> None:
        """Then make `depth` drafts for each row that drew. `record` is the first unused one."""


class HeadOps(Protocol):
    """The ops around a draft head's layer. All but `hold_progress` may be captured.

    A head takes a token's hidden state and the token after it, and guesses the one after that.
    Its passes run over the staged step's own tokens, so they share its slots and its attention's
    metadata.
    """

    def hold_progress(self) -> None:
        """Before the forward pass, note each row's COMPUTED and DONE."""

    def swap_progress(self) -> None:
        """Exchange those with the rows' own, so that a pass after `sample` has the same places."""

    def take_next_ids(self, batch: Any) -> None:
        """Replace each token's id by that of the token or draft after it."""

    def keep(self, x: Tensor, column: int, width: int, norm: Norm | None = None) -> None:
        """Copy hidden states, or their norm, to some columns of the head's features."""

    def features(self, tokens: int, width: int) -> Tensor:
        """Return what `keep` has put together."""

    def carried(self, tokens: int, width: int) -> Tensor:
        """Return for each token the head's own hidden state, from which it guessed the next one."""

    def join(self, left: Tensor, left_norm: Norm, right: Tensor, right_norm: Norm) -> Tensor:
        """Lay the norms of two tensors of one shape side by side."""

    def start_residual(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        """Copy x, or its norm, in fp32."""

    def choose(self, logits: Tensor, hidden: Tensor, columns: Tensor | None, first: bool) -> None:
        """Draw drafts from each run's logits, with the noise that the sampler will use.

        A run at position p guesses the token at p + 2. That is written, and its hidden state
        carried, if it is the row's `first` draft, or else a later one that the step runs.
        `columns` has each token's column of the logits, or -1, if they are not of all tokens.
        """
