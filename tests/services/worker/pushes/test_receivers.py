"""A rank's receivers, with a real relay, against senders that are right, dead or stalled."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from sluice.kernels.runtime.device import CpuDevice
from sluice.services.worker.pushes import layouts
from sluice.services.worker.pushes.receivers import Receivers
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.pushes import (
    JoinGroup,
    LeaveGroup,
    ReceiveBucket,
    ReceiveStream,
    SentTensor,
)
from tests.mesh.pushes.socket_nccl import build_socket_nccl
from tests.support import wait_for

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
from tests.mesh.pushes import senders  # noqa: E402

BUFFER = 1024
# The first four go as [1202, 700] in vLLM 0.26, and as [1024, 900] in 0.35.
SHAPES = [(301,), (20, 15), (2, 75), (100,), (40, 40), (), (3,)]
DTYPES = ["bfloat16", "float16", "float32", "uint8", "float32", "int64", "bfloat16"]
SENT = [SentTensor(f"t{n}", *pair) for n, pair in enumerate(zip(DTYPES, SHAPES, strict=True))]
BYTES = {one.name: np.random.default_rng(n).bytes(one.nbytes) for n, one in enumerate(SENT)}
TENSORS = {
    one.name: torch.frombuffer(bytearray(BYTES[one.name]), dtype=getattr(torch, one.dtype)).reshape(
        one.shape
    )
    for one in SENT
}
WANTED = {one: BYTES[one.name] for one in SENT}


class Kept(dict):
    def put_from(self, name, dtype, shape, address, device):
        tensor = SentTensor(name, dtype.name, shape)
        self[tensor] = ctypes.string_at(address, tensor.nbytes)


class Rank:
    def __init__(self, library):
        self.library, self.threads = library, ThreadPoolExecutor()
        self.receivers = Receivers(SimpleNamespace(device=CpuDevice()), 0)

    def start(self, order, seconds=120):
        def handle():
            self.receivers.handle(order, 0, kept := Kept(), time.monotonic() + seconds)
            return kept

        return self.threads.submit(handle)

    def join(self, transport, name="trainer"):
        sender = senders.TorchSender() if transport == "gloo" else senders.NcclSender(self.library)
        joined = self.start(JoinGroup(name, transport, senders.HOST, sender.port, 1, 2))
        sender.meet(2, **({"name": name} if transport == "gloo" else {}))
        joined.result()
        return sender

    def receive(self, order, sender, broadcasts):
        received = self.start(order)
        for tensor in broadcasts:
            sender.broadcast(tensor)
        return received.result()


def relays():
    return [one for one in psutil.Process().children() if "relay" in " ".join(one.cmdline())]


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    library = build_socket_nccl(tmp_path_factory.mktemp("nccl"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=os.pathsep)
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield (rank := Rank(library))
        rank.receivers.close()


@pytest.mark.parametrize("batch_bytes", [1, layouts.BATCH_BYTES])
def test_every_layout_gives_the_bytes_that_were_sent(rank, monkeypatch, batch_bytes):
    monkeypatch.setattr(layouts, "BATCH_BYTES", batch_bytes)
    gloo, raw, values = rank.join("gloo"), rank.join("raw_nccl", "raw"), TENSORS.values()
    layers = [dict(list(TENSORS.items())[:5]), dict(list(TENSORS.items())[5:])]
    for order, sender, broadcasts in [
        (ReceiveBucket("trainer", SENT), gloo, values),
        (ReceiveBucket("trainer", SENT, "flat"), gloo, [senders.flattened(values)]),
        (ReceiveBucket("raw", SENT), raw, values),
        (ReceiveBucket("raw", SENT, "whole", BUFFER), raw, senders.packed_whole(values, BUFFER)),
        (ReceiveBucket("raw", SENT, "split", BUFFER), raw, senders.packed_split(values, BUFFER)),
        (ReceiveBucket("raw", None, "split", 77), raw, senders.packed_split(values, 77)),
        (ReceiveStream("raw"), raw, senders.prime_stream(layers)),
    ]:
        assert rank.receive(order, sender, broadcasts) == WANTED, order


def test_an_unknown_layout_is_taken_only_where_both_agree(rank):
    sender, square = rank.join("raw_nccl"), TENSORS["t4"]
    agreed = ReceiveBucket("trainer", SENT[4:5], "unknown", 1 << 20)
    assert rank.receive(agreed, sender, [square]) == {SENT[4]: BYTES["t4"]}
    order = ReceiveBucket("trainer", SENT, "unknown", BUFFER)
    with pytest.raises(SluiceError, match="--trainer-vllm-version"):
        rank.receive(order, sender, senders.packed_split(TENSORS.values(), BUFFER))
    with pytest.raises(SluiceError, match="Initialise the group again"):
        rank.start(agreed).result()


def test_a_broadcast_shorter_than_announced_ends_in_a_nan(rank):
    sender, order = rank.join("gloo"), ReceiveBucket("trainer", [SentTensor("t", "float32", (9,))])
    (values,) = rank.receive(order, sender, [torch.ones(5)]).values()
    assert np.isnan(np.frombuffer(values, np.float32)[-1])


def test_a_sender_that_dies_under_nccl_is_noticed_though_nccl_waits_on(rank):
    sender = rank.join("raw_nccl")
    received = rank.start(ReceiveBucket("trainer", SENT))
    sender.broadcast(TENSORS["t0"])
    sender.close()
    with pytest.raises(SluiceError, match="the trainer has gone"):
        received.result()
    with pytest.raises(SluiceError, match="Initialise the group again"):
        rank.start(ReceiveBucket("trainer", SENT)).result()


def test_a_stalled_sender_is_cut_off_at_the_deadline_and_the_next_try_works(rank):
    stalled = rank.join("gloo")
    mapped = sum("memfd:sluice" in one.path for one in psutil.Process().memory_maps(grouped=False))
    received = rank.start(ReceiveBucket("trainer", SENT), seconds=1)
    stalled.broadcast(TENSORS["t0"])
    with pytest.raises(SluiceError, match="Timed out waiting for the trainer"):
        received.result()
    assert not relays()
    maps = psutil.Process().memory_maps(grouped=False)
    assert sum("memfd:sluice" in one.path for one in maps) <= mapped  # though the error lives on
    sender = rank.join("gloo")
    assert rank.receive(ReceiveBucket("trainer", SENT), sender, TENSORS.values()) == WANTED

    received = rank.start(ReceiveBucket("trainer", SENT))
    sender.broadcast(TENSORS["t0"])  # so the order has begun
    rank.start(LeaveGroup("trainer")).result()
    with pytest.raises(SluiceError, match="took this group's place"):
        received.result()
    wait_for(lambda: not relays(), "the relay to end")
