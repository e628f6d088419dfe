"""Runs the `sluice` command until the program that started it has gone, however that ends.

    python -m sluice.services.cli.library.tethered PARENT_PID SCRATCH_FOLDER ARGUMENT...

It watches its parent's pid. A pipe would be held open by that program's forks, and Linux's
parent-death signal comes when the starting thread ends, not the program.
"""

import os
import shutil
import signal
import sys
import threading
import time

from sluice.services.cli.main import main

WATCH_INTERVAL = 0.2


def die_with(parent_pid: int, scratch: str) -> None:
    while os.getppid() == parent_pid:
        time.sleep(WATCH_INTERVAL)
    shutil.rmtree(scratch, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGKILL)  # which takes a supervisor's children too


if __name__ == "__main__":
    parent_pid, scratch = int(sys.argv.pop(1)), sys.argv.pop(1)
    threading.Thread(target=die_with, args=(parent_pid, scratch), daemon=True).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    main()
