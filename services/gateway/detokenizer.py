"""Token ids to text, one token at a time: whole characters only, cut at a stop string."""

from codecs import utf_8_decode
from collections.abc import Sequence


class Detokenizer:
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
    """Passes text through up to the first stop string, holding back what may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched = False

    def add(self, text: str) -> str:
        """Return the text that is now safe to send. Add no more once `matched` is set."""
        if not self._stops:
            return text
        text = self._held + text
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.matched = True
            self._held = ""
            return text[: min(starts)]
        safe = 0
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
