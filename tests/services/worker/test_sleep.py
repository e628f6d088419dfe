"""A sleep gives every allocation back, and a wake trusts nothing in fresh memory."""

import weakref

import numpy as np
import pytest

from sluice.kernels.runtime.base import numpy_type
from sluice.services.worker.weights.copies import DiskCopies
from sluice.services.worker.weights.parameters import MetaParameters
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.control import MEMORY_TAGS
from sluice.shared.protocol.messages import ChoiceParams, Reset
from tests.services.worker.driver import generate, logprobs_of, start_worker, tokens_of
from tests.tiny_models import PROMPTS


def outputs(worker):
    results = generate(worker, PROMPTS, ChoiceParams(8))
    return [(tokens_of(deltas), logprobs_of(deltas)) for deltas in results]


@pytest.fixture
def worker(runtime, tiny_model, tmp_path):
    triton = runtime.device.kind == "cuda"
    return start_worker(runtime, tiny_model("qwen2"), triton, data_dir=tmp_path)  # a tied head


@pytest.mark.parametrize("levels", [[1], [2], [1, 2]])
def test_the_output_is_the_same_after_waking_in_memory_full_of_nan(
    worker, runtime, monkeypatch, levels
):
    device, empty, allocate = runtime.device, runtime.empty, runtime.device.allocate

    def poison(address, nbytes):
        ones = np.full(nbytes, 0xFF, np.uint8)  # NaN in every float type
        device.copy(address, ones.ctypes.data, nbytes)

    def poisoned_tensor(shape, dtype):
        tensor = empty(shape, dtype)
        poison(tensor.data_ptr(), int(np.prod(shape)) * numpy_type(tensor).itemsize)
        return tensor

    def poisoned_memory(nbytes):
        poison((memory := allocate(nbytes)).address, nbytes)
        return memory

    before = outputs(worker)
    graphs = worker.lifecycle.runner.graphs
    held = [weakref.ref(part) for part in (graphs.model, graphs.ops, graphs.pool.memory)]
    del graphs
    for level in levels:
        assert worker.handle(Reset("asleep", None, MEMORY_TAGS, level)).pool is None
    assert [part() for part in held] == [None] * 3
    monkeypatch.setattr(runtime, "empty", poisoned_tensor)
    monkeypatch.setattr(device, "allocate", poisoned_memory)
    assert outputs(worker) == before


def test_a_wake_without_the_memory_sleeps_on_and_can_be_tried_again(worker, runtime, monkeypatch):
    before, first = outputs(worker), worker.handle(Reset("awake")).pool
    worker.handle(Reset("asleep", None, MEMORY_TAGS))
    with monkeypatch.context() as patch:
        patch.setattr(runtime.device, "memory", lambda: (0, 1 << 30))
        ready = worker.handle(Reset("waking"))
    assert ready.pool is None and "Too little memory" in ready.wake_error
    assert worker.handle(Reset("awake")).pool.id != first.id
    assert outputs(worker) == before


def test_with_no_room_on_the_disk_a_deep_sleep_keeps_the_weights_on_the_host(worker, tmp_path):
    before = outputs(worker)
    (tmp_path / "weights").write_text("in the way")
    worker.handle(Reset("asleep", None, MEMORY_TAGS, 2))
    assert outputs(worker) == before


def test_a_checkpoint_that_is_truncated_while_it_is_read_is_an_error_and_no_crash(
    runtime, tmp_path
):
    meta_params = MetaParameters(runtime, "float32")
    meta_params.declare({"weight": (1 << 16,)})
    (path := tmp_path / "mapped").write_bytes(bytes(1 << 18))
    mapped = np.memmap(path, np.float32, "r")
    path.write_bytes(b"")
    with pytest.raises(SluiceError, match="Cannot copy the weights"):
        DiskCopies(tmp_path / "copies", meta_params).write(lambda name: [mapped])
    assert list((tmp_path / "copies").iterdir()) == []
