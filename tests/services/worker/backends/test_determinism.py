"""What --deterministic refuses."""

import pytest

from sluice.services.worker.backends.select import select_backend
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.messages import Reset
from tests.services.worker.driver import settings_for, start_worker


def test_what_cannot_keep_the_promise_is_refused(runtime, tiny_model):
    with pytest.raises(SluiceError, match=r"--deterministic .* Leave out --cpu-ops paddle"):
        start_worker(runtime, tiny_model("qwen3"), False, deterministic=True, cpu_ops="paddle")


def test_many_ranks_and_fp8_are_taken(runtime):
    settings = settings_for("m", tensor_parallel_size=8, quantization="fp8", kv_cache_dtype="fp8")
    assert select_backend(settings, runtime, triton=True).require_determinism() is None


@pytest.mark.parametrize(("ops", "promised"), [("kernels", True), ("paddle", False)])
def test_a_worker_tells_what_its_ops_promise_without_the_flag(
    cpu_runtime, tiny_model, ops, promised
):
    worker = start_worker(cpu_runtime, tiny_model("qwen3"), False, cpu_ops=ops)
    assert worker.handle(Reset("any")).deterministic == promised
