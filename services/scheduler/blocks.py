"""A pool's blocks as integers: who holds each one, and which prefix it caches.

empty ──allocate──▶ held ──release, if published──▶ cached ──evict, oldest first──▶ held
  ▲                 │  ▲                              │
  └─────release─────┘  └────────────hold──────────────┘
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.uses = [0] * (num_blocks + 1)  # how often each block has been allocated
        self.turnover = 0  # rises whenever the order of eviction may have changed
        self._empty = list(range(num_blocks, 0, -1))  # block 0 is the worker's null block
        self._cached: OrderedDict[int, None] = OrderedDict()  # held by nobody, oldest first
        self._holders = [0] * (num_blocks + 1)
        self._keys: dict[int, bytes] = {}
        self._by_key: dict[bytes, int] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    @property
    def num_empty(self) -> int:
        return len(self._empty)

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of these keys that has been published."""
        blocks = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def count_free(self, blocks: list[int]) -> int:
        return sum(block in self._cached for block in blocks)

    def next_to_evict(self, count: int) -> list[bytes]:
        return [self._keys[block] for block in islice(self._cached, count)]

    def touch(self, key: bytes) -> bool:
        """Make a block the last to be evicted. Tell if there is one with this key."""
        if (block := self._by_key.get(key, 0)) in self._cached:
            self._cached.move_to_end(block)
        return block != 0

    def reserve(self, blocks: list[int]) -> None:
        """Hold these very blocks, which must be empty."""
        taken = set(blocks)
        self._empty = [block for block in self._empty if block not in taken]
        self.hold(blocks)

    def forget(self) -> None:
        """Drop every prefix. Blocks that are held stay held."""
        self._empty += self._cached
        for index in (self._cached, self._keys, self._by_key):
            index.clear()

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._cached.pop(block, None)

    def take(self, key: bytes) -> int | None:
        """Hold a cached block as one's own, to write to. It caches its key no more."""
        if (block := self._by_key.pop(key, None)) is not None:
            del self._keys[block]
            self.hold([block])
        return block

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        self.uses[block] += 1
        self.turnover += 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block, whose KV is committed, to later requests. The first copy wins."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block] = key

    def release(self, blocks: list[int]) -> None:
        self.turnover += 1
        # Last first, so that a prefix is evicted from its end and what remains can still match.
        for block in reversed(blocks):
            assert self._holders[block] > 0
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._keys:
                    self._cached[block] = None
                else:
                    self._empty.append(block)
