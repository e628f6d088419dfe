"""Paged attention in bf16 at Qwen3-8B's shape, beside FlashAttention 3 if vLLM can be imported.

    python benchmarks/attention.py

Each launch reads another layer of a pool whose blocks are shuffled, so the L2 cache helps neither.
Each side plans its work once for all layers, outside the timing, as each server does.
"""

import json
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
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
    "decode 1 x 8192": Case([8192]),
    "decode 64 x 2048": Case([2048] * 64),
    "decode 256 x 1024": Case([1024] * 256),
    "decode 16 x 16 x (2048 shared + 128)": Case([2176] * 256, shared=2048),
    "prefill 8 x 1024": Case([1024] * 8, 1024),
    "prefill 2 x 4096": Case([4096] * 2, 4096),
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
    regions = [layout.declare(str(n), heads.kv, heads.width) for n in range(2 * LAYERS)]
    layers = [AttentionLayer(heads, *regions[2 * n : 2 * n + 2], rope=None) for n in range(LAYERS)]
    pool = KvPool(runtime.device, layout, tables.size)
    values = random(pool.memory.nbytes // 2)
    runtime.device.copy(pool.memory.address, values.data_ptr(), pool.memory.nbytes)

    ops = TritonOps(runtime, Bounds(256, 8208, BLOCK, 8192), [heads], 64, "bfloat16")
    for row, (context, blocks) in enumerate(zip(case.contexts, tables.tolist(), strict=True)):
        cached, params = context - case.queries, ChoiceParams(1)
        ops.rows.admit(Admit(row, 0, [0] * context, cached, context + 1, blocks, params, context))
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


def main() -> None:
    runtime, heads = select_runtime("torch", "cuda"), Heads(32, 8, 128)
    timers = {"sluice": time_ours} | ({"fa3": time_flash_attention} if find_spec("vllm") else {})
    for name, case in CASES.items():
        line: dict[str, object] = {"case": name}
        for who, timer in timers.items():
            time = timer(runtime, heads, case)
            runtime.release_unused()
            line[f"{who}_us"] = round(time, 1)
            if case.queries > 1:
                flops = 2 * sum(n * n for n in case.contexts) * heads.queries * heads.width
                line[f"{who}_tflop_s"] = round(flops / time / 1e6)
            else:
                nbytes = 4 * len(np.unique(block_tables(case))) * BLOCK * heads.kv * heads.width
                line[f"{who}_tb_s"] = round(nbytes / time / 1e6, 2)
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
