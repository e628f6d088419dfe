"""Turning --runtime and --device into a runtime. Only the framework that is tried is imported."""

from importlib import metadata
from importlib.util import find_spec

from sluice.kernels.runtime.base import Runtime
from sluice.shared.errors import SluiceError

PREFERENCE = [("paddle", "cuda"), ("torch", "cuda"), ("paddle", "cpu")]
INSTALL = "docs/install.md gives the commands."


def select_runtime(runtime: str = "auto", device: str = "auto") -> Runtime:
    wanted = [
        (name, kind)
        for name, kind in PREFERENCE
        if runtime in (name, "auto") and device in (kind, "auto")
    ]
    if not wanted:
        raise SluiceError("On the CPU Sluice runs on Paddle. Leave out --runtime torch.")
    obstacles = []
    for name, kind in wanted:
        if obstacle := _obstacle(name, kind):
            obstacles.append(obstacle)
        else:
            return _open(name, cuda=kind == "cuda")
    raise SluiceError(f"No runtime can be used: {'; '.join(obstacles)}. {INSTALL}")


def _obstacle(name: str, kind: str) -> str | None:
    if kind == "cpu":
        return None if find_spec("paddle") else "paddlepaddle is not installed"
    if name == "paddle":
        if not _installed("paddlepaddle-gpu"):
            return "paddlepaddle-gpu is not installed"
        if _installed("paddlepaddle"):
            raise SluiceError(f"paddlepaddle and paddlepaddle-gpu overwrite each other. {INSTALL}")
        from sluice.kernels.runtime.paddle_adapter import has_cuda
    else:
        if not find_spec("torch"):
            return "PyTorch is not installed"
        from sluice.kernels.runtime.torch_adapter import has_cuda
    if not has_cuda():
        return f"{name} sees no CUDA card"
    # With a card in sight, falling back to the CPU would hide a broken install.
    for package in ("triton", "cuda-bindings"):
        if not _installed(package):
            raise SluiceError(f"CUDA needs {package}. Install it, or pass --device cpu. {INSTALL}")
    return None


def _open(name: str, cuda: bool) -> Runtime:
    runtime: Runtime
    if name == "paddle":
        from sluice.kernels.runtime.paddle_adapter import PaddleRuntime

        runtime = PaddleRuntime(cuda)
    else:
        from sluice.kernels.runtime.torch_adapter import TorchRuntime

        runtime = TorchRuntime(cuda)
    if cuda and runtime.device.capability < (8, 0):
        raise SluiceError(
            f"{runtime.device.description} is too old: the kernels need compute capability 8.0. "
            "Pass --device cpu."
        )
    return runtime


def _installed(distribution: str) -> bool:
    return bool(list(metadata.distributions(name=distribution)))
