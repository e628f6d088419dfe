"""Naming a process so that another can tell for certain that it has exited."""

import os
import socket
from pathlib import Path
from typing import Self

import psutil
from msgspec import Struct


class Process(Struct, frozen=True):
    """A process's id, start time and namespace, which together are never used again."""

    pid: int
    started: str  # tells it from a later process with the same pid
    namespace: str  # where the pid means something

    @classmethod
    def current(cls) -> Self:
        return cls(os.getpid(), _start_time(os.getpid()), _namespace())

    def has_exited(self) -> bool:
        """True if the process is certainly gone. False if that cannot be seen from here."""
        if self.namespace != _namespace():
            return False
        try:
            if _start_time(self.pid) != self.started:
                return True
            process = psutil.Process(self.pid)
            # A process is a zombie once its first thread has gone, which others may outlast.
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            return True
        except (psutil.Error, OSError):
            return False


def _start_time(pid: int) -> str:
    if psutil.LINUX:  # ticks since boot: psutil's figure moves when the clock is set
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return str(psutil.Process(pid).create_time())


def _namespace() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()
