"""The threads that render and tokenize prompts, shared so that no caller can hold them all."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

LONG_TEXT = 2**17  # characters


class TextThreads:
    """Two thread pools, for short and long texts, so that a short one never waits for a long."""

    def __init__(self) -> None:
        self._short = TextThreadPool(threads=8, share=4)
        self._long = TextThreadPool(threads=3, share=2)

    async def run(self, caller: str, size: int, work: Callable[[], T]) -> T:
        """Run `work` in a thread. `size` is about the number of characters that it reads."""
        return await (self._long if size > LONG_TEXT else self._short).run(caller, work)


class TextThreadPool:
    """A thread pool in which each caller has at most `share` tasks running or queued."""

    def __init__(self, threads: int, share: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "text")
        self._share = share
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, caller: str, work: Callable[[], T]) -> T:
        share = self._shares.setdefault(caller, asyncio.Semaphore(self._share))
        await share.acquire()
        job = asyncio.get_running_loop().run_in_executor(self._threads, work)
        # A thread cannot be stopped, so its place stays taken even if the caller leaves.
        job.add_done_callback(lambda _: share.release())
        return await asyncio.shield(job)
