"""An event for one waiter, at a fraction of the cost of asyncio's, which each token would pay."""

import asyncio


class Wakeup:
    """Like asyncio.Event, for at most one waiter."""

    def __init__(self) -> None:
        self._future: asyncio.Future[None] | None = None
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        if (future := self._future) and not future.done():  # its waiter may have been cancelled
            future.set_result(None)

    def clear(self) -> None:
        self.is_set = False

    def wait(self) -> asyncio.Future[None]:
        loop = self._future.get_loop() if self._future else asyncio.get_running_loop()
        future = self._future = asyncio.Future(loop=loop)
        if self.is_set:
            future.set_result(None)
        return future
