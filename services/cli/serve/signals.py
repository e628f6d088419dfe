"""Signals as a queue, so that the supervisor acts on them between its steps and never inside."""

import os
import select
import signal


def exit_at_once_on_signals() -> None:
    """Exit on a signal without waiting for download threads. For use before any child."""
    for number in _stop_signals():
        signal.signal(number, lambda number, _: os._exit(exit_status(number)))


def exit_status(number: int) -> int:
    """The exit status after a stop signal: 0 for SIGTERM, and else the shell's convention."""
    return 0 if number == signal.SIGTERM else 128 + number


class SignalQueue:
    """Collects the signals that stop a server, and wakes its reader when a child ends."""

    def __init__(self) -> None:
        self._reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)  # Python writes each signal's number to it
        for number in [*_stop_signals(), signal.SIGCHLD]:
            signal.signal(number, lambda *_: None)

    def wait(self, timeout: float | None = None) -> int | None:
        """Return the next stop signal, or None if a child ended or the time passed."""
        if not select.select([self._reader], [], [], timeout)[0]:
            return None
        (number,) = os.read(self._reader, 1)
        return number if number in _stop_signals() else None


def _stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM] + ([] if under_nohup else [signal.SIGHUP])
