"""Checks that a runtime adapter works as the ops expect. The self-check and doctor run them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from sluice.kernels.runtime.base import NUMPY_TYPES, DType, Runtime, Tensor

REINSTALL = "Reinstall the framework at the version that docs/install.md names."
DRIVER = "Install the cuda-bindings of your CUDA version, and check the driver with nvidia-smi."
COMPILER = "Install Triton 3.6, a C compiler and Python's headers."


@dataclass(frozen=True)
class ContractCheck:
    """One check of a runtime, with the advice to show if it fails."""

    name: str
    run: Callable[[Runtime], None]  # raises if the contract is broken
    fix: str
    cuda_only: bool = False
    at_start: bool = True  # a worker stops if it fails


def _round_trip(runtime: Runtime) -> None:
    values = np.arange(-12, 12).reshape(4, 6)
    dtypes: list[DType] = ["float32", "float16", "bfloat16", "int32"]
    for dtype in dtypes:
        back = runtime.download(runtime.tensor(values, dtype))
        assert_equal(back.dtype, NUMPY_TYPES[dtype])
        assert_array_equal(back.astype(np.int64), values)
        assert_array_equal(runtime.download(runtime.zeros([5], dtype)).astype(np.int64), 0)


def _views(runtime: Runtime) -> None:
    flat = runtime.zeros([10], "float32")
    view = runtime.view(flat, [2, 3])
    assert_equal((tuple(view.shape), view.data_ptr()), ((2, 3), flat.data_ptr()))
    runtime.upload(view, np.ones(4), offset=2)
    assert_array_equal(runtime.download(flat), [0, 0, 1, 1, 1, 1, 0, 0, 0, 0])


def _small_integers(*shape: int) -> np.ndarray:
    """Draw integers whose products and short sums are exact in every float type."""
    return np.random.default_rng(shape).integers(-2, 3, shape)


def _matmul(runtime: Runtime) -> None:
    x, weight = _small_integers(5, 32), _small_integers(48, 32)
    dtypes: list[DType] = ["float16", "bfloat16"] if runtime.device.kind == "cuda" else []
    for dtype in [*dtypes, "float32"]:
        flat = runtime.zeros([512], dtype)
        out = runtime.view(flat, [5, 48])
        runtime.matmul(runtime.tensor(x, dtype), runtime.tensor(weight, dtype), out)
        written = runtime.download(flat).astype(np.float32)
        assert_allclose(written[:240], (x @ weight.T).ravel())
        assert_array_equal(written[240:], 0)


def _copies_and_events(runtime: Runtime) -> None:
    device, nbytes = runtime.device, 1 << 20
    there, back, middle = device.pinned(nbytes), device.pinned(nbytes), device.allocate(nbytes)
    there.host_view(np.int32)[:] = np.arange(nbytes // 4)
    start, end = device.event(), device.event()
    start.record()
    device.copy(middle.address, there.address, nbytes)
    device.copy(back.address, middle.address, nbytes)
    end.record()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(end.wait).result()
    assert_array_equal(back.host_view(np.int32), there.host_view(np.int32))
    assert_equal(end.seconds_since(start) > 0, True, "events must tell the time")


def _add_up(out: Tensor, parts: Tensor) -> None:
    from sluice.kernels.triton_ops.launch import Launcher
    from sluice.kernels.triton_ops.step.elementwise import add_partials

    add_partials(Launcher(overlap=False), out, parts)


def _triton(runtime: Runtime) -> None:
    out, values = runtime.zeros([3, 48], "float32"), _small_integers(2, 3, 48)
    _add_up(out, runtime.tensor(values, "float32"))
    assert_array_equal(runtime.download(out), values.sum(0))


def _graphs(runtime: Runtime) -> None:
    out, values = runtime.zeros([3, 48], "float32"), _small_integers(2, 3, 48)
    parts = runtime.tensor(np.ones_like(values), "float32")
    _add_up(out, parts)
    runtime.upload(out, np.zeros((3, 48)))
    graph = runtime.capture(lambda: _add_up(out, parts))
    assert_array_equal(runtime.download(out), 0, "a kernel ran instead of being captured")
    runtime.upload(parts, values)
    graph.replay()
    assert_array_equal(runtime.download(out), values.sum(0))


CHECKS = [
    ContractCheck("tensors go to the device and back", _round_trip, REINSTALL),
    ContractCheck("views share memory", _views, REINSTALL),
    ContractCheck("matmul writes in place", _matmul, REINSTALL),
    ContractCheck("copies and events keep their order", _copies_and_events, DRIVER),
    ContractCheck("Triton kernels compile and run", _triton, COMPILER, cuda_only=True),
    ContractCheck(
        "graphs replay on new inputs",
        _graphs,
        "Serve with --enforce-eager.",
        cuda_only=True,
        at_start=False,  # the tiny model tries graphs, and has a fallback
    ),
]
