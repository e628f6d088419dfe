"""`sluice serve`: start the single-service commands as children, watch them, and stop them."""

import contextlib
import http.client
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid

from sluice.services.cli.children import Child, Children
from sluice.services.cli.data_folder import claim_data_folder
from sluice.services.cli.download import with_local_model
from sluice.services.cli.flags import as_variables
from sluice.services.cli.listeners import open_listeners, reachable_address
from sluice.services.cli.private_redis import find_redis, socket_path, start_redis
from sluice.services.cli.process_setup import configure_logging
from sluice.services.cli.signals import SignalQueue, exit_at_once_on_signals, exit_status
from sluice.shared import keys
from sluice.shared.connection import connect
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

GRACE = 5  # seconds that a gateway gets to end its streams and exit, beyond any drain
HEALTH_INTERVAL = 0.1
CLEAR_LINE_AND_SHOW_CURSOR = b"\r\x1b[K\x1b[?25h"


def serve_mesh(settings: Settings) -> int:
    """Run every service until a signal or a failure. Return the exit status."""
    configure_logging("supervisor", settings.log_format)
    exit_at_once_on_signals()
    with contextlib.ExitStack() as stack:
        # What is quick to check comes before the download.
        listeners = open_listeners(settings.host, settings.port, settings.api_server_count)
        folder = stack.enter_context(claim_data_folder(settings))
        redis_program = None if settings.redis_url else find_redis()
        settings = with_local_model(settings, weights=settings.load_format != "dummy")

        signals = SignalQueue()
        stack.callback(_restore_terminal)
        path = stack.enter_context(socket_path(folder))
        _forget_last_run(settings)
        stack.callback(shutil.rmtree, settings.weights_folder, ignore_errors=True)
        children = stack.enter_context(Children())
        url = redis_program and start_redis(children, redis_program, folder, path)
        settings = settings.model_copy(
            update={"redis_url": url or settings.redis_url, "data_dir": folder}
        )
        _start_service(children, "worker", settings)  # the slowest goes first
        _start_service(children, "scheduler", settings)
        if settings.swap_space != 0 and settings.enable_prefix_caching:
            _start_service(children, "cache-transfer", settings)
        return _supervise(children, signals, settings, listeners, f"--run-id={uuid.uuid4().hex}")


def serve_gateways(settings: Settings) -> int:
    """As `serve_mesh`, for several gateways whose replica runs elsewhere."""
    configure_logging("supervisor", settings.log_format)
    exit_at_once_on_signals()
    listeners = open_listeners(settings.host, settings.port, settings.api_server_count)
    settings = with_local_model(settings, weights=False)
    signals = SignalQueue()
    with Children() as children:
        return _supervise(children, signals, settings, listeners)


def _forget_last_run(settings: Settings) -> None:
    """A new server starts from MODEL. Its gateways see to the control state in SQL."""
    shutil.rmtree(settings.weights_folder, ignore_errors=True)
    if settings.redis_url:
        with connect(settings.redis_url) as client:
            client.delete(*keys.CONTROL_KEYS)


def _supervise(
    children: Children,
    signals: SignalQueue,
    settings: Settings,
    listeners: list[socket.socket],
    *flags: str,
) -> int:
    address = reachable_address(listeners[0])
    gateways = [_start_service(children, "gateway", settings, one, *flags) for one in listeners]
    healthy = threading.Event()
    threading.Thread(target=_announce, args=(settings, address, healthy), daemon=True).start()
    try:
        while (stop := signals.wait()) is None:
            _raise_if_any_ended(children.started)
        if stop == signal.SIGTERM:
            log.info("Stopping. Running requests have %g s to finish.", settings.drain_timeout)
            stop = _drain(children, gateways, signals, settings.drain_timeout)
        return exit_status(stop)
    finally:
        if healthy.is_set():  # before that, there is no stream to end
            _interrupt(gateways)


def _start_service(
    children: Children,
    name: str,
    settings: Settings,
    listener: socket.socket | None = None,
    *flags: str,
) -> Child:
    # The child writes its SluiceError here. The file has no name, so nothing is left of it.
    errors = tempfile.TemporaryFile()  # noqa: SIM115 (open for as long as the child is watched)
    descriptors = {"--error-fd": errors.fileno()}
    if listener:
        descriptors["--listen-fd"] = listener.fileno()
    # -P: a folder in the current directory must not shadow a library.
    command = [sys.executable, "-P", "-m", "sluice.services.cli", name, settings.model, *flags]
    child = children.start(
        name,
        command + [f"{flag}={number}" for flag, number in descriptors.items()],
        as_variables(settings),
        lambda: os.pread(errors.fileno(), 65536, 0).decode(errors="replace"),
        pass_fds=list(descriptors.values()),
    )
    if listener:
        listener.close()  # our copy would go on queueing connections for a gateway that has gone
    return child


def _raise_if_any_ended(children: list[Child]) -> None:
    for child in children:  # Redis is first, and its end explains any other
        if not child.running:
            raise SluiceError(child.why_it_ended())


def _drain(children: Children, gateways: list[Child], signals: SignalQueue, timeout: float) -> int:
    """Let the gateways finish their requests. Return the signal that decided the end."""
    for gateway in gateways:
        gateway.process.terminate()
    others = [child for child in children.started if child not in gateways]
    deadline = time.monotonic() + timeout + GRACE
    while any(gateway.running for gateway in gateways):
        _raise_if_any_ended(others)
        if (left := deadline - time.monotonic()) <= 0:
            break
        stop = signals.wait(min(left, 60))  # select() refuses a very long timeout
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
    """A worker killed under its progress bar leaves half a line, and the cursor hidden."""
    if sys.stderr.isatty():
        with contextlib.suppress(OSError):  # after SIGHUP the terminal is gone
            os.write(sys.stderr.fileno(), CLEAR_LINE_AND_SHOW_CURSOR)


def _announce(settings: Settings, address: tuple[str, int], healthy: threading.Event) -> None:
    while not _is_healthy(*address):
        time.sleep(HEALTH_INTERVAL)
    healthy.set()
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info("Serving %s at http://%s:%d", settings.model_name, host, settings.port)


def _is_healthy(host: str, port: int) -> bool:
    # http.client, unlike urllib, ignores proxy variables.
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=10)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
