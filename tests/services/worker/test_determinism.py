"""What --deterministic refuses, and whose KV it will not take."""

import msgspec
import pytest

from sluice.services.worker import determinism
from sluice.shared.errors import SluiceError
from sluice.shared.messages import Reset
from tests.services.worker.engine_driver import settings_for, start_worker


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


def test_two_ranks_and_fp8_weights_are_taken():
    settings = settings_for("model", tensor_parallel_size=2, quantization="fp8")
    assert determinism.require_determinism(settings, triton=True) is None


def test_keys_differ_by_the_flag_the_hardware_and_the_code(
    cpu_runtime, tiny_model, monkeypatch, tmp_path
):
    from sluice.kernels.cpu_ops import target

    def describe():
        return determinism.describe_arithmetic(cpu_runtime.device)

    plain, exact = (
        start_worker(cpu_runtime, tiny_model("qwen3"), False, deterministic=flag).handle(Reset("a"))
        for flag in (False, True)
    )
    assert (plain.deterministic, exact.deterministic) == (False, True)
    assert exact.cache_layout == f"{plain.cache_layout} {describe()}"
    assert msgspec.json.decode(plain.cache_layout[plain.cache_layout.index("{") :])  # and no more

    seen = [describe()]
    monkeypatch.setattr(target, "host_target", lambda: target.Target("another"))
    seen.append(describe())
    (tmp_path / "kernel.py").write_text("changed")
    monkeypatch.setattr(determinism, "ARITHMETIC", (*determinism.ARITHMETIC, tmp_path))
    assert len({*seen, describe()}) == 3
