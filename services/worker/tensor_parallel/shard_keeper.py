"""The WeightKeeper of a worker with several ranks.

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
from sluice.shared.model.overrides import Overrides


class ShardKeeper(WeightKeeper):
    """Keeps one rank's shard of the weights.

    Every rank calls `load` and `offload` at once, and rank 0 alone calls `stage`.
    """

    def __init__(
        self, folder: Path, config: ModelConfig, shard: Shard, overrides: Overrides
    ) -> None:
        super().__init__(folder, config, shard.whole, overrides)
        self._shard, self._group = shard, shard.group
        self._host = HostCopy(shard.own)
        self._asking = Lock()

    def follow_staging(self) -> None:
        """On a rank other than 0, copy each staged update's shard to host memory, forever."""
        channel = self._group.peers[0].staging
        while True:
            channel.send(self._hold(channel.receive(str)))

    def _stage(self, task: StagingTask, name: str) -> str:
        checkpoint, peers = self._open_update(name), self._group.peers
        with self._lock:
            copy, reader = self._copy(task, checkpoint)
            digest = task.digest = read_weights(self._meta_params, reader, lambda *_: None)
            self._disk.rename(copy, digest)
        with self._asking, ThreadPoolExecutor(1) as thread:
            for peer in peers:
                peer.staging.send(digest)
            own = thread.submit(self._hold, digest)
            problems = [peer.staging.receive(str) for peer in peers]
        if problem := next(filter(None, [own.result(), *problems]), None):
            raise SluiceError(problem)
        return digest

    def _hold(self, digest: str) -> str:
        """Put this rank's shard of a private copy into host memory. Return what went wrong."""
        with self._lock:
            if self._sleep_level:  # the host copy may be the only one of the committed weights
                return ""
            try:
                self._require_room(reader := self._disk.reader(digest))
                self._host.fill(self._shard.cut(reader))
            except Exception as error:
                return f"Rank {self._group.rank} cannot hold the new weights: {error}"
            self._host.digest = digest
            return ""

    def _host_has(self, digest: str) -> bool:
        return all(self._group.gather(self._host.digest == digest, bool))

    def _read_into(self, params: Parameters, open_reader: Callable[[], TensorReader]) -> str:
        with self._group.failing_together():
            reader = open_reader()
        return self._shard.load(params, reader)

    def _secure_on_disk(self, reader: TensorReader) -> None:
        group, meta = self._group, self._meta_params
        is_there = group.gather(self._disk.has(self.digest), bool)[0]
        if is_there or (self._sleep_level and not self._host_has(self.digest)):
            return

        def blank(name: str) -> np.ndarray:
            if name in meta.ties and not reader(name).size:
                return NO_VALUES
            return np.zeros(meta.named[name].shape, NUMPY_TYPES[meta.named[name].dtype])

        # A full disk is an error here, and would be a SIGBUS in a mapping.
        with group.failing_together():
            copy = "" if group.rank else self._disk.write(blank)
        copy = group.gather(copy, str)[0]
        with group.failing_together():
            files, paste = self._disk.reader(copy, writable=True), self._shard.paste
            list(for_each_tensor(meta, lambda name: paste(name, reader(name), files(name))))
        if group.rank == 0:
            self._disk.rename(copy, self.digest)

    def _secure_on_host(self, params: Parameters) -> None:
        with self._group.failing_together():
            super()._secure_on_host(params)
