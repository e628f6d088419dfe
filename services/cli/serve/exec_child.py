"""A script that asks Linux to kill this process when its parent dies, and then execs a command.

    python -I -S exec_child.py PARENT_PID PROGRAM [ARGUMENT ...]

`preexec_fn` could do the same, but it runs Python after a fork, which can deadlock if the parent
has threads. This imports only the standard library, so that it starts in milliseconds.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1


def main(parent_pid: int, command: list[str]) -> None:
    # Under `stty tostop`, a background group would be stopped for writing a log line.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:  # it died before the call above
        sys.exit(1)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"Cannot start {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
