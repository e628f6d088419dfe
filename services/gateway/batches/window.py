"""The limit on the batch lines that a gateway runs at once, shared fairly between keys."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator

MAX_WINDOW = 1024
WHOLE_WINDOW = MAX_WINDOW


class Window:
    """A weighted semaphore over running batch lines, which serves the key that holds least.

    A line that is too large to share it runs alone.
    """

    def __init__(self) -> None:
        self.size = 0
        self._held = Counter[str]()
        self._waiting: dict[str, deque[tuple[int, asyncio.Future[None]]]] = {}

    def grow_to(self, size: int) -> None:
        if (size := min(size, MAX_WINDOW)) > self.size:
            self.size = size
            self._grant()

    @contextlib.asynccontextmanager
    async def hold(self, owner: str, places: int) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, deque()).append((places, granted))
        self._grant()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._held -= Counter({owner: places})
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            owner = min(self._waiting, key=self._held.__getitem__)
            places, granted = (queue := self._waiting[owner])[0]
            if not granted.cancelled():
                if self._held and self._held.total() + places > self.size:
                    return
                self._held[owner] += places
                granted.set_result(None)
            queue.popleft()
            del self._waiting[owner]
            if queue:  # it goes last among equals
                self._waiting[owner] = queue
