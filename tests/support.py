"""Small tools for tests: system programs, a Redis, ports, processes and waiting."""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from sluice.services.cli.library.local_server import free_port as free_port

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPER_VOICES, VOICE = "rhasspy/piper-voices", "en_US-ljspeech-medium"
DATA = Path(__file__).parent / "data"


def missing(reason):
    """Skip a test that this machine cannot run. CI must run them all, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def wait_for(condition, what, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def still_running(processes):
    """The processes that are alive and no zombies.

    An orphan stays a zombie where pid 1 reaps nothing, but it holds no resources.
    """
    running = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def kill(*processes):
    """SIGKILL them, and wait: for some milliseconds a killed process still looks alive."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: not still_running(processes), "the killed to end")


def suspend(*processes):
    """SIGSTOP them, and wait: their threads go on until one of them has taken the signal."""
    for process in processes:
        process.suspend()
    wait_for(lambda: all(p.status() == psutil.STATUS_STOPPED for p in processes), "them to stop")


def _listens(path):
    """A socket's file exists a moment before it takes connections."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@contextlib.contextmanager
def running_redis(path=None):
    """Yield the URL of an empty Redis, which is killed afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        path = path or Path(folder) / "redis.sock"
        path.unlink(missing_ok=True)
        command = [need_program("redis-server"), "--port", "0", "--unixsocket", path, "--save", ""]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
            try:
                wait_for(lambda: _listens(path), "Redis to listen")
                yield f"unix://{path}"
            finally:
                server.kill()


@contextlib.contextmanager
def running_postgres(port=None, address="127.0.0.1"):
    """Yield the URL of an empty PostgreSQL, on a private socket. On `port`, it wants a password."""
    found = shutil.which("postgres") or max(
        Path("/usr/lib/postgresql").glob("*/bin/postgres"), default=None
    )
    programs = Path(found or missing("postgresql is not installed")).resolve().parent
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # it refuses to run as root
            options["user"] = pwd.getpwnam("nobody").pw_uid
            os.chown(folder, options["user"], -1)
        create = [programs / "initdb", "-D", "data", "-U", "sluice", "-A", "trust", "--no-sync"]
        create += ["--auth-host=scram-sha-256"]
        subprocess.run([*create, "-E", "UTF8", "--no-locale"], check=True, **options)
        command = [programs / "postgres", "-D", "data", "-k", folder, "-h", "", "-F"]
        command += ["-h", address, "-p", str(port)] if port else []
        with Path(folder, "data", "pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet scram-sha-256\n")
        probe = [programs / "pg_isready", "-q", "-h", folder, "-U", "sluice", "-d", "postgres"]
        probe += ["-p", str(port)] if port else []
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as server:
            try:
                wait_for(lambda: subprocess.call(probe) == 0, "PostgreSQL to listen")
                yield f"postgresql://sluice@/postgres?host={folder}" + (
                    f"&port={port}" if port else ""
                )
            finally:
                server.send_signal(signal.SIGQUIT)
