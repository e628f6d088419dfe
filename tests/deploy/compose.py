"""The compose file's services as plain processes, for a machine with no Docker engine.

Each runs its own command, environment and health check, as `docker-compose config` resolves them.
Only what a container would give it is replaced: its volumes' paths, and its peers' addresses.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from graphlib import TopologicalSorter
from pathlib import Path

from tests.server import environment
from tests.support import free_port, need_program, running_postgres, wait_for

ROOT = Path(__file__).parents[2]
CPU, GPU = ["docker-compose.yml"], ["docker-compose.yml", "docker-compose.gpu.yml"]


def read_services(files, dotenv="", profiles=()):
    """Read the compose files' services, from a copy, so that a developer's .env has no say."""
    with tempfile.TemporaryDirectory() as folder:
        for name in files:
            shutil.copy(ROOT / name, folder)
        Path(folder, ".env").write_text(dotenv)
        flags = [f"--file={name}" for name in files] + [f"--profile={name}" for name in profiles]
        command = [need_program("docker-compose"), *flags, "config", "--format", "json"]
        done = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout.replace("$$", "$").replace(folder, str(ROOT)))["services"]


def is_ours(service):
    return service.get("image", "").startswith("sluice:")


class Stack(contextlib.ExitStack):
    def __init__(self, folder, collector_url, dotenv):
        super().__init__()
        self.folder, self.services = folder, read_services(CPU, dotenv)
        self.port, redis, self._postgres_port = free_port(), free_port(), free_port()
        self.processes = {}
        self._replacements = {
            "redis:6379": f"127.0.0.1:{redis}",
            "6379": str(redis),
            "postgres:5432": f"127.0.0.1:{self._postgres_port}",
            "http://collector:4318": collector_url,
            "8000": str(self.port),
            "/opt/sluice": str(ROOT / "deploy"),
            "/secrets": f"{folder}/secrets",
            "/data": f"{folder}/data",
        }

    def up(self):
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        wanted = [name for name, service in self.services.items() if is_ours(service)]
        wanted += ["redis", "postgres"]
        for name in filter(wanted.__contains__, TopologicalSorter(needs).static_order()):
            for other, need in needs[name].items():
                if need["condition"] == "service_completed_successfully":
                    assert self.processes[other].wait() == 0
                elif need["condition"] == "service_healthy" and other != "postgres":
                    self.wait_until_healthy(other)
            self._start_postgres() if name == "postgres" else self.start(name)
        for name in self.processes.keys() - {"secrets"}:
            self.wait_until_healthy(name)

    def start(self, name):
        command = [self._local(word) for word in self.services[name]["command"]]
        command += ["--bind", "127.0.0.1"] if name == "redis" else []
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, **self._context(name))
        self.processes[name] = self.enter_context(process)
        self.callback(process.kill)

    def exec(self, name, *command):
        """Run a command in a service's environment, as `docker compose exec` does."""
        command = [self._local(word) for word in command]
        return subprocess.run(command, capture_output=True, text=True, **self._context(name))

    def is_healthy(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        shell = ["sh", "-c"] if kind == "CMD-SHELL" else []
        return self.exec(name, *shell, *command).returncode == 0

    def wait_until_healthy(self, name):
        process = self.processes[name]
        wait_for(lambda: process.poll() is not None or self.is_healthy(name), name, 180)
        assert process.poll() is None, self.log(name)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _start_postgres(self):
        """What the image's entry point makes of these three variables."""
        given = self.services["postgres"]["environment"]
        password = Path(self._local(given["POSTGRES_PASSWORD_FILE"])).read_text()
        url = self.enter_context(running_postgres(self._postgres_port))
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"ALTER ROLE {given['POSTGRES_USER']} PASSWORD '{password}'")
            connection.execute(f"CREATE DATABASE {given['POSTGRES_DB']}")

    def _context(self, name):
        given = self.services[name].get("environment", {})
        mounted = [volume["target"] for volume in self.services[name].get("volumes", [])]
        for value in given.values():
            assert not value.startswith(("/secrets", "/data")) or value.startswith(tuple(mounted))
        own = {variable: self._local(value) for variable, value in given.items()}
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return {"cwd": self.folder, "env": environment(own | {"PATH": path})}

    def _local(self, text):
        pattern = "|".join(rf"(?<![\w/]){re.escape(old)}\b" for old in self._replacements)
        return re.sub(pattern, lambda found: self._replacements[found[0]], text)
