"""The scheduler's CPU time for a step of 256 decoding rows, with no worker and no Redis.

python benchmarks/scheduler.py
"""

import random
import statistics
import time

import msgspec

from sluice.services.scheduler.replica import Replica
from sluice.shared.protocol.messages import Capacity, ChoiceParams, Plan, Ready, Result, Submit

ROWS, STEPS = 256, 1000


def main() -> None:
    replica, dice = Replica("0", max_waiting=0, prefix_caching=True), random.Random(0)
    replica.incarnations.see_worker(b"worker")
    [reset], _ = replica.take_messages()
    capacity = Capacity(8192, ROWS, 1 << 20, 16, 1 << 16)
    replica.handle(Ready(reset.incarnation, capacity, "layout", "weights"))
    for row in range(ROWS):
        prompt = dice.choices(range(10000), k=dice.randint(100, 1024))
        replica.handle(Submit(str(row), "gateway", prompt, ChoiceParams(2 * STEPS)))
    serials: dict[int, int] = {}
    in_flight: list[Plan] = []
    planning, committing = [], []
    for _ in range(STEPS):
        began = time.thread_time()
        plans, outputs = replica.take_messages()
        msgspec.msgpack.encode([plans, outputs])
        planning.append(time.thread_time() - began)
        in_flight += plans
        plan = in_flight.pop(0)
        assert len(plan.rows) == ROWS
        serials |= {admit.row: admit.serial for admit in plan.admit}
        result = Result(
            plan.incarnation, plan.step, plan.rows, [serials[row] for row in plan.rows],
            [7] * ROWS, [-1.0] * ROWS, [None] * ROWS, gpu_time=0.01,
        )  # fmt: skip
        began = time.thread_time()
        replica.handle(result)
        committing.append(time.thread_time() - began)
    for name, times in [("plan, and encode both messages", planning), ("commit", committing)]:
        median, slow = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        print(f"{name}: median {1e3 * median:.3f} ms, 99th percentile {1e3 * slow:.3f} ms")


if __name__ == "__main__":
    main()
