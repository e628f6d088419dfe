"""What happens to a replica's requests, as calls to an observer. Tracing is one."""

from typing import Literal

from sluice.services.scheduler.request import Request
from sluice.shared.protocol.control import Control
from sluice.shared.protocol.messages import Admit, Result
from sluice.shared.protocol.transfers import Transfer, Transferred

QueueReason = Literal["new", "handoff", "preempted", "reset"]


class SchedulerObserver:
    """Ignores every event. A subclass overrides those that it wants."""

    def queued(self, request: Request, reason: QueueReason) -> None:
        """A request was accepted, or has lost its row."""

    def passed_over(self, request: Request) -> None:
        """A request could have a row, but waits for a prefix that is on its way."""

    def admitted(self, request: Request, admit: Admit, step: int) -> None:
        """A request has a row, from this step on."""

    def committed(self, result: Result) -> None:
        """A step's tokens have been added to their requests."""

    def ended(self, request: Request) -> None:
        """A request has left the replica, for whatever reason."""

    def followed(self, control: Control) -> None:
        """A control state has taken effect."""

    def transferred(self, transfer: Transfer, result: Transferred, awaited: bytes | None) -> None:
        """A transfer has ended. Requests may have waited for it, by the key `awaited`."""
