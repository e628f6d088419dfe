"""A pool's blocks as integers: who holds each one, and which prefix it caches.

empty ──allocate──▶ held ──release, if published──▶ cached ──evict, oldest first──▶ empty
  ▲                 │  ▲                              │
  └─────release─────┘  └────────────hold──────────────┘

A prefix is evicted from its end, so that what remains can still match: a block whose turn has come
stays until the pool has no block that continues it.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain, islice


class BlockPool:
    """The blocks of the device or of the host tier, with reference counts and LRU eviction."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = 0
        self.uses = [0]  # how often each block has been allocated
        self.turnover = 0  # blocks allocated and released: the order of eviction changes with it
        self._empty: list[int] = []  # block 0 is the worker's null block
        self._cached: OrderedDict[int, None] = OrderedDict()  # held by nobody, oldest first
        self._outlived: dict[int, None] = {}  # cached and due for eviction, but continued
        self._holders = [0]
        self._keys: dict[int, bytes] = {}
        self._by_key: dict[bytes, int] = {}
        self._parents: dict[bytes, bytes] = {}  # the key before each key, or b"" at a start
        self._children: dict[bytes, int] = {}  # how many keys in the pool follow each key
        self.grow_to(num_blocks)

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
        return len(self._empty) + len(self._cached) + len(self._outlived)

    @property
    def num_cached(self) -> int:
        return len(self._cached) + len(self._outlived)

    def grow_to(self, num_blocks: int) -> None:
        added = range(num_blocks, self.num_blocks, -1)
        self._empty[:0] = added
        self.uses += [0] * len(added)
        self._holders += [0] * len(added)
        self.num_blocks += len(added)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of these keys that has been published."""
        blocks = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def parent_of(self, key: bytes) -> bytes:
        return self._parents[key]

    def count_free(self, blocks: list[int]) -> int:
        return sum(not self._holders[block] for block in blocks)

    def count_unshared(self, blocks: list[int]) -> int:
        """How many of these held blocks one release would free."""
        return sum(self._holders[block] == 1 for block in blocks)

    # Holding

    def allocate(self) -> int:
        if not self._empty:
            self.evict()
        block = self._empty.pop()
        self._holders[block] = 1
        self.uses[block] += 1
        self.turnover += 1
        return block

    def reserve(self, blocks: list[int]) -> None:
        """Hold these very blocks, which must be empty."""
        taken = set(blocks)
        self._empty = [block for block in self._empty if block not in taken]
        self.hold(blocks)

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            if self._holders[block] == 1:
                self._cached.pop(block, None)
                self._outlived.pop(block, None)

    def take(self, key: bytes) -> int | None:
        """Hold a cached block as one's own, to write to. It caches its key no more."""
        if (block := self._by_key.get(key)) is not None:
            self.hold([block])
            self._unpublish(block)
        return block

    def release(self, blocks: list[int]) -> None:
        self.turnover += len(blocks)
        # Last first, so that a prefix is evicted from its end and what remains can still match.
        for block in reversed(blocks):
            assert self._holders[block] > 0
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._keys:
                    self._cached[block] = None
                else:
                    self._empty.append(block)

    # Caching

    def publish(self, block: int, key: bytes, parent: bytes = b"") -> None:
        """Offer a full block, whose KV is committed, to later requests. The first copy wins."""
        if key not in self._by_key:
            self._by_key[key], self._keys[block], self._parents[key] = block, key, parent
            self._children[parent] = self._children.get(parent, 0) + 1

    def touch(self, key: bytes) -> bool:
        """Make a block the last to be evicted. False if the pool has none with this key."""
        if (block := self._by_key.get(key)) is None:
            return False
        if not self._holders[block]:
            self._outlived.pop(block, None)
            self._cached[block] = None
            self._cached.move_to_end(block)
        return True

    def victim(self) -> bytes:
        """The key that `evict` would drop. Some block must be cached."""
        while self._cached:
            if (key := self._keys[block := next(iter(self._cached))]) not in self._children:
                return key
            del self._cached[block]
            self._outlived[block] = None
        return self._keys[next(reversed(self._outlived))]  # all that continues them is held

    def next_victims(self, count: int) -> list[bytes]:
        """The next `count` keys to be evicted, by a dry run: many may be passed over on the way."""
        keys, parents, children = self._keys, self._parents, self._children
        victims: list[bytes] = []
        passed: dict[int, None] = {}
        gone: dict[bytes, int] = {}  # of each key's children
        for block in self._cached:
            if len(victims) >= count:
                return victims[:count]
            if children.get(key := keys[block], 0) > gone.get(key, 0):
                passed[block] = None
                continue
            while True:
                victims.append(key)
                key = parents[key]
                gone[key] = lost = gone.get(key, 0) + 1
                if lost < children[key]:
                    break
                if (parent := self._by_key.get(key)) not in passed and parent not in self._outlived:
                    break
        listed, due = set(victims), chain(reversed(passed), reversed(self._outlived))
        continued = (keys[block] for block in due if keys[block] not in listed)
        return list(islice(chain(victims, continued), count))

    def evict(self) -> None:
        block = self._by_key[self.victim()]
        self._cached.pop(block, None)
        self._outlived.pop(block, None)
        self._unpublish(block)
        self._empty.append(block)

    def forget(self) -> None:
        """Drop every prefix. Blocks that are held stay held."""
        self._empty += chain(self._cached, self._outlived)
        indexes = self._keys, self._by_key, self._parents, self._children
        for index in (self._cached, self._outlived, *indexes):
            index.clear()

    def _unpublish(self, block: int) -> None:
        del self._by_key[key := self._keys.pop(block)]
        parent = self._parents.pop(key)
        if siblings := self._children.pop(parent) - 1:
            self._children[parent] = siblings
        elif (due := self._by_key.get(parent, 0)) in self._outlived:
            del self._outlived[due]
            self._cached[due] = None
            self._cached.move_to_end(due, last=False)
