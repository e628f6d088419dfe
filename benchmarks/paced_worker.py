"""A worker with no model, whose every step takes the same time. The rest of the process is real.

SLUICE_REDIS_URL=... SLUICE_REPLICA_ID=... python -m benchmarks.paced_worker ROWS STEP_SECONDS
"""

import os
import sys
import time
from typing import Any

from sluice.services.worker.service import WorkerService
from sluice.shared.bus.connection import connect
from sluice.shared.protocol.messages import Capacity, Plan, Ready, Reset, Result, ToWorker

WORD = 2644


class PacedWorker:
    def __init__(self, rows: int, step_seconds: float) -> None:
        self._capacity = Capacity(8192, rows, 8192, block_size=16, num_blocks=16384)
        self._step_seconds = step_seconds
        self._free_at = 0.0
        self._rows: dict[int, list[int]] = {}  # serial, tokens with KV, tokens, limit

    def handle(self, message: ToWorker) -> Ready | Result | None:
        if isinstance(message, Reset):
            return Ready(message.incarnation, self._capacity, "none", "paced", pid=os.getpid())
        return self._step(message) if isinstance(message, Plan) else None

    def all_ranks_alive(self) -> bool:
        return True

    def _step(self, plan: Plan) -> Result:
        result = Result(plan.incarnation, plan.step, gpu_time=self._step_seconds)
        for admit in plan.admit:
            self._rows[admit.row] = [admit.serial, admit.cached, len(admit.tokens), admit.limit]
        for row, count in zip(plan.rows, plan.counts, strict=True):
            serial, computed, length, limit = state = self._rows[row]
            state[1] += count
            if computed + count == length < limit:
                state[2] += 1
                result.rows.append(row)
                result.serials.append(serial)
                result.finishes.append("length" if length + 1 == limit else None)
        result.tokens, result.logprobs = [WORD] * len(result.rows), [-1.0] * len(result.rows)
        # As on a card, a queued step begins when the last one ends, however late this thread wakes.
        now = time.monotonic()
        self._free_at = max(self._free_at, now - self._step_seconds) + self._step_seconds
        time.sleep(max(0, self._free_at - now))
        return result


if __name__ == "__main__":
    worker: Any = PacedWorker(int(sys.argv[1]), float(sys.argv[2]))
    client = connect(os.environ["SLUICE_REDIS_URL"])
    WorkerService(client, os.environ["SLUICE_REPLICA_ID"], worker).run()
