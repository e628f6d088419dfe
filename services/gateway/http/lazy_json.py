"""JSON that is written a part at a time, so that a large reply is never in memory whole."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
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


class Bulk(bytes):
    """An empty part that offers to stand for the next ones, which are quick to make.

    A writer that takes it knows their size beforehand, and need not join them.
    """

    size: int
    parts: Iterator[bytes]
    is_taken = False


def in_bulk(size: int, parts: Iterator[bytes]) -> Iterator[bytes]:
    """Yield parts of `size` bytes in all, unless the writer takes them as a Bulk."""
    bulk = Bulk()
    bulk.size, bulk.parts = size, parts
    if size >= WRITE_BYTES // 4:
        yield bulk
    if not bulk.is_taken:
        yield from parts


def next_write(parts: Iterator[bytes]) -> tuple[bytes, bool]:
    """Join parts until they are worth a write. Tell too if more may follow."""
    [data], more = next_writes(part for part in parts if part)
    return data, more


def next_writes(parts: Iterator[bytes]) -> tuple[list[bytes], bool]:
    """Like `next_write`, but take each Bulk, and give it between the joined parts."""
    writes: list[bytes] = []
    run: list[bytes] = []
    size = 0
    for part in parts:
        if isinstance(part, Bulk):
            part.is_taken = True
            writes += [b"".join(run), part]
            run = []
        else:
            run.append(part)
            if (size := size + len(part)) >= WRITE_BYTES:
                break
    return [*writes, b"".join(run)], size >= WRITE_BYTES
