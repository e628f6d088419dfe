"""A timeout that counts only the time in which the event loop ran.

After a stall, an ordinary timeout fires before the loop has read the answer that is waiting.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator


@contextlib.asynccontextmanager
async def loop_timeout(seconds: int) -> AsyncIterator[None]:
    """Raise TimeoutError after this many ticks of a second. A stall of any length is one tick."""
    loop, ticks = asyncio.get_running_loop(), _Ticks()
    async with asyncio.timeout(None) as timeout:
        ticks.handle = loop.call_later(1, ticks.tick, timeout, seconds - 1)
        try:
            yield
        finally:
            ticks.handle.cancel()


class _Ticks:
    """The timer that counts a timeout's seconds down."""

    handle: asyncio.TimerHandle

    def tick(self, timeout: asyncio.Timeout, left: int) -> None:
        if left:
            self.handle = asyncio.get_running_loop().call_later(1, self.tick, timeout, left - 1)
        else:
            timeout.reschedule(0)
