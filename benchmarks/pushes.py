"""Seconds from an update's first call to the first token under the new weights.

    python -m benchmarks.pushes MODEL [folder] [shared] [sglang] [vllm-0.35] [--device cuda]

MODEL is a folder, best in /dev/shm. The trainer is this process, which needs room for the weights
beside the server: set SLUICE_NUM_DEVICE_BLOCKS or SLUICE_GPU_MEMORY_UTILIZATION. A broadcast is
also sent to a process that only receives it, which gives the wire's own time. The first round of
each kind pins memory, and is reported apart. Each round has new weights, and begins once the last
one's copy has replaced the one before on disk, as it would after a training step.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from sluice.kernels.runtime.device import CpuDevice
from sluice.services.worker.pushes import groups
from sluice.shared.protocol.pushes import JoinGroup
from tests.mesh.pushes import senders, trainer
from tests.rig.client import Client
from tests.server import serving
from tests.support import wait_for

KINDS = ("folder", "shared", "sglang", "vllm-0.35")
BUCKET_BYTES = 1 << 30
# NCCL refuses two ranks on one card, unless it takes them for two machines.
SHARING = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def wait_for_disk(data: Path) -> None:
    def is_idle() -> bool:
        copies = [path.name for path in data.glob("weights/*/*")]
        return len(copies) < 2 and not any(name.startswith("unfinished") for name in copies)

    wait_for(is_idle, "the copy", 300)


def timed_rounds(
    client: Client, update: Callable[[str], object], given: argparse.Namespace
) -> dict[str, float]:
    seconds = []
    for _ in range(given.rounds + 1):
        wait_for_disk(given.data)
        version, start = f"at-{time.time_ns()}", time.perf_counter()
        update(version)
        output = client.generate([100, 101, 102], 1).result()
        seconds.append(time.perf_counter() - start)
        assert output.version == version
    return {"first": round(seconds[0], 3), "median": round(statistics.median(seconds[1:]), 3)}


def only_receive(order: JoinGroup, sizes: list[int], has_card: bool) -> None:
    os.environ["NCCL_HOSTID"] = "receiver"
    buffer = (groups.card_device() if has_card else CpuDevice()).allocate(max(sizes))
    group = groups.join_group(order, has_card)
    for _ in range(2):
        group.receive(buffer, [(0, size) for size in sizes], 0)


def wire_seconds(kind: str, tensors: dict[str, Any], device: str) -> float:
    """Time the same broadcasts to a bare receiver, once its connections are made."""
    if kind == "sglang":
        sender, transport = senders.TorchSender(), "nccl" if device == "cuda" else "gloo"
        broadcasts, meet = tensors.values, partial(sender.meet, 2, transport)
    else:
        sender, transport = senders.NcclSender(device=device), "raw_nccl"
        broadcasts = partial(senders.packed_split, tensors.values(), BUCKET_BYTES)
        meet = partial(sender.meet, 2)
    order = JoinGroup("trainer", transport, senders.HOST, sender.port, 1, 2)
    arguments = (order, [tensor.nbytes for tensor in broadcasts()], device == "cuda")
    receiver = multiprocessing.get_context("spawn").Process(target=only_receive, args=arguments)
    receiver.start()
    try:
        meet()
        for _ in range(2):
            start = time.perf_counter()
            for tensor in broadcasts():
                sender.broadcast(tensor)
            if device == "cuda":
                torch.cuda.synchronize()
        return round(time.perf_counter() - start, 3)
    finally:
        receiver.kill()
        sender.close()


def write_variant(model: Path, folder: Path) -> None:
    """Link a checkpoint's files, with one bit changed: a worker does not load what it has."""
    smallest = min(model.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    for path in set(model.iterdir()) - {smallest}:
        (folder / path.name).symlink_to(path.resolve())
    with Path(shutil.copyfile(smallest, folder / smallest.name)).open("r+b") as file:
        place = smallest.stat().st_size - 2  # the low end of a last number in bfloat16
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, place)[0] ^ 1]), place)


def measure(client: Client, kind: str, given: argparse.Namespace) -> dict[str, float]:
    if kind == "folder":
        with tempfile.TemporaryDirectory(dir=given.model.parent) as variant:
            write_variant(given.model, Path(variant))
            update, models = partial(client.do, "weights"), cycle([variant, given.model])
            return timed_rounds(client, lambda new: update(model=next(models), version=new), given)
    tensors = trainer.read_tensors(given.model, given.device)
    with trainer.Trainer(client.url, kind, given.device, bucket_bytes=BUCKET_BYTES) as sender:

        def push(version: str) -> None:
            tensors["model.norm.weight"] *= 1.02  # so that the digest is new
            sender.push(tensors, version)

        figures = timed_rounds(client, push, given)
    if kind != "shared":
        figures["wire"] = wire_seconds(kind, tensors, given.device)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda name: Path(name).resolve())
    parser.add_argument("kinds", nargs="*", default=KINDS, metavar="|".join(KINDS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    os.environ.update(SHARING | {"NCCL_HOSTID": "trainer"})
    own = {name: value for name, value in os.environ.items() if name.startswith("SLUICE_")}
    own["NCCL_HOSTID"] = "server"
    flags = ("--device", given.device, "--trainer-vllm-version", "0.35")
    with (
        contextlib.redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory() as data,
        serving(given.model, *flags, "--data-dir", data, env=own) as server,
    ):
        given.data = Path(data)
        for kind in given.kinds:
            figures = measure(Client(server.url), kind, given)
            print(json.dumps({"kind": kind, **figures}), file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    main()
