"""Pickles are read as data: the peers' own give their values, and all else is refused."""

import contextlib
import ctypes
import os
import pickle
import random
import time
from dataclasses import dataclass
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from sluice.kernels.runtime.device import CpuDevice, Memory
from sluice.services.worker.pushes import pickles, shared_tensors
from sluice.services.worker.pushes.pickles import read_pickle
from sluice.services.worker.pushes.prime_stream import read_header, stream_batches
from sluice.services.worker.pushes.receivers import Receivers
from sluice.services.worker.pushes.shared_tensors import copy_blocks, read_blocks, release_blocks
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.pushes import CopyShared, JoinGroup, SentTensor

HANDLE = bytes(range(64))
CARD = np.arange(1000, dtype=np.float32)  # the trainer's allocation


# Pickles name these as they would PyTorch's and SGLang's.
def rebuild_cuda_tensor(): ...
def Size(): ...
def float32(): ...
def uint8(): ...


class Tensor: ...


class TypedStorage: ...


@dataclass
class FlattenedTensorMetadata:
    name: str
    shape: object
    dtype: object
    start_idx: int
    end_idx: int


class Call:
    def __init__(self, function, *arguments):
        self.reduced = (function, arguments)

    def __reduce__(self):
        return self.reduced


def shared(shape, strides, dtype=float32, first=0, size=400, handle=b"\2c" + HANDLE, file=b"/x"):
    """A tensor whose storage starts 512 bytes into the allocation."""
    view = (Tensor, Call(Size, shape), strides, first, TypedStorage, dtype)
    return Call(rebuild_cuda_tensor, *view, "uuid", handle, size, 512, False, file, 3, b"", False)


def bucket(*spans, **options):
    metadata = [
        FlattenedTensorMetadata(name, Call(Size, shape), float32, *span)
        for name, shape, *span in spans
    ]
    return {"flattened_tensor": shared((400,), (1,), uint8, **options), "metadata": metadata}


class Card(CpuDevice):
    def attach(self, handle, nbytes):
        assert handle == HANDLE
        return Memory(CARD.ctypes.data, nbytes)


def copied(value):
    tensors = {}

    def put_from(name, dtype, shape, address, device):
        data = ctypes.string_at(address, dtype.itemsize * int(np.prod(shape)))
        tensors[name] = np.frombuffer(data, dtype).reshape(shape).tolist()

    blocks = read_blocks(pickle.dumps(value))
    copy_blocks(blocks, Card(), SimpleNamespace(put_from=put_from), time.monotonic() + 60)
    return tensors


def test_plain_values_are_read_as_they_were_written():
    twice = ["é" * 300, b"\0" * 300]
    value = {"a": [None, True, -1, 300, 1 << 40, (), (1,), (1, 2, 3, 4)], "b": twice, "c": twice}
    for protocol in (4, 5):
        assert read_pickle(pickle.dumps(value, protocol), ()) == value


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_that_would_run_something_is_refused_and_does_not(protocol, tmp_path):
    data = pickle.dumps(Call(os.mkdir, str(tmp_path / "ran")), protocol)
    for read in (read_blocks, read_header):
        with pytest.raises(SluiceError, match=r"mkdir: refused|unexpected opcode"):
            read(data)
    assert not (tmp_path / "ran").exists()


def test_damaged_pickles_raise_only_our_error():
    rng = random.Random(0)
    header = {float32: [("a", Call(Size, (2, 3)), 6)]}
    assert read_header(pickle.dumps(header)) == [[SentTensor("a", "float32", (2, 3))]]
    for read, value in [(read_header, header), (read_blocks, bucket(("a", (2,), 0, 8)))]:
        for _ in range(1500):
            data = bytearray(pickle.dumps(value))
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 2)] = rng.choices(data, k=rng.randint(0, 2))
            with contextlib.suppress(SluiceError):
                read(bytes(data))


def test_a_pickle_cannot_list_tensors_without_end(monkeypatch):
    """A repeat takes two bytes, so the limit on a pickle's size allows a hundred million."""
    monkeypatch.setattr(pickles, "MAX_ITEMS", 2000, raising=False)
    entries, named = [("a", Call(Size, (2,)), 2)] * 2001, [("a", shared((1,), (1,)))] * 2001
    assert len(read_blocks(pickle.dumps(named[1:]))) == 2000
    for read, value in [
        (read_header, {float32: entries}),
        (read_header, {float32: tuple(entries)}),
        (read_blocks, named),
    ]:
        with pytest.raises(SluiceError, match="more than 2000 items"):
            read(pickle.dumps(value))


@pytest.mark.parametrize("counts", [[0], [-1], [1 << 40], [1, 1 << 40]])
def test_a_stream_with_a_wild_count_is_refused(counts):
    broadcasts = iter(counts)
    with pytest.raises(SluiceError, match="stream gives"):
        list(stream_batches(lambda size: np.int64(next(broadcasts)).tobytes()))


def test_shared_tensors_are_found_by_their_offsets():
    named = [("a", shared((2, 2), (2, 1), first=5)), ("empty", shared((0,), (1,), handle=None))]
    assert copied(named) == {"a": [[133, 134], [135, 136]]}
    flat = bucket(("a", (2,), 0, 8), ("b", (1, 2), 8, 16))
    assert copied(flat) == {"a": [128, 129], "b": [[130, 131]]}


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ([("a", shared((2, 2), (1, 2)))], "contiguous"),
        ([("a", shared((101,), (1,)))], "contiguous"),  # past its storage
        ([("a", shared((1,), (1,), first=-200))], "contiguous"),
        (bucket(("a", (2,), 396, 404)), "contiguous"),
        (bucket(("a", (3,), 0, 8)), "contiguous"),
        ([("a", shared((1,), (1,), handle=b"\2e" + HANDLE))], "expandable_segments"),
    ],
)
def test_shared_tensors_that_cannot_be_copied_are_refused(value, problem):
    with pytest.raises(SluiceError, match=problem):
        copied(value)


def test_the_trainers_counter_is_released_and_no_other_file_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_tensors, "COUNTER_FOLDER", tmp_path)
    for name in ("torch_1_2_3", "other"):
        np.ones(16, np.int64).tofile(tmp_path / name)
    (tmp_path / "torch_4_5_6").symlink_to(tmp_path / "other")
    for file in (b"/torch_1_2_3", b"/other", b"/torch_4_5_6", b"/torch_7_8_9"):
        release_blocks(read_blocks(pickle.dumps(bucket(file=file))))
    assert np.flatnonzero(np.fromfile(tmp_path / "torch_1_2_3", np.int64) == 0).tolist() == [8 + 3]
    assert np.fromfile(tmp_path / "other", np.int64).all()


@pytest.mark.parametrize(
    ("order", "problem"),
    [
        (JoinGroup("g", "gloo", "127.0.0.1", 1, 1, 2), r'"\.\[trainers\]"'),
        (JoinGroup("g", "nccl", "127.0.0.1", 1, 1, 2), "must be gloo"),
        (CopyShared([b""]), "card memory"),
    ],
)
def test_what_a_cpu_without_pytorch_cannot_do_is_named(order, problem, monkeypatch):
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda name: name != "torch" and find_spec(name)
    )
    with pytest.raises(SluiceError, match=problem):
        Receivers(SimpleNamespace(device=CpuDevice()), 0).handle(order, 0, None, time.monotonic())
