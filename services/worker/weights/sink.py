"""The sink that every weight update fills: put tensors in any order, and seal to their digest.

    put ──copy──▶ host copy ─┬─▶ scan for NaN     `check` waits for this
                             ├─▶ hash             `seal` waits for these too
                             └─▶ copy on disk

A tensor in the served type is copied once, straight into the host copy. One in another type is
converted first. A sink may lack either copy: it then holds a tensor only until that is written.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from threading import Lock, Semaphore

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.services.worker.weights.checkpoint import same_bytes
from sluice.services.worker.weights.copies import DiskCopies, HostCopy
from sluice.services.worker.weights.finite import require_finite
from sluice.services.worker.weights.fp8 import served_tensors
from sluice.services.worker.weights.load import tensor_digest
from sluice.services.worker.weights.parameters import Parameters
from sluice.services.worker.weights.raw import RawTensor
from sluice.shared.errors import SluiceError
from sluice.shared.model.checkpoint_id import count_threads, joint_digest

log = logging.getLogger(__name__)


class WeightSink:
    """Takes a set of weights under the served names and shapes, into host memory, disk or both."""

    def __init__(
        self, meta_params: Parameters, host: HostCopy | None, disk: DiskCopies | None
    ) -> None:
        self._params, self._host, self._disk = meta_params, host, disk
        self._opened = time.monotonic()
        if host:
            host.begin()
        self._copy = disk.begin() if disk else ""
        self._digests: dict[str, bytes | None] = {}
        threads = count_threads()
        # Apart, so that `check` never waits behind a hash.
        self._checking, self._storing = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)
        self._checks: list[Future[None]] = []
        self._stores: list[Future[None]] = []
        self._buffers = Semaphore(threads + 1)  # for the tensors that wait outside the host copy
        self._closed: str | None = None  # why
        self._reading = Lock()

    def put(self, name: str, tensor: RawTensor) -> None:
        """Copy a tensor in. An FP8 weight's scales are put apart, unless it is quantised here."""
        with self._reading:  # so that nothing is written once `close` has returned
            self._put(name, tensor)

    def put_all(self, names: Collection[str], source: Callable[[str], RawTensor]) -> None:
        """Copy tensors in on several threads, the largest first, as their hashes take longest."""
        ordered = sorted(names, key=lambda name: (-self._params.named[name].nbytes, name))
        with self._reading, ThreadPoolExecutor(count_threads()) as threads:
            list(threads.map(lambda name: self._put(name, source(name)), ordered))

    def check(self) -> None:
        """Raise if a tensor so far is not finite in the served type."""
        self._require_open()
        _finish(self._checks)

    def forget(self, names: Collection[str]) -> None:
        """Take tensors out again, so that others of their names can be put."""
        with self._reading:
            self._wait()
            for name in names:
                self._drop(name)

    def seal(self) -> str:
        """Finish the copies, and return the digest. Every tensor but a tied one must have come."""
        filled = time.monotonic()
        self._wait()
        for name, other in self._params.ties.items():
            if name in self._digests and self._are_equal(name, other):
                self._drop(name)
        lacking = self._params.named.keys() - self._digests.keys() - self._params.ties.keys()
        assert not lacking, lacking
        digest = joint_digest({name: own for name, own in self._digests.items() if own})
        if self._disk:
            self._disk.rename(self._copy, digest)
        if self._host:
            self._host.digest = digest
        self.close("The update is complete.")
        times = filled - self._opened, time.monotonic() - filled
        log.info("Took in the weights %.12s in %.2f s, and sealed them in %.2f s", digest, *times)
        return digest

    def has(self, name: str) -> bool:
        return name in self._digests

    def close(self, reason: str) -> None:
        """Stop all work on the copies, and delete an unfinished one. Any later use raises."""
        self._closed = self._closed or reason
        with self._reading:
            self._checking.shutdown()  # first, as a conversion adds to the other's work
            self._storing.shutdown()
        if self._disk:
            self._disk.discard(self._copy)

    def _put(self, name: str, tensor: RawTensor) -> None:
        self._require_open()
        is_served_type = tensor.dtype == NUMPY_TYPES[self._params.named[name].dtype]
        if not (is_served_type and self._host):
            self._buffers.acquire()
            try:
                work = partial(self._convert, name, tensor.to_array())
            except BaseException:
                self._buffers.release()
                raise
            self._checks.append(converted := self._start(self._checking, work))
            converted.add_done_callback(lambda _: self._buffers.release())
            return
        pieces, offset = self._host.pieces(name), 0
        for piece in pieces:
            tensor.read(piece, offset)
            offset += piece.size
            scan = partial(require_finite, name, piece.view(tensor.dtype))
            self._checks.append(self._start(self._checking, scan))
        self._store(name, pieces)

    def _convert(self, weight: str, values: np.ndarray) -> None:
        if values.dtype == NUMPY_TYPES[self._params.named[weight].dtype]:
            require_finite(weight, values)
            tensors = {weight: values}
        else:
            tensors = served_tensors(self._params, lambda _: values, weight)
        for name, served in tensors.items():
            if self._host:
                self._host.put(name, served)
                self._store(name, self._host.pieces(name))
            else:
                for work in self._storing_steps(name, [served.reshape(-1).view(np.uint8)]):
                    work()

    def _store(self, name: str, pieces: list[np.ndarray]) -> None:
        for work in self._storing_steps(name, pieces):
            self._stores.append(self._start(self._storing, work))

    def _storing_steps(self, name: str, pieces: list[np.ndarray]) -> Iterator[Callable[[], None]]:
        def hash_it() -> None:
            param = self._params.named[name]
            self._digests[name] = tensor_digest(name, param.dtype, param.shape, pieces)

        yield hash_it
        if self._disk:
            yield partial(self._disk.put, self._copy, name, pieces)

    def _start(self, threads: ThreadPoolExecutor, work: Callable[[], None]) -> Future[None]:
        def run() -> None:
            self._require_open()
            work()

        return threads.submit(run)

    def _wait(self) -> None:
        self.check()
        _finish(self._stores)

    def _drop(self, name: str) -> None:
        self._digests.pop(name, None)
        if self._host:
            self._host.drop(name)
        if self._disk:
            self._disk.drop(self._copy, name)

    def _are_equal(self, name: str, other: str) -> bool:
        if self._host:
            return all(map(same_bytes, self._host.pieces(name), self._host.pieces(other)))
        assert self._disk
        reader = self._disk.reader(self._copy)
        return same_bytes(reader(name), reader(other))

    def _require_open(self) -> None:
        if self._closed:
            raise SluiceError(self._closed)


def _finish(futures: list[Future[None]]) -> None:
    """Wait for all of the futures, take them off the list, and raise the first one's error."""
    done, futures[:] = list(futures), []
    wait(done)
    for future in done:
        future.result()
