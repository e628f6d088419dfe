"""`sluice serve`: start the single-service commands as children, keep them up, and stop them."""

import contextlib
import http.client
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from functools import partial

from sluice.services.cli.process_setup import configure_logging
from sluice.services.cli.serve.children import Child, Children
from sluice.services.cli.serve.data_folder import claim_data_folder
from sluice.services.cli.serve.download import with_local_model
from sluice.services.cli.serve.event_writer import EventWriter
from sluice.services.cli.serve.listeners import open_listeners, reachable_address
from sluice.services.cli.serve.private_redis import find_redis, launch_redis, socket_path, url_of
from sluice.services.cli.serve.signals import SignalQueue, exit_at_once_on_signals, exit_status
from sluice.services.cli.serve.supervised import (
    TICK_SECONDS,
    SupervisedProcess,
    SupervisedProcesses,
)
from sluice.services.cli.serve.topology import service, service_processes
from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import connect
from sluice.shared.local_gateway import status_of
from sluice.shared.pipeline import check_installed, read_pipeline
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

GRACE = 5  # seconds that a gateway gets to end its streams and exit, beyond any drain
HEALTH_INTERVAL = 0.1
SILENCE_SECONDS = 60  # without a heartbeat, after which a service is killed and started again
CLEAR_LINE_AND_SHOW_CURSOR = b"\r\x1b[K\x1b[?25h"


def serve_mesh(settings: Settings) -> int:
    """Run every service until a signal, or a failure for good. Return the exit status."""
    configure_logging("supervisor", settings.log_format)
    exit_at_once_on_signals()
    with contextlib.ExitStack() as stack:
        # What is quick to check comes before the download.
        listeners = open_listeners(settings.host, settings.port, settings.api_server_count)
        folder = stack.enter_context(claim_data_folder(settings))
        check_installed(read_pipeline(settings))
        redis_program = None if settings.redis_url else find_redis()
        settings = with_local_model(settings, weights=settings.load_format != "dummy")

        signals = SignalQueue()
        stack.callback(_restore_terminal)
        path = stack.enter_context(socket_path(folder))
        _forget_last_run(settings)
        stack.callback(_remove_weights, settings)
        events = stack.enter_context(EventWriter(settings))
        children, processes = stack.enter_context(Children()), []
        if redis_program:
            launch = partial(launch_redis, children, redis_program, folder, path)
            processes.append(
                SupervisedProcess("Redis server", launch, needs_redis=False, steady_seconds=1)
            )
        url = settings.redis_url or url_of(path)
        settings = settings.model_copy(update={"redis_url": url, "data_dir": folder})
        processes += service_processes(children, settings)
        run = f"--run-id={uuid.uuid4().hex}"
        return _supervise(children, events, processes, signals, settings, listeners, run)


def serve_gateways(settings: Settings) -> int:
    """As `serve_mesh`, for several gateways whose replica runs elsewhere."""
    configure_logging("supervisor", settings.log_format)
    exit_at_once_on_signals()
    listeners = open_listeners(settings.host, settings.port, settings.api_server_count)
    settings = with_local_model(settings, weights=False)
    signals = SignalQueue()
    with EventWriter(settings) as events, Children() as children:
        return _supervise(children, events, [], signals, settings, listeners)


def _forget_last_run(settings: Settings) -> None:
    """Delete the last run's updated weights and Redis control keys, to start from MODEL."""
    _remove_weights(settings)
    if settings.redis_url:
        with connect(settings.redis_url) as client:
            client.delete(*redis_keys.CONTROL_KEYS)


def _remove_weights(settings: Settings) -> None:
    for replica in settings.roles:
        folder = settings.model_copy(update={"replica_id": replica}).weights_folder
        shutil.rmtree(folder, ignore_errors=True)


def _supervise(
    children: Children,
    events: EventWriter,
    others: list[SupervisedProcess],
    signals: SignalQueue,
    settings: Settings,
    listeners: list[socket.socket],
    *flags: str,
) -> int:
    """Start the gateways and the other processes, and keep them up until a signal.

    The listeners stay open, so connections wait for a gateway that is started again.
    """
    gateways = [service(children, "gateway", settings, one, *flags) for one in listeners]
    decoders = {name for name, role in settings.roles.items() if role != "prefill"}
    silence = settings.step_timeout or SILENCE_SECONDS
    url = settings.redis_url or ""
    group = SupervisedProcesses(others + gateways, url, silence, decoders, events.tell)
    group.start()
    address, healthy = reachable_address(listeners[0]), threading.Event()
    threading.Thread(target=_announce, args=(settings, address, healthy), daemon=True).start()
    try:
        while (stop := signals.wait(TICK_SECONDS)) is None:
            group.poll(lambda: healthy.wait(3 * HEALTH_INTERVAL))
        for listener in listeners:
            listener.close()
        if stop == signal.SIGTERM:
            log.info("Stopping. Running requests have %g s to finish.", settings.drain_timeout)
            group.processes = [
                supervised for supervised in group.processes if supervised not in gateways
            ]
            stop = _drain(group, _children_of(gateways), signals, settings.drain_timeout)
        return exit_status(stop)
    finally:
        if healthy.is_set():  # before that, there is no stream to end
            _interrupt(_children_of(gateways))


def _children_of(processes: list[SupervisedProcess]) -> list[Child]:
    return [supervised.child for supervised in processes if supervised.child]


def _drain(
    others: SupervisedProcesses, gateways: list[Child], signals: SignalQueue, timeout: float
) -> int:
    """Let the gateways finish their requests. Return the signal that decided the end."""
    for gateway in gateways:
        gateway.process.terminate()
    deadline = time.monotonic() + timeout + GRACE
    while any(gateway.running for gateway in gateways) and time.monotonic() < deadline:
        others.poll(lambda: True)
        stop = signals.wait(TICK_SECONDS)
        if stop is not None and stop != signal.SIGTERM:
            return stop
    return signal.SIGTERM


def _interrupt(gateways: list[Child]) -> None:
    """Have the gateways end their streams with an error, which tells more than a cut connection."""
    for gateway in gateways:
        gateway.process.send_signal(signal.SIGINT)
    deadline = time.monotonic() + GRACE
    for gateway in gateways:
        with contextlib.suppress(subprocess.TimeoutExpired):
            gateway.process.wait(max(0, deadline - time.monotonic()))


def _restore_terminal() -> None:
    """Clear the line and show the cursor, in case a worker died under its progress bar."""
    if sys.stderr.isatty():
        with contextlib.suppress(OSError):  # after SIGHUP the terminal is gone
            os.write(sys.stderr.fileno(), CLEAR_LINE_AND_SHOW_CURSOR)


def _announce(settings: Settings, address: tuple[str, int], healthy: threading.Event) -> None:
    while not _is_healthy(settings, *address):
        time.sleep(HEALTH_INTERVAL)
    healthy.set()
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    scheme = "https" if settings.ssl_certfile else "http"
    log.info("Serving %s at %s://%s:%d", settings.model_name, scheme, host, settings.port)


def _is_healthy(settings: Settings, host: str, port: int) -> bool:
    try:
        return status_of(settings, host, port, "/health", seconds=10) == 200
    except (OSError, http.client.HTTPException):
        return False
