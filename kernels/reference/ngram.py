"""The definition of an n-gram draft, in NumPy. Triton's `drafts/ngram.py` agrees with it."""

import numpy as np

from sluice.shared.speculation import Speculation


def draft(tokens: np.ndarray, speculation: Speculation) -> np.ndarray:
    """Propose what followed the longest, latest earlier match of the last tokens; else zeros."""
    ends, matched = np.arange(len(tokens) - 1), 0
    while matched < min(speculation.longest, len(tokens)):
        longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < speculation.shortest:
        return np.zeros(speculation.tokens, tokens.dtype)
    return np.resize(tokens[ends[-1] + 1 :], speculation.tokens)  # a loop goes on
