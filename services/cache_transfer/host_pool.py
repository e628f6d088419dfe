"""The host tier's memory: how large it is by default, and its pinned slots."""

import logging
import weakref
from pathlib import Path
from threading import Thread

import numpy as np

from sluice.kernels.runtime.device import CpuDevice, Device, Memory
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.transfers import PoolHandle
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

GIB = 1 << 30
CHUNK_BYTES = 1 << 28  # pinned at a time
POOLS, LEAST_BYTES = 2, 4 * GIB  # what the default wants: twice the device pool, or this much
# Of the machine's memory, for all its replicas. The rest is for weights, which an update and a
# sleep bring to the host. On a CPU the device pools are in that memory too.
MEMORY_SHARE = {"cuda": 1 / 3, "cpu": 1 / 8}
SPARE_SHARE = 1 / 4  # of the memory: a default tier stops growing when less is free


class HostSize:
    """The size of this replica's host tier: `--swap-space`, or else its part of the machine."""

    def __init__(self, settings: Settings, memory: int, cards: int) -> None:
        """`memory` is the machine's bytes, or its cgroup's limit. `cards` counts all its GPUs."""
        self._given = None if settings.swap_space is None else int(settings.swap_space * GIB)
        self._memory, self._cards, self._replicas = memory, cards, len(settings.roles)
        self.spare = int(memory * SPARE_SHARE) if self._given is None else 0
        if (self._given or 0) >= memory:
            raise SluiceError(
                f"--swap-space {settings.swap_space:g} is more than this machine's "
                f"{memory / GIB:.1f} GiB of memory."
            )

    @classmethod
    def on_this_machine(cls, settings: Settings) -> "HostSize":
        cards = len(list(Path("/dev").glob("nvidia[0-9]*")))
        return cls(settings, CpuDevice().memory()[1], cards)

    def beside(self, pool: PoolHandle) -> int:
        """Return the host tier's bytes for this device pool. Each card may have its own server."""
        if self._given is not None:
            return self._given
        servers = self._cards // len(pool.handles) if pool.device == "cuda" else 1
        part = self._memory * MEMORY_SHARE[pool.device] / max(self._replicas, servers)
        return int(min(part, max(POOLS * pool.num_blocks * pool.block_bytes, LEAST_BYTES)))


class HostPool:
    """Pinned memory in slots of one block, numbered from 1.

    Pinning is slow, so on a card the pool serves from its first chunk on, and grows in a thread.
    """

    def __init__(self, device: Device, nbytes: int, slot_bytes: int, spare: int = 0) -> None:
        """Pin the first chunk. Growth stops when the machine has under `spare` bytes free."""
        self.slots, self.slot_bytes = 0, slot_bytes
        self._device, self._wanted, self._spare = device, nbytes // slot_bytes, spare
        self._per_chunk = max(1, CHUNK_BYTES // slot_bytes)
        self._chunks: list[Memory] = []
        self._add_chunk()
        if device.kind == "cpu":  # nothing is pinned, and no page is touched before its use
            _grow(weakref.ref(self))
        else:
            Thread(target=_grow, args=[weakref.ref(self)], daemon=True).start()

    def address(self, slot: int) -> int:
        chunk, offset = self._find(slot)
        return chunk.address + offset

    def view(self, slot: int) -> np.ndarray:
        chunk, offset = self._find(slot)
        return chunk.host_view(np.uint8)[offset : offset + self.slot_bytes]

    def grow(self) -> bool:
        """Pin another chunk. Return False instead once the pool has its final size."""
        try:
            if self.slots < self._wanted and CpuDevice().memory()[0] > self._spare:
                self._add_chunk()
                return True
        except (OSError, RuntimeError, MemoryError) as error:
            log.warning("The host tier cannot grow any further: %s", error)
        gib = self.slots * self.slot_bytes / GIB
        log.info("The host tier has %d blocks (%.2f GiB)", self.slots, gib)
        return False

    def _add_chunk(self) -> None:
        count = min(self._per_chunk, self._wanted - self.slots)
        self._chunks.append(self._device.pinned_beside_work(count * self.slot_bytes))
        self.slots += count

    def _find(self, slot: int) -> tuple[Memory, int]:
        if not 1 <= slot <= self.slots:
            raise ValueError(f"slot {slot} is outside the host pool")
        chunk, index = divmod(slot - 1, self._per_chunk)
        return self._chunks[chunk], index * self.slot_bytes


def _grow(reference: weakref.ref[HostPool]) -> None:
    """Grow a pool to its final size. The reference is weak, so a replaced pool stops growing."""
    while (pool := reference()) and pool.grow():
        del pool
