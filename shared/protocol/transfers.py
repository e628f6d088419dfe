"""What a scheduler and its transfer service say to each other.

device pool ──save──▶ host pool ──write──▶ store
            ◀──load──           ◀──read───       (a probe counts the keys that the store has)

A handoff is a pull from another replica's device pool, or its export and then an import.
"""

from typing import Literal

from msgspec import Struct

from sluice.shared.process import Process
from sluice.shared.protocol.version import PROTOCOL_VERSION

TransferKind = Literal["save", "load", "write", "read", "probe", "pull", "export", "import"]
Way = Literal["direct", "store"]  # of a handoff
Outcome = Literal["done", "skipped", "failed"]

PATIENCE_SECONDS = 2  # after this, a request stops waiting, and an unused ticket is revoked
OFFER_SECONDS = 30  # for which a prefill replica keeps KV, while the decode replica has no room


class PoolHandle(Struct, frozen=True):
    """How another process on the machine maps a worker's KV pool.

    With several ranks, a block is in `parts` equal parts, and each rank's pool has one of them.
    Where the parts are fewer than the ranks, neighbouring ranks have the same one.
    """

    id: str
    device: Literal["cpu", "cuda"]
    handle: bytes
    num_blocks: int
    block_bytes: int
    other_handles: tuple[bytes, ...] = ()  # of the ranks after the first
    parts: int = 1

    @property
    def handles(self) -> tuple[bytes, ...]:
        return self.handle, *self.other_handles

    @property
    def part_bytes(self) -> int:
        return self.block_bytes // self.parts


class Assignment(Struct, frozen=True):
    """What the scheduler wants of the transfer service, which echoes the id once it is so."""

    id: str = ""
    pool: PoolHandle | None = None  # None: let go of the pool
    purge: int = 0  # the revision of a clear for which the store has yet to be emptied


class TransferStatus(Struct, frozen=True):
    """The transfer service's heartbeat."""

    process: Process
    has_store: bool
    assignment: str = ""
    pool: str | None = None  # the id of the pool that it has mapped
    slots: int = 0  # blocks of host memory, numbered from 1. It rises as the pool is pinned
    slot_bytes: int = 0
    protocol: int = PROTOCOL_VERSION


class Transfer(Struct, frozen=True):
    """One Celery task. Its lists are parallel, and each kind uses those that it needs."""

    ticket: str  # good for one delivery
    kind: TransferKind
    epoch: int
    pool: str
    holder: Process  # the one transfer service whose host pool the slots are in
    keys: list[bytes]
    blocks: list[int]
    slots: list[int]
    source: tuple[PoolHandle, list[int]] | None = None  # of a pull: the other pool and its blocks
    trace: str = ""  # a traceparent, if a traced request waits for it
    used: list[bytes] = []  # of a write: entries to mark as used, each before those that follow it
    samples: list[bytes] = []  # of a probe: further keys, each of which may be there or not


class Transferred(Struct, tag=True, array_like=True):
    """The end of a transfer. After it, the task touches no memory."""

    ticket: str
    outcome: Outcome
    count: int = 0  # of its blocks, from the first
    seconds: float = 0.0
    found: list[int] = []  # of a probe: the indices of the samples that the store has


class Offer(Struct, frozen=True):
    """A request has its first token, and its prompt's KV waits for a decode replica."""

    request: str
    replica: str
    way: Way | None = None  # None: there is no KV to be had
    root: bytes = b""  # of its block keys, which stands for the weights and the layout
    epoch: int = 0
    pool: PoolHandle | None = None  # these two are for a direct copy
    blocks: list[int] = []
    length: int = 0  # of the prefix, in full blocks


class Release(Struct, tag=True, array_like=True):
    """From the decode replica, which has no more use for an Offer."""

    request: str
    replica: str  # the sender


class Released(Struct, tag=True, array_like=True):
    """The prefill replica's answer to a Release."""

    request: str
    was_held: bool  # until the Release came, so that what was copied before it is sound
