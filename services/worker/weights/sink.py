"""The sink that every weight update fills: put tensors in any order, and seal to their digest.

    put ──each piece──▶ host copy ─┬─▶ copy on disk     at once, by the same thread
                                   ├─▶ scan for NaN     `check` waits for this
                                   └─▶ hash             `seal` waits for this too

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
from sluice.services.worker.weights.load import piece_digest
from sluice.services.worker.weights.parameters import Parameters
from sluice.services.worker.weights.raw import RawTensor
from sluice.shared.errors import SluiceError
from sluice.shared.model.checkpoint_id import count_threads, cut_into_pieces, joint_digest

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
        self._digests: dict[str, dict[int, bytes]] = {}  # of each tensor's pieces, by number
        threads = count_threads()
        # Apart, so that `check` never waits behind a hash.
        self._checking, self._hashing = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)
        self._checks: list[Future[None]] = []
        self._hashes: list[Future[None]] = []
        self._buffers = Semaphore(threads + 1)  # for the tensors that wait outside the host copy
        self._closed: str | None = None  # why
        self._reading = Lock()

    def put(self, name: str, tensor: RawTensor) -> None:
        """Copy a tensor in. An FP8 weight's scales are put apart, unless it is quantised here."""
        with self._reading:  # so that nothing is written once `close` has returned
            self._put(name, tensor)

    def put_all(self, names: Collection[str], source: Callable[[str], RawTensor]) -> None:
        """Copy tensors in on several threads, the largest first, as one thread writes each."""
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
        digest = joint_digest(
            {name: b"".join(own[n] for n in sorted(own)) for name, own in self._digests.items()}
        )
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
            self._hashing.shutdown()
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
        self._keep(name, self._read_pieces(name, tensor, self._host))

    def _read_pieces(self, name: str, tensor: RawTensor, host: HostCopy) -> Iterator[np.ndarray]:
        """Fill a tensor's pieces in the host copy, and start the scan and the hash of each."""
        offset = 0
        for number, piece in enumerate(host.pieces(name)):
            self._require_open()
            tensor.read(piece, offset)
            offset += piece.size
            scan = partial(require_finite, name, piece.view(tensor.dtype))
            self._checks.append(self._start(self._checking, scan))
            self._start_hash(name, number, piece)
            yield piece

    def _convert(self, weight: str, values: np.ndarray) -> None:
        if values.dtype == NUMPY_TYPES[self._params.named[weight].dtype]:
            require_finite(weight, values)
            tensors = {weight: values}
        else:
            tensors = served_tensors(self._params, lambda _: values, weight)
        for name, served in tensors.items():
            data = served.reshape(-1).view(np.uint8)
            self._keep(name, iter([data]))
            if self._host:
                self._host.put(name, served)
                for number, piece in enumerate(self._host.pieces(name)):
                    self._start_hash(name, number, piece)
            else:
                for number, place in enumerate(cut_into_pieces(data.size)):
                    self._hash(name, number, data[place])

    def _keep(self, name: str, pieces: Iterator[np.ndarray]) -> None:
        """Take a tensor's pieces as they come, and write them to any copy on disk."""
        self._digests[name] = {}
        if self._disk:
            self._disk.put(self._copy, name, pieces)
        else:
            list(pieces)

    def _start_hash(self, name: str, number: int, piece: np.ndarray) -> None:
        self._hashes.append(self._start(self._hashing, partial(self._hash, name, number, piece)))

    def _hash(self, name: str, number: int, piece: np.ndarray) -> None:
        param = self._params.named[name]
        self._digests[name][number] = piece_digest((name, param.dtype, param.shape), piece)

    def _start(self, threads: ThreadPoolExecutor, work: Callable[[], None]) -> Future[None]:
        def run() -> None:
            self._require_open()
            work()

        return threads.submit(run)

    def _wait(self) -> None:
        self.check()
        _finish(self._hashes)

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
