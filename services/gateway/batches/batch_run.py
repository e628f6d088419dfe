"""One gateway's turn at one batch: read its lines, run those with no answer, and save them."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from sluice.services.gateway.batches.batch_objects import LineResult, Problem, line_result
from sluice.services.gateway.batches.batch_store import BatchStore, Lease, OutOfRoom
from sluice.services.gateway.batches.crashes import MAX_FATAL_LINES
from sluice.services.gateway.batches.file_store import FileStore
from sluice.services.gateway.batches.line_executor import LineExecutor, Tries, pause
from sluice.services.gateway.batches.lines import BadFile, BatchLine, count_lines, read_lines
from sluice.services.gateway.batches.window import WHOLE_WINDOW
from sluice.services.gateway.db.threads import SqlThreads
from sluice.services.gateway.tenants.callers import Caller
from sluice.services.gateway.tenants.keyring import Keyring, wait_for

log = logging.getLogger(__name__)

SAVE_SECONDS = 0.5
NOTED_AHEAD = 32  # lines, so that starting one seldom waits for SQL
# These bound a run's memory, whatever the size of its file.
READ_LINES, READ_BYTES = 256, 2**20
RUNNING_BYTES = 2**24
UNSAVED_LINES, UNSAVED_BYTES = 2000, 2**23

CUT_SHORT = {
    "cancelled": Problem("batch_cancelled", "The batch was cancelled before this line finished."),
    "expired": Problem("batch_expired", "The batch expired before this line finished."),
}
FATAL_LINE = Problem("gateway_lost", "Two gateways died while this line ran. It may be too large.")
FATAL_BATCH = Problem("gateway_lost", f"{MAX_FATAL_LINES} lines have each seen two gateways die.")


@dataclass
class BatchContext:
    """The stores, the executor and the SQL threads that a gateway's batch runs share."""

    batches: BatchStore
    files: FileStore
    keyring: Keyring
    executor: LineExecutor
    sql: SqlThreads  # for leases and answers
    file_sql: SqlThreads  # for input files


