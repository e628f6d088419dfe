"""How a weight push crosses Redis: a call from a gateway to each worker, and each rank's report.

The workers hold the state of a push, so any gateway can make its next call. No scheduler is
involved, and no operation is running, until the push has ended and is to be committed.
"""

from typing import Literal

from msgspec import Struct

from sluice.shared.protocol.pushes import PushOrder

PushAction = Literal[
    "send",  # an order with no tensors. It calls off any push
    "open",  # begin a push, in place of any other
    "receive",  # tensors for the open push
    "bucket",  # likewise, but with none open it begins one, which ends once it is whole
    "end",  # the open push has sent all
    "settle",  # likewise, but it is no error if none is open
    "fail",  # a replica has failed an earlier call, so its push is off on all
]


class PushCall(Struct, frozen=True):
    """One step of a push, for every rank of one worker."""

    id: str  # a push has the id of the call that began it
    action: PushAction
    seconds: float  # for this call, and then for the next to come
    first_rank: int = 0  # of this worker, among the ranks of all replicas
    order: PushOrder | None = None
    partial: bool = False
    version: str | None = None
    abort: bool = False
    failed: tuple[str, str] | None = None  # for "fail": that call, and its error


class PushProgress(Struct, frozen=True):
    """Where a worker's push stands after a call. All replicas must agree on it."""

    push: str | None = None
    has_ended: bool = False  # it is ready to be committed, with these:
    version: str | None = None
    abort: bool = False


class PushReport(Struct, frozen=True):
    """One rank's answer to a PushCall."""

    call: str
    progress: PushProgress | None = None  # from rank 0 alone
    error: str | None = None
    code: Literal["bad_push", "no_push"] = "bad_push"
