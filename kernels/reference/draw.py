"""The definition of seeded sampling, in NumPy. The CPU's and Triton's samplers agree with it.

A draw is two Gumbel-max choices: a chunk of the vocabulary by its kept mass, then a token within
that chunk. That is exact, and needs noise for one chunk only. Unlike inverting the cumulative
distribution, it almost never changes its token when rounding moves the logits.

The noise is Philox4x32-10, keyed by the seed and counted by (index, position, choice, level), so it
does not depend on the batch or on the filters.
"""

import math

import numpy as np

CHUNK = 2048
FLOOR = -(2.0**100)  # logits are clamped to ±FLOOR and NaN becomes -FLOOR, so all sums are finite
# A grammar sets a logit to FLOOR. Where it allows only stop ids, it prevails over min_tokens.
TOO_EARLY = FLOOR / 2  # a stop id before min_tokens
LOWEST_ALLOWED = FLOOR / 4  # no bias or penalty takes a logit lower
LOWEST_DRAWN = FLOOR / 8  # a token below it has no chance, unless it is the best
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def clamp(logits: np.ndarray) -> np.ndarray:
    return np.fmax(np.fmin(logits, -FLOOR), FLOOR)


def is_finite(clamped: np.ndarray) -> bool:
    """Tell whether a model's logits can be sampled: no NaN or +inf, and not all -inf.

    Past ±FLOOR counts as infinite.
    """
    return bool(abs(clamped.max()) < -FLOOR)


def kept_tokens(
    logits: np.ndarray, temperature: float, top_k: int, top_p: float, min_p: float = 0.0
) -> np.ndarray:
    """Return a mask of the tokens that min-p, top-k and top-p keep, applied in that order.

    Those at least min_p times as likely as the best, the best k of them, then the fewest of those
    that hold top_p of their mass. Ties go to the lowest id.
    """
    if not top_k and top_p >= 1 and not min_p:
        return np.ones(len(logits), bool)
    likely = logits[logits >= logits.max() + temperature * math.log(min_p)] if min_p else logits
    ranked = np.sort(likely)[::-1][: top_k or None]
    if top_p < 1:
        mass = np.cumsum(np.exp((ranked.astype(np.float64) - ranked[0]) / temperature))
        ranked = ranked[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    kept = logits > ranked[-1]
    kept[np.flatnonzero(logits == ranked[-1])[: len(ranked) - kept.sum()]] = True
    return kept


def draw(
    logits: np.ndarray, kept: np.ndarray, temperature: float, seed: int, choice: int, position: int
) -> int:
    scaled = np.where(kept, (logits - logits.max()) / np.float32(temperature), -np.inf)
    masses = np.add.reduceat(np.exp(scaled), np.arange(0, len(logits), CHUNK))
    with np.errstate(divide="ignore"):
        noise = gumbel(seed, np.arange(len(masses)), position, choice, 0)
        chunk = int(np.argmax(np.log(masses) + noise))
    ids = np.arange(chunk * CHUNK, min((chunk + 1) * CHUNK, len(logits)))
    return int(ids[np.argmax(scaled[ids] + gumbel(seed, ids, position, choice, 1))])


def gumbel(seed: int, index: np.ndarray, position: int, choice: int, level: int) -> np.ndarray:
    low = 0xFFFFFFFF
    c0, c1, c2, c3 = np.broadcast_arrays(
        *(np.asarray(word, np.uint64) for word in (index, position, choice, level))
    )
    k0, k1 = seed & low, (seed >> 32) & low
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (b >> 32) ^ c1 ^ k0, b & low, (a >> 32) ^ c3 ^ k1, a & low
        k0, k1 = (k0 + 0x9E3779B9) & low, (k1 + 0xBB67AE85) & low
    uniform = ((c0 >> 9) + 0.5) / 2**23  # exact in fp32, and never 0 or 1
    return -np.log(-np.log(uniform))