class BatchRun:
    """Runs one batch under a lease: starts its unanswered lines, and saves their results."""

    def __init__(self, context: BatchContext, lease: Lease) -> None:
        self.owner = lease.owner
        self.began = time.monotonic()
        self.is_yielding = False  # it finishes the lines that are running, and starts no more
        self._context = context
        self._lease = lease
        self._total = lease.total
        self._suspects_through = lease.crashes.suspects_through
        self._answered: set[int] = set()
        self._unsaved: list[LineResult] = []
        self._unsaved_bytes = self._running = self._running_bytes = 0
        self._save_now, self._room_made = asyncio.Event(), asyncio.Event()
        self._leaving = False
        self._noting, self._noted_through = asyncio.Lock(), 0

    def leave(self) -> None:
        """Save what is done, and let another gateway have the rest."""
        self._leaving = True
        self._save_now.set()

    async def run(self) -> None:
        """Run the batch until it ends or is handed back. After an error the lease lapses."""
        context, lease = self._context, self._lease
        self._answered = await context.sql(context.batches.answered, lease)
        try:
            if len(lease.crashes.fatal) >= MAX_FATAL_LINES:
                return await self._fail(FATAL_BATCH)
            ending = await self._save() or await self._work_while_saving(None)
            if ending and not self._leaving:
                await self._work_while_saving(ending)
            await self._save()
        except BadFile as error:
            return await context.sql(context.batches.finish, lease, "failed", error.problem)
        except OutOfRoom as error:
            return await self._fail(error.problem)
        if self._total and len(self._answered) == self._total:
            await context.sql(context.batches.finish, lease, ending or "completed")
        else:
            await context.sql(context.batches.release, lease)

    async def _fail(self, problem: Problem) -> None:
        log.error("%s has failed: %s", self._lease.id, problem.message)
        await self._context.sql(self._context.batches.finish, self._lease, "failed", problem)

    async def _work_while_saving(self, ending: str | None) -> str | None:
        """Run lines, saving meanwhile. Return "cancelled" or "expired" if a save finds that."""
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
        """Save the new results. Return "cancelled" or "expired" if the batch must end."""
        context, lease = self._context, self._lease
        answers = self._unsaved.copy()
        ending = await context.sql(context.batches.save, lease, answers)
        del self._unsaved[: len(answers)]
        self._unsaved_bytes -= sum(len(answer.data) for answer in answers)
        self._room_made.set()
        if ending:
            return ending
        if self._caller is None and await context.keyring.refresh() and self._caller is None:
            await context.sql(context.batches.cancel, lease.owner, lease.id)  # its key is revoked
            return "cancelled"
        return None

    @property
    def _caller(self) -> Caller | None:
        return self._context.keyring.owner(self.owner)

    async def _work(self, ending: str | None) -> None:
        context, lease = self._context, self._lease
        if not self._total:
            total = await context.file_sql(count_lines, context.files.pages(lease.input_file))
            await context.sql(context.batches.begin, lease, total)
            self._total = total
        lines = read_lines(context.files.pages(lease.input_file), lease.endpoint)
        async with asyncio.TaskGroup() as group:
            while some := await context.file_sql(self._next_unanswered, lines):
                for line in some:
                    if self.is_yielding and not ending:
                        return
                    await self._start(line, ending, group)

    def _next_unanswered(self, lines: Iterator[BatchLine]) -> list[BatchLine]:
        some, size = [], 0
        for line in lines:
            if line.number not in self._answered:
                some.append(line)
                size += len(line.body)
                if len(some) == READ_LINES or size >= READ_BYTES:
                    break
        return some

    async def _start(self, line: BatchLine, ending: str | None, group: asyncio.TaskGroup) -> None:
        while len(self._unsaved) >= UNSAVED_LINES or self._unsaved_bytes >= UNSAVED_BYTES:
            self._save_now.set()
            await self._wait_for_room()
        if line.number in self._lease.crashes.fatal:
            log.error(
                "Line %d of %s has seen two gateways die, and fails.", line.number, self._lease.id
            )
            line.problem = FATAL_LINE
        if problem := line.problem or CUT_SHORT.get(ending or ""):
            return self._add(line_result(line.number, line.custom_id, None, problem))
        window = await self._context.executor.wait_for_window()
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

    async def _answer(self, caller: Caller, line: BatchLine) -> None:
        executor, tries = self._context.executor, Tries()
        while not self.is_yielding:
            await executor.wait_for_window()
            if await executor.charge(caller, tries):
                if await self._attempt(caller, line, tries):
                    break
                await pause()
        self._running -= 1
        self._running_bytes -= len(line.body)
        self._room_made.set()

    async def _attempt(self, caller: Caller, line: BatchLine, tries: Tries) -> bool:
        """Run a line once, having noted in SQL that it runs. Tell if it got its answer."""
        context, lease = self._context, self._lease
        is_suspect = line.number <= self._suspects_through
        async with context.executor.window.hold(
            self.owner, WHOLE_WINDOW if is_suspect else line.places
        ):
            if self.is_yielding:
                return False
            if is_suspect:
                self._suspects_through = await context.sql(
                    context.batches.note_alone, lease, line.number
                )
            await self._note_start(line.number)
            if result := await context.executor.attempt(lease, caller, line, tries):
                self._add(result)
            if is_suspect:  # it stays alone until it is saved, which takes memory too
                await self._wait_until_saved()
                await context.sql(context.batches.note_alone, lease, 0)
        return result is not None

    async def _note_start(self, number: int) -> None:
        async with self._noting:
            if number > max(self._noted_through, self._suspects_through):
                through = number + NOTED_AHEAD
                await self._context.sql(self._context.batches.note_started, self._lease, through)
                self._noted_through = through

    async def _wait_until_saved(self) -> None:
        while self._unsaved:
            self._save_now.set()
            await self._wait_for_room()

    def _add(self, answer: LineResult) -> None:
        self._answered.add(answer.number)
        self._unsaved.append(answer)
        self._unsaved_bytes += len(answer.data)
