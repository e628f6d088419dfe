"""One rank's end of every push: it follows the gateway's orders, and feeds the update's sink."""

import contextlib
import time
from collections.abc import Iterator
from functools import cached_property
from threading import Lock

from msgspec.structs import replace

from sluice.kernels.runtime.base import Runtime
from sluice.kernels.runtime.device import CpuDevice, Device
from sluice.services.worker.pushes.broadcasts import Broadcasts
from sluice.services.worker.pushes.layouts import in_batches, lay_out
from sluice.services.worker.pushes.prime_stream import stream_batches
from sluice.services.worker.pushes.relay import Relay
from sluice.services.worker.pushes.shared_tensors import copy_blocks, read_blocks, release_blocks
from sluice.services.worker.weights.pushed import TensorSink
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.pushes import (
    CopyShared,
    JoinGroup,
    LeaveGroup,
    PushOrder,
    ReceiveBucket,
    ReceiveStream,
    SentTensor,
)

MAX_GROUPS = 64  # a trainer has one for each stage of its pipeline
REPLACED = "A later call took this group's place."
UNKNOWN_LAYOUT = (
    "vLLM packs these tensors one way up to 0.34 and another from 0.35 on, and its calls do not "
    "say which. Start the server with --trainer-vllm-version, set to the trainer's."
)


class Receivers:
    """Receives pushes in any protocol. If the wire fails, it leaves all its groups."""

    def __init__(self, runtime: Runtime, tp_rank: int) -> None:
        self._device_kind = runtime.device.kind
        self._tp_rank = tp_rank
        self._turn = Lock()
        self._busy_group = ""  # that of the order whose turn it is
        self._relay: Relay | None = None  # it runs while there is a group
        self._groups: dict[str, JoinGroup] = {}
        self._last_buckets: dict[tuple[str, int], list[SentTensor]] = {}  # by group and sender

    def handle(self, order: PushOrder, rank: int, sink: TensorSink, deadline: float) -> None:
        """Follow an order by the deadline. `rank` counts the ranks of all replicas.

        Orders wait for each other, except that joining or leaving a group cuts off any order that
        is still in that group: its trainer has stalled, and has been replaced.
        """
        name, relay = getattr(order, "group", ""), self._relay
        joined, replaces = self._groups.get(name), isinstance(order, JoinGroup | LeaveGroup)
        if replaces and relay and self._busy_group == name:
            relay.interrupt(REPLACED)
        if not self._turn.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise SluiceError("Timed out behind another call of a push (--weight-push-timeout).")
        try:
            if not replaces and self._groups.get(name, joined) is not joined:
                raise SluiceError(REPLACED)  # or it would take the next trainer's broadcasts
            self._busy_group = name
            self._follow(order, rank, sink, deadline)
        finally:
            self._busy_group = ""
            self._turn.release()

    def _follow(self, order: PushOrder, rank: int, sink: TensorSink, deadline: float) -> None:
        match order:
            case JoinGroup():
                self._join(replace(order, rank_offset=order.rank_offset + rank), deadline)
            case LeaveGroup():
                self._leave(order, deadline)
            case ReceiveBucket():
                self._receive_bucket(order, sink, deadline)
            case ReceiveStream():
                with self._broadcasts(order.group, 0, deadline) as broadcasts:
                    broadcasts.receive(stream_batches(broadcasts.read), sink)
            case CopyShared():
                self._copy_shared(order.pickles, rank, sink, deadline)

    def close(self) -> None:
        """Leave every group."""
        if self._relay:
            self._relay.kill()
        self._relay, self._groups, self._last_buckets = None, {}, {}

    @cached_property
    def _device(self) -> Device:
        """The rank's device, on a stream that no step waits for."""
        if self._device_kind == "cpu":
            return CpuDevice()
        from sluice.kernels.runtime.cuda_device import CudaDevice

        return CudaDevice()

    def _join(self, order: JoinGroup, deadline: float) -> None:
        if order.transport == "nccl" and self._device_kind != "cuda":
            raise SluiceError("This server is on the CPU, so the group's backend must be gloo.")
        if self._relay and self._relay.has_ended:
            self.close()
        if order.group not in self._groups and len(self._groups) >= MAX_GROUPS:
            raise SluiceError(f"This server is in {MAX_GROUPS} groups already. Destroy one.")
        self._forget(order.group)
        self._relay = self._relay or Relay(self._device_kind)
        with self._leaving_on_failure():
            self._relay.do(order, deadline)
        self._groups[order.group] = order

    def _leave(self, order: LeaveGroup, deadline: float) -> None:
        self._forget(order.group)
        if self._relay and self._groups:
            with self._leaving_on_failure():
                self._relay.do(order, deadline)
        else:
            self.close()

    def _forget(self, group: str) -> None:
        self._groups.pop(group, None)
        self._last_buckets = {
            key: one for key, one in self._last_buckets.items() if key[0] != group
        }

    def _receive_bucket(self, order: ReceiveBucket, sink: TensorSink, deadline: float) -> None:
        key = (order.group, order.sender)
        if not (tensors := order.tensors or self._last_buckets.get(key)):
            raise SluiceError("The update names no tensors, and no earlier one did.")
        sizes = [tensor.nbytes for tensor in tensors]
        layout = lay_out(sizes, order.packing, order.buffer_bytes)
        # NCCL does not compare sizes, so a wrong guess can give plausible bytes in wrong places.
        # Such a bucket is received only to free the trainer, which can then read the error.
        is_unknown = order.packing == "unknown"
        is_guess = is_unknown and layout != lay_out(sizes, "whole", order.buffer_bytes)
        try:
            with self._broadcasts(order.group, order.sender, deadline) as broadcasts:
                broadcasts.receive(in_batches(tensors, layout), None if is_guess else sink)
        except SluiceError as error:
            if is_guess:
                raise SluiceError(f"{UNKNOWN_LAYOUT} {error}") from error
            raise
        if is_guess:
            self._forget(order.group)  # the rest of another layout may still be on its wire
            raise SluiceError(UNKNOWN_LAYOUT)
        self._last_buckets[key] = tensors

    def _copy_shared(
        self, pickles: list[bytes], rank: int, sink: TensorSink, deadline: float
    ) -> None:
        if self._device_kind != "cuda":
            raise SluiceError("Tensors are shared through card memory, and this server has none.")
        blocks = read_blocks(pickles[rank])
        try:
            if not self._tp_rank:  # only its sink keeps anything
                copy_blocks(blocks, self._device, sink, deadline)
        finally:
            release_blocks(blocks)

    @contextlib.contextmanager
    def _broadcasts(self, name: str, sender: int, deadline: float) -> Iterator[Broadcasts]:
        if not self._relay or name not in self._groups:
            raise SluiceError(
                f"This rank is not in the trainer's group {name!r}: it has not joined, or has "
                "restarted, or the last broadcast failed. Initialise the group again."
            )
        device = CpuDevice() if self._groups[name].transport == "gloo" else self._device
        broadcasts = Broadcasts(self._relay, device, name, sender, deadline)
        try:
            with self._leaving_on_failure():
                yield broadcasts
                broadcasts.release()
        finally:
            broadcasts.drop()

    @contextlib.contextmanager
    def _leaving_on_failure(self) -> Iterator[None]:
        """Kill the relay if the block fails, as nobody knows where on the wire it then is."""
        try:
            yield
        except BaseException:
            self.close()
            raise
