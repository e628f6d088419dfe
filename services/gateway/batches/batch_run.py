"""One gateway's turn at one batch: read its lines, run those with no answer, and save them."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from sluice.services.gateway.batches.answering import Answerer
from sluice.services.gateway.batches.batch_objects import Answer, Problem, answer
from sluice.services.gateway.batches.batch_store import BatchStore, Lease
from sluice.services.gateway.batches.file_store import FileStore
from sluice.services.gateway.batches.lines import BadFile, Line, count_lines, read_lines
from sluice.services.gateway.tenants.callers import Caller
from sluice.services.gateway.tenants.keyring import Keyring, wait_for
from sluice.services.gateway.tenants.sql_threads import SqlThreads

SAVE_SECONDS = 0.5
# These bound a run's memory, whatever the size of its file.
READ_LINES, READ_BYTES = 256, 2**20
RUNNING_BYTES = 2**24
UNSAVED_LINES, UNSAVED_BYTES = 2000, 2**23

CUT_SHORT = {
    "cancelled": Problem("batch_cancelled", "The batch was cancelled before this line finished."),
    "expired": Problem("batch_expired", "The batch expired before this line finished."),
}


@dataclass
class Workshop:
    """What a gateway's runs share."""

    batches: BatchStore
    files: FileStore
    keyring: Keyring
    answerer: Answerer
    sql: SqlThreads  # for leases and answers
    reading: SqlThreads  # for input files


class BatchRun:
    def __init__(self, shop: Workshop, lease: Lease) -> None:
        self.owner = lease.owner
        self._shop = shop
        self._lease = lease
        self._total = lease.total
        self._answered: set[int] = set()
        self._unsaved: list[Answer] = []
        self._unsaved_bytes = self._running = self._running_bytes = 0
        self._save_now, self._room_made = asyncio.Event(), asyncio.Event()
        self._leaving = False

    def leave(self) -> None:
        """Save what is done, and let another gateway have the rest."""
        self._leaving = True
        self._save_now.set()

    async def run(self) -> None:
        """After any error the lease lapses, and the next run starts from what was saved."""
        shop, lease = self._shop, self._lease
        self._answered = await shop.sql(shop.batches.answered, lease)
        try:
            ending = await self._save() or await self._work_while_saving(None)
            if ending and not self._leaving:
                await self._work_while_saving(ending)
        except BadFile as error:
            return await shop.sql(shop.batches.finish, lease, "failed", error.problem)
        await self._save()
        if self._total and len(self._answered) == self._total:
            await shop.sql(shop.batches.finish, lease, ending or "completed")
        else:
            await shop.sql(shop.batches.release, lease)

    async def _work_while_saving(self, ending: str | None) -> str | None:
        """Return how the batch must end, if that came to light before the work was done."""
        work = asyncio.create_task(self._work(ending))
        work.add_done_callback(lambda _: self._save_now.set())
        try:
            while not work.done():
                await wait_for(self._save_now, SAVE_SECONDS)
                self._save_now.clear()
                found = await self._save()
                if not work.done() and (self._leaving or (found and not ending)):
                    return found
            return work.result()
        finally:
            work.cancel()
            await asyncio.wait([work])

    async def _save(self) -> str | None:
        """Return how the batch must end, if it may not run on."""
        shop, lease = self._shop, self._lease
        answers, self._unsaved, self._unsaved_bytes = self._unsaved, [], 0
        self._room_made.set()
        if ending := await shop.sql(shop.batches.save, lease, answers):
            return ending
        if self._caller is None and await shop.keyring.refresh() and self._caller is None:
            await shop.sql(shop.batches.cancel, lease.owner, lease.id)  # its key is revoked
            return "cancelled"
        return None

    @property
    def _caller(self) -> Caller | None:
        return self._shop.keyring.owner(self.owner)

    async def _work(self, ending: str | None) -> None:
        shop, lease = self._shop, self._lease
        if not self._total:
            total = await shop.reading(count_lines, shop.files.pages(lease.input_file))
            await shop.sql(shop.batches.begin, lease, total)
            self._total = total
        lines = read_lines(shop.files.pages(lease.input_file), lease.endpoint)
        async with asyncio.TaskGroup() as group:
            while some := await shop.reading(self._next_unanswered, lines):
                for line in some:
                    await self._start(line, ending, group)

    def _next_unanswered(self, lines: Iterator[Line]) -> list[Line]:
        some, size = [], 0
        for line in lines:
            if line.number not in self._answered:
                some.append(line)
                size += len(line.body)
                if len(some) == READ_LINES or size >= READ_BYTES:
                    break
        return some

    async def _start(self, line: Line, ending: str | None, group: asyncio.TaskGroup) -> None:
        while len(self._unsaved) >= UNSAVED_LINES or self._unsaved_bytes >= UNSAVED_BYTES:
            self._save_now.set()
            await self._wait_for_room()
        if problem := line.problem or CUT_SHORT.get(ending or ""):
            return self._add(answer(line.number, line.custom_id, None, problem))
        window = await self._shop.answerer.wait_for_window()
        while (
            self._running >= window
            or self._running_bytes >= RUNNING_BYTES
            or (caller := self._caller) is None
        ):
            await self._wait_for_room()
        self._running += 1
        self._running_bytes += len(line.body)
        group.create_task(self._answer(caller, line))

    async def _wait_for_room(self) -> None:
        self._room_made.clear()
        await self._room_made.wait()

    async def _answer(self, caller: Caller, line: Line) -> None:
        self._add(await self._shop.answerer.answer(self._lease, caller, line))
        self._running -= 1
        self._running_bytes -= len(line.body)
        self._room_made.set()

    def _add(self, answer: Answer) -> None:
        self._answered.add(answer.number)
        self._unsaved.append(answer)
        self._unsaved_bytes += len(answer.data)
