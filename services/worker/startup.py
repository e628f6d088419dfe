"""Starts a worker: load the weights, warm up, size the KV pool and capture the graphs."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from sluice.kernels.runtime.base import Runtime
from sluice.services.worker.backends.select import select_backend
from sluice.services.worker.builder import AllocatedModel, WorkerBuilder
from sluice.services.worker.drafters.eagle_checkpoint import EagleCheckpoint
from sluice.services.worker.lifecycle import WorkerLifecycle
from sluice.services.worker.step.grammars import GrammarCompiler
from sluice.services.worker.step.graphs import Graphs
from sluice.services.worker.tensor_parallel.group import ALONE, RankGroup
from sluice.services.worker.tensor_parallel.shard_keeper import ShardKeeper
from sluice.services.worker.weights.keeper import WeightKeeper
from sluice.services.worker.weights.load import TensorReader, checkpoint_reader, dummy_reader
from sluice.services.worker.weights.push_session import PushSession
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import read_mtp_layers
from sluice.shared.model.folder import find_folder
from sluice.shared.protocol.control import Weights
from sluice.shared.protocol.messages import Capacity
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)


def start(
    settings: Settings,
    runtime: Runtime,
    triton: bool,
    committed: Weights | None = None,
    group: RankGroup = ALONE,
) -> WorkerLifecycle:
    """Build a worker that is ready for its first Reset.

    `committed` names the weights of an update, which then take the place of the model's own.
    """
    began, (free_at_start, _) = time.monotonic(), runtime.device.memory()
    dummy = settings.load_format == "dummy"
    folder = find_folder(settings.model, settings.revision, weights=not (dummy or committed))
    backend = select_backend(settings, runtime, triton)
    builder = WorkerBuilder(settings, backend, folder, group)
    group.join(runtime)
    overrides, meta_params = settings.hf_overrides, builder.meta_params
    if group.size == 1:
        keeper = WeightKeeper(settings.weights_folder, builder.config, meta_params, overrides)
    else:
        backend.check_collectives(group)
        keeper = ShardKeeper(settings.weights_folder, builder.config, builder.shard, overrides)
    keeper.first_reader = _on_demand(settings, builder)
    model = builder.allocate_model("Choose a smaller model.")
    graphs = builder.build_graphs(model)
    load: Callable[[], str]
    if committed:
        load = partial(keeper.load, model.params, committed)
    else:
        reader = dummy_reader(meta_params) if dummy else _open_model(folder, settings, builder)
        load = partial(keeper.load_first, model.params, reader)
    # The warm-up runs on padding, so it can compile its kernels while the weights are on their way.
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load)
        backend.warm_up(graphs)
        tokenizer_folder = find_folder(settings.tokenizer) if settings.tokenizer else folder
        grammars = GrammarCompiler(folder, tokenizer_folder, builder.config.vocab_size)
        if group.rank == 0 and not settings.tokenizer:
            keeper.require_tokenizer_of(folder)
        loading.result()
    runtime.device.synchronize()

    blocks = settings.num_device_blocks or _count_blocks(builder, model, free_at_start)
    blocks, fix = min(group.gather(blocks, int)), "Lower --num-device-blocks."
    runner = builder.build_runner(graphs, blocks, grammars, fix, backend.graph_reserve)
    pushes = PushSession(keeper, meta_params, read_mtp_layers(folder, overrides))
    lifecycle = WorkerLifecycle(builder, model, runner, keeper, grammars, pushes)
    _report(lifecycle.capacity, graphs, time.monotonic() - began)
    return lifecycle


def _open_model(folder: Path, settings: Settings, builder: WorkerBuilder) -> TensorReader:
    """Open MODEL's weights, and those of a draft head that has a folder of its own."""
    params, source = builder.meta_params, builder.head_source
    head = source.reader(params) if isinstance(source, EagleCheckpoint) else None
    return checkpoint_reader(folder, params, settings.hf_overrides, draft_head=head)


def _on_demand(settings: Settings, builder: WorkerBuilder) -> TensorReader:
    """Return a reader of MODEL's weights, which looks for them only once it is called."""

    @cache
    def opened() -> TensorReader:
        folder = find_folder(settings.model, settings.revision, weights=True)
        return _open_model(folder, settings, builder)

    return lambda name: opened()(name)


def _count_blocks(builder: WorkerBuilder, model: AllocatedModel, free_at_start: int) -> int:
    """Return how many KV blocks fit in the memory that is left, besides the null block."""
    device, backend = builder.runtime.device, builder.backend
    free, total = device.memory()
    room = backend.room_for_pool(free, total, free_at_start, builder.group.size)
    if device.kind == "cuda":  # a CPU's pool leaves most of its memory anyway
        room -= builder.tiles.device_bytes(builder.dtype)
    blocks = int(room // model.layout.block_bytes) - 1
    if blocks < 1:
        raise SluiceError(
            f"Too little memory on {device.description}: the weights and buffers leave no room for "
            f"the KV pool ({free / 2**30:.2f} of {total / 2**30:.2f} GiB are free). "
            f"{backend.no_room_advice} --max-num-batched-tokens or --max-num-seqs."
            + " --language-model-only frees the memory for images."
            * bool(builder.vision)
        )
    return blocks


def _report(capacity: Capacity, graphs: Graphs, seconds: float) -> None:
    size = capacity.num_blocks * capacity.block_size, "tokens"
    if capacity.window_groups:  # a token's share then follows the length of its request
        size = capacity.num_blocks, "blocks"
    log.info(
        "Ready in %.1f s, with %d graphs and a KV pool of %d %s (%.2f GiB)",
        seconds,
        len(graphs),
        *size,
        graphs.pool.memory.nbytes / 2**30,
    )
    if capacity.max_request_tokens < capacity.max_model_len:
        log.warning(
            "The KV pool is smaller than the context of %d tokens: requests over %d are refused",
            capacity.max_model_len,
            capacity.max_request_tokens,
        )
