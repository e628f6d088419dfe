"""The scheduler's requests, waiting and running, in one lane for each API key.

A key's Batch API requests have a second lane, behind every online one. `priority` orders the
requests within a lane, and never one lane before another.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from operator import attrgetter

from sluice.services.scheduler.request import LaneId, Request

PRIORITY = attrgetter("priority")


class Lane:
    """One API key's online requests, or its Batch API requests."""

    def __init__(self, is_batch: bool, max_rows: int) -> None:
        self.is_batch = is_batch
        self.running: dict[str, Request] = {}  # oldest first
        self.quota = max_rows  # of rows; see fairness.py
        self.is_greedy = False  # it wants more rows than its quota
        self.lacks_blocks = False  # its next request did not fit when it was last tried
        self._waiting: OrderedDict[str, Request] = OrderedDict()
        self._is_sorted = True

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def waiting(self) -> Iterable[Request]:
        """The waiting requests, by priority and then arrival."""
        if not self._is_sorted:
            ordered = sorted(self._waiting.values(), key=PRIORITY)
            self._waiting, self._is_sorted = OrderedDict((r.id, r) for r in ordered), True
        return self._waiting.values()

    @property
    def num_blocks(self) -> int:
        return sum(request.num_blocks for request in self.running.values())

    @property
    def last(self) -> Request:
        """The running request to preempt first: the youngest of the least urgent priority."""
        return max(reversed(self.running.values()), key=PRIORITY)

    def push(self, request: Request) -> None:
        if self._waiting and next(reversed(self._waiting.values())).priority > request.priority:
            self._is_sorted = False
        self._waiting[request.id] = request

    def start(self, request: Request) -> None:
        self.running[request.id] = self._waiting.pop(request.id)

    def requeue(self, request: Request) -> None:
        """Put a preempted request ahead of the others of its priority."""
        if self._waiting and next(iter(self._waiting.values())).priority < request.priority:
            self._is_sorted = False
        self._waiting[request.id] = self.running.pop(request.id)
        self._waiting.move_to_end(request.id, last=False)

    def remove(self, request: Request) -> None:
        if self._waiting.pop(request.id, None) is None:
            del self.running[request.id]


class RequestQueue:
    """The lanes that have any request. The one that was served longest ago comes first."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._lanes: dict[LaneId, Lane] = {}

    def __len__(self) -> int:
        return len(self._lanes)

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._lanes.values())

    def __getitem__(self, request: Request) -> Lane:
        return self._lanes[request.lane]

    @property
    def num_waiting(self) -> int:
        return sum(lane.num_waiting for lane in self)

    def add(self, request: Request) -> None:
        if request.lane not in self._lanes:
            self._lanes[request.lane] = Lane(request.lane.is_batch, self._max_rows)
        self[request].push(request)

    def start(self, request: Request) -> None:
        lane = self._lanes[request.lane] = self._lanes.pop(request.lane)
        lane.start(request)

    def remove(self, request: Request) -> None:
        (lane := self[request]).remove(request)
        if not lane.running and not lane.num_waiting:
            del self._lanes[request.lane]
        if len(self._lanes) == 1:
            [alone] = self
            alone.quota, alone.is_greedy = self._max_rows, False
