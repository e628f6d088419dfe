"""Control state: what every replica should be doing. SQL holds it, and the gateways mirror it.

It describes a state and never a command, so a replica that misses a revision, or starts late, needs
only the newest one, and any gateway can finish what another began.
"""

from typing import Literal

import msgspec
from msgspec import Struct

Tier = Literal["device", "host", "store"]
MemoryTag = Literal["weights", "kv_cache"]  # of a worker's device memory
TIERS: tuple[Tier, ...] = ("device", "host", "store")
MEMORY_TAGS: tuple[MemoryTag, ...] = ("weights", "kv_cache")
PUSH = "push:"  # and then its id: the source of weights that a trainer has sent


class Weights(Struct, frozen=True):
    """The weights that an update has committed."""

    digest: str
    version: str
    source: str  # the folder or hub name that they came from, which may since have changed

    @property
    def is_pushed(self) -> bool:
        return self.source.startswith(PUSH)


class Adapter(Struct, frozen=True):
    """A LoRA adapter that a load has committed."""

    digest: str
    source: str


class CheckpointId(Struct, frozen=True):
    """The MODEL that a service was started on; see checkpoint_id.py."""

    model: str  # MODEL as it was given, for messages
    hub: str | None = None  # repository@revision
    digest: str | None = None  # of its tensors. None where the weights cannot be read
    served_name: str | None = None  # --served-model-name

    def matches(self, other: "CheckpointId") -> bool | None:
        """Whether two checkpoints are one, by the best evidence that both have. None if none."""
        if self.digest and other.digest:
            return self.digest == other.digest
        if self.hub and other.hub:
            return self.hub == other.hub
        if self.served_name and other.served_name:
            return self.served_name == other.served_name
        return True if self.model == other.model else None


class Preparation(Struct, frozen=True):
    """What an operation needs before it can commit. Taking this away undoes all of it."""

    operation: str
    shut_gate: bool = False
    drain: bool = False  # finish the requests that were accepted, and queue new ones
    stage: str | None = None  # a checkpoint to load beside the serving weights, or a push to seal
    asleep: tuple[MemoryTag, ...] | None = None  # what stays asleep, as the rest is taken back
    adapter: str | None = None  # the source of an adapter to copy and check


class Control(Struct, frozen=True, kw_only=True):
    """The state that every replica is to be in: its weights, its pauses and its last clears."""

    database: str = ""  # revisions of two databases cannot be compared
    revision: int = 0
    epoch: int = 0  # of the gate
    generation: int = 0  # part of every block's key
    # For each thing that is done once, the revision that last asked for it.
    cleared: dict[Tier, int] = {}
    recomputed: int = 0  # running requests lose their KV
    aborted: int = 0
    transfers_paused: bool = False
    paused: bool = False
    asleep: tuple[MemoryTag, ...] = ()
    sleep_level: int = 1
    weights: Weights | None = None  # None: those that the worker started with
    preparing: Preparation | None = None
    origin: str | None = None  # the digest that a worker must start with, until an update
    updated_model: CheckpointId | None = None  # the MODEL that `weights` took the place of
    drained: int = 0  # the revision of a pause that waited for requests; later stages finish them
    keeps_kv: bool = False  # in this pause, running requests keep their KV across an update
    updated: int = 0  # the revision of the last weight update
    adapters: dict[str, Adapter] = {}  # by name
    preloaded: dict[str, str] = {}  # the sources of those --lora-modules that have been loaded once

    @property
    def gate_is_open(self) -> bool:
        held = self.preparing is not None and self.preparing.shut_gate
        return not (held or self.transfers_paused or self.asleep)


class Prepared(Struct, frozen=True):
    """A replica's answer to a Preparation."""

    operation: str
    digest: str | None = None  # of the staged weights, or adapter
    error: str | None = None
    is_missing: bool = False  # the adapter's files are not there, or not yet


def decode_control(data: bytes | None) -> Control | None:
    return None if data is None else msgspec.msgpack.decode(data, type=Control)
