"""JSON that is written a part at a time, so that a large reply is never in memory whole."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any

from msgspec import Raw
from msgspec.json import Encoder

ITEMS_A_PART = 128
WRITE_BYTES = 2**18
GAP = b"\0"  # stands for a lazy value. JSON has no such byte


class LazyJson:
    """A value whose JSON is made only when it is written. It can stand in any field of a reply."""

    def __init__(self, parts: Iterable[bytes]) -> None:
        self.parts = parts


def _joined(value: LazyJson) -> Raw:
    return Raw(b"".join(value.parts))


encode = Encoder(enc_hook=_joined).encode  # all at once, lazy values included


class Splicer:
    """Encodes with a gap for each lazy value, and then fills the gaps a part at a time."""

    def __init__(self) -> None:
        self._values = deque[LazyJson]()
        self.encode = Encoder(enc_hook=partial(_leave_gap, self._values)).encode

    def fill(self, data: bytes) -> Iterator[bytes]:
        first, *rest = data.split(GAP)
        yield first
        for text in rest:
            yield from self._values.popleft().parts
            yield text


def _leave_gap(values: deque[LazyJson], value: LazyJson) -> Raw:
    values.append(value)
    return Raw(GAP)


def parts_of(value: Any) -> Iterator[bytes]:
    splicer = Splicer()
    return splicer.fill(splicer.encode(value))


def lazy_array(items: Iterable[Any]) -> Any:
    """A list of small items, which are drawn from `items` as they are written, once."""
    return LazyJson(array_parts([run] for run in _runs(items)))


def array_parts(items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    """The parts of an array, from the parts of each item."""
    yield b"["
    for index, parts in enumerate(items):
        if index:
            yield b","
        yield from parts
    yield b"]"


def _runs(items: Iterable[Any]) -> Iterator[bytes]:
    rest = iter(items)
    while run := list(islice(rest, ITEMS_A_PART)):
        yield encode(run)[1:-1]


class GrowingArray(LazyJson):
    """A list that is written again and again as it grows. It keeps its items as JSON."""

    def __init__(self) -> None:
        self.size = 0
        self.parts: list[bytes] = [b"[", b"]"]

    def extend(self, items: Iterable[Any]) -> None:
        for run in _runs(items):
            if len(self.parts[-2]) > WRITE_BYTES // 16:
                self.parts.insert(-1, b"")
            self.parts[-2] += b"," + run if self.size else run
            self.size += len(run) + 1


class SharedPart(bytes):
    """A large part that is kept for several replies, and is written with no copy."""


def next_writes(parts: Iterator[bytes]) -> tuple[list[bytes], bool]:
    """Make parts until they are worth a write, and join all but the shared ones.

    Tell too if more may follow.
    """
    taken, size = [], 0
    for part in parts:
        taken.append(part)
        size += 0 if isinstance(part, SharedPart) else len(part)
        if size >= WRITE_BYTES:
            break
    writes: list[bytes] = []
    for is_shared, run in groupby(taken, lambda part: isinstance(part, SharedPart)):
        own = list(run)
        writes += own if is_shared else [b"".join(own)]
    return writes or [b""], size >= WRITE_BYTES
