"""Copies KV blocks between tiers. On a card that is DMA through the driver, with no kernel."""

import functools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, takewhile

from sluice.kernels.runtime.device import CpuDevice, Device, Memory
from sluice.services.cache_transfer.handoff import PeerPools, PinnedBuffers, StoreBridge
from sluice.services.cache_transfer.host_pool import HostPool, HostSize
from sluice.services.cache_transfer.shards import (
    block_shards,
    copy_in,
    copy_out,
    map_rank_pool,
    synchronize,
)
from sluice.services.cache_transfer.store import Store
from sluice.shared.protocol.transfers import PoolHandle, Transfer

STORE_THREADS = 8  # checksums would otherwise bound the store's speed


class BlockMover:
    """Copies blocks among the device pool, the host tier, the store and other replicas' pools.

    The caller sees to it that no transfer runs during `attach`.
    """

    def __init__(self, host_size: HostSize, store: Store | None) -> None:
        self.store = store
        self.host: HostPool | None = None  # it outlives the device pool, and so a sleep
        self.pool: PoolHandle | None = None
        self.peers = PeerPools()
        self._buffers = PinnedBuffers()
        self._bridge = StoreBridge(store) if store else None
        self._host_size = host_size
        self._rank_pools: list[Memory] = []  # of the pool, by rank
        self._threads = ThreadPoolExecutor(STORE_THREADS, "store")

    def attach(self, pool: PoolHandle | None) -> None:
        """Map a worker's KV pool in place of the last, and set up the host tier for it."""
        self.pool, self._rank_pools = None, []
        self.peers.unmap_idle(0)
        if pool is None:
            return
        if pool.block_bytes > (host_bytes := self._host_size.beside(pool)):
            raise MemoryError(f"--swap-space is less than one block of {pool.block_bytes} bytes")
        devices = _streams(pool, "load")
        if self.host is None or self.host.slot_bytes != pool.block_bytes:
            self.host = None  # freed before the next is pinned
            self.host = HostPool(devices[0], host_bytes, pool.block_bytes, self._host_size.spare)
        self._rank_pools = [
            map_rank_pool(device, pool, rank) for rank, device in enumerate(devices)
        ]
        self.pool = pool

    def move(self, transfer: Transfer) -> int:
        """Run a transfer. Return how many of its blocks moved, from the first on."""
        if transfer.kind in ("save", "load"):
            return self._swap(transfer)
        if transfer.kind == "pull":
            return self._pull(transfer)
        if transfer.kind in ("export", "import"):
            return self._through_store(transfer)
        store, host, keys = self.store, self.host, transfer.keys
        assert store is not None and host is not None
        if transfer.kind == "probe":
            return store.count(keys)
        copy = store.read if transfer.kind == "read" else store.write
        futures = [
            self._threads.submit(copy, key, host.view(slot))
            for key, slot in zip(keys, transfer.slots, strict=True)
        ]
        count = _count_done(futures)
        store.touch(keys[:count])
        store.touch(transfer.used)
        return count

    def find_samples(self, probe: Transfer) -> list[int]:
        """Return the indices of a probe's samples that the store has."""
        assert self.store is not None
        return [index for index, found in enumerate(self.store.has(probe.samples)) if found]

    def _through_store(self, transfer: Transfer) -> int:
        pool, bridge = self.pool, self._bridge
        assert pool and bridge and self.store
        copy = bridge.export if transfer.kind == "export" else bridge.fetch
        blocks = block_shards(
            pool, _streams(pool, transfer.kind), self._rank_pools, transfer.blocks
        )
        futures = [
            self._threads.submit(copy, first.device, key, first.address, pool.part_bytes, others)
            for key, (first, *others) in zip(transfer.keys, blocks, strict=True)
        ]
        count = _count_done(futures)
        self.store.touch(transfer.keys[:count])
        return count

    def _pull(self, transfer: Transfer) -> int:
        pool = self.pool
        assert pool and transfer.source
        (theirs, blocks), devices = transfer.source, _streams(pool, "pull")
        if len({(p.device, p.block_bytes, p.parts, len(p.handles)) for p in (pool, theirs)}) > 1:
            raise ValueError("the other replica's blocks are of another kind")
        mapped = [
            self.peers.map(chain([device], _other_cards(pool.device, rank)), theirs, rank)
            for rank, device in enumerate(devices)
        ]
        readers, memories = zip(*mapped, strict=True)
        targets = chain(*block_shards(pool, devices, self._rank_pools, transfer.blocks))
        sources = chain(*block_shards(theirs, readers, memories, blocks))
        try:
            for target, source in zip(targets, sources, strict=True):
                if source.device is target.device:
                    target.device.copy(target.address, source.address, pool.part_bytes)
                else:  # the cards have no peer access
                    self._buffers.relay(target, source, pool.part_bytes)
        finally:
            synchronize(devices)
        return len(blocks)

    def _swap(self, transfer: Transfer) -> int:
        pool, host = self.pool, self.host
        assert pool is not None and host is not None
        devices = _streams(pool, transfer.kind)
        blocks = block_shards(pool, devices, self._rank_pools, transfer.blocks)
        copy = copy_out if transfer.kind == "save" else copy_in
        try:
            for shards, slot in zip(blocks, transfer.slots, strict=True):
                copy(shards, host.address(slot), pool.part_bytes)
        finally:
            synchronize(devices)
        return len(transfer.blocks)


def _count_done(futures: list[Future]) -> int:
    """Count the leading copies that succeeded.

    It waits for all, even if one fails: each must end before its memory is given back.
    """
    if errors := [error for future in futures if (error := future.exception())]:
        raise errors[0]
    return sum(1 for _ in takewhile(lambda future: future.result() is not False, futures))


def _streams(pool: PoolHandle, direction: str) -> list[Device]:
    """Return a stream on each rank's card. Those are the first that this process sees, in order."""
    return [_stream(pool.device, direction, rank) for rank in range(len(pool.handles))]


def _other_cards(device: str, own: int) -> Iterator[Device]:
    """Open the other cards one by one, from the last, as prefill replicas have the last."""
    if device == "cuda":
        from sluice.kernels.runtime.cuda_device import count_cards

        cards = reversed(range(count_cards()))
        yield from (_stream(device, "pull", card) for card in cards if card != own)


@functools.cache
def _stream(device: str, direction: str, card: int = 0) -> Device:
    """Return a card's stream for one direction, so that a load does not queue behind a save."""
    if device == "cpu":
        return CpuDevice()
    from sluice.kernels.runtime.cuda_device import CudaDevice

    return CudaDevice(index=card)
