"""The tiers below the device, and a prefix's way back up from them. offload.py has the way down.

A request at the front of the queue that misses on the device is passed over while the store is
probed and read, and the host tier loaded. Nothing here waits. A fetch that brings nothing is not
tried again: the request computes what is missing.
"""

from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.costs import Costs
from sluice.services.scheduler.cache.offload import Offloader
from sluice.services.scheduler.cache.transfers import Pending, Transfers
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.transfers import PoolHandle, Transferred

MAX_AWAITED = 16


class Tiers:
    """Fetches prefixes from the host tier and the store, where that beats computing them."""

    def __init__(self, transfers: Transfers, costs: Costs) -> None:
        self.transfers = transfers
        self.costs = costs
        self.offloader = Offloader(transfers)
        self._block_size = 0

    def bind(self, device: BlockPool, block_size: int, pool: PoolHandle | None) -> None:
        self.transfers.bind(device, pool)
        self._block_size = block_size
        self.offloader.forget_device()

    @property
    def is_busy(self) -> bool:
        return len(self.transfers.awaited) >= MAX_AWAITED

    @property
    def promised(self) -> int:
        """Free blocks that requests will need as soon as their prefixes have come."""
        return sum(pending.promised for pending in self.transfers.awaited.values())

    def keep_on_host(self, keys: list[bytes]) -> None:
        """Spare these blocks from the saves that make room for their own request."""
        for key in reversed(keys):
            self.transfers.host.touch(key)

    def fetch(self, request: Request, cached: list[int]) -> bool:
        """Start to bring back what follows the `cached` blocks. True if a transfer was issued.

        The caller has made room for all of the request on the device.
        """
        transfers, size, hits = self.transfers, self._block_size, len(cached)
        if request.awaits is None or not transfers.can_issue("load"):
            return False
        keys = request.keys[hits : request.skippable // size]
        parents = [request.keys[hits - 1] if hits else b"", *keys]
        slots = transfers.host.match(keys)
        count, awaited, trace = len(slots), request.awaits, request.trace
        if count < len(keys) and hits >= request.probe_from and transfers.can_issue("probe"):
            request.probe_from = len(request.keys)
            if self.costs.pays(["probe", "read", "load"], len(keys) - count, size):
                transfers.issue(
                    "probe", keys[count:], [], [], awaited, trace=trace, parents=parents[count:]
                )
                transfers.awaited[awaited].request = request
                return True
        if not slots or hits < request.load_from or not self.costs.pays(["load"], count, size):
            return False
        request.load_from = hits + 1
        transfers.host.hold(slots)
        blocks = [transfers.device.allocate() for _ in slots]
        transfers.issue("load", keys[:count], blocks, slots, awaited, trace=trace, parents=parents)
        to_compute = -(-len(request.tokens) // size) - hits - count
        transfers.awaited[awaited].promised = transfers.device.count_free(cached) + to_compute
        return True

    def end_transfer(self, pending: Pending, result: Transferred) -> None:
        kind = pending.transfer.kind
        if kind in ("save", "write"):
            self.offloader.end_transfer(pending, result)
        elif pending.wanted and result.outcome == "done":
            if kind == "probe":
                self._read(pending, result.count)
            else:
                self.costs.see_transfer(kind, result.count, result.seconds)
                _publish(pending, result.count)

    def _read(self, probe: Pending, found: int) -> None:
        transfers = self.transfers
        count = min(found, transfers.host.num_free)
        if not count or not transfers.can_issue("read") or probe.deadline <= transfers.now:
            return
        if not self.costs.pays(["read", "load"], count, self._block_size):
            return
        if slots := self.offloader.take_slots(count):
            keys, trace = probe.transfer.keys[: len(slots)], probe.transfer.trace
            transfers.issue(
                "read", keys, [], slots, probe.awaited, trace=trace, parents=probe.parents
            )
            if len(slots) < found and probe.request and probe.awaited in probe.request.keys:
                # The rest follows once this part has been loaded.
                probe.request.probe_from = probe.request.keys.index(probe.awaited) + 1


def _publish(pending: Pending, count: int) -> None:
    """Offer the blocks that a load or a read has brought."""
    transfer = pending.transfer
    is_load = transfer.kind == "load"
    pool, places = (pending.device, transfer.blocks) if is_load else (pending.host, transfer.slots)
    for index in range(count):
        pool.publish(places[index], transfer.keys[index], pending.parents[index])
