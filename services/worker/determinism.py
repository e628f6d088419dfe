"""What --deterministic refuses."""

from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings


def require_determinism(settings: Settings, triton: bool) -> None:
    if settings.tensor_parallel_size > 2:
        raise SluiceError(
            "--deterministic takes at most 2 ranks: more add their sums in an order that follows "
            "the step's size. Lower --tensor-parallel-size."
        )
    if triton and settings.kv_cache_dtype != "auto":
        raise SluiceError(
            "--deterministic cannot keep KV in FP8 on a card, where prefill and decode widen it in "
            f"different orders. Leave out --kv-cache-dtype {settings.kv_cache_dtype}."
        )
    if not triton and settings.cpu_ops == "paddle":
        raise SluiceError(
            "--deterministic needs Sluice's own CPU kernels, as Paddle's matmul adds in an order "
            "that follows the batch. Leave out --cpu-ops paddle."
        )
