"""What a long request holds at a published model's sizes, under the real scheduler."""

from benchmarks.shapes import shape_of, write_shape
from sluice.services.scheduler.replica import Replica
from sluice.services.worker.backends.cuda import CudaBackend
from sluice.services.worker.builder import WorkerBuilder
from sluice.shared.protocol.messages import ChoiceParams, Ready, Result, Submit
from sluice.shared.settings import Settings


def test_32000_tokens_of_gemma_4_12b_hold_under_a_gib_while_they_decode(cpu_runtime, tmp_path):
    write_shape(shape_of("gemma4-12b"), tmp_path, tokenizer=False)
    settings = Settings(model=str(tmp_path))
    builder = WorkerBuilder(settings, CudaBackend(settings, cpu_runtime), tmp_path)
    replica = Replica("0", max_waiting=0, prefix_caching=True)
    replica.incarnations.see_worker(b"worker")
    [reset], _ = replica.take_messages()
    replica.handle(Ready(reset.incarnation, builder.capacity(50_000), "layout", "weights"))
    replica.handle(Submit("long", "gateway", [5] * 32_000, ChoiceParams(100)))

    computed, held = 0, []
    while plans := replica.take_messages()[0]:
        if computed >= 32_000:
            held.append(replica.status().stats.used_blocks * builder.block_bytes / 2**30)
        for plan in plans:
            computed += sum(plan.counts)
            drawn = (plan.rows, [0], [7], [-1.0], [None]) if computed >= 32_000 else ()
            replica.handle(Result(plan.incarnation, plan.step, *drawn))
    assert computed == 32_099 and 0.8 < min(held) <= max(held) < 0.82
