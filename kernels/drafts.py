"""The ops that make drafts, as protocols. `services/worker/drafters/` has the drafters over them.

A row's drafts are written past its end, in the table `tokens`. A step may then run some of them
too, each as a run of its own, and the sampler keeps their draws for as long as each equals the
draft that the next was computed from. A draw depends on the seed and the position alone
(`reference/draw.py`), so the output is the very one that the row would have made token by token.

Drafts must be the same on every rank, so no op's result may depend on a race.
"""

from typing import Protocol

import numpy as np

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
