"""The attachments that the worker has been told to hold, whatever their kind.

first use ─▶ queued ──Load──▶ loading ──Loaded──▶ ready ──unused, oldest: Unload──▶ gone
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from sluice.services.scheduler.request import Request
from sluice.shared.protocol.attachments import Advance, AttachmentKind, Load, Unload

Order = Load | Advance | Unload


@dataclass(eq=False)
class Resident:
    """One attachment in the worker, or on its way there, and the requests that use it."""

    id: int
    kind: AttachmentKind
    key: Hashable  # by which other requests find it
    source: str
    tenant: str
    size: int
    state: Literal["queued", "loading", "advancing", "ready"] = "queued"
    users: dict[str, Request] = field(default_factory=dict)


class AttachmentTable:
    """Numbers the attachments, finds them by key, and writes the worker's orders."""

    def __init__(self, incarnation: str) -> None:
        self.incarnation = incarnation
        self.ids = count()
        self.by_id: dict[int, Resident] = {}
        self.orders: list[Order] = []
        # Of each kind, the sizes by id of those that are kept with no user, oldest first.
        self.unused: defaultdict[AttachmentKind, dict[int, int]] = defaultdict(dict)
        self._on_offer: dict[tuple[AttachmentKind, Hashable], list[Resident]] = {}

    def add(self, resident: Resident, on_offer: bool = True) -> None:
        self.by_id[resident.id] = resident
        if on_offer:
            self._on_offer.setdefault((resident.kind, resident.key), []).append(resident)

    def find(self, kind: AttachmentKind, key: Hashable) -> list[Resident]:
        return self._on_offer.get((kind, key), [])

    def load(self, resident: Resident, shape: tuple[int, ...] = ()) -> Load:
        resident.state = "loading"
        fields = resident.id, resident.kind, resident.source, resident.tenant, resident.size
        self.orders.append(order := Load(self.incarnation, *fields, shape))
        return order

    def use(self, resident: Resident, request: Request) -> None:
        self.unused[resident.kind].pop(resident.id, None)
        resident.users[request.id] = request

    def leave(self, resident: Resident, request: Request) -> None:
        """Take a user away. With none left it is kept, if a later request could use it."""
        del resident.users[request.id]
        if resident.users:
            return
        if resident.state == "ready" and resident in self.find(resident.kind, resident.key):
            self.unused[resident.kind][resident.id] = resident.size
        else:
            self.unload(resident)

    def evict_oldest(self, kind: AttachmentKind) -> int:
        """Unload the attachment of a kind that has been unused for longest. Return its size."""
        id, size = next(iter(self.unused[kind].items()))
        self.unload(self.by_id[id])
        return size

    def withdraw(self, resident: Resident) -> None:
        """Give it to no further request."""
        key = resident.kind, resident.key
        if others := [other for other in self._on_offer.pop(key, []) if other is not resident]:
            self._on_offer[key] = others

    def unload(self, resident: Resident) -> None:
        self.withdraw(resident)
        del self.by_id[resident.id]
        self.unused[resident.kind].pop(resident.id, None)
        if resident.state != "queued":
            self.orders.append(Unload(resident.id))
