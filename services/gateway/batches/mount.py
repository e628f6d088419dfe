"""Adds files and batches to a gateway."""

import sqlalchemy as sql
from fastapi import FastAPI

from sluice.services.gateway.batches.batch_run import BatchContext
from sluice.services.gateway.batches.batch_store import BatchStore
from sluice.services.gateway.batches.file_store import FileStore
from sluice.services.gateway.batches.line_executor import LineExecutor
from sluice.services.gateway.batches.line_request import LineSubmitter
from sluice.services.gateway.batches.routes import BatchRoutes
from sluice.services.gateway.batches.runner import BatchRunner
from sluice.services.gateway.db.threads import SqlThreads
from sluice.services.gateway.http.openapi import add_route
from sluice.services.gateway.routing.drain import GatewayDrain
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.tenants.tenants import Tenants
from sluice.shared.settings import Settings


def add_batches(
    app: FastAPI,
    submitter: LineSubmitter,
    fleet: Fleet,
    drain: GatewayDrain,
    tenants: Tenants,
    engine: sql.Engine,
    settings: Settings,
) -> BatchRunner:
    """Add the routes of files and batches. Batches run while the returned runner does."""
    files = FileStore(engine, int(settings.file_quota * 2**30))
    batches = BatchStore(engine, files)
    executor = LineExecutor(submitter, fleet, drain, tenants.limits, settings.max_waiting)
    threads = SqlThreads("batches", 2), SqlThreads("batch files", 2)
    runner = BatchRunner(BatchContext(batches, files, tenants.keyring, executor, *threads), drain)
    for route in BatchRoutes(files, batches, runner).routes():
        add_route(app, route.method, route.path, route.handler, body=route.body, reply=route.reply)
    return runner
