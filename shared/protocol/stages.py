"""What crosses Redis between a gateway and the later stages of a pipeline, and under which keys.

    gateway ── Add, Chunk, Drop ──────▶ stage
    gateway ◀── Made, Failed, Lost ──── stage

A stage answers each Chunk with one Made, which the gateway passes to the next stage or the client.
The gateway keeps a chunk until then, so a stage holds nothing that must last: after any loss, the
unanswered chunks go out again as a new attempt, and answers to an older one are ignored.
"""

from msgspec import Struct

from sluice.shared.protocol.version import PROTOCOL_VERSION

Params = dict[str, str | float]  # what the client chose: `voice` and `speed`

GATEWAYS = "sluice:stages:gateways"  # a set; those with a lease are alive
LEASE_SECONDS = 10


def members_key(stage: str) -> str:
    """A set of replica ids; those with a status are alive."""
    return f"sluice:stage:{stage}:members"


def status_key(stage: str, replica: str) -> str:
    return f"sluice:stage:{stage}:{replica}:status"


def inbox_key(incarnation: str) -> str:
    """A list of ToStage messages."""
    return f"sluice:stages:{incarnation}:chunks"


def answers_key(gateway: str) -> str:
    """A list of FromStage messages, and of the AbortNamed of admins."""
    return f"sluice:stages:gateway:{gateway}:answers"


def lease_key(gateway: str) -> str:
    """Without it, stages drop the gateway's requests."""
    return f"sluice:stages:gateway:{gateway}:alive"


class Add(Struct, tag=True, array_like=True):
    """Announces a request to a stage, ahead of its chunks. It replaces an earlier attempt."""

    request: str
    attempt: int
    gateway: str
    revision: int = 0  # of the control state, when the request came
    start: int = 0  # the index of the attempt's first chunk
    prewarm: bytes | None = None  # a packed payload, on the first attempt alone
    trace: str = ""  # a W3C traceparent
    tenant: str = ""  # the id of its API key. Tenants share a stage's time evenly


class Chunk(Struct, tag=True, array_like=True):
    """The next part of a request's input."""

    request: str
    attempt: int
    index: int
    data: bytes  # the last chunk may be empty
    last: bool = False
    params: Params | None = None  # on the attempt's first chunk


class Drop(Struct, tag=True, array_like=True):
    """Ends a request, with no answer. Dropping one that has ended does nothing."""

    request: str


class Answer(Struct, tag=True, array_like=True):
    """What every answer of a stage names: the request, its attempt and the stage."""

    request: str
    attempt: int
    stage: str


class Made(Answer):
    """A stage's output for one chunk."""

    index: int
    data: bytes


class Failed(Answer):
    """Says that a stage has failed a request, and why."""

    message: str


class Lost(Answer):
    """The stage has let the request go, as a chunk or its gateway went missing. Send it again."""


class StageStatus(Struct):
    """A heartbeat. It expires, so a stage without one is dead or stalled."""

    instance: str  # new with each process
    incarnation: str  # new whenever the process forgets its requests
    pid: int
    requests: int = 0
    voices: list[str] | None = None  # those that it takes. None: it has no opinion
    presence: str = ""  # a channel; see presence.py
    leaving: bool = False  # it was told to stop, so its exit is no death
    protocol: int = PROTOCOL_VERSION

    @property
    def process(self) -> str:
        return self.instance


ToStage = Add | Chunk | Drop
FromStage = Made | Failed | Lost
