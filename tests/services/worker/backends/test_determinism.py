"""What --deterministic refuses."""

import pytest

from sluice.services.worker.backends.select import select_backend
from sluice.shared.errors import SluiceError
from tests.services.worker.driver import settings_for, start_worker


@pytest.mark.parametrize(
    ("settings", "triton", "advice"),
    [
        ({"tensor_parallel_size": 4}, True, "Lower --tensor-parallel-size"),
        ({"kv_cache_dtype": "fp8"}, True, "Leave out --kv-cache-dtype fp8"),
        ({"cpu_ops": "paddle"}, False, "Leave out --cpu-ops paddle"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(runtime, tiny_model, settings, triton, advice):
    with pytest.raises(SluiceError, match=f"--deterministic .* {advice}"):
        start_worker(runtime, tiny_model("qwen3"), triton, deterministic=True, **settings)


def test_two_ranks_and_fp8_weights_are_taken(runtime):
    settings = settings_for("model", tensor_parallel_size=2, quantization="fp8")
    assert select_backend(settings, runtime, triton=True).require_determinism() is None
