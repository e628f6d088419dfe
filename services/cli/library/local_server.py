"""The `sluice` command as a child process on a loopback port, for `LLM` and for the tests."""

import contextlib
import http.client
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from sluice.shared.errors import SluiceError

TETHERED = (sys.executable, "-P", "-m", "sluice.services.cli.library.tethered")
HOST = "127.0.0.1"
HEALTH_INTERVAL = 0.1
STOP_SECONDS = 15
LAST_WORDS = 4000  # characters of the log that an error quotes


class LocalServer:
    """Runs `sluice ARGUMENTS` until it is closed or collected, or this program ends.

    Its data and its log are in a temporary folder. It has a session of its own, so that Ctrl-C
    interrupts a call and leaves the model loaded. `command` replaces this environment's `sluice`.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        *,
        port: int | None = None,
        command: Sequence[str] | None = None,
        cwd: str | None = None,
    ) -> None:
        self.port = port or free_port()
        self.url = f"http://{HOST}:{self.port}"
        scratch = tempfile.mkdtemp(prefix="sluice-")
        self.log_path = Path(scratch) / "log"
        self._read = 0
        command = command or [*TETHERED, str(os.getpid()), scratch]
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*command, *arguments, "--port", str(self.port)],
                env=without_settings(os.environ) | {"XDG_DATA_HOME": scratch, **variables},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _remove, self.process, scratch, os.getpid())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def stop(self) -> None:
        """End the process, and keep its log."""
        _stop(self.process)

    def log(self) -> str:
        """All that it has written to stdout and stderr."""
        return self.log_path.read_text(errors="replace")

    def read_new_log(self) -> str:
        """The whole lines that it has written since the last call, a progress bar's included."""
        with self.log_path.open("rb") as log:
            log.seek(self._read)
            new = log.read()
        new = new[: max(new.rfind(b"\n"), new.rfind(b"\r")) + 1]
        self._read += len(new)
        return new.decode(errors="replace")

    def check_running(self) -> None:
        """Raise with the server's own words if it has ended."""
        if (status := self.process.poll()) is not None:
            _, found, error = f"\n{self.log()}".rpartition("\nError: ")
            why = error if found else error[-LAST_WORDS:]
            raise SluiceError(f"Sluice exited with status {status}: {why.strip()}")

    def wait_until_healthy(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        while not self.is_healthy():
            meanwhile()
            self.check_running()
            time.sleep(HEALTH_INTERVAL)

    def is_healthy(self) -> bool:
        return is_healthy(self.port)


def is_healthy(port: int) -> bool:
    # http.client, unlike urllib, ignores proxy variables.
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=1)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def without_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """Leave out SLUICE_ variables, which may name a deployment's Redis, database or keys."""
    return {
        name: value for name, value in variables.items() if not name.upper().startswith("SLUICE_")
    }


def free_port() -> int:
    """Find a free port, and leave it in TIME_WAIT, so that it is dealt to nobody else."""
    with socket.create_server((HOST, 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return probe.getsockname()[1]


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    process.kill()
    process.wait()


def _remove(process: subprocess.Popen[bytes], scratch: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a fork's exit must leave its parent's server alone
        _stop(process)
        shutil.rmtree(scratch, ignore_errors=True)
