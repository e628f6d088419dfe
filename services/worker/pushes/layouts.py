"""Where a bucket's tensors lie in its broadcasts, which no protocol says on the wire.

Both are placed on one line of bytes. With vLLM's `split` layout and a buffer of 1,024:

    tensors     |---- 602 ----| |---- 600 ----| |---- 600 ----| |100|
    broadcasts  |-------- 1024 --------|-------- 900 ----------------|
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from sluice.shared.errors import SluiceError
from sluice.shared.protocol.pushes import Packing, SentTensor

SPLIT_ALIGNMENT = 16
OWN_ALIGNMENT = 256  # of a tensor with a broadcast to itself
MAX_BROADCASTS = 1 << 20
BATCH_BYTES = 1 << 27  # enough to hide a round trip to the relay

ByteRange = tuple[int, int]  # its start and its end


class WireLayout(NamedTuple):
    """The bytes of each tensor, and of each broadcast."""

    tensors: list[ByteRange]
    broadcasts: list[ByteRange]


class WireBatch(NamedTuple):
    """Broadcasts that fill one buffer, which holds the bytes from `start` to `end`."""

    start: int  # before the first broadcast, if a tensor began in the last batch
    end: int
    broadcasts: list[ByteRange]
    tensors: list[tuple[SentTensor, int]]  # those that it completes, and their starts


def lay_out(sizes: Sequence[int], packing: Packing, buffer_bytes: int = 0) -> WireLayout:
    """Lay out tensors of these sizes in bytes. `unknown` is taken for the newer layout."""
    if packing == "each":
        tensors = _placed(sizes, OWN_ALIGNMENT)
        return WireLayout(tensors, tensors)
    if packing == "flat":
        return WireLayout(_placed(sizes, 1), [(0, sum(sizes))] if sizes else [])
    if packing == "whole":
        return WireLayout(_placed(sizes, 1), list(_whole_chunks(sizes, buffer_bytes)))
    tensors = _placed(sizes, SPLIT_ALIGNMENT)
    return WireLayout(tensors, _split_chunks(tensors, buffer_bytes))


def in_batches(tensors: Sequence[SentTensor], layout: WireLayout) -> Iterator[WireBatch]:
    """Group the broadcasts, so that each batch completes a tensor and few are small."""
    ends = [end for _, end in layout.tensors]
    start = first = done = 0
    for count, (_, end) in enumerate(layout.broadcasts, 1):
        complete, is_last = bisect_right(ends, end), count == len(layout.broadcasts)
        if is_last or (complete > done and end - start >= BATCH_BYTES):
            placed = [(tensors[n], layout.tensors[n][0]) for n in range(done, complete)]
            yield WireBatch(start, end, layout.broadcasts[first:count], placed)
            start = layout.tensors[complete][0] if complete < len(ends) else end
            first, done = count, complete


def _placed(sizes: Sequence[int], alignment: int) -> list[ByteRange]:
    ranges, end = [], 0
    for size in sizes:
        start = end + -end % alignment if size else end
        ranges.append((start, end := start + size))
    return ranges


def _whole_chunks(sizes: Sequence[int], buffer_bytes: int) -> Iterator[ByteRange]:
    """Close a chunk once it is over the buffer's size."""
    start = 0
    for count, end in enumerate(accumulate(sizes), 1):
        if end - start > buffer_bytes or count == len(sizes):
            yield start, end
            start = end


def _split_chunks(tensors: list[ByteRange], buffer_bytes: int) -> list[ByteRange]:
    """Cut at every multiple of the buffer's size. Padding at a chunk's end is not sent."""
    capacity = buffer_bytes - buffer_bytes % SPLIT_ALIGNMENT
    total = tensors[-1][1] if tensors else 0
    if total > capacity * MAX_BROADCASTS:
        raise SluiceError(f"A packed buffer of {buffer_bytes} bytes is too small for {total}.")
    padded = {end + -end % SPLIT_ALIGNMENT: end for _, end in tensors}
    cuts = range(0, total, capacity)
    return [(cut, min(padded.get(cut + capacity, cut + capacity), total)) for cut in cuts]
