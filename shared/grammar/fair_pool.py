"""A thread pool in which tenants take turns, for compiling grammars and making slow masks.

A task cannot be interrupted, so turns alone would let slow tasks fill the threads. One thread is
therefore kept from any one tenant, and one from large tasks: a small task starts at once beside
another tenant's tasks, and beside its own tenant's large ones.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from threading import RLock
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class TenantTask:
    """A call that a tenant has queued, with its estimated cost."""

    tenant: str
    cost: float
    large: bool
    work: Callable[[], Any]


class FairPool:
    """Runs tasks on a fixed number of threads, with a queue for each tenant."""

    def __init__(
        self, threads: int, name: str, initializer: Callable[[], object] | None = None
    ) -> None:
        assert threads >= 2
        self._size = threads
        self._threads = ThreadPoolExecutor(threads, name, initializer)
        self._lock = RLock()
        self._queues: dict[str, dict[Future[Any], TenantTask]] = {}  # by tenant, in order of turns
        self._running: list[TenantTask] = []

    def submit(
        self, work: Callable[[], T], tenant: str, cost: float, *, large: bool = False
    ) -> Future[T]:
        """Queue a task. A tenant's cheapest goes first; one that is cancelled leaves the queue."""
        future: Future[T] = Future()
        future.add_done_callback(lambda done: self._dequeue(tenant, done))
        with self._lock:
            self._queues.setdefault(tenant, {})[future] = TenantTask(tenant, cost, large, work)
            self._start_tasks()
        return future

    def _dequeue(self, tenant: str, future: Future[Any]) -> None:
        with self._lock:
            queue = self._queues.get(tenant, {})
            if queue.pop(future, None) and not queue:
                del self._queues[tenant]

    def _start_tasks(self) -> None:
        while len(self._running) < self._size and (found := self._next_task()):
            future, task = found
            self._dequeue(task.tenant, future)
            if future.set_running_or_notify_cancel():
                self._running.append(task)
                self._threads.submit(self._run, future, task)

    def _next_task(self) -> tuple[Future[Any], TenantTask] | None:
        """Return the cheapest task of the tenant with the fewest running, if it may start."""
        large = sum(task.large for task in self._running)
        for tenant in sorted(self._queues, key=lambda tenant: len(self._running_for(tenant))):
            own = self._running_for(tenant)
            future, task = min(self._queues[tenant].items(), key=lambda item: item[1].cost)
            if len(own) < self._size - 1 and not (
                task.large
                and (
                    large == self._size - 1
                    or sum(other.large for other in own) >= max(self._size - 2, 1)
                )
            ):
                return future, task
        return None

    def _running_for(self, tenant: str) -> list[TenantTask]:
        return [task for task in self._running if task.tenant == tenant]

    def _run(self, future: Future[Any], task: TenantTask) -> None:
        try:
            future.set_result(task.work())
        except BaseException as error:  # as in any executor; a Rust panic is no Exception
            future.set_exception(error)
        with self._lock:
            self._running.remove(task)
            if task.tenant in self._queues:  # it has had its turn
                self._queues[task.tenant] = self._queues.pop(task.tenant)
            self._start_tasks()
