"""What moves between the tiers, and when. Nothing here waits: it issues transfers and goes on.

Down: a block is saved as soon as it is published, if there is a store or the host tier has empty
room. Otherwise it is saved when it nears eviction. What is saved is then written to the store.

Up: a request at the front of the queue that misses on the device is passed over while the store is
probed and read, and the host tier loaded. Each is tried once; then it computes what is missing.

A save does not hold its device blocks, so it never keeps one from a request. If a block is given
away before the save's result comes, that block's copy is thrown away.
"""

from collections import deque

from sluice.services.scheduler.blocks import BlockPool
from sluice.services.scheduler.costs import Costs
from sluice.services.scheduler.request import Request
from sluice.services.scheduler.transfers import Pending, Transfers
from sluice.shared.transfers import Kind, PoolHandle, Transferred

EVICTION_WINDOW = 1024  # the blocks next in line for eviction, which are kept saved
MAX_BACKLOG = 1 << 16  # keys that wait to be saved, or written; older ones are passed over
MAX_AWAITED = 16
# A clear waits for running transfers, so none that the scheduler sizes may take long.
BATCH_BYTES: dict[Kind, int] = {"save": 1 << 30, "write": 1 << 27}
SAVE_BLOCKS, SAVE_STEPS = 64, 32  # a busy replica gathers this many blocks, or for this long


class Tiers:
    def __init__(self, transfers: Transfers, costs: Costs) -> None:
        self.transfers = transfers
        self.costs = costs
        self.published: deque[bytes] = deque(maxlen=MAX_BACKLOG)
        self._unwritten: deque[bytes] = deque(maxlen=MAX_BACKLOG)
        self._block_size = 0
        self._scanned_at = 0  # the device pool's turnover
        self._steps_since_save = 0

    def bind(self, device: BlockPool, block_size: int, pool: PoolHandle | None) -> None:
        self.transfers.bind(device, pool)
        self._block_size, self._scanned_at = block_size, 0
        self.published.clear()

    def forget_backlog(self) -> None:
        self.published.clear()
        self._unwritten.clear()

    # Up

    @property
    def is_busy(self) -> bool:
        return len(self.transfers.awaited) >= MAX_AWAITED

    def fetch(self, request: Request, hits: list[int]) -> bool:
        """Start to bring back what follows `hits`; the device has room. Tell if that began."""
        transfers, size = self.transfers, self._block_size
        if request.awaits is None or not transfers.can_issue("load"):
            return False
        keys = request.keys[len(hits) : request.skippable // size]
        slots = transfers.host.match(keys)
        beyond = keys[len(slots) :]
        if beyond and not request.asked_store and transfers.can_issue("probe"):
            request.asked_store = True
            if self.costs.pays(["probe", "read", "load"], len(beyond), size):
                transfers.issue("probe", beyond, [], [], request.awaits, trace=request.trace)
                return True
        if not slots or request.asked_host or not self.costs.pays(["load"], len(slots), size):
            return False
        request.asked_host = True
        transfers.host.hold(slots)
        transfers.device.hold(hits)  # so that making room does not evict them
        blocks = [transfers.device.allocate() for _ in slots]
        transfers.device.release(hits)
        keys = keys[: len(slots)]
        transfers.issue("load", keys, blocks, slots, request.awaits, trace=request.trace)
        return True

    def _read(self, probe: Pending, found: int) -> None:
        transfers = self.transfers
        keys = probe.transfer.keys[: min(found, transfers.host.num_free)]
        if not keys or not transfers.can_issue("read") or probe.deadline <= transfers.now:
            return
        if self.costs.pays(["read", "load"], len(keys), self._block_size):
            slots = [transfers.host.allocate() for _ in keys]
            transfers.issue("read", keys, [], slots, probe.awaited, trace=probe.transfer.trace)

    # Down

    def write_down(self, steps: int, idle: bool) -> None:
        """Call this after planning `steps` more steps."""
        transfers = self.transfers
        self._steps_since_save += steps
        due = idle or self._steps_since_save >= SAVE_STEPS or len(self.published) >= SAVE_BLOCKS
        if due and transfers.can_issue("save") and not transfers.is_running("save"):
            self._steps_since_save = 0
            self._save()
        if self._unwritten and transfers.can_issue("write") and not transfers.is_running("write"):
            self._write()

    def _save(self) -> None:
        transfers = self.transfers
        device, host = transfers.device, transfers.host
        room = self._batch("save", host.num_free)
        chosen = dict.fromkeys(self._near_eviction(room))
        if not transfers.service or not transfers.service.has_store:
            room = min(room, host.num_empty)
            if not host.num_empty:
                self.published.clear()
        while self.published and len(chosen) < room:
            if (key := self.published.popleft()) in device and key not in host:
                chosen[key] = None
        if keys := list(chosen):
            transfers.issue("save", keys, device.match(keys), [host.allocate() for _ in keys])

    def _near_eviction(self, room: int) -> list[bytes]:
        """Their keys, youngest first, which is a prefix's own order."""
        device, host = self.transfers.device, self.transfers.host
        window = min(EVICTION_WINDOW, (host.num_blocks + 1) // 2) - device.num_empty
        if window <= 0 or device.turnover == self._scanned_at:
            return []
        keys = [key for key in device.next_to_evict(window) if not host.touch(key)]
        if len(keys) <= room:
            self._scanned_at = device.turnover
        return keys[:room][::-1]

    def _write(self) -> None:
        host = self.transfers.host
        room = self._batch("write", (host.num_blocks + 1) // 2)
        chosen: dict[bytes, None] = {}
        while self._unwritten and len(chosen) < room:
            if (key := self._unwritten.popleft()) in host:
                chosen[key] = None
        if keys := list(chosen):
            host.hold(slots := host.match(keys))
            self.transfers.issue("write", keys, [], slots)

    def _batch(self, kind: Kind, most: int) -> int:
        assert self.transfers.service is not None
        return min(most, max(1, BATCH_BYTES[kind] // self.transfers.service.slot_bytes))

    # Results

    def settle(self, result: Transferred) -> None:
        if (pending := self.transfers.end(result)) is None:
            return
        kind = pending.transfer.kind
        if pending.wanted and result.outcome == "done":
            if kind == "probe":
                self._read(pending, result.count)
            else:
                self.costs.see_transfer(kind, result.count, result.seconds)
                self._publish(pending, result.count)
        pending.release()

    def _publish(self, pending: Pending, count: int) -> None:
        transfer, device = pending.transfer, pending.device
        for index, key in enumerate(transfer.keys[:count]):
            match transfer.kind:
                case "load":
                    device.publish(transfer.blocks[index], key)
                case "read":
                    pending.host.publish(transfer.slots[index], key)
                case "save" if device.uses[transfer.blocks[index]] == pending.uses[index]:
                    pending.host.publish(transfer.slots[index], key)
                    self._unwritten.append(key)
