"""Choosing a worker's back end."""

from importlib import import_module

from sluice.kernels.runtime.base import Runtime
from sluice.services.worker.backends.base import Backend
from sluice.services.worker.backends.cuda import CudaBackend, TritonBackend
from sluice.services.worker.backends.reference import ReferenceBackend
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings


def select_backend(settings: Settings, runtime: Runtime, triton: bool) -> Backend:
    """Return the back end for this device. With `triton` on a CPU, the kernels are interpreted."""
    if triton:
        backend = CudaBackend if runtime.device.kind == "cuda" else TritonBackend
        return backend(settings, runtime)
    if settings.cpu_ops == "paddle":
        return ReferenceBackend(settings, runtime)
    _require_llvmlite()
    from sluice.services.worker.backends.cpu import CpuBackend

    return CpuBackend(settings, runtime)


def _require_llvmlite() -> None:
    try:
        import_module("llvmlite.binding")
    except (ImportError, OSError) as error:  # the second is for a library that does not load
        raise SluiceError(
            f"The CPU's kernels need llvmlite, which cannot be loaded: {error}. "
            "Run `pip install --upgrade llvmlite`, or serve with --cpu-ops paddle."
        ) from error
