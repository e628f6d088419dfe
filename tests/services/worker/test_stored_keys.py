"""What enters a block's key is as it was released, so the KV that users have stored still hits."""

from hashlib import sha256

import pytest

from sluice.shared.messages import Reset
from tests.services.worker.engine_driver import start_worker

# The starts of the config's fingerprint, the cache layout's SHA-256, and the weights' digest.
RELEASED = [
    ("llama-llama3-rope", None, "0daadd1fdabb04ab b0da8db0fd3b8341 a17270cbac5745f5"),
    ("qwen2", None, "f273a078eab47913 c69b504fa0cc455e e2cb93538059432a"),
    ("qwen3", "fp8", "30fba5266e78e727 24797d1a0e296690 ce18959492a4c212"),
    ("ernie4_5", None, "5e7dafe07b330486 61011befbcf91daf 9dc9c804e821c494"),
]


@pytest.mark.parametrize(("name", "quantization", "released"), RELEASED)
def test_a_dense_model_has_its_released_keys(cpu_runtime, tiny_model, name, quantization, released):
    worker = start_worker(cpu_runtime, tiny_model(name), False, quantization=quantization)
    ready = worker.handle(Reset("keys"))
    parts = ready.model, sha256(ready.cache_layout.encode()).hexdigest(), ready.weights_digest
    assert " ".join(part[:16] for part in parts) == released
