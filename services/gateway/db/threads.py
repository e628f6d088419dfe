"""Runs blocking SQL calls in threads, off the event loop."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import sqlalchemy.exc

from sluice.services.gateway.db.engine import cause_of
from sluice.services.gateway.http.errors import ApiError

log = logging.getLogger(__name__)

T = TypeVar("T")


class SqlThreads:
    """A thread pool for one use of SQL, which turns a database error into a 503.

    Each use has its own, so that a slow upload delays neither a revocation nor a lease.
    """

    def __init__(self, job: str, count: int = 1) -> None:
        self._job = job
        self._threads = ThreadPoolExecutor(count, f"sql-{job}")
        self._failing = False

    async def __call__(self, method: Callable[..., T], *arguments: Any) -> T:
        try:
            result = await asyncio.wrap_future(self._threads.submit(method, *arguments))
        except sqlalchemy.exc.SQLAlchemyError as error:
            if not self._failing:
                log.warning("The database failed, for %s: %s", self._job, cause_of(error))
            self._failing = True
            raise database_failed() from error
        self._failing = False
        return result


def database_failed() -> ApiError:
    """The 503 for a database error. It omits the cause, which names hosts and users."""
    problem = "The database failed. The server's log has the cause."
    return ApiError(problem, status=503, code="database_failed")
