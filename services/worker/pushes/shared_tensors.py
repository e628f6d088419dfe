"""Copies tensors out of a trainer's card memory, by the CUDA IPC handles that PyTorch pickles."""

import contextlib
import ctypes
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sluice.kernels.runtime.device import Device
from sluice.services.worker.pushes.pickles import counts, expecting, pickled_tensor, read_pickle
from sluice.services.worker.weights.pushed import TensorSink
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.pushes import ITEM_BYTES, SentTensor

REBUILDERS = {"rebuild_cuda_tensor", "_rebuild_cuda_tensor_modified"}  # PyTorch's, and SGLang's
CLASSES = {"Tensor", "Parameter", "Size", "TypedStorage", "FlattenedTensorMetadata"}
HANDLE_BYTES = 64
# PyTorch keeps shared memory alive until its reader zeroes an int64 in such a file.
COUNTER_FOLDER, COUNTER_FILE = Path("/dev/shm"), re.compile(rb"/(torch_\d+_\d+_\d+)")
COUNTER_HEADER_BYTES = 64
EVENT_POLL_SECONDS = 0.0002


class SharedBlock(NamedTuple):
    """One of the trainer's tensors, which holds one weight or a bucket of them."""

    handle: bytes | None  # of the allocation that it lies in. None if it is empty
    tensors: list[tuple[SentTensor, int]]  # with their offsets in that allocation
    end: int
    event: bytes | None  # the handle of an event that follows the last write to it
    counter: tuple[str, int] | None  # a file's name, and an index


def read_blocks(data: bytes) -> list[SharedBlock]:
    """Read SGLang's pickle: a flattened bucket, or a list of names and tensors."""
    value = read_pickle(data, {*REBUILDERS, *CLASSES, *ITEM_BYTES})
    with expecting("contiguous CUDA tensors, in a list by name or in a flattened bucket"):
        if isinstance(value, dict):
            return [_block(value["flattened_tensor"], "", value["metadata"])]
        return [_block(tensor, name) for name, tensor in value]


def copy_blocks(
    blocks: list[SharedBlock], device: Device, sink: TensorSink, deadline: float
) -> None:
    """Put the blocks' tensors in the sink. Nothing stays mapped."""
    for block in blocks:
        if not block.handle:
            continue
        try:
            memory = device.attach(block.handle, block.end)
            if block.event:
                wait_for_event(block.event, deadline)
        except (RuntimeError, OSError) as error:
            raise SluiceError(
                f"Cannot map the trainer's memory ({error}). "
                "The trainer must be alive, and on the same card as this rank."
            ) from error
        for tensor, start in block.tensors:
            address = memory.address + start
            sink.put_from(tensor.name, np.dtype(tensor.dtype), tensor.shape, address, device)
        del memory


def release_blocks(blocks: list[SharedBlock]) -> None:
    """Tell the trainer's PyTorch that it may free the blocks, or it would keep them for ever."""
    for name, index in filter(None, (block.counter for block in blocks)):
        with contextlib.suppress(OSError, OverflowError):  # the file goes with the trainer
            descriptor = os.open(COUNTER_FOLDER / name, os.O_RDWR | os.O_NOFOLLOW)
            try:
                offset = COUNTER_HEADER_BYTES + 8 * index
                if os.pread(descriptor, 8, offset) == np.int64(1).tobytes():
                    os.pwrite(descriptor, bytes(8), offset)
            finally:
                os.close(descriptor)


def wait_for_event(handle: bytes, deadline: float) -> None:
    """Wait for another process's CUDA event. It is polled, as the trainer may have stalled."""
    from cuda.bindings import driver

    from sluice.kernels.runtime.cuda_device import checked

    opaque = driver.CUipcEventHandle()
    ctypes.memmove(opaque.getPtr(), handle, HANDLE_BYTES)
    event = checked(driver.cuIpcOpenEventHandle(opaque))
    try:
        while (reply := driver.cuEventQuery(event))[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
            if time.monotonic() >= deadline:
                raise SluiceError("Timed out waiting for the trainer (--weight-push-timeout).")
            time.sleep(EVENT_POLL_SECONDS)
        checked(reply)
    finally:
        driver.cuEventDestroy(event)


def _block(call: Any, name: Any, metadata: Any = None) -> SharedBlock:
    """Read the arguments of rebuild_cuda_tensor, and any bucket's metadata."""
    _, shape, strides, first, _, dtype, _, handle, size, base, _, *sharing = call.arguments
    file, index, event, has_event = sharing
    whole = pickled_tensor(name, dtype, shape)
    counts([first, size, base, index])
    if call.name not in REBUILDERS:
        raise ValueError
    if not whole.nbytes:
        return SharedBlock(None, [], 0, None, None)
    start = base + first * ITEM_BYTES[whole.dtype]
    if not _is_contiguous(whole.shape, counts(strides)) or start + whole.nbytes > base + size:
        raise ValueError
    tensors = [(whole, 0)] if metadata is None else [_entry(one, whole) for one in metadata]
    if has_event and not (isinstance(event, bytes) and len(event) == HANDLE_BYTES):
        raise ValueError
    return SharedBlock(
        _memory_handle(handle),
        [(tensor, start + offset) for tensor, offset in tensors],
        start + whole.nbytes,
        event if has_event else None,
        (match[1].decode(), index) if (match := COUNTER_FILE.fullmatch(file)) else None,
    )


def _entry(metadata: Any, bucket: SentTensor) -> tuple[SentTensor, int]:
    """Return one tensor of a flattened bucket, and its offset in bytes."""
    fields = metadata.state
    tensor = pickled_tensor(fields["name"], fields["dtype"], fields["shape"])
    start, end = (
        index * ITEM_BYTES[bucket.dtype]
        for index in counts([fields["start_idx"], fields["end_idx"]])
    )
    if end - start != tensor.nbytes or end > bucket.nbytes:
        raise ValueError
    return tensor, start


def _memory_handle(handle: Any) -> bytes:
    """Take the driver's handle from PyTorch's, which starts with a version and a kind."""
    if not isinstance(handle, bytes):
        raise ValueError
    if handle[1:2] != b"c" or len(handle) != 2 + HANDLE_BYTES:
        raise SluiceError(
            "The trainer's memory is not from cudaMalloc, so it cannot be mapped. "
            "Take expandable_segments out of its PYTORCH_CUDA_ALLOC_CONF."
        )
    return handle[2:]


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
