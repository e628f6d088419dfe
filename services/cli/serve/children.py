"""Child processes that cannot outlive their parent, however it ends.

They live in a process group of their own. A terminal's Ctrl-C therefore reaches the parent alone,
which stops them in order. The group's leader is a shell that blocks on a pipe from the parent and
kills the group, grandchildren included, when the pipe closes. On Linux the kernel also kills each
child with its parent (exec_child.py), which covers a shell that was killed too.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import IO, Self

from sluice.services.cli.serve import exec_child

GUARD = ["/bin/sh", "-c", "read -r line; kill -s KILL 0"]


@dataclass(frozen=True)
class Child:
    """A child process, with the means to say why it ended."""

    name: str
    process: subprocess.Popen[bytes]
    last_words: Callable[[], str]  # its own account of why it ended, or ""
    _verdicts: list[str] = field(default_factory=list)

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def end(self, verdict: str) -> None:
        """Kill it, for a reason that `why_it_ended` will give."""
        self._verdicts.append(verdict)
        self.process.kill()

    def why_it_ended(self) -> str:
        code = self.process.returncode
        who = f"The {self.name} (pid {self.process.pid})"
        if self._verdicts:
            return f"{who} {self._verdicts[0]}."
        if code == -signal.SIGKILL:
            return (
                f"{who} was killed by SIGKILL. Unless someone sent that, the machine ran out of "
                "memory: free some, or try a smaller model or a lower --num-device-blocks."
            )
        if code < 0:
            return f"{who} was ended by signal {-code} ({signal.strsignal(-code)})."
        return (code and self.last_words()) or f"{who} exited with status {code}."


class Children:
    """A context that starts child processes, and kills those that still run when it ends."""

    def __enter__(self) -> Self:
        self.started: list[Child] = []
        self._guard = subprocess.Popen(
            GUARD, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
        )
        return self

    def __exit__(self, *exception: object) -> None:
        # The guard is reaped last, so the group's id cannot have passed to a stranger.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            for child in reversed(self.started):  # Redis last, so that nobody logs its loss
                child.process.kill()
            os.killpg(self._guard.pid, signal.SIGKILL)
        for child in self.started:
            child.process.wait()
        self._guard.communicate()

    def start(
        self,
        name: str,
        command: Sequence[str],
        variables: dict[str, str],
        last_words: Callable[[], str],
        *,
        pass_fds: Sequence[int] = (),
        output: IO[bytes] | None = None,
    ) -> Child:
        """Start a child. Call this on the main thread, as Linux kills it when this thread ends."""
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", exec_child.__file__, str(os.getpid()), *command],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=pass_fds,
            process_group=self._guard.pid,
        )
        self.started = [child for child in self.started if child.process.returncode is None]
        self.started.append(Child(name, process, last_words))
        return self.started[-1]
