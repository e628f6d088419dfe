"""The worker's fixed room for adapters, and for images.

A request takes all that it needs at once, when nothing else keeps it from a row, so no two wait for
each other. It holds an adapter while it has the row, and an image until its KV has passed it.

The first request that finds no room has a claim on the next: nothing is loaded for another, and
enough of the attachments in use take no new user, so that they run out.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from sluice.services.scheduler.attachments.table import AttachmentTable, Resident
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.attachments import Attachment, AttachmentKind, Wanted
from sluice.shared.protocol.messages import Capacity

Needs = dict[tuple[AttachmentKind, Hashable], Attachment]


@dataclass
class RoomClaim:
    """A request's place at the head of the line for one kind's room."""

    request: Request
    closed: set[int]  # the attachments that take no new user


class Rooms:
    """Loads the adapters and images of requests that are next for a row, and evicts unused ones."""

    def __init__(self, table: AttachmentTable, capacity: Capacity) -> None:
        self.wanted: list[tuple[Request, Wanted]] = []  # for their gateways
        self._table = table
        self._capacity = capacity
        self._held: dict[Request, dict[Attachment, Resident]] = {}
        self._waiting: dict[Request, None] = {}  # those that hold some, and have no row
        self._prefilling: dict[Request, None] = {}  # those that hold images, and have one
        self._suppliers: dict[int, Request] = {}  # by id: whose gateway was asked for the content
        self._claims: dict[AttachmentKind, RoomClaim] = {}
        self._denied: set[Request] = set()  # since room last came free
        self._lapsing: set[AttachmentKind] = set()  # claims that end unless they are made again

    def is_ready(self, request: Request) -> bool:
        """False while it is known that `acquire` would fail."""
        held = self._held.get(request, {}).values()
        return request not in self._denied and all(one.state == "ready" for one in held)

    def acquire(self, request: Request, cached: int) -> bool:
        """Hold what a request needs after `cached` tokens. True once all of that is loaded."""
        needed = [one for one in request.attachments if one.end is None or one.end > cached]
        held = self._held.get(request, {})
        if not all(one in held for one in needed):
            self._let_go(request, list(held))  # its cached prefix has shrunk
            needs = {(one.kind, _key(request, one)): one for one in needed}
            kinds = dict.fromkeys(one.kind for one in needed)
            if not all(self._has_room(request, kind, needs) for kind in kinds):
                self._denied.add(request)
                return False
            self._take(request, needed)
        self._drop_claims(request)
        return self.is_ready(request)

    def admit(self, request: Request) -> list[tuple[Attachment, int | None]]:
        """Note that a request has its row, and return its attachments with their ids."""
        held = self._held.get(request, {})
        self._waiting.pop(request, None)
        if any(one.end is not None for one in held):
            self._prefilling[request] = None
        return [(one, held[one].id if one in held else None) for one in request.attachments]

    def release(self, request: Request) -> None:
        self._let_go(request, list(self._held.get(request, ())))
        self._drop_claims(request)
        self._denied.discard(request)

    def see_loaded(self, resident: Resident) -> None:
        self._suppliers.pop(resident.id, None)

    def begin_plan(self) -> None:
        for request in list(self._prefilling):
            held = self._held[request]
            self._let_go(request, [one for one in held if one.end and one.end <= request.computed])

    def end_plan(self) -> None:
        """Take back what was there for a request, if the plan did not admit it after all."""
        for kind in self._lapsing:
            if self._claims.pop(kind, None):
                self._denied.clear()
        self._lapsing.clear()
        for request in [request for request in self._waiting if self.is_ready(request)]:
            self.release(request)

    def forget_images(self) -> None:
        """Give no request an image that was loaded before now, as the weights have changed."""
        for request in list(self._waiting):
            self.release(request)
        for resident in [one for one in self._table.by_id.values() if one.kind == "image"]:
            (self._table.withdraw if resident.users else self._table.unload)(resident)

    def _has_room(self, request: Request, kind: AttachmentKind, needs: Needs) -> bool:
        table, own = self._table, [(key, one) for (of, key), one in needs.items() if of == kind]
        found = [resident for key, _ in own for resident in table.find(kind, key)]
        lacking = sum(one.size for key, one in own if not table.find(kind, key))
        claim = self._claims.get(kind)
        if claim and claim.request is not request:
            return not lacking and all(one.users and one.id not in claim.closed for one in found)
        if not lacking:
            return True
        others = [one for one in self._residents(kind) if one.users and one not in found]
        excess = lacking + sum(one.size for one in found + others) - self._capacity.room_for(kind)
        if excess <= 0:
            return True
        closed: set[int] = set()
        was_closed = claim.closed if claim else ()
        for resident in sorted(others, key=lambda one: (one.id not in was_closed, len(one.users))):
            if excess > 0:
                closed.add(resident.id)
                excess -= resident.size
        self._claims[kind] = RoomClaim(request, closed)
        self._lapsing.discard(kind)
        return False

    def _take(self, request: Request, needed: list[Attachment]) -> None:
        table = self._table
        for one in needed:  # first those that are there, lest they be evicted for the others
            for resident in table.find(one.kind, _key(request, one)):
                table.use(resident, request)
        held = self._held[request] = {}
        for one in needed:
            found = table.find(one.kind, _key(request, one))
            held[one] = found[0] if found else self._load(request, one)
        self._waiting[request] = None

    def _load(self, request: Request, one: Attachment) -> Resident:
        table, kind = self._table, one.kind
        excess = one.size + sum(r.size for r in self._residents(kind))
        while excess > self._capacity.room_for(kind):
            excess -= table.evict_oldest(kind)
        key = _key(request, one)
        resident = Resident(next(table.ids), kind, key, one.digest, request.tenant, one.size)
        table.add(resident)
        table.use(resident, request)
        if table.load(resident, one.shape).awaits_content:
            self._ask(resident, request)
        return resident

    def _ask(self, resident: Resident, request: Request) -> None:
        self._suppliers[resident.id] = request
        wanted = Wanted(request.id, resident.source, self._table.incarnation, resident.id)
        self.wanted.append((request, wanted))

    def _let_go(self, request: Request, attachments: list[Attachment]) -> None:
        if not attachments:
            return
        held = self._held[request]
        for resident in dict.fromkeys([held.pop(one) for one in attachments]):
            if resident in held.values():  # the prompt has this image again, further on
                continue
            self._table.leave(resident, request)
            if self._suppliers.get(resident.id) is request:
                del self._suppliers[resident.id]
                if resident.users:
                    self._ask(resident, next(iter(resident.users.values())))
            if not resident.users:
                self._denied.clear()
                self._lapsing.add(resident.kind)
        if all(one.end is None for one in held):
            self._prefilling.pop(request, None)
        if not held:
            del self._held[request]
            self._waiting.pop(request, None)

    def _drop_claims(self, request: Request) -> None:
        for kind in [kind for kind, claim in self._claims.items() if claim.request is request]:
            del self._claims[kind]
            self._denied.clear()

    def _residents(self, kind: AttachmentKind) -> list[Resident]:
        return [one for one in self._table.by_id.values() if one.kind == kind]


def _key(request: Request, attachment: Attachment) -> Hashable:
    """An image is shared within a salt alone, as a cached block is."""
    salt = request.salt if attachment.kind == "image" else ""
    return attachment.digest, attachment.shape, salt
