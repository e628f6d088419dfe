"""The copies of a prefill-to-decode handoff: from another replica's pool, or through the store."""

import time
from collections.abc import Sequence
from threading import Lock, local

import numpy as np

from sluice.kernels.runtime.device import Device, Memory
from sluice.services.cache_transfer.shards import (
    BlockShard,
    copy_in,
    copy_out,
    map_rank_pool,
    synchronize,
)
from sluice.services.cache_transfer.store import Store
from sluice.shared.protocol.transfers import PoolHandle

IDLE_SECONDS = 1.0  # a dead or sleeping worker's pool is not freed while it is mapped here


class PeerPools:
    """Maps other replicas' KV pools. That is slow, so each stays mapped while it is in use."""

    def __init__(self) -> None:
        self._mapped: dict[tuple[str, int], tuple[Memory, float]] = {}
        self._lock = Lock()

    def map(self, device: Device, pool: PoolHandle, rank: int = 0) -> Memory:
        with self._lock:
            if (pool.id, rank) in self._mapped:
                memory, _ = self._mapped[pool.id, rank]
            else:
                memory = map_rank_pool(device, pool, rank)
            self._mapped[pool.id, rank] = memory, time.monotonic()
            return memory

    def unmap_idle(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Unmap the pools that were not used lately. A running copy keeps its own reference."""
        with self._lock:
            oldest = time.monotonic() - idle_seconds
            self._mapped = {id: used for id, used in self._mapped.items() if used[1] > oldest}


class StoreBridge:
    """Moves a block between the device and the store, through one pinned buffer a thread.

    `nbytes` are at the address, and as many in each of the other ranks' shards.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._buffers = local()

    def export(
        self,
        device: Device,
        key: bytes,
        address: int,
        nbytes: int,
        others: Sequence[BlockShard] = (),
    ) -> bool:
        """Write a device block to the store, unless it is there already."""
        if not self._store.count([key]):
            shards = [BlockShard(device, address), *others]
            buffer = self._buffer(device, shards[-1].offset + nbytes)
            copy_out(shards, buffer.address, nbytes)
            synchronize(shard.device for shard in shards)
            self._store.write(key, buffer.host_view(np.uint8))
        return True

    def fetch(
        self,
        device: Device,
        key: bytes,
        address: int,
        nbytes: int,
        others: Sequence[BlockShard] = (),
    ) -> bool:
        """Read a block from the store to the device. Return False on a miss."""
        shards = [BlockShard(device, address), *others]
        buffer = self._buffer(device, shards[-1].offset + nbytes)
        if found := self._store.read(key, buffer.host_view(np.uint8)):
            copy_in(shards, buffer.address, nbytes)
            synchronize(shard.device for shard in shards)
        return found

    def _buffer(self, device: Device, nbytes: int) -> Memory:
        buffer: Memory | None = getattr(self._buffers, "memory", None)
        if buffer is None or buffer.nbytes != nbytes:
            buffer = self._buffers.memory = device.pinned(nbytes)
        return buffer
