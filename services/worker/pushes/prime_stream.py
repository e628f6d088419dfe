"""prime-rl's stream, in which each line is one broadcast:

the count of layers, an int64
for each layer:  a size, an int64
                 a pickle of that size: {dtype: [(name, shape, numel)]}
                 for each dtype, its tensors end to end
"""

from collections.abc import Callable, Iterator

from sluice.services.worker.pushes.layouts import WireBatch, in_batches, lay_out
from sluice.services.worker.pushes.pickles import (
    MAX_PICKLE_BYTES,
    expecting,
    pickled_tensor,
    read_pickle,
)
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.pushes import ITEM_BYTES, SentTensor

MAX_LAYERS = 1 << 16


def stream_batches(read: Callable[[int], bytes]) -> Iterator[WireBatch]:
    """Yield the stream's batches. `read` receives the next broadcast, given its size."""

    def read_count(what: str, most: int) -> int:
        if not 0 < (count := int.from_bytes(read(8), "little", signed=True)) <= most:
            raise SluiceError(f"The trainer's stream gives {count} as {what}.")
        return count

    for _ in range(read_count("its count of layers", MAX_LAYERS)):
        for tensors in read_header(read(read_count("a header's size", MAX_PICKLE_BYTES))):
            yield from in_batches(tensors, lay_out([one.nbytes for one in tensors], "flat"))


def read_header(data: bytes) -> list[list[SentTensor]]:
    """Return a layer's tensors, in a list for each broadcast."""
    header = read_pickle(data, {"Size", *ITEM_BYTES})
    with expecting("prime-rl's list of tensors"):
        # A pickle can repeat one list under every dtype, but there are only a dozen.
        return [
            [pickled_tensor(name, dtype, shape) for name, shape, _ in entries]
            for dtype, entries in header.items()
        ]
