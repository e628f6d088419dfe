"""Finds which of a choice's tokens spell a text that the parser has split off."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence


class TokenSpans:
    """Matches texts to tokens, in the order of the output. No token is given to two texts."""

    def __init__(self, token_bytes: Sequence[bytes], tokens: Sequence[int]) -> None:
        """Follow `tokens`, which may still grow."""
        self._token_bytes = token_bytes
        self._tokens = tokens
        self._raw = bytearray()
        self._ends = array("Q")  # of each token in `_raw`
        self._cursor = self._next_token = 0

    def take(self, text: str, *, latest: bool = False) -> range:
        """The positions of the tokens that hold the next `text`.

        If it does not follow the last at once, markers lie between. It is then the first match
        after them, or with `latest` the last one, since a short text may match inside a marker.
        """
        raw, ends, data = self._raw, self._ends, text.encode()
        for token in self._tokens[len(ends) :]:
            raw += self._token_bytes[token]
            ends.append(len(raw))
        start = self._cursor
        if not raw.startswith(data, start):  # and text that the parser has joined may match nowhere
            start = max((raw.rfind if latest else raw.find)(data, start), start)
        self._cursor = min(start + len(data), len(raw))
        first = max(bisect_right(ends, start), self._next_token)
        self._next_token = max(first, min(bisect_left(ends, self._cursor) + 1, len(ends)))
        return range(first, self._next_token)
