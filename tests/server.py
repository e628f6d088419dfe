"""The real `sluice` command as a process, for tests."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from sluice.services.cli.library.local_server import LocalServer, is_healthy, without_settings
from tests.support import wait_for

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
        return is_healthy(self.port)


def environment(extra=None):
    """This process's variables, less the developer's own Sluice settings."""
    return without_settings(os.environ) | as_text(extra)


def as_text(variables):
    return {name: str(value) for name, value in (variables or {}).items()}


@contextlib.contextmanager
def launched(*arguments, env=None, command=None, port=None):
    """Start `sluice ARGUMENTS` on a free port, in a process group of its own, as a shell would.

    `env` adds variables. `command` is a list that replaces the `sluice` of this environment.
    """
    arguments, command = [*map(str, arguments)], command and [*map(str, command)]
    with (
        tempfile.TemporaryDirectory() as cwd,
        LocalServer(arguments, as_text(env), port=port, command=command, cwd=cwd) as local,
    ):
        try:
            yield Server(local.process, local.port, local.log_path)
        finally:
            local.stop()
            print(local.log())  # pytest shows it if the test failed


@contextlib.contextmanager
def serving(model, *flags, env=None, command=None, port=None):
    """A healthy `sluice serve MODEL FLAGS`, with a temporary data folder."""
    with launched("serve", model, *flags, env=env, command=command, port=port) as server:
        server.wait_until_healthy()
        yield server
