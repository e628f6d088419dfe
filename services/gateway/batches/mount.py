"""Adding files and batches to a gateway."""

from collections.abc import Callable

import sqlalchemy as sql
from fastapi import FastAPI
from starlette.types import ASGIApp

from sluice.services.gateway.batches.batch_run import Workshop
from sluice.services.gateway.batches.batch_store import BatchStore
from sluice.services.gateway.batches.file_store import FileStore
from sluice.services.gateway.batches.line_executor import LineExecutor
from sluice.services.gateway.batches.routes import BatchRoutes
from sluice.services.gateway.batches.runner import BatchRunner
from sluice.services.gateway.db.threads import SqlThreads
from sluice.services.gateway.http.openapi import add_route
from sluice.services.gateway.routing.router import Router
from sluice.services.gateway.tenants.tenants import Tenants
from sluice.shared.settings import Settings


def add_batches(
    app: FastAPI,
    router: Router,
    tenants: Tenants,
    engine: sql.Engine,
    settings: Settings,
    around: Callable[[ASGIApp], ASGIApp] = lambda app: app,
) -> BatchRunner:
    """Batches run while the returned runner does. Their lines reach the app through `around`."""
    files = FileStore(engine, int(settings.file_quota * 2**30))
    batches = BatchStore(engine, files)
    answerer = LineExecutor(around(app), router, tenants.limits, settings.max_waiting)
    threads = SqlThreads("batches", 2), SqlThreads("batch files", 2)
    runner = BatchRunner(Workshop(batches, files, tenants.keyring, answerer, *threads), router)
    for route in BatchRoutes(files, batches, runner).routes():
        add_route(app, route.method, route.path, route.handler, body=route.body, reply=route.reply)
    return runner
