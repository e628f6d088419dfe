"""Downloads voices in threads, so that the stage goes on speaking for everyone else."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from sluice.services.stages.speech.catalog import Catalog

MAX_AT_ONCE = 4  # and one for each tenant. None is queued, so none outlives its caller


class Downloads:
    """The voice downloads that are under way, at most one for each tenant."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._threads = ThreadPoolExecutor(MAX_AT_ONCE, "download")
        self._running: dict[str, tuple[str, Future[Any]]] = {}  # by tenant: a voice and its future

    def wait_for(self, voice: str, tenant: str) -> Iterator[Future[Any]]:
        """Yield futures to wait for, until the voice is on disk. Raise if its download fails."""
        while not self._catalog.has_files(voice):
            if download := self.start(voice, tenant):
                yield download
                download.result()
                return
            yield (self._running.get(tenant) or next(iter(self._running.values())))[1]

    def start(self, voice: str, tenant: str) -> Future[Any] | None:
        """Return the voice's download, or None if it may not start yet."""
        running = self._running = {t: one for t, one in self._running.items() if not one[1].done()}
        if download := dict(running.values()).get(voice):
            return download
        if tenant in running or len(running) >= MAX_AT_ONCE:
            return None
        running[tenant] = voice, self._threads.submit(self._catalog.fetch, voice)
        return running[tenant][1]
