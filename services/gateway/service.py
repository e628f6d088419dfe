"""The gateway process: load the tokenizer, serve on a given socket, and drain on a signal."""

import gc
import math
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from types import FrameType
from typing import cast

import uvicorn

from sluice.services.gateway.admin.mount import with_admin
from sluice.services.gateway.app import create_app
from sluice.services.gateway.batches.mount import add_batches
from sluice.services.gateway.control.ledger import Ledger
from sluice.services.gateway.control.mirror import Mirror
from sluice.services.gateway.control.operations import Operator
from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.http.budgets import connection_limit
from sluice.services.gateway.http.connections import Connection, Connections
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.routing.router import Router, shutting_down
from sluice.services.gateway.routing.scheduler_link import SchedulerLink
from sluice.services.gateway.speech.pipeline import Pipeline, open_pipeline
from sluice.services.gateway.telemetry.metrics import Metrics
from sluice.services.gateway.telemetry.middleware import TelemetryMiddleware
from sluice.services.gateway.tenants.tenants import Tenants
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.bus.connection import connect_async
from sluice.shared.model.checkpoint_id import identify_checkpoint
from sluice.shared.settings import Settings
from sluice.shared.telemetry.setup import start_tracing

BACKLOG = 4096
TICKS_A_SECOND = 10
LAST_WRITE_SECONDS = 2  # for clients to read their final error before the process exits
GC_THRESHOLD = 20_000


def run(settings: Settings, listener: socket.socket, run_id: str | None = None) -> None:
    """Serve until SIGTERM or SIGINT. Several processes may share `listener`.

    `run_id` names the `sluice serve` that this is part of. A new one resets the control state.
    """
    engine = open_database(settings)
    ledger = Ledger(engine, run_id)
    model = ServedModel(settings)
    client = connect_async(settings.redis_url)
    founders = settings.roles if run_id else ()
    checkpoint = None if run_id else identify_checkpoint(settings)
    router = Router(
        SchedulerLink(client, settings.redis_url),
        settings.request_timeout,
        Fleet(model.fingerprint, founders, settings.deterministic, checkpoint),
        settings.failover_timeout,
        settings.max_waiting,
        through_store=settings.kv_handoff == "store",
    )
    tracer, tally = start_tracing("gateway", settings), router.meter.tally
    operator = Operator(ledger, Mirror(client, router.link), router, tracer)
    pipeline = open_pipeline(settings)
    app = create_app(model, router, Metrics(model.name, router, client), pipeline)
    observed = partial(
        TelemetryMiddleware, tracer=tracer, tally=tally, log_requests=settings.enable_log_requests
    )
    tenants = Tenants(settings, engine)
    batches = add_batches(app, router, tenants, engine, settings, observed)
    guarded = with_admin(app, operator, settings, listener.getsockname()[0], tenants)
    connections = Connections(connection_limit())
    config = uvicorn.Config(
        observed(guarded),
        loop="auto",  # uvloop wherever it is installed
        http=cast(type[Connection], partial(Connection, connections)),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_graceful_shutdown=LAST_WRITE_SECONDS,
    )
    # Accepted sockets inherit this. Without uvloop, Nagle's algorithm could hold a token back.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A collection stalls every stream. Spare it what is loaded, and the objects of a single step.
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    beside = [tally.shared(client), tenants.running(), batches.running()]
    server = DrainingServer(config, connections, operator, settings.drain_timeout, beside, pipeline)
    server.run([listener])
    tracer.flush()


class DrainingServer(uvicorn.Server):
    """Keeps listening while it drains, so that probes and new requests get an answer."""

    def __init__(
        self,
        config: uvicorn.Config,
        connections: Connections,
        operator: Operator,
        drain_timeout: float,
        beside: Sequence[AbstractAsyncContextManager[object]] = (),
        pipeline: Pipeline | None = None,
    ) -> None:
        """What is `beside` runs for as long as the server does."""
        super().__init__(config)
        self._beside = [*beside, pipeline.link.running()] if pipeline else beside
        self._connections = connections
        self._pipeline = pipeline
        self._operator = operator
        self._router = operator.router
        self._drain_timeout = drain_timeout
        self._drain_deadline = math.inf

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with (
            self._router.link.running(self._router),
            self._operator.running(),
            AsyncExitStack() as stack,
        ):
            for context in self._beside:
                await stack.enter_async_context(context)
            await super().serve(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        wait = self._drain_timeout if sig == signal.SIGTERM else 0
        self._drain_deadline = min(self._drain_deadline, time.monotonic() + wait)
        self._router.draining = True

    async def on_tick(self, counter: int) -> bool:
        """uvicorn asks this ten times a second, and shuts down on True."""
        if counter % TICKS_A_SECOND == 0:
            self._connections.tick()
        router = self._router
        if router.draining and (
            not router.open_responses or time.monotonic() >= self._drain_deadline
        ):
            router.fail_all(shutting_down())
            if self._pipeline:
                self._pipeline.fail_all(shutting_down())
            return True
        return await super().on_tick(counter)
