"""Copies a KV block to and from its shards in the ranks' pools.

In host memory and in the store, a block is its distinct shards, end to end.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sluice.kernels.runtime.device import Device, Memory
from sluice.shared.protocol.transfers import PoolHandle


class BlockShard(NamedTuple):
    """Where one rank's share of a block lies on its device."""

    device: Device
    address: int
    offset: int = 0  # in the whole block


def map_rank_pool(device: Device, pool: PoolHandle, rank: int) -> Memory:
    """Map one rank's KV pool into this process."""
    return device.attach(pool.handles[rank], (pool.num_blocks + 1) * pool.part_bytes)


def block_shards(
    pool: PoolHandle, devices: Sequence[Device], rank_pools: Sequence[Memory], blocks: list[int]
) -> list[list[BlockShard]]:
    """Return the shards of each block, by rank."""
    if not all(1 <= block <= pool.num_blocks for block in blocks):
        raise ValueError("a block is outside the device pool")
    size, repeats = pool.part_bytes, len(rank_pools) // pool.parts
    return [
        [
            BlockShard(device, memory.address + block * size, rank // repeats * size)
            for rank, (device, memory) in enumerate(zip(devices, rank_pools, strict=True))
        ]
        for block in blocks
    ]


def copy_out(shards: Sequence[BlockShard], whole: int, nbytes: int) -> None:
    """Queue the copies to a host address. A shard that several ranks have is copied once."""
    for shard in {shard.offset: shard for shard in shards}.values():
        shard.device.copy(whole + shard.offset, shard.address, nbytes)


def copy_in(shards: Sequence[BlockShard], whole: int, nbytes: int) -> None:
    """Queue the copies from a host address to every rank's shard."""
    for shard in shards:
        shard.device.copy(shard.address, whole + shard.offset, nbytes)


def synchronize(devices: Iterable[Device]) -> None:
    for device in devices:
        device.synchronize()
