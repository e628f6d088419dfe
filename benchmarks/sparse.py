"""Latent attention in bf16 at DeepSeek V3.2's head sizes, beside FlashMLA if vLLM can be imported.

    python benchmarks/sparse.py

Inputs are random and blocks are shuffled. The indices are the indexer's own choice, and FlashMLA
is given the same. The card's two ceilings are measured in the same run.
"""

import json
from importlib.util import find_spec

import numpy as np
import torch
from timing import microseconds

from sluice.kernels.layers import Columns, Norm
from sluice.kernels.mixers.latent import Indexer, LatentHeads, LatentLayer
from sluice.kernels.runtime.base import Runtime
from sluice.kernels.runtime.select import select_runtime
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.rows import Bounds
from sluice.kernels.triton_ops.op_set import TritonOps
from sluice.shared.protocol.messages import Admit, ChoiceParams

HEADS = LatentHeads(queries=128, plain=128, rope=64, value=128, rank=512)
INDEX_HEADS, INDEX_WIDTH, CHOSEN = 64, 128, 2048
BLOCK, CONTEXT, LINE, SCALE = 16, 65552, HEADS.rank + HEADS.rope, 192**-0.5
FLOPS_A_KEY = 2 * HEADS.queries * (LINE + HEADS.rank)


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def columns(tokens: int, *widths: int) -> list[Columns]:
    return [Columns(random(tokens, width), 0, width) for width in widths]


class Scene:
    """One layer's step: each row runs `count` tokens, the last of its context."""

    def __init__(self, runtime: Runtime, rows: int, context: int, count: int) -> None:
        layout, rope = CacheLayout(BLOCK, "bfloat16"), random(CONTEXT, HEADS.rope).float() / 2
        latent, keys = layout.declare("latent", 1, LINE), layout.declare("index", 1, INDEX_WIDTH)
        up = random(HEADS.queries * (HEADS.plain + HEADS.value), HEADS.rank) * HEADS.rank**-0.5
        self.layer = LatentLayer(
            HEADS, latent, Norm(random(HEADS.rank), 1e-6), up, rope, True, SCALE
        )
        norm, bias = Norm(random(INDEX_WIDTH), 1e-6), random(INDEX_WIDTH)
        self.indexer = Indexer(keys, norm, bias, rope, False, CHOSEN)
        tables = 1 + np.random.default_rng(0).permutation(rows * context // BLOCK).reshape(rows, -1)
        pool = KvPool(runtime.device, layout, tables.size)
        self.cache = random(tables.size + 1, layout.block_elements)
        runtime.device.copy(pool.memory.address, self.cache.data_ptr(), pool.memory.nbytes)

        self.ops = ops = TritonOps(
            runtime, Bounds(32, CONTEXT, BLOCK, 4096), [HEADS], 64, "bfloat16"
        )
        self.mixer = ops.mixer(HEADS)
        for row, blocks in enumerate(tables.tolist()):
            lengths = context - count, context + 1
            ops.rows.admit(Admit(row, 0, [0] * context, *lengths, blocks, ChoiceParams(1), 1))
        shape, _ = ops.stage(ops.rows.advance(list(range(rows)), [count] * rows))
        self.batch, self.tokens = ops.prepare(shape, pool), shape.tokens
        self._to_index = columns(self.tokens, INDEX_HEADS * INDEX_WIDTH, INDEX_WIDTH, INDEX_HEADS)
        queries = HEADS.queries * (HEADS.plain + HEADS.rope)
        self._to_attend = columns(self.tokens, queries, HEADS.rank, HEADS.rope)
        self.absorbed, self.out = random(2, self.tokens, HEADS.queries * LINE)

    def index(self) -> torch.Tensor:
        return self.mixer.index(self.batch, *self._to_index, self.indexer)

    def whole_op(self, indices: torch.Tensor | None) -> None:
        self.mixer.latent_attention(self.batch, *self._to_attend, indices, self.layer)

    def kernel(self, indices: torch.Tensor | None) -> None:
        self.mixer.absorbed_attention(self.batch, self.out, self.absorbed, indices, self.layer)


def ceilings(runtime: Runtime) -> dict[str, float]:
    (a, b, c), (source, target) = random(3, 8192, 8192), random(2, 1 << 29)
    multiplying = microseconds(runtime, lambda: runtime.matmul(a, b, c))
    copying = microseconds(runtime, lambda: torch.neg(source, out=target))
    return {"tflop_s": 2 * 8192**3 / multiplying / 1e6, "tb_s": 2 * source.nbytes / copying / 1e6}


def prefill(runtime: Runtime, context: int) -> dict[str, float]:
    scene = Scene(runtime, 1, context, 4096)
    indices, flops = scene.index(), scene.tokens * CHOSEN * FLOPS_A_KEY
    times = {
        "indexer_us": microseconds(runtime, scene.index),
        "kernel_us": microseconds(runtime, lambda: scene.kernel(indices)),
    }
    times["kernel_tflop_s"] = flops / times["kernel_us"] / 1e6
    if find_spec("vllm"):
        import vllm._flashmla_C  # noqa: F401
        from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

        queries = scene.absorbed.view(scene.tokens, HEADS.queries, LINE)
        keys, out = (
            scene.cache[:, : BLOCK * LINE].reshape(-1, 1, LINE),
            random(*queries.shape[:2], 512),
        )
        times["flashmla_us"] = microseconds(
            runtime, lambda: flash_mla_sparse_fwd(queries, keys, indices[:, None], SCALE, out=out)
        )
        times["flashmla_tflop_s"] = flops / times["flashmla_us"] / 1e6
        ours = scene.out.view(queries.shape)[..., : HEADS.rank].float()
        times["difference"] = float((ours - out).norm() / ours.norm())
    return times | {"whole_op_us": microseconds(runtime, lambda: scene.whole_op(indices))}


def decode(runtime: Runtime, rows: int, context: int, card: dict[str, float]) -> dict[str, float]:
    scene, keys = Scene(runtime, rows, context, 1), rows * context
    dense = microseconds(runtime, lambda: scene.kernel(None))
    sparse = microseconds(runtime, lambda: scene.whole_op(scene.index()))
    floor = max(keys * FLOPS_A_KEY / card["tflop_s"], keys * LINE * 2 / card["tb_s"]) / 1e6
    return {
        "dense_kernel_us": dense,
        "dense_share_of_roofline": floor / dense,
        "indexer_us": microseconds(runtime, scene.index),
        "sparse_with_indexer_us": sparse,
        "speedup": dense / sparse,
    }


def report(case: str, figures: dict[str, float]) -> None:
    print(json.dumps({"case": case} | {k: round(v, 3) for k, v in figures.items()}), flush=True)


def main() -> None:
    runtime = select_runtime("torch", "cuda")
    report("ceilings", card := ceilings(runtime))
    for context in (8192, 32768):
        report(f"prefill 4096 of {context}", prefill(runtime, context))
    for rows in (32, 1):
        report(f"decode {rows} x 65536", decode(runtime, rows, 65536, card))


if __name__ == "__main__":
    main()
