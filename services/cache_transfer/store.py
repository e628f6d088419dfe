"""The KV store's interface, and the format of its entries in a folder and in Redis.

    | "SLKV" | format version | length of the block | SHA-256 of the key and the block | block |

An entry that is missing, of another format or damaged is a miss.
"""

import hashlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import takewhile

import numpy as np

VERSION = 1
HEADER = struct.Struct("<4sIQ32s")


class Store(ABC):
    """A thread-safe store of KV blocks by key, which evicts the least recently used."""

    def read(self, key: bytes, block: np.ndarray) -> bool:
        """Read a key's entry into `block`.

        Return False on a miss, which may leave garbage there.
        """
        header = self._get(key, block)
        if header == _header(key, block):
            return True
        if header is not None:
            self._delete(key)  # or it would stand in the way of a sound copy
        return False

    def write(self, key: bytes, block: np.ndarray) -> None:
        if not self.count([key]):
            self._put(key, _header(key, block), block)

    def count(self, keys: list[bytes]) -> int:
        """Return how many of these keys are stored, from the first up to a miss."""
        return sum(takewhile(bool, self.has(keys)))

    @abstractmethod
    def has(self, keys: list[bytes]) -> Iterable[bool]:
        """Tell for each key whether it is stored."""

    @abstractmethod
    def touch(self, keys: list[bytes]) -> None:
        """Mark a prefix as used: its first block last, as the others are useless without it."""

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def _get(self, key: bytes, block: np.ndarray) -> bytes | None:
        """Fill the block and return the header: None if there is no entry, b"" for a wrong size."""

    @abstractmethod
    def _put(self, key: bytes, header: bytes, block: np.ndarray) -> None:
        """Write an entry atomically: a reader sees all of it or none of it."""

    @abstractmethod
    def _delete(self, key: bytes) -> None: ...


def _header(key: bytes, block: np.ndarray) -> bytes:
    checksum = hashlib.sha256(key)
    checksum.update(block.data)
    return HEADER.pack(b"SLKV", VERSION, block.nbytes, checksum.digest())
