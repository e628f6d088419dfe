"""Which replicas this gateway has sent each prefix to, and so probably have its KV.

It is a hint for routing alone, so a checksum is enough. Prefixes are marked at lengths that grow by
a quarter each, which bounds the marks of any prompt to a few dozen.
"""

from array import array
from collections.abc import Collection, Sequence
from hashlib import blake2b
from zlib import crc32

from sluice.shared.protocol.attachments import Attachment

SHORTEST = 16  # tokens
SLOTS = 1 << 16
MAX_SHARED = 1024


class Prefixes:
    """Checksums of a prompt's prefixes. Only a match of half of it or more is worth a detour."""

    def __init__(self, prompt: list[int], salt: str, attachments: Sequence[Attachment]) -> None:
        """An adapter or an image counts from its start on, as in a block's key."""
        data = memoryview(array("i", prompt))
        self.marks: list[int] = []  # shortest first
        self.own = 0  # the first `own` marks are too short for this prompt, but may suit another
        mark, start, end = crc32(salt.encode(errors="replace")), 0, SHORTEST
        while end <= len(prompt):
            mark = crc32(data[start:end], mark)
            for one in attachments:
                if start <= one.start < end:
                    mark = crc32(one.digest.encode(), mark)
            self.marks.append(mark)
            self.own += 2 * end < len(prompt)
            start, end = end, end + max(SHORTEST, end // 4)

    def home(self, replicas: Collection[str]) -> str | None:
        """The replica that every gateway would name for this prompt's first half."""
        if self.own >= len(self.marks):
            return None
        mark = self.marks[self.own]
        return max(replicas, key=lambda name: blake2b(f"{mark} {name}".encode()).digest())


class Affinity:
    """Remembers the replicas of each prefix, in a table where a new mark evicts an old one."""

    def __init__(self) -> None:
        self._marks = array("I", [0]) * SLOTS
        self._holders: list[tuple[str, ...]] = [()] * SLOTS
        self._shared: dict[tuple[str, ...], tuple[str, ...]] = {}  # so that a slot is one pointer

    def holders(self, prefixes: Prefixes, among: Collection[str]) -> list[str]:
        """The replicas in `among` that have been sent the longest of the prefixes."""
        for mark in reversed(prefixes.marks[prefixes.own :]):
            if found := [name for name in self._of(mark) if name in among]:
                return found
        return []

    def record(self, prefixes: Prefixes, replica: str, alive: Collection[str]) -> None:
        if len(self._shared) > MAX_SHARED:
            self._shared.clear()
        for mark in prefixes.marks:
            if replica not in (names := self._of(mark)):
                names = (replica, *(name for name in names if name in alive))
                self._marks[mark % SLOTS] = mark
                self._holders[mark % SLOTS] = self._shared.setdefault(names, names)

    def _of(self, mark: int) -> tuple[str, ...]:
        return self._holders[mark % SLOTS] if self._marks[mark % SLOTS] == mark else ()
