"""Blocks on their way down the tiers: saved to the host, written to the store, and then evicted.

A block's memory is used again only once the next tier has a copy. Whoever needs the memory sooner
is told to come back, so the step loop never blocks. Nobody waits while transfers are paused,
absent, failing or late: then the block is lost, and counted. A save holds no device block, so the
copy of one that was given away before the result came is thrown away.

A block is saved as soon as it is published, unless that would only push another out of a host tier
that is too small to repeat the device. Then it is saved when it nears eviction.
"""

from collections import OrderedDict, deque
from itertools import islice

from sluice.services.scheduler.cache.transfers import Pending, Transfers
from sluice.shared.protocol.transfers import TransferKind, Transferred

EVICTION_WINDOW = 2048  # the blocks next in line for eviction, which are kept saved
ROOMY_HOST = 2  # times the device's blocks: such a host tier can spare a copy of them all
MAX_ENDED = 4096  # prefixes that wait to be marked as used in the store
# A clear waits for running transfers, so none that the scheduler sizes may take long.
BATCH_BYTES: dict[TransferKind, int] = {"save": 1 << 30, "write": 1 << 27}
SAVE_BLOCKS, SAVE_STEPS = 64, 32  # a busy replica gathers this many blocks, or for this long


class Offloader:
    """Issues the saves and the writes, and evicts the blocks that they have copied."""

    def __init__(self, transfers: Transfers) -> None:
        self.lost_blocks = 0
        self._transfers = transfers
        self._unsaved: OrderedDict[bytes, None] = OrderedDict()  # on the device, oldest first
        self._unwritten: OrderedDict[bytes, float] = OrderedDict()  # on the host, and since when
        self._saving: set[bytes] = set()
        self._ended: deque[list[bytes]] = deque(maxlen=MAX_ENDED)
        self._failing: set[TransferKind] = set()  # the kinds whose last transfer did not succeed
        self._is_pressed = False  # somebody wants the memory of a block that is not saved
        self._scanned_at = 0  # the device pool's turnover
        self._steps_since_save = 0

    def add(self, keys: list[bytes]) -> None:
        """Take note of blocks that were just published on the device."""
        for key in keys:
            self._unsaved[key] = None

    def end(self, keys: list[bytes]) -> None:
        """Take note of a request's whole prefix, so that the store evicts it from its end."""
        if keys:
            self._ended.append(keys)

    def forget_device(self) -> None:
        self._unsaved.clear()
        self._saving.clear()
        self._scanned_at = 0

    def forget(self) -> None:
        self.forget_device()
        self._unwritten.clear()
        self._ended.clear()

    # Making room

    def make_room(self, count: int) -> bool:
        """Evict until `count` device blocks are empty. False if that has to wait for a save."""
        device, host = self._transfers.device, self._transfers.host
        while device.num_empty < count:
            if not host.touch(key := device.victim()):
                self._is_pressed = True
                if self._can_expect("save") and self._host_has_room:
                    return False
                self.lost_blocks += host.num_blocks > 0
            self._unsaved.pop(key, None)
            device.evict()
        return True

    def make_room_beside(self, kept: list[int], count: int) -> bool:
        """Do as `make_room`, but evict none of the `kept` blocks."""
        device = self._transfers.device
        if device.num_empty >= count:
            return True
        device.hold(kept)
        has_room = self.make_room(count)
        device.release(kept)
        return has_room

    def take_slots(self, most: int) -> list[int]:
        """Allocate up to `most` host slots, sparing those that the store is about to get."""
        transfers, host, slots = self._transfers, self._transfers.host, list[int]()
        for _ in range(min(most, host.num_free)):
            if not host.num_empty and (key := host.victim()) in self._unwritten:
                is_late = transfers.now - self._unwritten[key] >= transfers.patience
                if self._can_expect("write") and not is_late:
                    self._unwritten.move_to_end(key, last=False)
                    break
                del self._unwritten[key]
                self.lost_blocks += 1
            slots.append(host.allocate())
        return slots

    def _can_expect(self, kind: TransferKind) -> bool:
        return kind not in self._failing and self._transfers.can_issue(kind)

    @property
    def _host_has_room(self) -> bool:
        """Now, or when a transfer that is not late gives its slots back."""
        transfers = self._transfers
        return transfers.host.num_free > 0 or any(
            pending.transfer.slots and pending.deadline > transfers.now
            for pending in transfers.pending.values()
        )

    @property
    def has_store(self) -> bool:
        service = self._transfers.service
        return service is not None and service.has_store

    # Issuing

    def advance(self, steps: int, idle: bool) -> None:
        """Issue the next save and the next write. Call this after planning `steps` more steps."""
        transfers = self._transfers
        if transfers.epoch is None:
            self._failing.clear()  # what a shut gate turned away says nothing of later transfers
        self._steps_since_save += steps
        is_due = self._steps_since_save >= SAVE_STEPS or len(self._unsaved) >= SAVE_BLOCKS
        if (idle or is_due or self._is_pressed) and self._may_issue("save"):
            self._steps_since_save = 0
            self._save(idle)
        if (self._unwritten or self._ended) and self._may_issue("write"):
            self._write()

    def _may_issue(self, kind: TransferKind) -> bool:
        return self._transfers.can_issue(kind) and not self._transfers.is_running(kind)

    def _save(self, idle: bool) -> None:
        transfers = self._transfers
        device, host = transfers.device, transfers.host
        room = self._batch("save", host.num_free)
        chosen = dict.fromkeys(self._near_eviction(idle))
        if len(chosen) >= room:
            self._scanned_at = 0  # the rest are found again
        if not self._is_pressed:
            early = room if self._saves_all_early else min(room, host.num_empty)
            while self._unsaved and len(chosen) < early:
                if (key := self._unsaved.popitem(last=False)[0]) in device and key not in host:
                    chosen[key] = None
        self._is_pressed = False
        slots = self.take_slots(min(len(chosen), room))
        keys = list(islice(chosen, len(slots)))
        for key in reversed(list(chosen)[len(keys) :]):
            self._unsaved[key] = None
            self._unsaved.move_to_end(key, last=False)
        if keys:
            parents = [device.parent_of(key) for key in keys]
            transfers.issue("save", keys, device.match(keys), slots, parents=parents)
            self._saving = set(keys)

    @property
    def _window(self) -> int:
        device, host = self._transfers.device, self._transfers.host
        return max(min(EVICTION_WINDOW, host.num_blocks // 2, device.num_blocks // 4), 1)

    @property
    def _saves_all_early(self) -> bool:
        """In a pool that is nearly all in use, a block is evicted as soon as it is released."""
        device, host = self._transfers.device, self._transfers.host
        is_roomy = host.num_blocks >= ROOMY_HOST * device.num_blocks
        return self.has_store or is_roomy or device.num_free < self._window

    def _near_eviction(self, idle: bool) -> list[bytes]:
        """The keys in the eviction window that the host lacks, the next to go first."""
        device, host = self._transfers.device, self._transfers.host
        changes = device.turnover - self._scanned_at
        # A scan costs as much as the window is long, so it waits until part of it is new.
        if not (self._is_pressed or changes > (0 if idle else self._window // 2)):
            return []
        self._scanned_at = device.turnover
        count = self._window - (0 if self._is_pressed else device.num_empty)
        return [key for key in device.next_victims(max(count, 0)) if not host.touch(key)]

    def _write(self) -> None:
        host = self._transfers.host
        room = self._batch("write", (host.num_blocks + 1) // 2)
        keys: list[bytes] = []
        while self._unwritten and len(keys) < room:
            if (key := self._unwritten.popitem(last=False)[0]) in host:
                keys.append(key)
        used: dict[bytes, None] = {}
        while self._ended and not self._is_on_its_way(self._ended[0][-1]):
            used |= dict.fromkeys(self._ended.popleft())
        if keys or used:
            host.hold(slots := host.match(keys))
            self._transfers.issue("write", keys, [], slots, used=list(used))

    def _is_on_its_way(self, key: bytes) -> bool:
        return key in self._unsaved or key in self._saving or key in self._unwritten

    def _batch(self, kind: TransferKind, most: int) -> int:
        assert self._transfers.service is not None
        return min(most, max(1, BATCH_BYTES[kind] // self._transfers.service.slot_bytes))

    # Results

    def end_transfer(self, pending: Pending, result: Transferred) -> None:
        """Take the result of a save or a write."""
        transfer = pending.transfer
        if not pending.wanted:
            return
        if result.outcome == "done":
            self._failing.discard(transfer.kind)
        else:
            self._failing.add(transfer.kind)
        if transfer.kind != "save":
            return
        self._saving = set()
        for index, key in enumerate(transfer.keys[: result.count]):
            if pending.device.uses[transfer.blocks[index]] == pending.uses[index]:
                pending.host.publish(transfer.slots[index], key, pending.parents[index])
                self._unsaved.pop(key, None)
                if self.has_store:
                    self._unwritten[key] = self._transfers.now
