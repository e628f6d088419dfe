"""The tiers below the device, and a prefix's way back up from them. offload.py has the way down.

A request at the front of the queue that misses on the device is passed over while the store is
probed and read, and the host tier loaded. Nothing here waits. A fetch that brings nothing is not
tried again: the request computes what is missing.
"""

from collections.abc import Iterable

from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.costs import Costs
from sluice.services.scheduler.cache.groups import KEY_BYTES, CacheGroups
from sluice.services.scheduler.cache.offload import Offloader
from sluice.services.scheduler.cache.transfers import Pending, Transfers
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.transfers import PoolHandle, TransferKind, Transferred

MAX_AWAITED = 16


class Tiers:
    """Fetches prefixes from the host tier and the store, where that beats computing them."""

    _groups: CacheGroups  # of the bound pool

    def __init__(self, transfers: Transfers, costs: Costs) -> None:
        self.transfers = transfers
        self.costs = costs
        self.offloader = Offloader(transfers)

    def bind(self, device: BlockPool, groups: CacheGroups, pool: PoolHandle | None) -> None:
        self.transfers.bind(device, pool)
        self._groups = groups
        self.offloader.forget_device()

    @property
    def is_busy(self) -> bool:
        return len(self.transfers.awaited) >= MAX_AWAITED

    @property
    def promised(self) -> int:
        """Free blocks that requests will need as soon as their prefixes have come."""
        return sum(pending.promised for pending in self.transfers.awaited.values())

    def keep_on_host(self, request: Request) -> None:
        """Spare a request's blocks from the saves that make room for it."""
        length = self._groups.longest(request.keys, self._is_near)
        self._touch(self._groups.needed(request.keys, length))

    def fetch(self, request: Request, hit: int) -> bool:
        """Start to bring back a longer prefix than `hit` blocks. True if the request is to wait.

        The caller has made room on the device for all that the request would compute.
        """
        if request.awaits is None or not self.transfers.can_issue("load"):
            return False
        keys = request.keys[: request.skippable // self._groups.capacity.block_size]
        keys = keys[: len(keys) - len(keys) % self._groups.stride]
        near = self._groups.longest(keys, self._is_near)
        if near < len(keys) and hit >= request.probe_from and self._probe(request, keys, near):
            return True
        return near > hit >= request.load_from and self._load(request, hit, near)

    def end_transfer(self, pending: Pending, result: Transferred) -> None:
        kind = pending.transfer.kind
        if kind in ("save", "write"):
            self.offloader.end_transfer(pending, result)
        elif pending.wanted and result.outcome == "done":
            if kind == "probe":
                self._read(pending, result)
            else:
                self.costs.see_transfer(kind, result.count, result.seconds)
                _publish(pending, result.count)

    def _is_near(self, key: bytes) -> bool:
        return key in self.transfers.device or key in self.transfers.host

    def _touch(self, keys: Iterable[bytes]) -> None:
        for key in reversed([key for key in keys if key not in self.transfers.device]):
            self.transfers.host.touch(key)

    def _pays(self, route: list[TransferKind], blocks: int, gain: int) -> bool:
        """True if moving so many blocks beats computing `gain` blocks' worth of tokens."""
        return self.costs.pays(route, blocks, gain * self._groups.capacity.block_size / blocks)

    def _probe(self, request: Request, keys: list[bytes], near: int) -> bool:
        transfers, groups, awaited = self.transfers, self._groups, request.awaits
        if awaited is None or not transfers.can_issue("probe"):
            return False
        request.probe_from = len(request.keys)
        missing = [key for key in groups.needed(keys, len(keys)) if not self._is_near(key)]
        if not self._pays(["probe", "read", "load"], len(missing), len(keys) - near):
            return False
        chain, samples = (
            [key for key in missing if len(key) == KEY_BYTES],
            groups.samples(keys, near),
        )
        transfers.issue("probe", chain, [], [], awaited, trace=request.trace, samples=samples)
        transfers.awaited[awaited].request, transfers.awaited[awaited].prefix = request, keys
        return True

    def _read(self, probe: Pending, result: Transferred) -> None:
        transfers, groups, asked, keys = self.transfers, self._groups, probe.transfer, probe.prefix
        if not transfers.can_issue("read") or probe.deadline <= transfers.now:
            return
        stored = {*asked.keys[: result.count], *(asked.samples[index] for index in result.found)}
        length = groups.longest(keys, lambda k: self._is_near(k) or groups.sample_for(k) in stored)
        needed = groups.needed(keys, length)
        missing = [key for key in needed if not self._is_near(key)]
        count = min(len(missing), transfers.host.num_free)
        # The start of a plain prefix is a prefix too. With other groups, a part may serve nothing.
        if not count or (count < len(missing) and not groups.is_plain):
            return
        gain = count if groups.is_plain else length - groups.longest(keys, self._is_near)
        if not self._pays(["read", "load"], count, gain):
            return
        self._touch(needed)
        if slots := self.offloader.take_slots(count):
            read = missing[: len(slots)]
            parents = [needed[key] for key in read]
            transfers.issue(
                "read", read, [], slots, probe.awaited, trace=asked.trace, parents=parents
            )
            if len(slots) < len(missing) and probe.request and probe.awaited in keys:
                # The rest follows once this part has been loaded.
                probe.request.probe_from = keys.index(probe.awaited) + 1

    def _load(self, request: Request, hit: int, length: int) -> bool:
        transfers, device, awaited = self.transfers, self.transfers.device, request.awaits
        assert awaited is not None
        needed = self._groups.needed(request.keys, length)
        missing = [key for key in needed if key not in device]
        present = device.match(key for key in needed if key in device)
        fits = len(missing) + device.count_free(present) <= device.num_free
        if not fits or not self._pays(["load"], len(missing), length - hit):
            return False
        if not self.offloader.make_room_beside(present, len(missing)):
            self._touch(needed)
            return True
        request.load_from = hit + 1
        transfers.host.hold(slots := transfers.host.match(missing))
        blocks, parents = [device.allocate() for _ in slots], [needed[key] for key in missing]
        transfers.issue(
            "load", missing, blocks, slots, awaited, trace=request.trace, parents=parents
        )
        to_compute = self._groups.blocks_to_add(len(request.tokens), length)
        transfers.awaited[awaited].promised = device.count_free(present) + to_compute
        return True


def _publish(pending: Pending, count: int) -> None:
    """Offer the blocks that a load or a read has brought."""
    transfer = pending.transfer
    is_load = transfer.kind == "load"
    pool, places = (pending.device, transfer.blocks) if is_load else (pending.host, transfer.slots)
    for index in range(count):
        pool.publish(places[index], transfer.keys[index], pending.parents[index])
