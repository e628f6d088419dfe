"""A gateway's copy of the keys, so that a request costs a hash and no SQL."""

import asyncio
import contextlib
import time

from sluice.services.gateway.db.threads import SqlThreads, database_failed
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants import callers
from sluice.services.gateway.tenants.callers import Caller, digest_of, salt_of
from sluice.services.gateway.tenants.key_store import SECRET_PREFIX, Key, KeyStore
from sluice.shared.settings import Settings

POLL_SECONDS = 0.5
LEAST_GAP_SECONDS = 0.05  # between two reads, however many unknown keys are sent
READ_WAIT_SECONDS = 5
TRUSTED_SECONDS = 60  # an older copy may lack a revocation, and its stored keys are refused


class Keyring:
    """Maps bearer tokens to callers, from the flags' keys and a polled copy of the stored ones."""

    def __init__(self, settings: Settings, store: KeyStore) -> None:
        self._store = store
        self._has_api_key = bool(settings.api_key)
        self._nobody = Caller(callers.NO_KEY)
        # --api-key adds no salt, nor does having no key: a server never takes both.
        self._built_in = {name: Caller(name) for name in callers.BUILT_IN}
        self._flags: dict[str, Caller] = {}
        for key in settings.api_keys:
            self._flags[digest_of(key.encode())] = self._built_in[callers.API_KEY]
        if settings.admin_key:
            digest = digest_of(settings.admin_key.encode())
            admin = Caller(callers.ADMIN_KEY, salt_of(digest))
            self._flags[digest] = self._built_in[callers.ADMIN_KEY] = admin
        self._sql = SqlThreads("keys")
        self._wanted, self._next_read_done = asyncio.Event(), asyncio.Event()
        self._version = store.version()
        self._take(*self._read())
        self._read_at = time.monotonic()

    @property
    def is_needed(self) -> bool:
        """Whether callers need a key. Revoking or forgetting the last one does not change that."""
        return self._has_api_key or self._needs_stored_key

    def find(self, token: bytes) -> Caller | None:
        """Look a token up by its digest, so that the time taken tells nothing about a key."""
        digest = digest_of(token)
        return self._flags.get(digest) or self._by_digest.get(digest)

    async def identify(self, token: bytes) -> Caller | None:
        await self.learn_of(token)
        if self._is_stale and self._may_be_stored(token):
            raise database_failed()
        return self.find(token) or (None if self.is_needed else self._nobody)

    async def learn_of(self, token: bytes) -> None:
        """Reread the keys if this token is unknown, so that a key works as soon as it is made."""
        if self._may_be_stored(token) and digest_of(token) not in self._known:
            await self.refresh()

    def owner(self, id: str) -> Caller | None:
        """The caller of this id, or None if its key is revoked or is newer than this copy."""
        return self._built_in.get(id) or self._by_id.get(id)

    async def refresh(self) -> bool:
        """Wait for a read of the keys that starts after this call. False if none came."""
        asked_at = time.monotonic()
        self._wanted.set()
        await wait_for(self._next_read_done, READ_WAIT_SECONDS)
        return self._read_at >= asked_at

    async def keep_fresh(self) -> None:
        while True:
            self._wanted.clear()
            done, self._next_read_done = self._next_read_done, asyncio.Event()
            began = time.monotonic()
            with contextlib.suppress(ApiError):
                if (version := await self._sql(self._store.version)) != self._version:
                    self._take(*await self._sql(self._read))
                self._version, self._read_at = version, began
            done.set()
            await asyncio.sleep(LEAST_GAP_SECONDS)
            await wait_for(self._wanted, POLL_SECONDS)

    def _may_be_stored(self, token: bytes) -> bool:
        return token.startswith(SECRET_PREFIX.encode()) and digest_of(token) not in self._flags

    @property
    def _is_stale(self) -> bool:
        return time.monotonic() - self._read_at > TRUSTED_SECONDS

    def _read(self) -> tuple[list[Key], bool]:
        return self._store.all(), self._store.needs_key()

    def _take(self, keys: list[Key], needs_key: bool) -> None:
        self._needs_stored_key = needs_key
        self._known = {key.digest for key in keys}
        self._by_digest = {
            k.digest: Caller(k.id, salt_of(k.digest), k.requests_per_minute, k.tokens_per_minute)
            for k in keys
            if k.revoked_at is None
        }
        self._by_id = {caller.id: caller for caller in self._by_digest.values()}


async def wait_for(event: asyncio.Event, timeout: float) -> None:
    """Wait until the event is set, or for `timeout` seconds."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
