"""A model's cache groups: their keys, and which blocks a request needs to go on after a prefix.

    block index       0   1   2   3   4   5 │ a prefix of 6 blocks
    no window         ■   ■   ■   ■   ■   ■ │ each block's key
    a window          ·   ·   ·   ■   ■   ■ │ that key, and a suffix for each group
    recurrent state                       ■ │ the last key, and a suffix for each of its blocks

A hit is the longest prefix that every group can serve.
"""

import math
from collections.abc import Callable
from itertools import takewhile

from sluice.shared.protocol.messages import Capacity

KEY_BYTES = 32  # before any suffix


class CacheGroups:
    """Names the blocks of each group, given the chain of a request's keys."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.window_suffixes = _suffixes(b"w", capacity.window_groups)
        self.snapshot_suffixes = _suffixes(b"s", capacity.snapshot_blocks)
        self.is_plain = not (self.window_suffixes or self.snapshot_suffixes)
        size = capacity.block_size
        self.stride = math.lcm(size, capacity.grid or 1) // size  # a hit is a multiple of it

    def first_in_window(self, position: int) -> int:
        """The index of the first block that the token at a position reads, in windowed groups."""
        return max(position + 1 - self.capacity.window, 0) // self.capacity.block_size

    def window_of(self, length: int) -> range:
        """The indices of the windowed blocks that a prefix of `length` blocks needs."""
        if not self.window_suffixes:
            return range(0)
        return range(self.first_in_window(length * self.capacity.block_size), length)

    def blocks_to_add(self, tokens: int, length: int) -> int:
        """How many blocks a request of so many tokens is admitted with, besides those of a hit."""
        capacity, window = self.capacity, self.window_of(length)
        blocks = -(-tokens // capacity.block_size)
        in_window = min(blocks - length, capacity.window_blocks - len(window))
        return (blocks - length) * capacity.has_full_group + in_window * capacity.window_groups

    def needed(self, keys: list[bytes], length: int) -> dict[bytes, bytes]:
        """The keys of a prefix's blocks, in the picture's order, each with its parent's."""
        needed = {}
        if self.capacity.has_full_group:
            needed = dict(zip(keys[:length], [b"", *keys], strict=False))
        for index in self.window_of(length):
            needed |= {keys[index] + suffix: keys[index] for suffix in self.window_suffixes}
        if length:
            needed |= dict.fromkeys(self.snapshot_keys(keys[length - 1]), keys[length - 1])
        return needed

    def snapshot_keys(self, key: bytes) -> list[bytes]:
        return [key + suffix for suffix in self.snapshot_suffixes]

    def longest(self, keys: list[bytes], has: Callable[[bytes], bool]) -> int:
        """The length in blocks of the longest prefix for which `has` holds of all that it needs."""
        length = len(list(takewhile(has, keys))) if self.capacity.has_full_group else len(keys)
        while length := length - length % self.stride:
            if not _has_all(keys[length - 1], self.snapshot_suffixes, has):
                length -= 1
                continue
            window, suffixes = self.window_of(length), self.window_suffixes
            gap = next((n for n in window if not _has_all(keys[n], suffixes, has)), None)
            if gap is None:
                break
            length = gap  # every prefix in between needs that block too
        return length

    def samples(self, keys: list[bytes], length: int) -> list[bytes]:
        """The keys to ask a store for, to learn which longer prefixes its other groups serve."""
        first = self.window_of(length).start
        lines = keys[length + self.stride - 1 :: self.stride]
        return [
            *(key + suffix for suffix in self.window_suffixes[-1:] for key in keys[first:]),
            *(key + suffix for suffix in self.snapshot_suffixes[-1:] for key in lines),
        ]

    def sample_for(self, key: bytes) -> bytes:
        """The key that stands for this one: its last sibling, which a store evicts first."""
        if len(key) == KEY_BYTES:
            return key
        siblings = self.window_suffixes if key[KEY_BYTES] == ord("w") else self.snapshot_suffixes
        return key[:KEY_BYTES] + siblings[-1]


def _suffixes(kind: bytes, count: int) -> list[bytes]:
    return [kind + number.to_bytes(3, "big") for number in range(count)]


def _has_all(key: bytes, suffixes: list[bytes], has: Callable[[bytes], bool]) -> bool:
    return not suffixes or (has(key + suffixes[-1]) and all(has(key + s) for s in suffixes))
