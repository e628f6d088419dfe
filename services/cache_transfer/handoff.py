"""The copies of a prefill-to-decode handoff: from another replica's pool, or through the store."""

import time
from collections.abc import Iterable, Sequence
from threading import Lock, local
from typing import NamedTuple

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


class MappedPool(NamedTuple):
    """One rank's pool of another replica, and the device through which it can be read."""

    device: Device
    memory: Memory


class PeerPools:
    """Maps other replicas' KV pools. That is slow, so each stays mapped while it is in use."""

    def __init__(self) -> None:
        self._mapped: dict[tuple[str, int], tuple[MappedPool, float]] = {}
        self._lock = Lock()

    def map(self, devices: Iterable[Device], pool: PoolHandle, rank: int) -> MappedPool:
        """Map a pool on the first device that can: its own card, or one with peer access."""
        with self._lock:
            if (pool.id, rank) in self._mapped:
                mapped, _ = self._mapped[pool.id, rank]
            else:
                mapped = _map_on_any(devices, pool, rank)
            self._mapped[pool.id, rank] = mapped, time.monotonic()
            return mapped

    def unmap_idle(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Unmap the pools that were not used lately. A running copy keeps its own reference."""
        with self._lock:
            oldest = time.monotonic() - idle_seconds
            self._mapped = {id: used for id, used in self._mapped.items() if used[1] > oldest}


def _map_on_any(devices: Iterable[Device], pool: PoolHandle, rank: int) -> MappedPool:
    problems = []
    for device in devices:
        try:
            return MappedPool(device, map_rank_pool(device, pool, rank))
        except RuntimeError as error:  # the driver's
            problems.append(str(error))
    raise RuntimeError(f"no card that this process sees can map the other pool: {problems[0]}")


class PinnedBuffers:
    """One pinned buffer for each thread, through which it moves a block at a time."""

    def __init__(self) -> None:
        self._own = local()

    def get(self, device: Device, nbytes: int) -> Memory:
        buffer: Memory | None = getattr(self._own, "memory", None)
        if buffer is None or buffer.nbytes != nbytes:
            buffer = self._own.memory = device.pinned(nbytes)
        return buffer

    def relay(self, target: BlockShard, source: BlockShard, nbytes: int) -> None:
        """Copy between two cards by way of the host, and wait for it."""
        buffer = self.get(target.device, nbytes)
        source.device.copy(buffer.address, source.address, nbytes)
        source.device.synchronize()
        target.device.copy(target.address, buffer.address, nbytes)
        target.device.synchronize()


class StoreBridge:
    """Moves a block between the device and the store, through one pinned buffer a thread.

    `nbytes` are at the address, and as many in each of the other ranks' shards.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._buffers = PinnedBuffers()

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
            buffer = self._buffers.get(device, shards[-1].offset + nbytes)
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
        buffer = self._buffers.get(device, shards[-1].offset + nbytes)
        if found := self._store.read(key, buffer.host_view(np.uint8)):
            copy_in(shards, buffer.address, nbytes)
            synchronize(shard.device for shard in shards)
        return found
