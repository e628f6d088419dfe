"""The ops as Triton launches, for a model with grouped-query attention."""

from sluice.kernels.layers import AttentionLayer, Heads
from sluice.kernels.ops import Shape, SplitKPartials
from sluice.kernels.runtime.base import DType, Runtime, Tensor
from sluice.kernels.state.rows import Bounds, Step
from sluice.kernels.triton_ops.attention.deterministic_metadata import DeterministicMetadata
from sluice.kernels.triton_ops.attention.launcher import Attention
from sluice.kernels.triton_ops.attention.metadata import SMALLEST_GROUP, AttentionMetadata
from sluice.kernels.triton_ops.attention.rope_kv import rope_kv
from sluice.kernels.triton_ops.common_ops import CommonOps, TritonBatch
from sluice.kernels.triton_ops.deterministic_tuning import tune_deterministic_attention
from sluice.kernels.triton_ops.tuning import tune_attention


class TritonOps(CommonOps):
    """Triton's op set for grouped-query attention."""

    def __init__(
        self,
        runtime: Runtime,
        bounds: Bounds,
        heads: Heads,
        vocab: int,
        dtype: DType,
        cache_dtype: DType | None = None,
        deterministic: bool = False,
    ) -> None:
        self.heads = heads
        tune = tune_deterministic_attention if deterministic else tune_attention
        tuning = tune(runtime.device, heads, cache_dtype or dtype)
        self.metadata = (DeterministicMetadata if deterministic else AttentionMetadata)(
            bounds, heads, tuning
        )
        super().__init__(runtime, bounds, vocab, dtype, self.metadata.table_shapes(), deterministic)
        self._attention = Attention(runtime, self.launch, self.tables, self.metadata, heads)

    def shapes(self) -> tuple[list[Shape], list[int]]:
        runs = self._run_buckets[::-1]
        return [
            *(Shape(tokens, "mixed") for tokens in self._token_buckets[:0:-1]),
            *(Shape(tokens, "cascade") for tokens in runs if tokens >= SMALLEST_GROUP),
            *(Shape(tokens, "decode") for tokens in runs),
        ], runs

    def rope_kv(self, batch: TritonBatch, qkv: SplitKPartials, layer: AttentionLayer) -> Tensor:
        queries = self.buffer("queries", qkv.shape[-2], self.heads.queries * self.heads.width)
        rope_kv(self.launch, queries, qkv, self.tables, batch.pool, layer, self.heads)
        return queries

    def attention(self, batch: TritonBatch, queries: Tensor, layer: AttentionLayer) -> Tensor:
        out = self.buffer("attention", *queries.shape)
        self._attention(out, queries, batch.shape, batch.pool, layer)
        return out

    def _plan_attention(self, step: Step, tokens: int) -> Shape:
        return self.metadata.write(self.rows, step, tokens)
