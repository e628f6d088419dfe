"""When the CUDA back end warms up, allocates and captures, with the reference ops for Triton."""

import pytest

from sluice.services.worker import startup
from sluice.services.worker.backends.cuda import GRAPH_RESERVE, CudaBackend
from sluice.services.worker.step.graphs import Graphs
from sluice.shared.protocol.control import MEMORY_TAGS
from sluice.shared.protocol.messages import Reset
from tests.services.worker.driver import settings_for, start_worker


class CudaBackendOnReferenceOps(CudaBackend):
    op_set = "paddle"

    def _op_options(self, dtype, cache_dtype):
        return ()


@pytest.mark.parametrize(("eager", "captures"), [(False, [("capture", 64)]), (True, [])])
def test_buffers_are_allocated_before_the_pool_and_graphs_are_captured_after_it(
    cpu_runtime, tiny_model, tmp_path, monkeypatch, eager, captures
):
    calls = []  # each with the blocks that the pool then had
    for name in ("warm_up", "allocate", "capture"):
        monkeypatch.setattr(
            Graphs, name, lambda self, *_, name=name: calls.append((name, self.pool.num_blocks))
        )
    monkeypatch.setattr(
        startup, "select_backend", lambda *arguments: CudaBackendOnReferenceOps(*arguments[:2])
    )
    monkeypatch.setattr(cpu_runtime.device, "memory", lambda: (8 << 30, 8 << 30))
    worker = start_worker(
        cpu_runtime, tiny_model("qwen3"), True, data_dir=tmp_path, enforce_eager=eager
    )
    assert calls == [("warm_up", 0), *captures]
    calls.clear()
    worker.handle(Reset("asleep", None, MEMORY_TAGS))
    assert worker.handle(Reset("awake")).wake_error is None
    assert calls == [("allocate", 0), *captures]


@pytest.mark.parametrize(
    ("free", "free_at_start", "room"),
    [(60, 80, 20), (10, 30, 10)],  # half the card less what it took, or all that others left
)
def test_the_pool_takes_the_rest_of_the_allowed_memory(runtime, free, free_at_start, room):
    backend = CudaBackend(settings_for("model", gpu_memory_utilization=0.5), runtime)
    found = backend.room_for_pool(free << 30, 80 << 30, free_at_start << 30, ranks=2)
    assert found == (room << 30) - GRAPH_RESERVE
