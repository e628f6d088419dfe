"""Describes all that a block's bytes depend on, besides its tokens and the weights' content.

The description enters every block's key, so KV from a worker with another one is a miss.
"""

from importlib import metadata

import msgspec

from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.builder import WorkerBuilder

# Raise this with any change, in a kernel or a model, that changes the bits of the KV.
# tests/kernels/test_kv_bits.py holds the bits of this revision.
ARITHMETIC_REVISION = 1


def kv_fingerprint(builder: WorkerBuilder, layout: CacheLayout) -> str:
    config = msgspec.structs.replace(builder.config, dtype=None)  # the served type counts instead
    parts = {
        "revision": ARITHMETIC_REVISION,
        "layout": layout.describe(),
        "config": config,
        "dtype": builder.dtype,
        "quantization": builder.quantization,
        "ranks": builder.group.size,
        "ops": builder.op_set,
        "device": _describe_device(builder),
    }
    return msgspec.json.encode(parts).decode()


def _describe_device(builder: WorkerBuilder) -> str:
    """Only --deterministic names the model of a card: without it, rounding follows the batch."""
    device = builder.runtime.device
    if builder.on_cpu_kernels:
        from sluice.kernels.cpu_ops.jit.target import host_target

        if builder.deterministic:
            return f"{host_target()!r}, llvmlite {metadata.version('llvmlite')}"
        return f"cpu with {host_target().lanes} lanes"  # which set the order of its sums
    if builder.deterministic:
        return f"{device.description}, triton {metadata.version('triton')}"
    return device.kind
