"""The self-check on the Triton kernels: on a card, or on a narrower model in the interpreter."""

import time

import pytest

from sluice.services.worker.self_check import prove_runtime
from sluice.services.worker.self_check_model import CONFIG
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings


def test_it_passes_and_then_catches_a_broken_kernel(triton_runtime, tmp_path, monkeypatch, caplog):
    from tests.card.broken_kernel import gather_losing_a_quarter

    if triton_runtime.device.kind != "cuda":
        for size in ("vocab_size", "hidden_size", "intermediate_size"):
            monkeypatch.setitem(CONFIG, size, 64)
        monkeypatch.setitem(CONFIG, "num_hidden_layers", 1)
    settings, began = Settings(model="unused"), time.monotonic()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "whole"))
    assert prove_runtime(settings, triton_runtime, True) == settings
    print(f"The self-check took {time.monotonic() - began:.1f} s")
    assert "self-check" not in " ".join(r.message for r in caplog.records if r.levelname != "INFO")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "broken"))
    monkeypatch.setattr(
        "sluice.kernels.triton_ops.step.elementwise._gather", gather_losing_a_quarter
    )
    with pytest.raises(SluiceError, match=r"a tiny model: ValueError: a logprob is .* from the"):
        prove_runtime(settings, triton_runtime, True)
    assert not (tmp_path / "broken/sluice/self-check").exists()
