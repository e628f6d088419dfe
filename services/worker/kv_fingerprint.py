"""The KV fingerprint: all that a block's bytes depend on, besides its tokens and the weights.

It enters every block's key, so KV from a worker with another fingerprint is a miss. Workers
with the same one give a request the same bits, so gateways fail over among them first.
"""

import msgspec

from sluice.kernels.state.kv_pool import CacheLayout
from sluice.kernels.vision.select import tower_ops
from sluice.services.worker.builder import WorkerBuilder

# Raise this with any change, in a kernel or a model, that changes the bits of the KV.
# tests/kernels/test_kv_bits.py holds the bits of this revision.
ARITHMETIC_REVISION = 3
# Raise one of these instead, if only the KV of adapters on a card, or of images, changes.
LORA_REVISION, VISION_REVISION = 2, 2


def kv_fingerprint(builder: WorkerBuilder, layout: CacheLayout) -> str:
    config = msgspec.structs.replace(builder.config, dtype=None)  # the served type counts instead
    parts = {
        "revision": ARITHMETIC_REVISION,
        "layout": layout.describe(),
        "config": config,
        "dtype": builder.dtype,
        "quantization": builder.quantization,
        "ranks": builder.group.size,
        "ops": builder.backend.op_set,
        "device": builder.backend.describe_device(),
    }
    if builder.vision:
        parts["vision"] = builder.vision, tower_ops(builder.runtime, builder.dtype).describe()
        parts["vision revision"] = VISION_REVISION
    if builder.bounds.lora and builder.runtime.device.kind == "cuda":
        parts["lora revision"] = LORA_REVISION
    if builder.bounds.lora and builder.dtype != "float32":
        parts["rounds gate and up"] = True  # see `epilogue_of`
    return msgspec.json.encode(parts).decode()
