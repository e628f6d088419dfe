"""The real `sluice` command as a process, for tests."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support import free_port, wait_for

SLUICE = (sys.executable, "-m", "sluice.services.cli")
START_TIMEOUT = 180


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log_path: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @functools.cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def log(self):
        """All that it has written to stdout and stderr."""
        return self.log_path.read_text(errors="replace")

    def metric(self, name):
        """A sample of /metrics, by its full name, summed over its labels."""
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=30) as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
        values = [s.value for family in families for s in family.samples if s.name == name]
        assert values, f"/metrics has no {name}"
        return sum(values)

    def wait_until_healthy(self):
        def settled():
            return self.process.poll() is not None or self.is_healthy()

        try:
            wait_for(settled, "/health", START_TIMEOUT)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.log()}") from None
        assert self.process.poll() is None, f"exit status {self.process.returncode}:\n{self.log()}"

    def is_healthy(self):
        try:
            with urllib.request.urlopen(f"{self.url}/health", timeout=1):
                return True
        except OSError:
            return False


def environment(extra=None):
    """This process's variables, less the developer's own Sluice settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SLUICE_")}
    return kept | {name: str(value) for name, value in (extra or {}).items()}


def _default_signals():
    """Restore SIGINT and SIGHUP.

    A suite run under nohup, or in the background, would pass these on as ignored.
    """
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def launched(*arguments, env=None, command=None, port=None):
    """Start `sluice ARGUMENTS` on a free port, in a process group of its own, as a shell would.

    `env` adds variables. `command` is a list that replaces the `sluice` of this environment.
    """
    port = port or free_port()
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder) / "log"
        with log_path.open("ab") as log:
            process = subprocess.Popen(
                [*map(str, command or SLUICE), *map(str, arguments), "--port", str(port)],
                env=environment({"XDG_DATA_HOME": folder} | (env or {})),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_default_signals,
            )
        server = Server(process, port, log_path)
        try:
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()
            process.wait()
            print(server.log())  # pytest shows it if the test failed


@contextlib.contextmanager
def serving(model, *flags, env=None, command=None, port=None):
    """A healthy `sluice serve MODEL FLAGS`, with a temporary data folder."""
    with launched("serve", model, *flags, env=env, command=command, port=port) as server:
        server.wait_until_healthy()
        yield server
