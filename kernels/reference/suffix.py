"""The definition of suffix drafts, in NumPy. Triton's `drafts/suffix.py` agrees with it.

A suffix tree grows with its text, and lives on the host, which is some steps behind the device.
This is a sample of one, in fixed memory, that the device reads and writes by itself:

    records  [history, 2]: a ring with each token that was seen, and the scope that it was seen in
    index    [2 * history, WAYS]: the hash of a suffix ─▶ records that have followed that suffix

A token is indexed under the suffixes of 8 lengths before it. An entry is its record's number and a
tag from the hash, so the greatest entry is the latest, in whatever order they are written. To draft
a token, the records under the row's own suffixes vote, and those of longer suffixes weigh more.

A scope is an API key with a cache salt. A record counts only if its scope equals the row's, so no
collision of hashes can bring a token from another.
"""

import numpy as np

LENGTHS = (1, 2, 3, 4, 6, 12, 24, 48)
WAYS = 4
TAG_BITS, BUCKET_BITS = 23, 40
MIXERS = 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85
WINDOW = 64  # at least the longest of LENGTHS
BACK = np.arange(LENGTHS[-1] + 1)
MOST_WAITING = 64  # calls of `learn` whose tokens are not yet in the index


class SuffixIndex:
    """The records and their index. `tokens` is the table of all rows' tokens."""

    def __init__(self, tokens: np.ndarray, scopes: np.ndarray, history: int) -> None:
        self._tokens, self._scopes = tokens, scopes
        self._records = np.zeros((history, 2), np.int32)
        self._index = np.full((2 * history, WAYS), 0, np.int64)  # a new page would slow a step
        self._waiting: list[tuple[np.ndarray, ...]] = []

    def learn(self, rows: np.ndarray, positions: np.ndarray, records: np.ndarray) -> None:
        """Record the token at each of these places, under these numbers.

        They wait for the next draft, as NumPy takes as long for one token as for dozens.
        """
        self._waiting.append((self._windows(rows, positions), self._scopes[rows], records))
        if len(self._waiting) == MOST_WAITING:
            self._catch_up()

    def draft(self, rows: np.ndarray, positions: np.ndarray, end: int) -> None:
        """Write the likeliest token at each of these places, or 0. `end` is past all records."""
        self._catch_up()
        buckets, tags = self._hash(self._windows(rows, positions)[:, 1:], self._scopes[rows])
        entries, history = self._index[buckets], len(self._records)
        records = entries >> TAG_BITS
        tokens, scopes = np.moveaxis(self._records[records % history], -1, 0)
        counts = (entries % (1 << TAG_BITS) == tags[..., None]) & (records >= end - history)
        counts &= scopes == self._scopes[rows, None, None]
        weights = (counts << np.arange(len(LENGTHS))[:, None]).reshape(len(rows), -1)
        tokens = (tokens * counts).reshape(len(rows), -1)
        votes = ((tokens[:, :, None] == tokens[:, None]) * weights[:, None]).sum(axis=2)
        self._tokens[rows, positions] = (votes << 32 | tokens).max(axis=1) % (1 << 32)

    def _windows(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """List the token at each place, and then those before it, with -1 before a row's start."""
        places = positions[:, None] - BACK
        return np.where(places >= 0, self._tokens[rows[:, None], np.maximum(places, 0)], -1)

    def _catch_up(self) -> None:
        if not self._waiting:
            return
        windows, scopes, records = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting = []
        self._records[records % len(self._records)] = np.stack([windows[:, 0], scopes], axis=1)
        buckets, tags = self._hash(windows[:, 1:], scopes)
        records = records[:, None]
        np.maximum.at(self._index, (buckets, records % WAYS), records << TAG_BITS | tags)

    def _hash(self, before: np.ndarray, scopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the bucket and the tag of each suffix, from the tokens before each place."""
        sums = _mix(before.astype(np.int64) * WINDOW + BACK[:-1]).cumsum(axis=1)
        keys = _mix(sums[:, np.subtract(LENGTHS, 1)] + scopes[:, None])
        return keys % (1 << BUCKET_BITS) % len(self._index), (keys >> BUCKET_BITS) % (1 << TAG_BITS)


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x + 1) * MIXERS[0]
    x = (x ^ (x >> 29)) * MIXERS[1]
    return x ^ (x >> 32)
