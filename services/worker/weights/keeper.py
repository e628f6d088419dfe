"""Which weights a worker serves, and where it gets them from after an update, a sleep or a restart.

    checkpoint ──sink, beside the step loop──▶ host copy and private copy on disk
    push ────────sink─────────────────────────▶ host copy ──once sealed──▶ private copy on disk
    host copy, or else the copy on disk ──load──▶ device

With no host copy, as in a deep sleep, a push goes straight to disk. The weights that a worker
starts with have no copy until a sleep needs one.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Lock, Thread

import numpy as np

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.services.worker.weights.copies import DiskCopies, HostCopy
from sluice.services.worker.weights.fp8 import as_served
from sluice.services.worker.weights.load import (
    TensorReader,
    checkpoint_reader,
    dummy_reader,
    former_digest,
    load_weights,
    open_checkpoint,
)
from sluice.services.worker.weights.parameters import (
    NO_VALUES,
    Parameters,
    is_weight_scale,
    weight_of,
)
from sluice.services.worker.weights.pushed import PushedTensors
from sluice.services.worker.weights.raw import RawTensor
from sluice.services.worker.weights.sink import WeightSink
from sluice.services.worker.weights.update_checks import ServedTokenizer, require_same_config
from sluice.shared.errors import SluiceError
from sluice.shared.model.checkpoint_id import TensorHashes, TensorLabel, joint_digest
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.folder import find_folder
from sluice.shared.model.overrides import NO_OVERRIDES, Overrides
from sluice.shared.protocol.control import PUSH, Prepared, Weights
from sluice.shared.protocol.messages import StageWeights, WeightsStaged

log = logging.getLogger(__name__)


@dataclass
class StagingTask:
    """One weight update that is being copied beside the step loop."""

    operation: str
    answer: Future[WeightsStaged] = field(default_factory=Future)
    cancelled: bool = False
    digest: str | None = None


@dataclass
class EndedPush:
    """A push whose tensors have all come, and which an operation may now seal and commit."""

    source: str
    tensors: PushedTensors
    partial: bool
    digest: str | None = None  # once sealed


class WeightKeeper:
    """Loads the committed weights, stages updates, and keeps copies for sleeps."""

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        meta_params: Parameters,
        overrides: Overrides = NO_OVERRIDES,
    ) -> None:
        self.digest = ""  # of the committed weights, wherever they are. Empty if it lacks them
        self.first_hashes: dict[TensorLabel, bytes] = {}  # of the weights that it started with
        self.ended_push: EndedPush | None = None
        # Of MODEL, for the vision tower or the draft head that an update lacks.
        self.first_reader: TensorReader | None = None
        self._config = config
        self._overrides = overrides  # they hold for every update's config.json too
        self._meta_params = meta_params
        self._host, self._disk = HostCopy(meta_params), DiskCopies(folder, meta_params)
        self._sleep_level = 0  # 0 while the device has the weights
        self._lock = Lock()  # over both copies
        self._task: StagingTask | None = None
        self._sink: WeightSink | None = None  # the last, which alone may write to the host copy
        self._saving: list[Future[None]] = []  # of a push, from the host copy to disk
        self._params: Parameters | None = None  # while the device has the committed weights
        self._is_filled = False  # whether `load` has written to the device's model
        self._tokenizer: ServedTokenizer | None = None

    def load_first(self, params: Parameters, reader: TensorReader) -> str:
        """Fill the device with the weights that the server starts with. Return their digest."""
        hashes, named = self._read_into(params, lambda: reader), self._meta_params.named
        self.digest, self._params = joint_digest(hashes), params
        self.first_hashes = {
            (name, named[name].dtype, named[name].shape): own for name, own in hashes.items()
        }
        return self.digest

    def require_tokenizer_of(self, folder: Path) -> None:
        """From now on, refuse an update whose tokenizer has other tokens than that folder's."""
        self._tokenizer = ServedTokenizer(folder)

    def load(self, params: Parameters, weights: Weights | None) -> str:
        """Fill the device with the committed weights, and return their digest, which is checked.

        It is empty if they were pushed and there is no copy. A worker must outlive that, as only
        another update can mend it.
        """
        digest = weights.digest if weights else self.digest
        with self._lock:
            if self._host_has(digest):
                self._host.upload(params)
            elif not any(self._loads(params, one, digest) for one in self._readers(weights)):
                if not (weights and weights.is_pushed):
                    raise SluiceError(
                        f"The private copy of the weights {digest[:12]} is missing or damaged. "
                        "Update the weights again."
                    )
                digest = ""
                if not self._is_filled:  # the ops are built on a model that has values
                    self._read_into(params, lambda: dummy_reader(self._meta_params))
            self._is_filled = True
            self.digest, self._sleep_level, self._params = digest, 0, params if digest else None
        return digest

    def offload(self, params: Parameters | None, weights: Weights | None, level: int) -> None:
        """Make sure that the host or the disk has the weights, so that the device's can be freed.

        Level 1 prefers the host, and level 2 the disk. `params` is None if they are already freed.
        """
        with self._lock:
            if self._sink and level != self._sleep_level:
                self._sink.close("The server went to sleep during the push.")
            if weights and weights.digest != self.digest:
                self.digest, params = weights.digest, None  # staging has made the copies
                self._sleep_level = level
            try:
                if level == 2:
                    self._secure_on_disk(params.download if params else self._host.tensor)
                    self._host.free()
                elif params:
                    self._secure_on_host(params)
            except SluiceError as error:
                log.warning("Sleeping at the other level: %s", error)
                if params and level == 2:
                    self._secure_on_host(params)
                elif params:
                    self._secure_on_disk(params.download)
            self._sleep_level, self._params, self._is_filled = level, None, False

    def open_for_push(self) -> WeightSink:
        """Open a sink for a push, in place of any other."""
        with self._lock:
            return self._open_sink(on_disk=False)

    def expect_push(self) -> None:
        """Pin the host copy before a first push needs it. That push reports any failure."""
        with self._lock, contextlib.suppress(SluiceError):
            if not self._sleep_level:
                self._host.reserve()

    def wait_for_disk(self) -> None:
        """Return once the last push has its copy on disk, or has failed to get one."""
        wait(self._saving)

    def stage(self, order: StageWeights) -> Future[WeightsStaged] | None:
        """Start copying a checkpoint or sealing a push on a thread, and cancel any earlier one.

        An order with no source only cancels.
        """
        last = self._task
        if last and last.operation == order.operation:
            return last.answer
        if last:
            last.cancelled = True
        self._task = StagingTask(order.operation) if order.source else None
        if last or self._task:
            Thread(target=self._run, args=[self._task, order.source], daemon=True).start()
        return self._task.answer if self._task else None

    def _run(self, task: StagingTask | None, name: str | None) -> None:
        with self._lock:
            self._prune(hurry=task is not None)
        if task is None or name is None:
            return
        try:
            prepared = Prepared(task.operation, digest=self._stage(task, name))
        except SluiceError as error:
            prepared = Prepared(task.operation, error=str(error))
        except Exception as error:
            log.exception("Staging failed")
            prepared = Prepared(task.operation, error=f"Cannot load {name}: {error}")
        task.answer.set_result(WeightsStaged(prepared))

    def _stage(self, task: StagingTask, name: str) -> str:
        if name.startswith(PUSH):
            return self._seal_push(task, name)
        checkpoint = self._open_update(name)

        def source(name: str) -> RawTensor:
            if task.cancelled:
                raise SluiceError("The update was called off.")
            return RawTensor.of(checkpoint(name))

        names = _stored_names(self._meta_params, checkpoint)
        kept = {name for name in names if checkpoint(name) is NO_VALUES}  # see `_open_update`
        with self._lock:
            sink = self._open_sink(on_disk=True)
        with _closing(sink):
            if kept:
                self._put_committed(sink, kept)
            with self._lock:
                sink.put_all(set(names) - kept, source)
                digest = task.digest = sink.seal()
        self._get_ready(digest, sink)
        return digest

    def _seal_push(self, task: StagingTask, source: str) -> str:
        """Seal the ended push. What it has not sent keeps its value, and a tied head its tie."""
        if (push := self.ended_push) is None or push.source != source:
            raise SluiceError("A worker has started since the push began. Push the weights again.")
        sink, kept = push.tensors.sink, push.tensors.unsent
        if not push.partial:
            kept -= self._meta_params.ties.keys()
        with _closing(sink):
            if kept:
                self._put_committed(sink, kept)
            with self._lock:
                digest = push.digest = task.digest = sink.seal()
                if not self._disk.has(digest):
                    thread = ThreadPoolExecutor(1)
                    self._saving = [thread.submit(self._save, digest, self._host.all_pieces())]
                    thread.shutdown(wait=False)
        self._get_ready(digest, sink)
        return digest

    def _save(self, digest: str, pieces: dict[str, list[np.ndarray]]) -> None:
        try:
            copy = self._disk.write(lambda name: pieces.get(name, []), hurry=False)
            self._disk.rename(copy, digest)
        except SluiceError as error:
            log.warning("%s If this worker restarts, it will lack the pushed weights.", error)

    def _put_committed(self, sink: WeightSink, names: Collection[str]) -> None:
        if not self.digest:
            raise SluiceError(
                f"The push lacks {min(names)}, and this worker has no weights to keep that from."
            )
        with self._reading_committed(names) as reader:
            for name in names:
                if (values := reader(name)).size:
                    sink.put(name, RawTensor.of(values))

    @contextlib.contextmanager
    def _reading_committed(self, names: Collection[str]) -> Iterator[TensorReader]:
        """Give a reader of these tensors of the committed weights, whole and as served."""
        yield self._params.download if self._params else self._served_on_disk()

    def _served_on_disk(self) -> TensorReader:
        return partial(as_served, self._meta_params, self._disk.reader(self.digest))

    def _open_sink(self, on_disk: bool) -> WeightSink:
        if self._sink:
            self._sink.close("Another weight update has begun.")
        self.wait_for_disk()
        self._prune(hurry=True)
        host = self._host_for_sink()
        self._sink = WeightSink(
            self._meta_params, host, self._disk if on_disk or not host else None
        )
        return self._sink

    def _host_for_sink(self) -> HostCopy | None:
        if self._sleep_level == 1:  # the host copy, which is about to go, may be the only one
            self._secure_on_disk(self._host.tensor)
        return None if self._sleep_level == 2 else self._host

    def _get_ready(self, digest: str, sink: WeightSink) -> None:
        """Make sure that the sealed weights can be swapped in at once."""
        self._require_room(sink.has)

    def _prune(self, hurry: bool) -> None:
        self._disk.prune({self.digest, self._task.digest if self._task else None}, hurry)

    def _require_room(self, has_own: Callable[[str], bool]) -> None:
        """Refuse an update that unties the head, if the device has no room for that."""
        for name, other in self._meta_params.ties.items():
            if self._params and self._params.is_tied(name) and has_own(name):
                self._meta_params.runtime.device.require(
                    self._meta_params.named[name].nbytes,
                    f"the update's {name}, which differs from its {other}",
                    "Start the server on this checkpoint, or with a smaller KV pool.",
                )

    def _open_update(self, name: str) -> TensorReader:
        folder = self._find(name)
        if self._tokenizer:
            self._tokenizer.check(folder)
        kept = [lambda _: NO_VALUES] * 2  # a vision tower, and a draft head
        return open_checkpoint(folder, self._meta_params, self._overrides, *kept)

    def _find(self, name: str) -> Path:
        folder = find_folder(name, weights=True)
        require_same_config(folder, self._config, self._overrides)
        return folder

    def _readers(self, weights: Weights | None) -> Iterator[Callable[[], TensorReader]]:
        """Yield ways to open the committed weights: the private copy, then their checkpoint."""
        yield lambda: self._disk.reader(weights.digest if weights else self.digest)
        if weights and not weights.is_pushed:  # for a replica that joins after the update
            first = self.first_reader
            yield lambda: checkpoint_reader(
                self._find(weights.source), self._meta_params, self._overrides, first, first
            )

    def _host_has(self, digest: str) -> bool:
        return self._host.digest == digest

    def _loads(
        self, params: Parameters, open_reader: Callable[[], TensorReader], digest: str
    ) -> bool:
        """Load the device from a reader, and return True if the weights have this digest."""
        try:
            if joint_digest(self._read_into(params, open_reader)) == digest:
                return True
            return self._had_digest(open_reader, digest)
        except (SluiceError, OSError, KeyError, ValueError):
            return False

    def _had_digest(self, open_reader: Callable[[], TensorReader], digest: str) -> bool:
        """True if the last release committed these weights under this digest."""
        return former_digest(self._meta_params, open_reader()) == digest

    def _read_into(
        self, params: Parameters, open_reader: Callable[[], TensorReader]
    ) -> TensorHashes:
        return load_weights(params, open_reader())

    def _secure_on_disk(self, reader: TensorReader) -> None:
        self.wait_for_disk()
        is_held = self._host.digest == self.digest if self._sleep_level else self.digest
        if is_held and not self._disk.has(self.digest):
            self._disk.rename(self._disk.write(lambda name: [reader(name)]), self.digest)

    def _secure_on_host(self, params: Parameters) -> None:
        if self._host.digest != self.digest:
            self.wait_for_disk()
            self._host.download(params, self.digest)


def _stored_names(params: Parameters, checkpoint: TensorReader) -> list[str]:
    """List what a checkpoint has values for: no tied head, nor scales that are yet to be made."""

    def is_stored(name: str) -> bool:
        if is_weight_scale(name) and checkpoint(name) is not NO_VALUES:
            return checkpoint(weight_of(name)).dtype == NUMPY_TYPES[FP8]
        return name not in params.ties or bool(checkpoint(name).size)

    return list(filter(is_stored, params.named))


@contextlib.contextmanager
def _closing(sink: WeightSink) -> Iterator[None]:
    try:
        yield
    finally:
        sink.close("The update has failed.")
