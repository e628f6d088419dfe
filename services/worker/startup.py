"""From settings to a runner that is ready: choose sizes, load, warm up, size the pool, capture."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sluice.kernels.ops import Heads, Ops
from sluice.kernels.pool import CacheLayout, Pool
from sluice.kernels.rows import Bounds
from sluice.kernels.runtime.base import DType, Runtime
from sluice.kernels.runtime.device import Device
from sluice.services.worker.grammars import Grammars
from sluice.services.worker.graphs import Graphs
from sluice.services.worker.models.dense import DenseModel
from sluice.services.worker.parameters import Census, Parameters
from sluice.services.worker.runner import Runner
from sluice.services.worker.weights import checkpoint_source, dummy_source, load_weights
from sluice.shared.errors import SluiceError
from sluice.shared.messages import Capacity
from sluice.shared.model_config import ModelConfig, read_model_config
from sluice.shared.model_folder import find_folder
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

STEP_TOKENS = {"cuda": 8192, "cpu": 512}
TOKEN_ALIGNMENT = 16  # matmuls are fastest on multiples of this, so steps are padded up to one
GRAPH_RESERVE = 1 << 30  # bytes of the card left for graphs, which are captured after the pool
CPU_POOL_SHARE, CPU_POOL_LIMIT = 0.25, 4 << 30


@dataclass
class Engine:
    runner: Runner
    capacity: Capacity
    weights_digest: str
    grammars: Grammars


def start(settings: Settings, runtime: Runtime, triton: bool) -> Engine:
    began, device = time.monotonic(), runtime.device
    free_at_start, _ = device.memory()
    dummy = settings.load_format == "dummy"
    folder = find_folder(settings.model, settings.revision, weights=not dummy)
    config = read_model_config(folder)
    dtype = _choose_dtype(settings, config, device)
    budget = settings.max_num_batched_tokens or STEP_TOKENS[device.kind]
    bounds = Bounds(
        rows=settings.max_num_seqs,
        context=config.context_length(settings.max_model_len),
        block_size=settings.block_size,
        tokens=-(-budget // TOKEN_ALIGNMENT) * TOKEN_ALIGNMENT,
    )

    census = Census(runtime, dtype)
    DenseModel(config, census, CacheLayout(bounds.block_size, dtype), context=1)
    device.require(census.nbytes, f"the weights in {dtype}", "Choose a smaller model.")
    source = dummy_source(census) if dummy else checkpoint_source(folder, census)

    params, layout = Parameters(runtime, dtype), CacheLayout(bounds.block_size, dtype)
    model = DenseModel(config, params, layout, bounds.context)
    graphs = Graphs(
        model, _make_ops(runtime, bounds, config, dtype, triton), Pool(device, layout, 0)
    )
    # The warm-up runs on padding, so it can compile its kernels while the weights are on their way.
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load_weights, params, source)
        if device.kind == "cuda":
            graphs.warm_up()
        tokenizer_folder = find_folder(settings.tokenizer) if settings.tokenizer else folder
        grammars = Grammars(folder, tokenizer_folder, config.vocab_size)
        digest = loading.result()
    device.synchronize()

    graphs.pool = Pool(device, layout, _count_blocks(settings, device, layout, free_at_start))
    if device.kind == "cuda" and not settings.enforce_eager:
        graphs.capture(runtime)
    capacity = Capacity(
        bounds.context, bounds.rows, budget, bounds.block_size, graphs.pool.num_blocks
    )
    _report(capacity, graphs, time.monotonic() - began)
    return Engine(Runner(device, graphs, grammars), capacity, digest, grammars)


def _choose_dtype(settings: Settings, config: ModelConfig, device: Device) -> DType:
    if settings.dtype in ("float32", "float"):
        return "float32"
    if device.kind == "cpu":
        if settings.dtype != "auto":
            raise SluiceError(f"The CPU computes in float32. Leave out --dtype {settings.dtype}.")
        return "float32"
    wanted = config.dtype if settings.dtype == "auto" else settings.dtype
    return "float16" if wanted in ("float16", "half") else "bfloat16"


def _make_ops(
    runtime: Runtime, bounds: Bounds, config: ModelConfig, dtype: DType, triton: bool
) -> Ops:
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    if triton:
        from sluice.kernels.triton_ops.op_set import TritonOps

        return TritonOps(runtime, bounds, heads, config.vocab_size, dtype)
    from sluice.kernels.paddle_ops import PaddleOps

    return PaddleOps(runtime, bounds, heads, config.vocab_size)


def _count_blocks(
    settings: Settings, device: Device, layout: CacheLayout, free_at_start: int
) -> int:
    reserve = GRAPH_RESERVE if device.kind == "cuda" and not settings.enforce_eager else 0
    if blocks := settings.num_device_blocks:
        needed = (blocks + 1) * layout.block_bytes + reserve
        device.require(needed, f"a KV pool of {blocks} blocks", "Lower --num-device-blocks.")
        return blocks
    free, total = device.memory()
    if device.kind == "cuda":
        allowed = total * settings.gpu_memory_utilization - (free_at_start - free)
        room, fix = min(allowed, free) - reserve, "Raise --gpu-memory-utilization, or lower"
    else:
        room, fix = min(free * CPU_POOL_SHARE, CPU_POOL_LIMIT), "Free some, or lower"
    blocks = int(room // layout.block_bytes) - 1
    if blocks < 1:
        raise SluiceError(
            f"Too little memory on {device.description}: the weights and buffers leave no room for "
            f"the KV pool ({free / 2**30:.2f} of {total / 2**30:.2f} GiB are free). "
            f"{fix} --max-num-batched-tokens or --max-num-seqs."
        )
    return blocks


def _report(capacity: Capacity, graphs: Graphs, seconds: float) -> None:
    log.info(
        "Ready in %.1f s, with %d graphs and a KV pool of %d tokens (%.2f GiB)",
        seconds,
        len(graphs),
        capacity.num_blocks * capacity.block_size,
        graphs.pool.memory.nbytes / 2**30,
    )
    if capacity.max_request_tokens < capacity.max_model_len:
        log.warning(
            "The KV pool is smaller than the context of %d tokens: requests over %d are refused",
            capacity.max_model_len,
            capacity.max_request_tokens,
        )
