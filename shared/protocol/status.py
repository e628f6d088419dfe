"""A replica's heartbeat, which its scheduler publishes for the gateways and its own services."""

from msgspec import Struct, field

from sluice.shared.protocol.control import CheckpointId, Prepared
from sluice.shared.protocol.messages import Capacity, Role
from sluice.shared.protocol.transfers import Assignment
from sluice.shared.protocol.version import PROTOCOL_VERSION


class ReplicaLoad(Struct):
    """The requests that a replica has, by which gateways balance."""

    running: int = 0
    waiting: int = 0
    room: int | None = None  # the most requests that it takes


class ControlProgress(Struct):
    """How far a replica has followed the control state, which admin operations wait for."""

    follows: int | None = None  # the control revision in effect
    revision: int = 0  # the one that it acknowledges: its worker and transfer service follow it too
    prepared: Prepared | None = None
    paused: bool = False
    sleeping: bool = False
    weight_version: str | None = None


class TransferSetup(Struct):
    """What the replica's transfer service is to map, and which handoffs it could make."""

    assignment: Assignment = Assignment()
    machine: str = ""  # where its pool can be mapped. Empty while it can hand nothing off
    has_store: bool = False


class ReplicaStats(Struct):
    """Figures for /metrics and /admin/status. No decision rests on them."""

    pids: dict[str, int | None] = {}
    used_blocks: int = 0  # held by requests, or by steps in flight
    cached_blocks: int = 0  # free, but still holding a prefix
    host_blocks: tuple[int, int, int] = (0, 0, 0)  # total, used and cached
    lost_blocks: int = 0  # evicted before the next tier had a copy
    preemptions: int = 0
    non_finite: int = 0  # requests that failed because their logits were not finite
    steps: int = 0
    step_tokens: int = 0  # of all those steps, drafts aside
    gpu_time: float = 0.0
    starved_time: float = 0.0
    drafts_run: int = 0
    drafts_kept: int = 0
    moved: dict[str, tuple[int, float]] = {}  # bytes and seconds, by kind of transfer
    outcomes: dict[str, int] = {}  # transfers, by how they ended
    handoffs: dict[str, int] = {}  # those that it took, by way or "recomputed"


class ReplicaStatus(Struct):
    """Who a replica is, and whether it may serve. One whose status expires is dead or stalled."""

    replica: str
    # New whenever the scheduler starts over: its requests are then lost. It is named apart on the
    # wire, so that gateways from before protocol versions cannot read this status.
    instance: str = field(name="run")
    ready: bool  # a worker is up and has answered the last Reset
    capacity: Capacity | None  # None until the first worker is up
    protocol: int = PROTOCOL_VERSION
    problem: str | None = None  # why it must be kept out, as its worker is of another version
    process: str = ""  # the scheduler's id, which outlasts an instance
    presence: str = ""  # a channel; see presence.py
    role: Role = "mixed"
    draining: bool = False  # it takes no new request, and will soon be gone
    deaths: int = 0  # of workers, under this scheduler process
    model: str = ""  # its config's fingerprint
    origin: str | None = None  # the digest of its weights, unless they came by an update
    lacks_weights: bool = False  # the committed ones were pushed, and its worker has no copy
    checkpoint: CheckpointId | None = None  # the MODEL that its worker was started on
    deterministic: bool = False  # whether its worker is
    arithmetic: str = ""  # a digest of its KV fingerprint: equal where a request's bits are

    load: ReplicaLoad = field(default_factory=ReplicaLoad)
    control: ControlProgress = field(default_factory=ControlProgress)
    transfers: TransferSetup = field(default_factory=TransferSetup)
    stats: ReplicaStats = field(default_factory=ReplicaStats)
