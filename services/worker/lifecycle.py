"""Takes a worker's model and runner through weight updates, sleeps and wakes.

Weights are replaced in place, so the graphs stay valid unless an update ties or unties the head.
A sleep drops the runner, and with it the graphs, the buffers and the pool, and then the model.
A wake builds them as the start did.
"""

import gc
import logging
import os
import time

from sluice.services.worker.adapters.slots import AdapterSlots
from sluice.services.worker.builder import AllocatedModel, WorkerBuilder
from sluice.services.worker.kv_fingerprint import kv_fingerprint
from sluice.services.worker.step.attachments import Attachments
from sluice.services.worker.step.grammars import GrammarCompiler
from sluice.services.worker.step.runner import ModelRunner
from sluice.services.worker.weights.keeper import WeightKeeper
from sluice.services.worker.weights.push_session import PushSession
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.messages import Capacity, Ready, Reset
from sluice.shared.protocol.transfers import PoolHandle

log = logging.getLogger(__name__)

WAKE_FIX = "Have the trainer free its memory first."


class WorkerLifecycle:
    """Owns the model, the runner and the KV pool, and drops or rebuilds them on each Reset."""

    def __init__(
        self,
        builder: WorkerBuilder,
        model: AllocatedModel,
        runner: ModelRunner,
        keeper: WeightKeeper,
        grammars: GrammarCompiler,
        pushes: PushSession,
    ) -> None:
        self.keeper = keeper
        self.grammars = grammars
        self.attachments = Attachments({"grammar": grammars, "image": builder.tiles})
        self.adapters = AdapterSlots(builder) if builder.bounds.lora else None
        if self.adapters:
            self.attachments.loaders["adapter"] = self.adapters
        self.pushes = pushes
        self.capacity: Capacity = builder.capacity(runner.graphs.pool.num_blocks)
        self._builder = builder
        self._device, self._group = builder.runtime.device, builder.group
        self._model: AllocatedModel | None = model
        self._runner: ModelRunner | None = runner
        self._pool = self._export_pool()
        self._cache_layout = kv_fingerprint(builder, model.layout)

    @property
    def weights_digest(self) -> str:
        return self.keeper.digest

    @property
    def runner(self) -> ModelRunner:
        assert self._runner is not None, "the worker is asleep"
        return self._runner

    def reset(self, order: Reset) -> Ready:
        """Sleep, load weights or wake as a Reset says, and clear the rows unless it keeps them.

        Call this once every launched step has been collected.
        """
        if not order.keep_rows:
            self.attachments.clear()
        began, before = time.monotonic(), self._describe()
        self._fall_asleep(order)
        if self._model and order.weights and order.weights.digest != self.keeper.digest:
            head = self._model.network.head
            self.keeper.load(self._model.params, order.weights)
            self._builder.tiles.forget_encodings()
            if self._runner and self._model.network.head.weight is not head.weight:
                self._builder.backend.capture(self._runner.graphs)  # the head was tied or untied
        error = self._try_to_wake(order)
        if self._runner and not order.keep_rows:
            self._runner.reset()
        if (after := self._describe()) != before:
            log.info("Now %s, after %.2f s", after, time.monotonic() - began)
        layout, digest = self._cache_layout, self.weights_digest
        model = self._builder.config.fingerprint
        return Ready(
            order.incarnation, self.capacity, layout, digest, self._pool, error, os.getpid(), model,
            self._builder.deterministic,
        )  # fmt: skip

    def _fall_asleep(self, order: Reset) -> None:
        """Free what the Reset names: the runner with its KV pool, and maybe the weights."""
        held = self._runner is not None, self._model is not None
        if order.asleep:
            self._runner = self._pool = None
        if "weights" in order.asleep:
            params = self._model.params if self._model else None
            self.keeper.offload(params, order.weights, order.sleep_level)
            self._model = params = None
        if held != (self._runner is not None, self._model is not None):
            self._release_memory()

    def _try_to_wake(self, order: Reset) -> str | None:
        """Wake, or return why not: a trainer may still hold the memory.

        The worker then sleeps on.
        """
        try:
            self._wake(order)
            return None
        except Exception as error:
            problem = str(error)
            log.warning("Cannot wake: %s", error, exc_info=not isinstance(error, SluiceError))
        self._release_memory()  # only here, as the exception held what had been allocated
        return problem

    def _wake(self, order: Reset) -> None:
        builder = self._builder
        if self._model is None and "weights" not in order.asleep:
            with self._group.failing_together():
                model = builder.allocate_model(WAKE_FIX)
            self.keeper.load(model.params, order.weights)
            self._model = model
        if self._runner is None and self._model and not order.asleep:
            with self._group.failing_together():
                graphs = builder.build_graphs(self._model)
                builder.backend.allocate_on_wake(graphs)
            blocks = self.capacity.num_blocks
            self._runner = builder.build_runner(graphs, blocks, self.grammars, WAKE_FIX)
            self._pool = self._export_pool()

    def _release_memory(self) -> None:
        self._device.synchronize()
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        self._builder.runtime.release_unused()

    def _export_pool(self) -> PoolHandle | None:
        """Return the handle by which cache_transfer maps every rank's KV pool."""
        pool = self.runner.graphs.pool
        first, *others = self._group.gather(self._device.export(pool.memory) or b"", bytes)
        if not all([first, *others]):
            log.warning("No host tier or store: this system cannot share the KV pool")
            return None
        kind, block_bytes = self._device.kind, self._builder.block_bytes
        parts = block_bytes // pool.layout.block_bytes
        return PoolHandle(
            pool.memory.id, kind, first, pool.num_blocks, block_bytes, tuple(others), parts
        )

    def _describe(self) -> str:
        state = "awake" if self._runner else "without a KV pool" if self._model else "asleep"
        digest = self.keeper.digest
        return f"{state}, on the weights {digest[:12]}" if digest else f"{state}, with no weights"
