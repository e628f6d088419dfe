"""Running one service in this process, started by hand or by the supervisor."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator
from functools import partial

from sluice.services.cli.process_setup import allow_many_sockets, configure_logging
from sluice.services.cli.serve.listeners import open_listeners
from sluice.shared.bus.connection import REDIS_DOWN, connect
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from sluice.shared.telemetry.roster import on_roster


def run_gateway(
    settings: Settings, error_fd: int | None, listen_fd: int | None, run_id: str | None
) -> None:
    with _service("gateway", settings, error_fd):
        allow_many_sockets()
        if listen_fd is None:
            (listener,) = open_listeners(settings.host, settings.port, 1)
        else:
            listener = socket.socket(fileno=listen_fd)
        from sluice.services.gateway.service import run

        run(settings, listener, run_id)


def run_scheduler(settings: Settings, error_fd: int | None) -> None:
    with _service("scheduler", settings, error_fd):
        from sluice.services.scheduler.service import run

        run(settings)


def run_worker(
    settings: Settings, error_fd: int | None, rank: int | None = None, link_fds: str | None = None
) -> None:
    with _service("worker", settings, error_fd):
        from sluice.services.worker.service import follow, run

        if settings.tensor_parallel_size == 1:
            return run(settings)
        from sluice.services.cli.serve.ranks import following, leading

        os.environ.setdefault("GLOG_minloglevel", "1")  # or Paddle tells of each connection
        if rank and link_fds:
            logging.getLogger().setLevel(logging.ERROR)  # rank 0 speaks for all
            return follow(settings, following(settings, rank, link_fds))
        with leading(settings, partial(_report, error_fd)) as group:
            run(settings, group)


def run_cache_transfer(settings: Settings, error_fd: int | None) -> None:
    with _service("transfer", settings, error_fd):
        from sluice.services.cache_transfer.service import run

        run(settings)


def run_stage(settings: Settings, error_fd: int | None, name: str | None) -> None:
    with _service("stage", settings, error_fd):
        from sluice.services.stages.service import run

        run(settings, name)


@contextlib.contextmanager
def _service(name: str, settings: Settings, error_fd: int | None) -> Iterator[None]:
    configure_logging(name, settings.log_format)
    try:
        client = connect(settings.redis_url)  # fail before the slow imports and the weights
        service = "cache-transfer" if name == "transfer" else name
        listed = on_roster(client, service, None if name == "gateway" else settings.replica_id)
        try:
            with listed if error_fd is None else contextlib.nullcontext():  # else it is supervised
                yield
        except REDIS_DOWN as error:
            raise SluiceError(f"The {name} lost its connection to Redis: {error}") from error
    except SluiceError as error:
        if error_fd is None:
            raise
        # Several children often meet the same problem. The supervisor prints it once.
        _report(error_fd, str(error))
        raise SystemExit(1) from error


def _report(error_fd: int | None, problem: str) -> None:
    if error_fd is None:
        print(f"Error: {problem}", file=sys.stderr, flush=True)
    else:
        os.write(error_fd, problem.encode(errors="replace"))
