"""Which weights a worker serves, and where it gets them from after an update, a sleep or a restart.

    checkpoint ──stage, beside the step loop──▶ private copy on disk ──▶ host copy
    host copy, or else the copy on disk ──load──▶ device

The weights that it starts with have no copy until a sleep needs one.
"""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock, Thread

import numpy as np

from sluice.services.worker.weights.copies import DiskCopies, HostCopy
from sluice.services.worker.weights.load import (
    TensorReader,
    checkpoint_reader,
    load_weights,
    open_checkpoint,
    read_weights,
    repeated_tensors,
)
from sluice.services.worker.weights.parameters import Parameters
from sluice.services.worker.weights.update_checks import ServedTokenizer, require_same_config
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.folder import find_folder
from sluice.shared.model.overrides import NO_OVERRIDES, Overrides
from sluice.shared.protocol.control import Prepared, Weights
from sluice.shared.protocol.messages import StageWeights, WeightsStaged

log = logging.getLogger(__name__)


@dataclass
class StagingTask:
    """One weight update that is being copied beside the step loop."""

    operation: str
    answer: Future[WeightsStaged] = field(default_factory=Future)
    cancelled: bool = False
    digest: str | None = None


class WeightKeeper:
    """Loads the committed weights, stages updates, and keeps copies for sleeps."""

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        meta_params: Parameters,
        overrides: Overrides = NO_OVERRIDES,
    ) -> None:
        self.digest = ""  # of the committed weights, wherever they are
        self._config = config
        self._overrides = overrides  # they hold for every update's config.json too
        self._meta_params = meta_params
        self._host, self._disk = HostCopy(meta_params), DiskCopies(folder, meta_params)
        self._sleep_level = 0  # 0 while the device has the weights
        self._lock = Lock()  # over both copies
        self._task: StagingTask | None = None
        self._tokenizer: ServedTokenizer | None = None
        self._untied: set[str] = set()  # the tied tensors that have device memory of their own

    def load_first(self, params: Parameters, reader: TensorReader) -> str:
        """Fill the device with the weights that the server starts with. Return their digest."""
        self.digest = self._read_into(params, lambda: reader)
        self._untied = {name for name in params.ties if not params.is_tied(name)}
        return self.digest

    def require_tokenizer_of(self, folder: Path) -> None:
        """From now on, refuse an update whose tokenizer has other tokens than that folder's."""
        self._tokenizer = ServedTokenizer(folder)

    def load(self, params: Parameters, weights: Weights | None) -> str:
        """Fill the device with the committed weights, and return their digest, which is checked."""
        digest = weights.digest if weights else self.digest
        with self._lock:
            if self._host_has(digest):
                self._host.upload(params)
            elif not any(self._loads(params, one, digest) for one in self._readers(weights)):
                raise SluiceError(
                    f"The private copy of the weights {digest[:12]} is missing or damaged. "
                    "Update the weights again."
                )
            self.digest, self._sleep_level = digest, 0
            self._untied = {name for name in params.ties if not params.is_tied(name)}
        return digest

    def offload(self, params: Parameters | None, weights: Weights | None, level: int) -> None:
        """Make sure that the host or the disk has the weights, so that the device's can be freed.

        Level 1 prefers the host, and level 2 the disk. `params` is None if they are already freed.
        """
        with self._lock:
            if weights and weights.digest != self.digest:
                self.digest, params = weights.digest, None  # staging has made the copies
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
            self._sleep_level = level

    def stage(self, order: StageWeights) -> Future[WeightsStaged] | None:
        """Start copying an update's checkpoint on a thread, and cancel any earlier one.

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
            self._disk.prune({self.digest, self._task.digest if self._task else None})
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
        checkpoint = self._open_update(name)
        with self._lock:
            if self._sleep_level == 1:  # the host copy, which is about to go, may be the only one
                self._secure_on_disk(self._host.tensor)
            copy, reader = self._copy(task, checkpoint)
            if self._sleep_level == 2:
                task.digest = read_weights(self._meta_params, reader, lambda name, values: None)
            else:
                task.digest = self._host.fill(reader)
            self._disk.rename(copy, task.digest)
            return task.digest

    def _copy(self, task: StagingTask, checkpoint: TensorReader) -> tuple[str, TensorReader]:
        """Copy a checkpoint to disk. Return the copy's temporary name, and a reader of it."""
        copy = self._disk.write(_cancellable(task, checkpoint))
        for name in repeated_tensors(self._meta_params, self._disk.reader(copy)):
            self._disk.drop(copy, name)
        reader = self._disk.reader(copy)
        if not self._sleep_level:
            self._require_room(reader)
        return copy, _cancellable(task, reader)

    def _require_room(self, reader: TensorReader) -> None:
        """Refuse an update that unties the head, if the device has no room for that."""
        for name in self._meta_params.ties.keys() - self._untied:
            if reader(name).size:
                self._meta_params.runtime.device.require(
                    self._meta_params.named[name].nbytes,
                    f"the update's {name}, which differs from its {self._meta_params.ties[name]}",
                    "Start the server on this checkpoint, or with a smaller KV pool.",
                )

    def _open_update(self, name: str) -> TensorReader:
        folder = self._find(name)
        if self._tokenizer:
            self._tokenizer.check(folder)
        return open_checkpoint(folder, self._meta_params, self._overrides)

    def _find(self, name: str) -> Path:
        folder = find_folder(name, weights=True)
        require_same_config(folder, self._config, self._overrides)
        return folder

    def _readers(self, weights: Weights | None) -> Iterator[Callable[[], TensorReader]]:
        """Yield ways to open the committed weights: the private copy, then their checkpoint."""
        yield lambda: self._disk.reader(weights.digest if weights else self.digest)
        if weights:  # for a replica that joins after the update
            yield lambda: checkpoint_reader(
                self._find(weights.source), self._meta_params, self._overrides
            )

    def _host_has(self, digest: str) -> bool:
        return self._host.digest == digest

    def _loads(
        self, params: Parameters, open_reader: Callable[[], TensorReader], digest: str
    ) -> bool:
        """Load the device from a reader, and return True if the weights have this digest."""
        try:
            return self._read_into(params, open_reader) == digest
        except (SluiceError, OSError, KeyError, ValueError):
            return False

    def _read_into(self, params: Parameters, open_reader: Callable[[], TensorReader]) -> str:
        return load_weights(params, open_reader())

    def _secure_on_disk(self, reader: TensorReader) -> None:
        if not self._disk.has(self.digest) and (
            not self._sleep_level or self._host.digest == self.digest
        ):
            self._disk.rename(self._disk.write(reader), self.digest)

    def _secure_on_host(self, params: Parameters) -> None:
        if self._host.digest != self.digest:
            self._host.download(params, self.digest)


def _cancellable(task: StagingTask, reader: TensorReader) -> TensorReader:
    def read(name: str) -> np.ndarray:
        if task.cancelled:
            raise SluiceError("The update was called off.")
        return reader(name)

    return read
