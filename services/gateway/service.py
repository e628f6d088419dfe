"""The gateway process: load the tokenizer, serve on a given socket, and drain on a signal."""

import contextlib
import gc
import math
import signal
import socket
import time
from collections.abc import AsyncIterator
from functools import partial
from types import FrameType
from typing import cast

import uvicorn

from sluice.services.gateway.admin.adapters import AdapterRoutes
from sluice.services.gateway.admin.mount import add_admin
from sluice.services.gateway.api.responses.store import ResponseStore
from sluice.services.gateway.api.status import StatusRoutes
from sluice.services.gateway.app import create_app
from sluice.services.gateway.auth import AdminGuard, KeyGuard
from sluice.services.gateway.batches.line_request import LineSubmitter
from sluice.services.gateway.batches.mount import add_batches
from sluice.services.gateway.control.ledger import Ledger
from sluice.services.gateway.control.mirror import Mirror
from sluice.services.gateway.control.operations import Operator
from sluice.services.gateway.control.tracing import OperationTraces
from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.generation.submit import Submitter
from sluice.services.gateway.http.budgets import Budgets, connection_limit
from sluice.services.gateway.http.connections import Connection, Connections
from sluice.services.gateway.http.edge import add_edge
from sluice.services.gateway.http.tls import protocol_for
from sluice.services.gateway.record.record import Record
from sluice.services.gateway.routing.drain import GatewayDrain, shutting_down
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.routing.router import Router
from sluice.services.gateway.routing.scheduler_link import SchedulerLink
from sluice.services.gateway.speech.pipeline import open_pipeline
from sluice.services.gateway.telemetry.choice_observer import TokenMeter
from sluice.services.gateway.telemetry.metrics import Metrics
from sluice.services.gateway.telemetry.middleware import (
    RequestRecorder,
    TelemetryMiddleware,
    note_key,
)
from sluice.services.gateway.tenants.tenants import Tenants
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import connect_async
from sluice.shared.garbage import collect_rarely
from sluice.shared.model.checkpoint_id import identify_checkpoint
from sluice.shared.settings import Settings
from sluice.shared.telemetry.setup import start_tracing

BACKLOG = 4096
TICKS_A_SECOND = 10
LAST_WRITE_SECONDS = 2  # for clients to read their final error before the process exits


def run(settings: Settings, listener: socket.socket, run_id: str | None = None) -> None:
    """Serve until SIGTERM or SIGINT. Several processes may share `listener`.

    `run_id` names the `sluice serve` that this is part of. A new one resets the control state.
    """
    connections = Connections(connection_limit())
    protocol = protocol_for(settings, connections)
    gateway = Gateway(settings, listener.getsockname()[0], run_id)
    config = uvicorn.Config(
        gateway.app,
        loop="auto",  # uvloop wherever it is installed
        http=cast(type[Connection], protocol),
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
    collect_rarely()
    DrainingServer(config, gateway, connections, settings.drain_timeout).run([listener])
    gateway.tracer.flush()


class Gateway:
    """Builds every part of a gateway, gives each the others that it needs, and runs their loops."""

    def __init__(self, settings: Settings, bound_to: str, run_id: str | None) -> None:
        engine = open_database(settings)
        ledger = Ledger(engine, run_id)
        model = ServedModel(settings)
        self._redis = client = connect_async(settings.redis_url)
        founders = settings.roles if run_id else ()
        checkpoint = None if run_id else identify_checkpoint(settings)

        self.drain = drain = GatewayDrain()
        self.tracer = start_tracing("gateway", settings)
        self._meter = meter = TokenMeter()
        self._link = link = SchedulerLink(client, settings.redis_url)
        fleet = Fleet(model.fingerprint, founders, settings.deterministic, checkpoint)
        self._router = router = Router(link, fleet, drain, settings, meter.next_output)
        traces, mirror = OperationTraces(self.tracer, meter.counters), Mirror(client, link)
        self._operator = Operator(
            ledger, mirror, link, fleet, router.abort_parked, traces, settings
        )
        model.adapters.read_control = partial(client.get, redis_keys.CONTROL)
        model.request_limits = fleet.request_limits
        self._preloading = AdapterRoutes(self._operator, settings).preloading(model.adapters)
        self._pipeline = pipeline = open_pipeline(settings)
        self._tenants = tenants = Tenants(settings, engine, note_key)
        submitter = Submitter(model, router, meter)
        budgets = Budgets(takes_images=model.pictures.refusal is None)
        recorder = RequestRecorder(self.tracer, meter.counters, settings.enable_log_requests)
        own = connect_async(settings.redis_url)  # searches take no connection from the counters
        self._record = record = Record(engine, own, link, fleet, drain, meter, recorder)
        router.on_redis, self._run_id = record.sightings.see_redis, run_id

        metrics = Metrics(model.name, fleet, drain, meter.counters, client)
        status = StatusRoutes(model, router, fleet, metrics)
        self._responses = responses = ResponseStore(engine, settings)
        app = create_app(submitter, status, pipeline, responses, drain, budgets)
        lines = LineSubmitter(submitter, pipeline, responses, budgets, recorder)
        self._batches = add_batches(app, lines, fleet, drain, tenants, engine, settings)
        admin_guard = AdminGuard(settings, bound_to, tenants.keyring)
        admin_paths = add_admin(app, self._operator, record, model, settings, admin_guard)
        guarded = KeyGuard(app, settings, bound_to, admin_paths, tenants)
        app.servers = [{"url": settings.root_path}] if settings.root_path else []  # for /docs
        self.app = add_edge(TelemetryMiddleware(guarded, recorder), settings)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the background loops for as long as the block lasts."""
        async with (
            self._record.running(self._run_id),  # the last to end, after any batch's lines
            self._link.running(self._router),
            self._operator.running(),
            self._preloading,
            self._meter.counters.shared(self._redis),
            self._tenants.running(),
            self._batches.running(),
            self._responses.running(),
            self._pipeline.link.running() if self._pipeline else contextlib.nullcontext(),
        ):
            yield

    def fail_all(self) -> None:
        """End the requests that a drain has not finished."""
        self._router.fail_all(shutting_down())
        if self._pipeline:
            self._pipeline.fail_all(shutting_down())


class DrainingServer(uvicorn.Server):
    """A uvicorn server that keeps listening while it drains, so that probes get an answer."""

    def __init__(
        self,
        config: uvicorn.Config,
        gateway: Gateway,
        connections: Connections,
        drain_timeout: float,
    ) -> None:
        super().__init__(config)
        self._gateway = gateway
        self._connections = connections
        self._drain_timeout = drain_timeout
        self._drain_deadline = math.inf

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._gateway.running():
            await super().serve(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        wait = self._drain_timeout if sig == signal.SIGTERM else 0
        self._drain_deadline = min(self._drain_deadline, time.monotonic() + wait)
        self._gateway.drain.has_begun = True

    async def on_tick(self, counter: int) -> bool:
        """Return True to shut down. uvicorn calls this ten times a second."""
        if counter % TICKS_A_SECOND == 0:
            self._connections.tick()
        drain = self._gateway.drain
        if drain.has_begun and (
            not drain.open_responses or time.monotonic() >= self._drain_deadline
        ):
            self._gateway.fail_all()
            return True
        return await super().on_tick(counter)
