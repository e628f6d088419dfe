"""Steps on Paddle's ops leave nothing behind."""

import gc
import sys
import tracemalloc
import weakref

import pytest

from sluice.kernels.state.kv_pool import KvPool
from sluice.shared.protocol.messages import ChoiceParams
from tests.services.worker.driver import generate, start_worker
from tests.tiny_models import PROMPTS

STEPS = 20


def objects_from_paddle():
    gc.collect()
    sys._clear_type_cache()  # it keeps the names of attributes that were looked up
    only_paddle = [tracemalloc.Filter(True, "*/paddle/*")]
    return len(tracemalloc.take_snapshot().filter_traces(only_paddle).traces)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3", {}),
        ("qwen3_moe", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("deepseek_v32", {}),  # experts, latent attention and an indexer
    ],
)
def test_steps_leave_no_objects_in_paddle(cpu_runtime, tiny_model, name, flags):
    worker = start_worker(cpu_runtime, tiny_model(name), False, cpu_ops="paddle", **flags)
    counts = []
    tracemalloc.start()
    try:
        for _ in range(3):  # the first two also make what is made once
            generate(worker, PROMPTS[:1], ChoiceParams(STEPS))
            counts.append(objects_from_paddle())
    finally:
        tracemalloc.stop()
    assert counts[2] == counts[1]


def test_the_ops_do_not_keep_a_pool_that_was_given_up(cpu_runtime, tiny_model):
    worker = start_worker(cpu_runtime, tiny_model("qwen3"), False, cpu_ops="paddle")
    generate(worker, PROMPTS[:1], ChoiceParams(2))
    graphs = worker.lifecycle.runner.graphs
    memory = weakref.ref(graphs.pool.memory.array)
    graphs.pool = KvPool(cpu_runtime.device, graphs.pool.layout, 0)
    assert memory() is None
