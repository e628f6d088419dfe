"""Tries the ranks' all-reduce at each start: alone, and inside a CUDA graph."""

import logging

import numpy as np

from sluice.kernels.runtime.base import Runtime, Tensor
from sluice.services.worker.tensor_parallel.group import RankGroup
from sluice.shared.errors import SluiceError

log = logging.getLogger(__name__)

VALUES = np.arange(1, 1025)


def check_all_reduce(runtime: Runtime, group: RankGroup) -> None:
    """Raise on every rank unless an all-reduce gives all of them the sum."""
    tensor = runtime.tensor(VALUES * (group.rank + 1), "float32")
    runtime.all_reduce(tensor)
    if not all(group.gather(_holds_the_sum(runtime, group, tensor), bool)):
        raise SluiceError(
            f"An all-reduce of {runtime.name} gave a wrong sum. Try NCCL_P2P_DISABLE=1 or another "
            "build (docs/install.md), or leave out --tensor-parallel-size."
        )


def can_capture_all_reduce(runtime: Runtime, group: RankGroup) -> bool:
    """Tell all ranks alike whether a graph of an all-reduce can be captured, and replays right."""
    tensor = runtime.zeros([len(VALUES)], "float32")
    try:
        # A capture waits for no other rank. A replay does, so none replays unless all can.
        with group.failing_together():
            graph = runtime.capture(lambda: runtime.all_reduce(tensor))
        runtime.upload(tensor, VALUES * (group.rank + 1))
        graph.replay()
        with group.failing_together():
            if not _holds_the_sum(runtime, group, tensor):
                raise ValueError("its replay gave a wrong sum")
    except SluiceError as error:
        warning = "An all-reduce fails in a CUDA graph (%s). Serving with --enforce-eager."
        log.warning(warning, " ".join(str(error).split())[:300])
        check_all_reduce(runtime, group)  # the failure may have spoilt the communicator
        return False
    return True


def _holds_the_sum(runtime: Runtime, group: RankGroup, tensor: Tensor) -> bool:
    return np.array_equal(runtime.download(tensor), VALUES * sum(range(1, group.size + 1)))
