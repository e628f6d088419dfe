"""A gateway's loop over batches: claim those that nobody holds, and sweep dead files away."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator

from sluice.services.gateway.batches.batch_run import BatchRun, Workshop
from sluice.services.gateway.batches.batch_store import LeaseLost, Unheld
from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.router import Router
from sluice.services.gateway.tenants.keyring import wait_for

log = logging.getLogger(__name__)

POLL_SECONDS = 1
SWEEP_SECONDS = 60
SWEEP_GAP_SECONDS = 0.01  # between pages, for SQLite's other writers
LEAVE_SECONDS = 3
MAX_RUNS = 16  # on one gateway
MAX_RUNS_OF_A_KEY = 2


class Runner:
    def __init__(self, shop: Workshop, router: Router) -> None:
        self.claim_now, self.sweep_now = asyncio.Event(), asyncio.Event()
        self._shop = shop
        self._router = router
        self._runs: dict[str, tuple[BatchRun, asyncio.Task[None]]] = {}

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
        shop = self._shop
        while not self._router.draining:
            self.claim_now.clear()
            with contextlib.suppress(ApiError):
                for batch in await shop.sql(shop.batches.unheld):
                    if self._has_room(batch) and (
                        lease := await shop.sql(shop.batches.claim, batch.id)
                    ):
                        run = BatchRun(shop, lease)
                        self._runs[batch.id] = run, group.create_task(self._run(batch.id, run))
            await wait_for(self.claim_now, POLL_SECONDS)

    def _has_room(self, batch: Unheld) -> bool:
        """One that only has to be closed need not wait for those that run for hours."""
        if batch.id in self._runs:
            return False
        if batch.status == "cancelling" or batch.expires_at <= time.time():
            return len(self._runs) < 2 * MAX_RUNS
        owners = Counter(run.owner for run, _ in self._runs.values())
        return len(self._runs) < MAX_RUNS and owners[batch.owner] < MAX_RUNS_OF_A_KEY

    async def _run(self, id: str, run: BatchRun) -> None:
        try:
            await run.run()
        except* LeaseLost:
            log.warning("Another gateway has taken %s over.", id)
        except* ApiError:
            log.warning("%s stopped with the database, and will resume from what was saved.", id)
        except* Exception:
            log.exception("%s stopped, and will resume from what was saved.", id)
        finally:
            del self._runs[id]
            self.claim_now.set()
            self.sweep_now.set()  # its input may have been deleted meanwhile

    async def _sweep(self) -> None:
        shop = self._shop
        while True:
            self.sweep_now.clear()
            with contextlib.suppress(ApiError):
                while await shop.reading(shop.files.sweep):
                    await asyncio.sleep(SWEEP_GAP_SECONDS)
            await wait_for(self.sweep_now, SWEEP_SECONDS)
