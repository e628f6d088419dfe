"""The byte forms of the data that a trainer replays: sampling masks and routed experts.

A mask is the ids that a token was drawn from, rising, as int32. Once those would take as much room
as a bit for each token of the vocabulary, it is that bitmap instead, so its length tells its form.

A token's routed experts are [layers, chosen] unsigned integers, best first. A layer with no experts
has zeros.
"""

from typing import NamedTuple

import numpy as np

from sluice.shared.errors import SluiceError
from sluice.shared.model.config import ModelConfig


def bitmap_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def mask_ids(mask: bytes, vocab_size: int) -> np.ndarray:
    """Return the ids of a mask in either form."""
    if len(mask) < 4 * bitmap_words(vocab_size):
        return np.frombuffer(mask, np.int32)
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    return np.flatnonzero(bits.view(bool)).astype(np.int32)


class RouteShape(NamedTuple):
    """The sizes of one token's routed experts."""

    layers: int
    chosen: int
    experts: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.experts <= 256 else np.uint16)

    @property
    def nbytes(self) -> int:
        return self.layers * self.chosen * self.dtype.itemsize

    @property
    def words(self) -> int:
        """The int32s that they take in the KV pool."""
        return -(-self.nbytes // 4)


def route_shape(config: ModelConfig, wanted: bool) -> RouteShape | None:
    """Return the shape of a model's routed experts, if --enable-return-routed-experts is on."""
    if not wanted:
        return None
    if not (experts := config.experts):
        raise SluiceError(
            f"This {config.model_type} model has no experts. "
            "Leave out --enable-return-routed-experts."
        )
    return RouteShape(config.num_hidden_layers, experts.chosen, experts.count)
