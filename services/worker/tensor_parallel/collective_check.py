"""Tries the collectives that the ranks add up with, at each start: alone, and in a CUDA graph."""

import logging

import numpy as np

from sluice.kernels.runtime.base import Runtime
from sluice.services.worker.tensor_parallel.group import RankGroup
from sluice.shared.errors import SluiceError

log = logging.getLogger(__name__)

VALUES = np.arange(1, 1025)


class CollectiveTrial:
    """One use of each collective that `AllReduceOps` needs for so many ranks.

    NCCL connects two ranks at their first all-to-all, which must not be one that is captured.
    """

    def __init__(self, runtime: Runtime, group: RankGroup) -> None:
        self._runtime, self._rank, self._size = runtime, group.rank, group.size
        self._own = runtime.zeros([len(VALUES)], "float32")
        self._all, self._mine = (runtime.zeros([group.size, len(VALUES)], "float32") for _ in "ab")

    def fill(self) -> None:
        self._runtime.upload(self._own, VALUES * (self._rank + 1))

    def launch(self) -> None:
        if self._size == 2:
            return self._runtime.all_reduce(self._own)
        self._runtime.all_gather(self._all, self._own)
        if self._runtime.has_all_to_all:
            self._runtime.all_to_all(self._mine, self._all)

    def is_right(self) -> bool:
        own, gathered, mine = map(self._runtime.download, (self._own, self._all, self._mine))
        if self._size == 2:
            return np.array_equal(own, 3 * VALUES)
        is_gathered = np.array_equal(gathered, np.outer(np.arange(self._size) + 1, VALUES))
        return is_gathered and not (self._runtime.has_all_to_all and (mine != own).any())


def check_all_reduce(runtime: Runtime, group: RankGroup) -> None:
    """Raise on every rank unless an all-reduce gives all of them the sum."""
    trial = CollectiveTrial(runtime, group)
    trial.fill()
    trial.launch()
    if not all(group.gather(trial.is_right(), bool)):
        raise SluiceError(
            f"An all-reduce of {runtime.name} gave a wrong sum. Try NCCL_P2P_DISABLE=1 or another "
            "build (docs/install.md), or leave out --tensor-parallel-size."
        )


def can_capture_all_reduce(runtime: Runtime, group: RankGroup) -> bool:
    """Tell all ranks alike whether a graph of an all-reduce can be captured, and replays right."""
    trial = CollectiveTrial(runtime, group)
    try:
        # A capture waits for no other rank. A replay does, so none replays unless all can.
        with group.failing_together():
            graph = runtime.capture(trial.launch)
        trial.fill()
        graph.replay()
        with group.failing_together():
            if not trial.is_right():
                raise ValueError("its replay gave a wrong sum")
    except SluiceError as error:
        warning = "An all-reduce fails in a CUDA graph (%s). Serving with --enforce-eager."
        log.warning(warning, " ".join(str(error).split())[:300])
        check_all_reduce(runtime, group)  # the failure may have spoilt the communicator
        return False
    return True
