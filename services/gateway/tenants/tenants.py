"""A gateway's keys, limits and usage together, and the loops that keep them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import sqlalchemy as sql
from starlette.types import Scope

from sluice.services.gateway.http.budgets import KEY_ID
from sluice.services.gateway.tenants.account import ACCOUNT, Account
from sluice.services.gateway.tenants.callers import NO_KEY, Caller
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.services.gateway.tenants.keyring import Keyring
from sluice.services.gateway.tenants.rates import RateLimits
from sluice.services.gateway.tenants.usage import UsageBook
from sluice.services.gateway.tenants.usage_backup import UsageBackup
from sluice.shared.bus.connection import connect_async
from sluice.shared.settings import Settings

UNLIMITED_PATHS = ("/v1/files", "/v1/batches")  # a key at its limit can still cancel a batch
LAST_ROUND_SECONDS = 1


class Tenants:
    """Holds the keyring, the rate limits and the usage book, and opens each request's account."""

    def __init__(
        self,
        settings: Settings,
        engine: sql.Engine,
        note_key: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`note_key` is told the id of each request's key, in the request's own task."""
        self._note_key = note_key
        self.keyring = Keyring(settings, KeyStore(engine))
        self._redis = connect_async(settings.redis_url)  # a burst takes no connection from tokens
        self.limits = RateLimits(self._redis)
        self._usage = UsageBook(engine)
        self._backup = UsageBackup(self._usage, self._redis, str(engine.url))

    async def open_account(self, caller: Caller, scope: Scope) -> Account:
        """Open a request's account.

        One over its key's limits is refused before its body is read.
        """
        self._note_key(caller.id)
        account = scope[ACCOUNT] = Account(caller, self.limits, book=self._usage)
        scope[KEY_ID] = "" if caller.id == NO_KEY else caller.id
        if scope["method"] == "POST" and not scope["path"].startswith(UNLIMITED_PATHS):
            await account.take(requests=1)
        return account

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            telling = group.create_task(self.limits.keep_redis_told())
            loops = [self.keyring.keep_fresh, self._usage.keep_written]
            loops += [self._backup.keep_copied, self._backup.keep_recovered]
            tasks = [group.create_task(loop()) for loop in loops]
            yield
            self.limits.close()
            self._backup.close()
            await asyncio.wait([telling], timeout=LAST_ROUND_SECONDS)
            for task in (telling, *tasks):
                task.cancel()
        await self._usage.write()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._backup.copy(), LAST_ROUND_SECONDS)
        await self._redis.aclose()
