"""Which processes `sluice serve` runs, and on which card or cores."""

import ctypes
import os
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from functools import partial

import redis

from sluice.services.cli.flags import as_variables
from sluice.services.cli.serve.children import Child, Children
from sluice.services.cli.serve.supervised import SupervisedProcess
from sluice.shared.bus import redis_keys
from sluice.shared.bus.heartbeats import live_scheduler, live_worker
from sluice.shared.errors import SluiceError
from sluice.shared.pipeline import read_pipeline
from sluice.shared.protocol.stages import status_key
from sluice.shared.settings import Settings

CARDS = "CUDA_VISIBLE_DEVICES"


def service_processes(children: Children, settings: Settings) -> list[SupervisedProcess]:
    """Describe the process of every service but the gateways, each on its cards or cores."""
    roles = settings.roles
    homes = cards_of_replicas(settings, len(roles))
    cards = list(dict.fromkeys(card for home in homes for card in home))
    sharers, last_on_card, processes = (
        Counter(homes),
        dict[tuple[str, ...], SupervisedProcess](),
        [],
    )
    for index, ((replica, role), home) in enumerate(zip(roles.items(), homes, strict=True)):
        own = settings.model_copy(update={"replica_id": replica, "replica_role": role})
        if home:
            share = settings.gpu_memory_utilization / sharers[home]
            own = own.model_copy(update={"gpu_memory_utilization": share})
        worker = service(children, "worker", own, variables={CARDS: ",".join(home)} if home else {})
        worker.heartbeat = partial(live_worker, replica=replica)
        if home:  # a worker sizes its pool by how much memory went while it loaded
            worker.after, last_on_card[home] = last_on_card.get(home), worker
        elif len(roles) > 1:
            worker.cores = share_of_cores(index, len(roles))
        scheduler = service(children, "scheduler", own)
        scheduler.heartbeat = partial(live_scheduler, replica=replica)
        group = [worker, scheduler]  # the slowest goes first
        if settings.has_transfers:
            # Its own cards are the first. It sees the others to copy from a prefill replica's.
            seen = {CARDS: starting_with(home, cards)} if home else {}
            group.append(service(children, "cache-transfer", own, variables=seen))
            group[-1].heartbeat = partial(_exists, key=redis_keys.transfer_status(replica))
        for supervised in group:
            supervised.replica = replica
        processes += group
    for stage in read_pipeline(settings):
        processes.append(service(children, "stage", settings, None, f"--stage={stage.name}"))
        processes[-1].heartbeat = partial(_exists, key=status_key(stage.name, settings.replica_id))
        processes[-1].optional = True
    return processes


def service(
    children: Children,
    name: str,
    settings: Settings,
    listener: socket.socket | None = None,
    *flags: str,
    variables: dict[str, str] | None = None,
    keep: Sequence[int] = (),
) -> SupervisedProcess:
    """Describe a process that runs `sluice NAME`, and inherits the descriptors in `keep`."""
    # The child writes its SluiceError here. The file has no name, so nothing is left of it.
    errors = tempfile.TemporaryFile()  # noqa: SIM115 (open for as long as the process is watched)
    descriptors = {"--error-fd": errors.fileno()}
    if listener:
        descriptors["--listen-fd"] = listener.fileno()
    # -P: a folder in the current directory must not shadow a library.
    command = [sys.executable, "-P", "-m", "sluice.services.cli", name, settings.model, *flags]
    command += [f"{flag}={number}" for flag, number in descriptors.items()]

    def launch() -> Child:
        errors.truncate(0)
        os.lseek(errors.fileno(), 0, os.SEEK_SET)  # the last child moved the offset that it shared
        return children.start(
            name,
            command,
            as_variables(settings) | (variables or {}),
            lambda: os.pread(errors.fileno(), 65536, 0).decode(errors="replace"),
            pass_fds=[*descriptors.values(), *keep],
        )

    return SupervisedProcess(name, launch)


def cards_of_replicas(settings: Settings, count: int) -> list[tuple[str, ...]]:
    """Replicas take sets of neighbouring cards in turn, a card for each rank. () is no choice."""
    size = settings.tensor_parallel_size
    cards = visible_cards() if count * size > 1 and settings.device != "cpu" else []
    if 0 < len(cards) < size:
        raise SluiceError(
            f"--tensor-parallel-size {size} needs a card for each rank, and sees {len(cards)}."
        )
    sets = [tuple(cards[n : n + size]) for n in range(0, len(cards) - size + 1, size)] or [()]
    return [sets[index % len(sets)] for index in range(count)]


def starting_with(own: Sequence[str], cards: Sequence[str]) -> str:
    return ",".join([*own, *(card for card in cards if card not in own)])


def visible_cards() -> list[str]:
    """List the GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    count = ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    named = [name.strip() for name in os.environ.get(CARDS, "").split(",") if name.strip()]
    return named[: count.value] or [str(index) for index in range(count.value)]


def share_of_cores(index: int, count: int) -> set[int] | None:
    """The cores of one of `count` CPU workers, each of which takes a thread a core."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    cores = sorted(os.sched_getaffinity(0))
    first, end = (len(cores) * n // count for n in (index, index + 1))
    return set(cores[first : max(end, first + 1)])


def _exists(client: redis.Redis, key: str) -> object:
    return client.exists(key)
