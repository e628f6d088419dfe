"""Workers share stored KV if they compute it alike, and only then."""

from hashlib import sha256

import pytest

from sluice.shared.protocol.messages import Reset
from tests.services.worker.driver import start_worker

# The starts of the cache layout's SHA-256 and of the weights' digest.
RELEASED = [
    ("llama-llama3-rope", None, "b0da8db0fd3b8341", "a17270cbac5745f5"),
    ("qwen2", None, "c69b504fa0cc455e", "e2cb93538059432a"),
    ("qwen3", "fp8", "24797d1a0e296690", "ce18959492a4c212"),
    ("ernie4_5", None, "61011befbcf91daf", "9dc9c804e821c494"),
]


@pytest.fixture
def layout_of(cpu_runtime, tiny_model):
    def layout_of(triton=False, **settings):
        worker = start_worker(cpu_runtime, tiny_model("qwen3"), triton, **settings)
        return worker.handle(Reset("keys")).cache_layout

    return layout_of


@pytest.mark.parametrize(("name", "quantization", "layout", "digest"), RELEASED)
def test_a_model_keeps_its_released_digest_but_not_the_kv_of_no_revision(
    cpu_runtime, tiny_model, name, quantization, layout, digest
):
    worker = start_worker(cpu_runtime, tiny_model(name), False, quantization=quantization)
    ready = worker.handle(Reset("keys"))
    assert ready.weights_digest[:16] == digest
    assert sha256(ready.cache_layout.encode()).hexdigest()[:16] != layout


def test_all_that_changes_the_bits_changes_the_keys(layout_of, triton_runtime, monkeypatch):
    from sluice.kernels.cpu_ops.jit import target

    layouts = [
        layout_of(),
        layout_of(cpu_ops="paddle"),
        layout_of(triton=True),
        layout_of(quantization="fp8"),
        layout_of(kv_cache_dtype="fp8"),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(target, "host_target", lambda: target.Target("another", lanes=2))
        layouts.append(layout_of())
    with monkeypatch.context() as patch:
        patch.setattr("importlib.metadata.version", lambda name: "another")
        layouts += [layout_of(), layout_of(triton=True)]
    monkeypatch.setattr("sluice.services.worker.kv_fingerprint.ARITHMETIC_REVISION", 0)
    layouts.append(layout_of())
    assert len(set(layouts)) == len(layouts)


def test_sizes_that_leave_the_bits_alone_leave_the_keys_alone(layout_of):
    other = layout_of(max_num_seqs=3, max_model_len=100, num_device_blocks=9, deterministic=True)
    assert other == layout_of()
