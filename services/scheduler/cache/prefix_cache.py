"""The prefix cache: which of a request's blocks exist already, and which it offers to others."""

from itertools import takewhile
from typing import NamedTuple

from sluice.services.scheduler.cache.block_keys import update_keys
from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.groups import CacheGroups
from sluice.services.scheduler.cache.snapshots import Snapshots
from sluice.services.scheduler.cache.tiers import Tiers
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.messages import Capacity


class Hit(NamedTuple):
    """A prefix that is on the device."""

    length: int  # in blocks
    blocks: list[int]  # of all its groups, in the order of `CacheGroups.needed`


class PrefixCache:
    """Finds a request's cached prefix, and publishes the blocks that it fills."""

    def __init__(
        self, pool: BlockPool, capacity: Capacity, root_key: bytes | None, tiers: Tiers
    ) -> None:
        """With no root key, nothing is cached."""
        self.groups = CacheGroups(capacity)
        self.snapshots = Snapshots(self.groups, pool, tiers.offloader)
        self._pool = pool
        self._block_size = capacity.block_size
        self._has_state = bool(capacity.snapshot_blocks)
        self._root_key = root_key
        self._tiers = tiers
        self._computing: dict[bytes, Request] = {}  # blocks of admitted prompts, until published

    def match(self, request: Request) -> Hit:
        """Find the request's longest cached prefix. It awaits what would make that longer."""
        if self._root_key is None:
            return Hit(0, [])
        update_keys(request, self._root_key, self._block_size)
        keys = request.keys[: request.skippable // self._block_size]
        if self.groups.is_plain:
            length = len(blocks := self._pool.match(keys))
        else:
            length = self.groups.longest(keys, self._pool.__contains__)
            blocks = self._pool.match(self.groups.needed(keys, length))
        request.awaits = keys[length] if length < len(keys) else None
        if self._has_state:
            coming = filter(self.snapshots.coming.__contains__, reversed(keys[length:]))
            is_far = self.snapshots.is_wanted(request.skippable + 1, length * self._block_size)
            request.awaits = next(coming, request.awaits) if is_far else None
        return Hit(length, blocks)

    def is_coming(self, key: bytes | None) -> bool:
        """True if a running request will make the prefix up to this key a hit, or a fetch will."""
        made = self.snapshots.coming if self._has_state else self._computing
        return key in made or key in self._tiers.transfers.awaited

    def begin(self, request: Request, hit: int) -> None:
        """Let others wait for the blocks that a request computes from now on."""
        request.published, request.may_publish = hit, self._root_key is not None
        if self._has_state and request.may_publish:
            known = takewhile(lambda k: k in self._computing or k in self._pool, request.keys[hit:])
            self.snapshots.mark(request, (hit + len(list(known))) * self._block_size)
        for key in request.keys[hit:]:
            self._computing.setdefault(key, request)

    def publish(self, request: Request) -> None:
        """Offer the request's newly committed full blocks to later requests."""
        assert self._root_key is not None
        keys, first, blocks = request.keys, request.published, request.blocks
        update_keys(request, self._root_key, self._block_size)
        # The drafts that this step has kept are computed, but not yet among the tokens.
        full = request.published = min(request.computed, len(request.tokens)) // self._block_size
        for index in range(first, full):
            self._computing.pop(key := keys[index], None)
            if blocks:
                self._pool.publish(blocks[index], key, keys[index - 1] if index else b"")
        if blocks:
            self._tiers.offloader.add(keys[first:full])
        if request.window_blocks:
            self._publish_windows(request, max(first, request.window_start), full)
        if self._has_state:
            self.snapshots.see_committed(request)

    def _publish_windows(self, request: Request, first: int, end: int) -> None:
        """Each depends on its index's block with no window, which is thus evicted after it."""
        suffixes, published = self.groups.window_suffixes, []
        blocks = iter(request.window_blocks[(first - request.window_start) * len(suffixes) :])
        for key in request.keys[first:end]:
            for suffix in suffixes:
                published.append(key + suffix)
                self._pool.publish(next(blocks), published[-1], key)
        self._tiers.offloader.add(published)

    def end(self, request: Request) -> None:
        """Let nobody wait for a request that gives up its row."""
        for key in request.keys[request.published :]:
            if self._computing.get(key) is request:
                del self._computing[key]
        if request.may_publish and self._tiers.offloader.has_store:
            length = request.published
            if self._has_state:
                length = request.snapshot_at // self._block_size
            self._tiers.offloader.end(list(self.groups.needed(request.keys, length)))

    def clear(self, running: list[Request]) -> None:
        """Running requests keep their KV, but publish no more: all of it stems from the old."""
        self._pool.forget()
        self._computing.clear()
        self.snapshots.void()
        self.snapshots.coming.clear()
        for request in running:
            request.may_publish, request.marks, request.trail = False, [], []

    def change_root(self, root_key: bytes | None, running: list[Request]) -> None:
        """Clear the cache, and key all later blocks by other weights."""
        self.clear(running)
        self._root_key = root_key
