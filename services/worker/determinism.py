"""What --deterministic refuses, and what its KV depends on beyond the weights and the config."""

from hashlib import sha256
from importlib import metadata
from pathlib import Path

import sluice.kernels
from sluice.kernels.runtime.device import Device
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

ARITHMETIC = Path(sluice.kernels.__file__).parent, Path(__file__).with_name("models")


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


def describe_arithmetic(device: Device) -> str:
    """Equal for two workers only if the same code, compiler and hardware make their KV."""
    if device.kind == "cuda":
        hardware, compiler = device.description, "triton"
    else:
        from sluice.kernels.cpu_ops.target import host_target

        hardware, compiler = repr(host_target()), "llvmlite"
    code = sha256()
    for path in (path for folder in ARITHMETIC for path in sorted(folder.rglob("*.py"))):
        code.update(path.read_bytes())
    return (
        f"deterministic on {hardware}, {compiler} {metadata.version(compiler)}, {code.hexdigest()}"
    )
