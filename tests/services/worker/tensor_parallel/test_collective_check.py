"""Two ranks try their all-reduce, as threads over a stand-in for NCCL and its graphs."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from threading import Barrier
from types import SimpleNamespace

import pytest

from sluice.services.worker.backends.cuda import CudaBackend
from sluice.services.worker.tensor_parallel.group import RankGroup, RankSockets
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.services.worker.tensor_parallel.test_ranks import socket_ends


def start_ranks(runtime, fault):
    """Give each rank's outcome: whether it captures graphs, or its error. Rank 1 has the fault."""
    links = list(map(RankSockets.over, socket_ends()))
    barrier, parts = Barrier(2, timeout=30), {}

    def run(rank):
        own, has = copy(runtime), lambda name: rank == 1 and fault == name

        def all_reduce(tensor, wrong=False):
            parts[rank] = own.download(tensor)
            barrier.wait()
            own.upload(tensor, parts[0] + parts[1] + (wrong or has("wrong sum")))
            barrier.wait()

        def capture(launch):
            if has("no capture"):
                raise RuntimeError("operation not permitted when stream is capturing")
            own.all_reduce = (recorded := []).append
            launch()
            own.all_reduce = all_reduce
            return SimpleNamespace(replay=lambda: all_reduce(*recorded, has("wrong replay")))

        own.all_reduce, own.capture = all_reduce, capture
        backend = CudaBackend(Settings(model="m", enforce_eager=has("eager")), own)
        backend.check_collectives(RankGroup(rank, 2, [links[rank]]))
        backend.capture(SimpleNamespace(capture=(captures := []).append))
        return bool(captures)

    with ThreadPoolExecutor(2) as threads:
        return [f.exception() or f.result() for f in [threads.submit(run, n) for n in (0, 1)]]


@pytest.mark.parametrize("fault", [None, "no capture", "wrong replay", "eager"])
def test_all_ranks_use_graphs_or_none_does(cpu_runtime, fault):
    assert start_ranks(cpu_runtime, fault) == [fault is None] * 2


def test_a_wrong_sum_stops_every_rank(cpu_runtime):
    for outcome in start_ranks(cpu_runtime, "wrong sum"):
        assert isinstance(outcome, SluiceError) and "wrong sum" in str(outcome)
