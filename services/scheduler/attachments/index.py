"""The scheduler's index of the worker's attachments. A request is admitted once its own are there.

The worker keeps what it is told to. `table.py` has what all kinds share, and `grammars.py` and
`rooms.py` say when each kind is loaded and evicted. A loaded image then waits in `encodings.py`.
"""

from sluice.services.scheduler.attachments.encodings import EncodingQueue
from sluice.services.scheduler.attachments.grammars import GrammarIndex
from sluice.services.scheduler.attachments.rooms import Rooms
from sluice.services.scheduler.attachments.table import AttachmentTable, Order
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.attachments import AttachmentKind, Loaded
from sluice.shared.protocol.messages import Capacity, ErrorCode

ERROR_CODES: dict[AttachmentKind, ErrorCode] = {
    "grammar": "invalid_grammar",
    "adapter": "adapter_lost",
    "image": "invalid_image",
}


class AttachmentIndex:
    """Tells the worker what to load and to unload, and knows which requests can run."""

    def __init__(self, incarnation: str, capacity: Capacity) -> None:
        self._table = AttachmentTable(incarnation)
        self.grammars = GrammarIndex(self._table)
        self.rooms = Rooms(self._table, capacity)
        self.encodings = EncodingQueue(self._table, capacity.image_work)

    def add(self, request: Request) -> None:
        self.grammars.hold(request)

    def remove(self, request: Request) -> None:
        self.grammars.release(request)
        if request.attachments:
            self.rooms.release(request)

    def is_ready(self, request: Request) -> bool:
        if request.attachments and not self.rooms.is_ready(request):
            return False
        return self.grammars.is_ready(request)

    def see_loaded(self, loaded: Loaded) -> list[tuple[Request, str, ErrorCode]]:
        """Take the worker's answer. Return the requests that it dooms, for the caller to end."""
        resident = self._table.by_id.get(loaded.id)
        if resident is None or loaded.incarnation != self._table.incarnation:
            return []
        if resident.kind != "grammar":
            self.rooms.see_loaded(resident)
        if loaded.error is not None:
            problem = f"The {resident.kind} cannot be used: {loaded.error}"
            return [(user, problem, ERROR_CODES[resident.kind]) for user in resident.users.values()]
        if resident.kind == "grammar" and resident.state == "loading":
            self.grammars.see_compiled(resident, loaded.cpu_time)
        if resident.kind != "image":
            resident.state = "ready"
        elif resident.state == "loading":
            self.encodings.add(resident)
        return []

    def take_orders(self) -> list[Order]:
        self.grammars.write_orders()
        orders, self._table.orders = self._table.orders, []
        return orders
