"""Which LoRA adapter a request's name stands for.

Each lookup reads the control state from Redis, so every gateway follows a load from the moment
that it returns. A request keeps the digest that it finds here, wherever it then runs.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import redis

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.job import NamedAdapter
from sluice.shared.lora import read_lora_modules
from sluice.shared.protocol.control import Adapter, Control, decode_control
from sluice.shared.settings import Settings

READ_TIMEOUT = 1
PRELOAD_SECONDS, PRELOAD_POLL = 60, 0.05  # a request waits so long for one of --lora-modules


async def _no_control() -> bytes | None:
    return None


class AdapterNames:
    """The loaded adapters, by name."""

    def __init__(self, settings: Settings) -> None:
        self.read_control: Callable[[], Awaitable[Any]] = _no_control
        self.modules = read_lora_modules(settings.lora_modules)
        self.failures: dict[str, str] = {}  # why one of those could not be loaded
        self._data: bytes | None = None
        self._control = Control()

    async def sources(self) -> dict[str, str]:
        """The source of each adapter that a request can name."""
        loaded = {name: one.source for name, one in (await self._loaded()).items()}
        coming = (name for name in self.modules if self._is_due(name) and name not in self.failures)
        return {name: self.modules[name] for name in coming} | loaded

    async def find(self, name: str) -> NamedAdapter | None:
        deadline = time.monotonic() + PRELOAD_SECONDS
        while not (adapter := (await self._loaded()).get(name)) and self._is_due(name):
            if name in self.failures:  # which no wait will mend, so a batch must not try again
                raise ApiError(self.failures[name], "model", status=404, code="bad_adapter")
            if time.monotonic() >= deadline:
                problem = f"The adapter {name!r} is not loaded yet."
                raise ApiError(problem, status=503, code="not_ready")
            await asyncio.sleep(PRELOAD_POLL)
        return NamedAdapter(name, adapter.digest, adapter.source) if adapter else None

    def _is_due(self, name: str) -> bool:
        return name in self.modules and self._control.preloaded.get(name) != self.modules[name]

    async def _loaded(self) -> dict[str, Adapter]:
        """While Redis is away or empty, the last that it gave."""
        with contextlib.suppress(redis.RedisError, OSError):
            async with asyncio.timeout(READ_TIMEOUT):
                data = await self.read_control()
            if data != self._data and (control := decode_control(data)):
                self._data, self._control = data, control
        return self._control.adapters
