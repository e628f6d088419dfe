"""Attachments: what a worker must have loaded before it admits a request.

Grammars, LoRA adapters and images load beside the step loop, and stay until they are unloaded:

    scheduler ── Load ──▶ worker ── Loaded ──▶ scheduler ── Admit, ..., Unload ──▶ worker
        └── Wanted ──▶ gateway ── Content ──▶ worker

Only an image takes the second line. Its bytes stay in the gateway until a worker lacks them. Once
they are there, plans have the worker encode it: see `Plan.encode`.
"""

from typing import Literal

from msgspec import Struct

AttachmentKind = Literal["grammar", "adapter", "image"]


class Attachment(Struct, frozen=True, array_like=True):
    """An adapter or an image of a request. The KV from `start` on depends on it."""

    kind: AttachmentKind
    digest: str
    start: int = 0
    end: int | None = None  # the first position that is computed without it; None for an adapter
    size: int = 1  # in the units of its kind's room; see Capacity
    shape: tuple[int, ...] = ()  # an image's grid


class TileWork(Struct, frozen=True, array_like=True):
    """What encoding an image costs, for each of its tokens and for each pair of them."""

    linear: float = 0.0
    quadratic: float = 0.0

    def of(self, tokens: int) -> float:
        return (self.linear + self.quadratic * tokens) * tokens


class Load(Struct, tag=True, array_like=True):
    """Load an attachment off the step loop, answer Loaded, and keep it until Unload or Reset."""

    incarnation: str
    id: int
    kind: AttachmentKind
    source: str  # a grammar's text, or else a digest
    tenant: str = ""  # of the request that first needs it
    size: int = 1
    shape: tuple[int, ...] = ()

    @property
    def awaits_content(self) -> bool:
        return self.kind == "image"


class Wanted(Struct, array_like=True):
    """Asks a request's gateway to send a Content."""

    request: str
    digest: str
    incarnation: str
    id: int


class Content(Struct, tag=True, array_like=True):
    """The bytes for a Load. They follow it in the worker's inbox, and may follow its Unload."""

    incarnation: str
    id: int
    data: bytes


class Advance(Struct, tag=True, array_like=True):
    """Feed tokens to a grammar that one request has to itself, make its next mask off the step
    loop, and answer Loaded. Its row draws under that mask."""

    incarnation: str
    id: int
    tokens: list[int]  # of the output, since the last Advance


class Loaded(Struct, tag=True, array_like=True):
    """The worker's answer to a Load or an Advance."""

    incarnation: str
    id: int
    error: str | None = None
    cpu_time: float = 0.0


class Unload(Struct, tag=True, array_like=True):
    """Drop an attachment, loaded or not."""

    id: int
