"""Loads adapters into the device's slots.

A thread packs an adapter into pinned memory. The plan that first admits a request with it queues
the copy to the device, which thus follows every step that read the slot's last adapter.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.kernels.runtime.device import Device, Event, Memory
from sluice.kernels.state.adapters import NO_ADAPTER, AdapterState
from sluice.kernels.state.rows import PlanError
from sluice.services.worker.adapters.copies import AdapterCopies
from sluice.services.worker.adapters.packing import pack_adapter
from sluice.services.worker.adapters.peft import PeftReader
from sluice.services.worker.builder import WorkerBuilder
from sluice.shared.protocol.attachments import Load
from sluice.shared.protocol.messages import Admit

PackedAdapter = tuple[np.ndarray, np.ndarray]


class HostSlot:
    """The host's side of a slot: its thread, and the pinned memory that it is filled from."""

    def __init__(self, number: int, device: Device, dtype: np.dtype) -> None:
        self.number = number
        self.thread = ThreadPoolExecutor(1, "adapter")
        self.copied: Event | None = None  # passes once the device has read the memory
        self._device = device
        self._dtype = dtype
        self._memory: Memory | None = None

    def allocate(self, size: int) -> np.ndarray:
        nbytes = max(size, 1) * self._dtype.itemsize
        if self.copied:
            self.copied.wait()
        if self._memory is None or self._memory.nbytes < nbytes:
            self._memory = self._device.pinned_beside_work(nbytes)
        return self._memory.host_view(np.uint8)[: size * self._dtype.itemsize].view(self._dtype)


@dataclass
class SlottedAdapter:
    """An adapter that has a slot."""

    digest: str
    slot: HostSlot
    packing: Future[PackedAdapter] | None  # None once it is on its way to the device


class AdapterSlots:
    """The loader of the adapters. The scheduler never asks for more than there are slots."""

    def __init__(self, builder: WorkerBuilder) -> None:
        bounds = builder.bounds.lora
        assert bounds and builder.shard.own.lora
        self._reader = PeftReader(builder.meta_params, bounds.rank)
        self.copies = AdapterCopies(builder.backend.settings.adapters_folder, self._reader)
        self._own, self._group = builder.shard.own.lora, builder.group
        self._span = builder.shard.span
        self._device, dtype = builder.runtime.device, NUMPY_TYPES[builder.dtype]
        self._free = [HostSlot(n, self._device, dtype) for n in reversed(range(bounds.slots))]
        self._loaded: dict[int, SlottedAdapter] = {}

    def load(self, order: Load, data: bytes) -> Future[PackedAdapter]:
        slot = self._free.pop()
        packing = slot.thread.submit(self._pack, order.source, slot)
        self._loaded[order.id] = SlottedAdapter(order.source, slot, packing)
        return packing

    def unload(self, id: int) -> None:
        adapter = self._loaded.pop(id)
        if adapter.packing:
            adapter.packing.cancel()
        self._free.append(adapter.slot)

    def admit(self, admits: list[Admit], state: AdapterState) -> None:
        """Give each row its slot. Call it before the plan is launched."""
        for admit in admits:
            ids = [id for one, id in admit.attachments if one.kind == "adapter"]
            if 0 <= admit.row < len(state.by_row):  # or the plan is about to be refused
                state.by_row[admit.row] = self._on_device(ids[0], state) if ids else NO_ADAPTER

    def _on_device(self, id: int | None, state: AdapterState) -> int:
        if id is None or (adapter := self._loaded.get(id)) is None:
            raise PlanError(f"adapter {id} has not been loaded")
        if packing := adapter.packing:
            slot, adapter.packing = adapter.slot, None
            # Another rank may have looked for the copy before rank 0 had fetched it.
            packed = self._pack(adapter.digest, slot) if packing.exception() else packing.result()
            state.fill(slot.number, *packed)
            slot.copied = self._device.event()
            slot.copied.record()
        return adapter.slot.number

    def _pack(self, digest: str, slot: HostSlot) -> PackedAdapter:
        modules = self._reader.read(self.copies.find(digest, may_fetch=self._group.rank == 0))
        return pack_adapter(modules, self._own, self._span, slot.allocate)
