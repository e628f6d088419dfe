"""A block as its pieces in the ranks' pools. Below the device it is its parts, end to end."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sluice.kernels.runtime.device import Device, Memory
from sluice.shared.protocol.transfers import PoolHandle


class BlockShard(NamedTuple):
    device: Device
    address: int
    offset: int = 0  # in the whole block


def map_shard(device: Device, pool: PoolHandle, rank: int) -> Memory:
    return device.attach(pool.handles[rank], (pool.num_blocks + 1) * pool.part_bytes)


def pieces_of(
    pool: PoolHandle, devices: Sequence[Device], shards: Sequence[Memory], blocks: list[int]
) -> list[list[BlockShard]]:
    """For each block, a piece for each rank."""
    if not all(1 <= block <= pool.num_blocks for block in blocks):
        raise ValueError("a block is outside the device pool")
    size, repeats = pool.part_bytes, len(shards) // pool.parts
    return [
        [
            BlockShard(device, shard.address + block * size, rank // repeats * size)
            for rank, (device, shard) in enumerate(zip(devices, shards, strict=True))
        ]
        for block in blocks
    ]


def copy_out(pieces: Sequence[BlockShard], whole: int, nbytes: int) -> None:
    """Queue the copies to a host address. A part that several ranks have is copied once."""
    for piece in {piece.offset: piece for piece in pieces}.values():
        piece.device.copy(whole + piece.offset, piece.address, nbytes)


def copy_in(pieces: Sequence[BlockShard], whole: int, nbytes: int) -> None:
    for piece in pieces:
        piece.device.copy(piece.address, whole + piece.offset, nbytes)


def synchronize(devices: Iterable[Device]) -> None:
    for device in devices:
        device.synchronize()
