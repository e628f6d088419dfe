"""The weights of a worker with several ranks.

The private copies on disk are whole, and rank 0 makes them, so they suit any number of ranks. Each
rank has its own shard on its device, and in its host copy.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.services.worker.tensor_parallel.shards import Shard
from sluice.services.worker.weights.copies import HostCopy
from sluice.services.worker.weights.keeper import StagingTask, WeightKeeper
from sluice.services.worker.weights.load import TensorReader, for_each_tensor, read_weights
from sluice.services.worker.weights.parameters import NO_VALUES, Parameters
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import ModelConfig


class ShardKeeper(WeightKeeper):
    """Every rank calls `load` and `put_away` at once. Rank 0 alone calls `stage`."""

    def __init__(self, folder: Path, config: ModelConfig, shard: Shard) -> None:
        super().__init__(folder, config, shard.whole)
        self._shard, self._group = shard, shard.group
        self._host = HostCopy(shard.own)
        self._asking = Lock()

    def follow_staging(self) -> None:
        """The other ranks' part in `stage`. It never returns."""
        channel = self._group.links[0].staging
        while True:
            channel.send(self._hold(channel.receive(str)))

    def _stage(self, job: StagingTask, name: str) -> str:
        checkpoint, links = self._open_update(name), self._group.links
        with self._lock:
            copy, source = self._copy(job, checkpoint)
            digest = job.digest = read_weights(self._census, source, lambda name, values: None)
            self._disk.rename(copy, digest)
        with self._asking, ThreadPoolExecutor(1) as thread:
            for link in links:
                link.staging.send(digest)
            own = thread.submit(self._hold, digest)
            problems = [link.staging.receive(str) for link in links]
        if problem := next(filter(None, [own.result(), *problems]), None):
            raise SluiceError(problem)
        return digest

    def _hold(self, digest: str) -> str:
        """Put this rank's shard of a private copy into host memory. Return what went wrong."""
        with self._lock:
            if self._sleep_level:  # the host copy may be the only one of the committed weights
                return ""
            try:
                self._require_room(source := self._disk.source(digest))
                self._host.fill(self._shard.cut(source))
            except Exception as error:
                return f"Rank {self._group.rank} cannot hold the new weights: {error}"
            self._host.digest = digest
            return ""

    def _host_has(self, digest: str) -> bool:
        return all(self._group.gather(self._host.digest == digest, bool))

    def _read_into(self, params: Parameters, open_source: Callable[[], TensorReader]) -> str:
        with self._group.together():
            source = open_source()
        return self._shard.load(params, source)

    def _secure_on_disk(self, source: TensorReader) -> None:
        group, slots = self._group, self._census.slots
        is_there = group.gather(self._disk.has(self.digest), bool)[0]
        if is_there or (self._sleep_level and not self._host_has(self.digest)):
            return

        def blank(name: str) -> np.ndarray:
            if name in self._census.ties and not source(name).size:
                return NO_VALUES
            return np.zeros(slots[name].shape, NUMPY_TYPES[slots[name].dtype])

        with group.together():  # a full disk is an error here, and would be a SIGBUS in a mapping
            copy = "" if group.rank else self._disk.write(blank)
        copy = group.gather(copy, str)[0]
        with group.together():
            files, paste = self._disk.source(copy, writable=True), self._shard.paste
            list(for_each_tensor(self._census, lambda name: paste(name, source(name), files(name))))
        if group.rank == 0:
            self._disk.rename(copy, self.digest)

    def _secure_on_host(self, params: Parameters) -> None:
        with self._group.together():
            super()._secure_on_host(params)
