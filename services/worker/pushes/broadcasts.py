"""Receives batches of broadcasts into two buffers: one fills while the sink copies the other."""

from collections.abc import Iterable

import numpy as np

from sluice.kernels.runtime.device import Device, Memory
from sluice.services.worker.pushes.layouts import WireBatch
from sluice.services.worker.pushes.relay import Relay
from sluice.services.worker.pushes.relay_messages import FillBuffer, MapBuffer
from sluice.services.worker.weights.pushed import TensorSink
from sluice.shared.errors import SluiceError

HEADER = 2  # the number of a third buffer, for what is read on the host
MIN_HOST_BYTES = 1 << 16
MIN_CARD_BYTES = 1 << 21  # the driver packs smaller ones into a block, and IPC maps all of that


class Broadcasts:
    """The broadcasts of one order, and the buffers that are held for as long."""

    def __init__(
        self, relay: Relay, device: Device, group: str, sender: int, deadline: float
    ) -> None:
        self._relay = relay
        self._device = device
        self._group = group
        self._sender = sender
        self._deadline = deadline
        self._buffers: dict[int, Memory] = {}

    def read(self, nbytes: int) -> bytes:
        """Receive one small broadcast, and return it."""
        address, values = self._reserve(HEADER, nbytes), np.empty(nbytes, np.uint8)
        self._relay.do(FillBuffer(HEADER, self._group, self._sender, [(0, nbytes)]), self._deadline)
        self._device.copy(values.ctypes.data, address, nbytes)
        self._device.synchronize()
        return values.tobytes()

    def receive(self, batches: Iterable[WireBatch], sink: TensorSink | None) -> None:
        """Receive every batch, and put its tensors in the sink. `batches` may call `read`."""
        last, last_origin = WireBatch(0, 0, [], []), 0
        for count, batch in enumerate(batches):
            address = self._reserve(count % 2, batch.end - batch.start)
            ranges = [(start - batch.start, end - batch.start) for start, end in batch.broadcasts]
            self._relay.send(FillBuffer(count % 2, self._group, self._sender, ranges))
            if begun := ranges[0][0]:  # the bytes of a tensor that began in the last batch
                self._device.copy(address, last_origin + batch.start, begun)
                self._device.synchronize()
            self._put(last, last_origin, sink)
            self._relay.wait(self._deadline)
            last, last_origin = batch, address - batch.start
        self._put(last, last_origin, sink)

    def release(self) -> None:
        """Have the relay unmap the buffers, and free them."""
        for number in list(self._buffers):
            self._release(number)

    def drop(self) -> None:
        """Free the buffers once the relay is dead. An error's traceback may keep this object."""
        self._buffers.clear()

    def _put(self, batch: WireBatch, origin: int, sink: TensorSink | None) -> None:
        if sink is not None:
            for tensor, start in batch.tensors:
                dtype = np.dtype(tensor.dtype)
                sink.put_from(tensor.name, dtype, tensor.shape, origin + start, self._device)

    def _reserve(self, number: int, nbytes: int) -> int:
        """Return the address of a buffer of at least this size, which the relay has mapped."""
        if number in self._buffers and self._buffers[number].nbytes < nbytes:
            self._release(number)
        if number not in self._buffers:
            fix = "Send smaller buckets, or leave more memory free (--gpu-memory-utilization)."
            self._device.require(nbytes, "the trainer's broadcast", fix)
            is_on_card = self._device.kind == "cuda"
            size = max(nbytes, MIN_CARD_BYTES if is_on_card else MIN_HOST_BYTES)
            self._buffers[number] = self._device.allocate(size)
            if not (handle := self._device.export(self._buffers[number])):
                raise SluiceError("Pushes need memory that processes can share: there is none.")
            self._relay.do(MapBuffer(number, handle, size, is_on_card), self._deadline)
        return self._buffers[number].address

    def _release(self, number: int) -> None:
        self._relay.do(MapBuffer(number), self._deadline)
        del self._buffers[number]
