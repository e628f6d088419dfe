"""Paged attention in bf16, beside FlashAttention 3 if vLLM can be imported and has such heads.

    python benchmarks/attention.py [QUERY_HEADS KV_HEADS WIDTH [WINDOW]]

The default is Qwen3-8B's shape, 32 8 128.

Each launch reads another layer of a pool whose blocks are shuffled, so the L2 cache helps neither.
Each side plans its work once for all layers, outside the timing, as each server does.
"""

import json
import sys
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from timing import microseconds

from sluice.kernels.mixers.attention import AttentionLayer, Heads
from sluice.kernels.runtime.base import Runtime
from sluice.kernels.runtime.select import select_runtime
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.rows import Bounds
from sluice.kernels.triton_ops.op_set import TritonOps
from sluice.shared.protocol.messages import Admit, ChoiceParams

BLOCK, LAYERS = 16, 8
VLLM_GRAPH_TOKENS, VLLM_GRAPH_SPLITS = 512, 32  # its defaults: steps up to this size are graphs


class Case(NamedTuple):
    contexts: list[int]
    queries: int = 1  # of each row
    shared: int = 0  # tokens that each 16 rows have in common


CASES = {
    "decode 1 x 256": Case([256]),
    "decode 1 x 8192": Case([8192]),
    "decode 64 x 2048": Case([2048] * 64),
    "decode 256 x 1024": Case([1024] * 256),
    "decode 16 x 16 x (2048 shared + 128)": Case([2176] * 256, shared=2048),
    "prefill 8 x 1024": Case([1024] * 8, 1024),
    "prefill 2 x 4096": Case([4096] * 2, 4096),
    "prefill 8192 of 24576": Case([24576], 8192),
}


def block_tables(case: Case) -> np.ndarray:
    rows, width = len(case.contexts), -(-max(case.contexts) // BLOCK)
    tables = 1 + np.random.default_rng(0).permutation(rows * width).reshape(rows, width)
    common = case.shared // BLOCK
    tables[:, :common] = tables[np.arange(rows) // 16 * 16, :common]
    return tables


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def time_ours(runtime: Runtime, heads: Heads, case: Case) -> float:
    tables, layout = block_tables(case), CacheLayout(BLOCK, "bfloat16")
    sizes = heads.kv, heads.width, heads.window
    regions = [layout.declare(str(n), *sizes) for n in range(2 * LAYERS)]
    layers = [AttentionLayer(heads, *regions[2 * n : 2 * n + 2], rope=None) for n in range(LAYERS)]
    pool = KvPool(runtime.device, layout, tables.size)
    values = random(pool.memory.nbytes // 2)
    runtime.device.copy(pool.memory.address, values.data_ptr(), pool.memory.nbytes)

    ops = TritonOps(runtime, layout.fit(Bounds(256, 32768, BLOCK, 8192)), [heads], 64, "bfloat16")
    for row, (context, blocks) in enumerate(zip(case.contexts, tables.tolist(), strict=True)):
        cached, params = context - case.queries, ChoiceParams(1)
        admit = Admit(row, 0, [0] * context, cached, context + 1, blocks, params, context)
        ops.rows.admit(replace(admit, blocks=[], window_blocks=blocks) if heads.window else admit)
    rows = list(range(len(tables)))
    shape, _ = ops.stage(ops.rows.advance(rows, [case.queries] * len(rows)))
    batch, queries = ops.prepare(shape, pool), random(shape.tokens, heads.queries * heads.width)
    attend = ops.mixer(heads).attention
    total = microseconds(runtime, lambda: [attend(batch, queries, each) for each in layers])
    return total / LAYERS


def time_flash_attention(runtime: Runtime, heads: Heads, case: Case) -> float:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    tables, rows = block_tables(case), len(case.contexts)
    cache = random(LAYERS, 2, tables.size + 1, BLOCK, heads.kv, heads.width)
    queries = random(rows * case.queries, heads.queries, heads.width)
    contexts = runtime.tensor(np.array(case.contexts), "int32")
    options = {
        "max_seqlen_q": case.queries,
        "cu_seqlens_q": runtime.tensor(np.arange(rows + 1) * case.queries, "int32"),
        "max_seqlen_k": max(case.contexts),
        "causal": True,
        "num_splits": VLLM_GRAPH_SPLITS if len(queries) <= VLLM_GRAPH_TOKENS else 0,
    }
    plan = get_scheduler_metadata(
        batch_size=rows,
        num_heads_q=heads.queries,
        num_heads_kv=heads.kv,
        headdim=heads.width,
        cache_seqlens=contexts,
        page_size=BLOCK,
        **options,
    )
    options |= {
        "out": torch.empty_like(queries),
        "seqused_k": contexts,
        "block_table": runtime.tensor(tables, "int32"),
        "scheduler_metadata": plan,
        "fa_version": 3,
    }
    total = microseconds(
        runtime, lambda: [flash_attn_varlen_func(queries, k, v, **options) for k, v in cache]
    )
    return total / LAYERS


def work_of(heads: Heads, case: Case) -> tuple[int, int]:
    """Count a case's FLOPs, and the bytes of the distinct blocks that its last tokens see."""
    seen = np.array(case.contexts)[:, None] - np.arange(case.queries)
    pairs = int(np.minimum(seen, heads.window or seen).sum())
    blocks = len(np.unique(block_tables(case)[:, -heads.window // BLOCK :]))
    return 4 * pairs * heads.queries * heads.width, 4 * blocks * BLOCK * heads.kv * heads.width


def main() -> None:
    runtime = select_runtime("torch", "cuda")
    heads = Heads(*map(int, sys.argv[1:])) if sys.argv[1:] else Heads(32, 8, 128)
    timers = {"sluice": time_ours}
    if find_spec("vllm") and heads.width <= 256 and not heads.window:
        timers["fa3"] = time_flash_attention
    for name, case in CASES.items():
        line: dict[str, object] = {"case": name}
        flops, nbytes = work_of(heads, case)
        for who, timer in timers.items():
            time = timer(runtime, heads, case)
            runtime.release_unused()
            line[f"{who}_us"] = round(time, 1)
            if case.queries > 1:
                line[f"{who}_tflop_s"] = round(flops / time / 1e6)
            else:
                line[f"{who}_tb_s"] = round(nbytes / time / 1e6, 2)
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
