"""Token ids to text, one token at a time: whole characters only, cut at a stop string."""

from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Sequence


class Detokenizer:
    """Decodes one choice's tokens incrementally, holding back an unfinished UTF-8 character."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._partial = b""  # the start of a character whose end is in a later token

    def add(self, token: int) -> str:
        data = self._partial + self._token_bytes[token]
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """End the text. An unfinished character becomes U+FFFD."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


class StopMatcher:
    """Passes text through up to a stop string, holding back what may yet become one.

    The string that ends first wins, so the result does not depend on how the text is split.
    """

    def __init__(self, stops: Sequence[str], *, keep_match: bool = False) -> None:
        self._stops = sorted(stops)
        self._initials = frozenset(stop[0] for stop in stops)
        self._keep_match = keep_match
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """Return the text that is now safe to send. Add no more once `matched` is set."""
        if not self._stops or (not self._held and self._initials.isdisjoint(text)):
            return text
        seen, text = len(self._held), self._held + text
        if may_stop and (matches := self._matches(text, seen)):
            end, start = min(matches)
            self.matched, self._held = text[start:end], ""
            return text[: end if self._keep_match else start]
        safe = 0
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _matches(self, text: str, seen: int) -> list[tuple[int, int]]:
        """The end and the start of each stop string's first match that ends past `seen`."""
        return [
            (start + len(stop), start)
            for stop in self._stops
            if stop in text and (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
