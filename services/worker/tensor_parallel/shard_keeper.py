"""The WeightKeeper of a worker with several ranks.

The private copies on disk are whole, and rank 0 makes them, so they suit any number of ranks. Each
rank has its own shard on its device, and in its host copy.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

import numpy as np
from msgspec import Struct

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.services.worker.tensor_parallel.shards import Shard
from sluice.services.worker.weights.copies import HostCopy
from sluice.services.worker.weights.keeper import WeightKeeper
from sluice.services.worker.weights.load import TensorReader, for_each_tensor
from sluice.services.worker.weights.parameters import Parameters
from sluice.services.worker.weights.sink import WeightSink
from sluice.shared.errors import SluiceError
from sluice.shared.model.checkpoint_id import TensorHashes
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.overrides import Overrides


class PasteShards(Struct):
    """Asks a rank to write its shards of some committed tensors into an unfinished copy."""

    copy: str
    names: list[str]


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
        """On a rank other than 0, do its part of staging each update, forever."""
        channel = self._group.peers[0].staging
        while True:
            order = channel.receive(str | PasteShards)
            channel.send(self._hold(order) if isinstance(order, str) else self._paste(order))

    def _host_for_sink(self) -> None:
        """The sink takes whole tensors, so it writes to disk alone."""

    def _get_ready(self, digest: str, sink: WeightSink) -> None:
        self._on_every_rank(digest, lambda: self._hold(digest))

    @contextlib.contextmanager
    def _reading_committed(self, names: Collection[str]) -> Iterator[TensorReader]:
        if self._disk.has(self.digest):
            yield self._served_on_disk()
            return
        order = PasteShards(self._write_blanks(self._own_reader(), names), list(names))
        try:
            self._on_every_rank(order, lambda: self._paste(order))
            yield self._disk.reader(order.copy)
        finally:
            self._disk.discard(order.copy)

    def _on_every_rank(self, order: str | PasteShards, own_part: Callable[[], str]) -> None:
        """The caller must not hold the lock, which a rank may have while it waits for rank 0."""
        with self._asking, ThreadPoolExecutor(1) as thread:
            for peer in self._group.peers:
                peer.staging.send(order)
            own = thread.submit(own_part)
            problems = [peer.staging.receive(str) for peer in self._group.peers]
        if problem := next(filter(None, [own.result(), *problems]), None):
            raise SluiceError(problem)

    def _hold(self, digest: str) -> str:
        """Put this rank's shard of a private copy into host memory. Return what went wrong."""
        with self._lock:
            if self._sleep_level:  # the host copy may be the only one of the committed weights
                return ""
            try:
                reader = self._disk.reader(digest)
                self._require_room(lambda name: bool(reader(name).size))
                self._host.fill(self._shard.cut(reader), digest)
            except Exception as error:
                return f"Rank {self._group.rank} cannot hold the new weights: {error}"
            return ""

    def _paste(self, order: PasteShards) -> str:
        """Do what `order` asks. Return what went wrong."""
        try:
            reader, files = self._own_reader(), self._disk.reader(order.copy, writable=True)
            for name in order.names:
                self._shard.paste(name, reader(name), files(name))
        except Exception as error:
            return f"Rank {self._group.rank} cannot read the served weights: {error}"
        return ""

    def _own_reader(self) -> TensorReader:
        if not self._params and self._host.digest != self.digest:
            raise SluiceError("This worker has no weights to keep the unsent tensors from.")
        return self._params.download if self._params else self._host.tensor

    def _write_blanks(self, reader: TensorReader, names: Collection[str]) -> str:
        """Start a copy of zeros, as a full disk is an error here and a SIGBUS in a mapping."""
        meta = self._meta_params

        def blank(name: str) -> list[np.ndarray]:
            if name not in names or (name in meta.ties and not reader(name).size):
                return []
            return [np.zeros(meta.named[name].shape, NUMPY_TYPES[meta.named[name].dtype])]

        return self._disk.write(blank)

    def _host_has(self, digest: str) -> bool:
        return all(self._group.gather(self._host.digest == digest, bool))

    def _had_digest(self, open_reader: Callable[[], TensorReader], digest: str) -> bool:
        with self._group.failing_together():
            is_right = bool(self._group.rank) or super()._had_digest(open_reader, digest)
        return all(self._group.gather(is_right, bool))

    def _read_into(
        self, params: Parameters, open_reader: Callable[[], TensorReader]
    ) -> TensorHashes:
        with self._group.failing_together():
            reader = open_reader()
        return self._shard.load(params, reader)

    def _secure_on_disk(self, reader: TensorReader) -> None:
        group, meta = self._group, self._meta_params
        is_there = group.gather(self._disk.has(self.digest), bool)[0]
        if is_there or (self._sleep_level and not self._host_has(self.digest)):
            return
        with group.failing_together():
            copy = "" if group.rank else self._write_blanks(reader, meta.named)
        copy = group.gather(copy, str)[0]
        with group.failing_together():
            files, paste = self._disk.reader(copy, writable=True), self._shard.paste
            list(for_each_tensor(meta, lambda name: paste(name, reader(name), files(name))))
        if group.rank == 0:
            self._disk.rename(copy, self.digest)

    def _secure_on_host(self, params: Parameters) -> None:
        with self._group.failing_together():
            super()._secure_on_host(params)
