"""A gateway's loop over batches: claim those that nobody holds, and sweep dead files away."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator

from sluice.services.gateway.batches.batch_run import BatchContext, BatchRun
from sluice.services.gateway.batches.batch_store import Lease, LeaseLost, Unheld
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.routing.drain import GatewayDrain
from sluice.services.gateway.tenants.keyring import wait_for

log = logging.getLogger(__name__)

POLL_SECONDS = 1
SWEEP_SECONDS = 10
SWEEP_GAP_SECONDS = 0.01  # between pages, for SQLite's other writers
LEAVE_SECONDS = 3
MAX_RUNS = 16  # on one gateway
MAX_RUNS_OF_A_KEY = 2
TURN_SECONDS = 60  # after which a key's only run makes way for a key that has none


class BatchRunner:
    """Claims batches for this gateway, in turns between keys, and runs each in a task."""

    def __init__(self, context: BatchContext, drain: GatewayDrain) -> None:
        self.claim_now, self.sweep_now = asyncio.Event(), asyncio.Event()
        self._context = context
        self._drain = drain
        self._runs: dict[str, tuple[BatchRun, asyncio.Task[None]]] = {}
        self._broken_off: list[Lease] = []  # by errors, which SQL has yet to hear of
        self._last_turns: dict[str, float] = {}  # when each key's last run began

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            loops = [group.create_task(self._claim(group)), group.create_task(self._sweep())]
            yield
            for loop in loops:
                loop.cancel()
            for run, _ in self._runs.values():
                run.leave()
            if tasks := [task for _, task in self._runs.values()]:
                for late in (await asyncio.wait(tasks, timeout=LEAVE_SECONDS))[1]:
                    late.cancel()

    async def _claim(self, group: asyncio.TaskGroup) -> None:
        context = self._context
        while not self._drain.has_begun:
            self.claim_now.clear()
            with contextlib.suppress(ApiError):
                while self._broken_off:
                    await context.sql(context.batches.report_alive, self._broken_off[0])
                    del self._broken_off[0]
                unheld = await context.sql(context.batches.unheld)
                for batch in self._in_turns(unheld):
                    if self._has_room(batch) and (
                        lease := await context.sql(context.batches.claim, batch.id)
                    ):
                        run = BatchRun(context, lease)
                        self._runs[batch.id] = run, group.create_task(self._run(lease, run))
                        self._last_turns[batch.owner] = run.began
                self._make_way({batch.owner for batch in unheld})
            await wait_for(self.claim_now, POLL_SECONDS)

    def _in_turns(self, unheld: list[Unheld]) -> list[Unheld]:
        """Order batches: one of each key before a second of any, and longest-waiting keys first."""
        ranks, counts = {}, self._runs_by_key()
        for batch in unheld:
            ranks[batch.id] = counts[batch.owner], self._last_turns.get(batch.owner, 0)
            counts[batch.owner] += 1
        return sorted(unheld, key=lambda batch: ranks[batch.id])

    def _has_room(self, batch: Unheld) -> bool:
        """Whether to claim a batch now. One that only has to be closed need not wait its turn."""
        if batch.id in self._runs or len(self._runs) >= 2 * MAX_RUNS:
            return False
        if any(lease.id == batch.id for lease in self._broken_off):
            return False
        if batch.status == "cancelling" or batch.expires_at <= time.time():
            return True
        counts = self._runs_by_key()
        return counts.total() < MAX_RUNS and counts[batch.owner] < MAX_RUNS_OF_A_KEY

    def _make_way(self, waiting_keys: set[str]) -> None:
        """If a key has no run and there is no room for one, have another key's run wind down."""
        counts, runs = self._runs_by_key(), [run for run, _ in self._runs.values()]
        if counts.total() < MAX_RUNS or len(runs) >= 2 * MAX_RUNS:
            return
        if not waiting_keys - {run.owner for run in runs}:
            return
        staying = (run for run in runs if not run.is_yielding)
        run = min(staying, key=lambda run: (-counts[run.owner], run.began))
        if counts[run.owner] > 1 or time.monotonic() - run.began > TURN_SECONDS:
            run.is_yielding = True
            self.claim_now.set()

    def _runs_by_key(self) -> Counter[str]:
        return Counter(run.owner for run, _ in self._runs.values() if not run.is_yielding)

    async def _run(self, lease: Lease, run: BatchRun) -> None:
        id, has_ended = lease.id, False
        try:
            await run.run()
            has_ended = True
        except* LeaseLost:
            log.warning("Another gateway has taken %s over.", id)
        except* ApiError:
            log.warning("%s stopped with the database, and will resume from what was saved.", id)
        except* Exception:
            log.exception("%s stopped, and will resume from what was saved.", id)
        finally:
            if not has_ended:
                self._broken_off.append(lease)
            del self._runs[id]
            self.claim_now.set()
            self.sweep_now.set()  # its input may have been deleted meanwhile

    async def _sweep(self) -> None:
        context = self._context
        while True:
            self.sweep_now.clear()
            with contextlib.suppress(ApiError):
                await context.file_sql(context.files.sweep_batches)
                while await context.file_sql(context.files.sweep):
                    await asyncio.sleep(SWEEP_GAP_SECONDS)
            await wait_for(self.sweep_now, SWEEP_SECONDS)
