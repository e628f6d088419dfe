"""Blocks that lie in several ranks' pools, on every way that a block can take."""

import numpy as np
import pytest

from sluice.kernels.runtime.device import CpuDevice
from sluice.services.cache_transfer import mover
from sluice.services.cache_transfer.folder_store import FolderStore
from sluice.services.cache_transfer.host_pool import HostSize
from sluice.services.cache_transfer.mover import BlockMover
from sluice.shared.process import Process
from sluice.shared.protocol.transfers import PoolHandle, Transfer
from sluice.shared.settings import Settings

BLOCKS, PART_BYTES = 3, 64
KEYS = [b"a" * 32, b"b" * 32]
PINNED = []  # which every card can reach


class Replica:
    def __init__(self, ranks, parts, store):
        device = CpuDevice()
        self.memories = [device.allocate((BLOCKS + 1) * PART_BYTES) for _ in range(ranks)]
        self.shards = [memory.array.reshape(-1, PART_BYTES) for memory in self.memories]
        first, *others = map(device.export, self.memories)
        name = self.memories[0].id
        self.pool = PoolHandle(name, "cpu", first, BLOCKS, parts * PART_BYTES, tuple(others), parts)
        self.mover = BlockMover(HostSize(Settings(model="m", swap_space=1e-6), 1 << 30, 0), store)
        self.mover.attach(self.pool)

    def move(self, kind, blocks, source=None):
        fields = self.pool.id, Process.current(), KEYS, blocks, [1, 2], source
        assert self.mover.move(Transfer("ticket", kind, 0, *fields)) == 2


@pytest.mark.parametrize("way", ["tiers", "direct", "store"])
@pytest.mark.parametrize(("ranks", "parts"), [(1, 1), (2, 2), (2, 1), (4, 2)])
def test_each_rank_gets_its_own_part_back(tmp_path, way, ranks, parts):
    store = FolderStore(tmp_path, 1 << 20)
    sender, taker = Replica(ranks, parts, store), Replica(ranks, parts, store)
    data = np.random.default_rng(0).integers(1, 256, (parts, BLOCKS + 1, PART_BYTES), np.uint8)
    for shard, part in zip(sender.shards, data.repeat(ranks // parts, 0), strict=True):
        shard[:] = part
    if way == "direct":
        taker.move("pull", [3, 1], (sender.pool, [1, 2]))
    for kind in {"tiers": ["save", "write"], "store": ["export"], "direct": []}[way]:
        sender.move(kind, [1, 2])
    for kind in {"tiers": ["read", "load"], "store": ["import"], "direct": []}[way]:
        taker.move(kind, [3, 1])
    for ours, theirs in zip(taker.shards, sender.shards, strict=True):
        np.testing.assert_array_equal(ours[[3, 1]], theirs[[1, 2]])
        assert not ours[[0, 2]].any()


def test_a_pool_of_other_ranks_is_not_copied_from():
    sender, taker = Replica(4, 2, None), Replica(2, 2, None)
    with pytest.raises(ValueError, match="of another kind"):
        taker.move("pull", [1, 2], (sender.pool, [1, 2]))


class CardWithoutPeers(CpuDevice):
    """Maps only the pools that are on it, and copies only between those and pinned memory."""

    def __init__(self, *handles):
        super().__init__()
        self.handles, self.reachable = handles, []

    def attach(self, handle, nbytes):
        if handle not in self.handles:
            raise RuntimeError("CUDA driver error: CUDA_ERROR_PEER_ACCESS_UNSUPPORTED")
        self.reachable.append(super().attach(handle, nbytes))
        return self.reachable[-1]

    def pinned(self, nbytes):
        PINNED.append(super().pinned(nbytes))
        return PINNED[-1]

    def copy(self, target, source, nbytes):
        for address in (target, source):
            assert any(0 <= address - m.address < m.nbytes for m in self.reachable + PINNED)
        super().copy(target, source, nbytes)


@pytest.mark.parametrize("ranks", [1, 2])
def test_cards_with_no_peer_access_hand_off_by_the_host(monkeypatch, ranks):
    sender, taker = Replica(ranks, ranks, None), Replica(ranks, ranks, None)
    cards = [CardWithoutPeers(handle) for handle in taker.pool.handles + sender.pool.handles]
    monkeypatch.setattr(mover, "_stream", lambda device, direction, card: cards[card])
    monkeypatch.setattr(mover, "_other_cards", lambda device, own: cards[::-1])
    taker.mover.attach(taker.pool)
    for rank, shard in enumerate(sender.shards):
        shard[:] = np.random.default_rng(rank).integers(1, 256, shard.shape)
    taker.move("pull", [3, 1], (sender.pool, [1, 2]))
    for ours, theirs in zip(taker.shards, sender.shards, strict=True):
        np.testing.assert_array_equal(ours[[3, 1]], theirs[[1, 2]])
        assert not ours[[0, 2]].any()
