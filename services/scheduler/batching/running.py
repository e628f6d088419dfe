"""The running requests: the row and the blocks that each one holds, and when they come back.

group 0     ■ ■ ■ ■ ■ ■ ■ ■ ■ ■ ■ ■ ■ ■     all its known tokens, from its admission on
windowed    · · · · ■ ■ ■ ■ ■ ■ ■           grown for each chunk
                    │     │     └ planned
                    │     └ computed
                    └ the window of the token there. Blocks behind it are freed
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.offload import Offloader
from sluice.services.scheduler.cache.prefix_cache import Hit, PrefixCache
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.messages import Admit, Capacity, Plan

MOST_SPARE_CHUNK = 2048  # tokens of a chunk that a long prompt needs room for, beyond its window

Runs = list[tuple[Request, int, int]]  # (request, serial, tokens)


@dataclass
class StepInFlight:
    """A step that has been planned, and has no result yet."""

    runs: Runs = field(default_factory=list)
    drafted: Runs = field(default_factory=list)  # the rows that have drafts, and how many they run
    releases: list[list[int]] = field(default_factory=list)  # blocks that it may still touch
    snapshots: int = 0  # that it copies
    tokens: int = 0
    # The tokens of each cached prefix whose routed experts it reports, by their start and end.
    routed: dict[tuple[int, int], int] = field(default_factory=dict)


class RunningRequests:
    """Gives requests their rows and blocks, takes them back, and tells plans of the changes."""

    def __init__(
        self, capacity: Capacity, pool: BlockPool, cache: PrefixCache, offloader: Offloader
    ) -> None:
        self.by_row: dict[int, Request] = {}  # oldest first
        self.in_flight: deque[StepInFlight] = deque()
        self.free_rows = list(reversed(range(capacity.max_rows)))
        self.groups = capacity.has_full_group + capacity.window_groups  # blocks of one index
        self._capacity, self._pool, self._cache, self._offloader = capacity, pool, cache, offloader
        self._size = capacity.block_size
        self._serials = count()
        # These three wait for the next plan.
        self._released_rows: list[int] = []
        self._grown: list[tuple[int, int]] = []
        self._slid: dict[int, list[int]] = {}

    def write_changes(self, plan: Plan) -> None:
        plan.release, self._released_rows = self._released_rows, []
        plan.grow, self._grown = self._grown, []
        plan.slide, self._slid = list(self._slid.items()), {}

    # Admitting

    def blocks_to_admit(self, request: Request, hit: Hit) -> int:
        return self._cache.groups.blocks_to_add(len(request.tokens), hit.length)

    def shortfall(self, request: Request, hit: Hit) -> int:
        """Blocks lacking to admit a request, with some to spare for those that run beside it."""
        needed = self.blocks_to_admit(request, hit) + self._pool.count_free(hit.blocks)
        if self.by_row:
            needed += len(self.by_row) * self.groups + self._passing_need(request, hit)
        return needed - self._pool.num_free

    def _passing_need(self, request: Request, hit: Hit) -> int:
        """Blocks for the snapshots that are to come, and for a chunk beyond a full window."""
        capacity, snapshots, needed = self._capacity, self._cache.snapshots, 0
        if capacity.snapshot_blocks:
            own = snapshots.is_wanted(request.prompt_length, hit.length * self._size)
            to_come = max(len(snapshots.coming) - len(snapshots.copying), 0) + own
            needed += to_come * capacity.snapshot_blocks
        if capacity.window_groups:
            first = self._cache.groups.window_of(hit.length).start
            beyond = len(request.tokens) - (first + capacity.window_blocks) * self._size
            chunk = min(beyond, capacity.max_step_tokens, MOST_SPARE_CHUNK)
            needed += max(chunk, 0) // self._size * capacity.window_groups
        return needed

    def admit(self, request: Request, hit: Hit, step: StepInFlight) -> Admit:
        """Give a request a row, its hit, and the blocks of `blocks_to_admit`, which are empty."""
        capacity, window = self._capacity, self._cache.groups.window_of(hit.length)
        self._pool.hold(hit.blocks)
        full = hit.length * capacity.has_full_group
        windowed = full + len(window) * capacity.window_groups
        request.blocks, request.window_blocks = hit.blocks[:full], hit.blocks[full:windowed]
        request.window_start, snapshot = window.start, hit.blocks[windowed:]
        if snapshot:
            step.releases.append(snapshot)
        request.probe_from = request.load_from = 0
        request.computed = request.planned = hit.length * self._size
        if not request.num_output:
            request.cached_tokens = request.computed
        self._cache.begin(request, hit.length)
        is_next = hit.length == request.prompt_length // self._size
        if request.tail and is_next and (tail := self._pool.take(request.tail)):
            request.blocks.append(tail)
            request.computed = request.planned = request.prompt_length
        self._allocate(request)
        request.row, request.serial = self.free_rows.pop(), next(self._serials)
        self.by_row[request.row] = request
        return Admit(
            request.row,
            request.serial,
            list(request.tokens),
            request.computed,
            request.limit,
            list(request.blocks),
            request.params if request.grammar is None else replace(request.params, grammar=None),
            request.prompt_length,
            request.grammar,
            request.score_from,
            request.window_start,
            list(request.window_blocks),
            snapshot,
        )

    def _allocate(self, request: Request) -> None:
        """Give group 0 blocks for all of a request's tokens, and the others for one window."""
        capacity, allocate = self._capacity, self._pool.allocate
        length = -(-len(request.tokens) // self._size)
        if capacity.has_full_group:
            request.blocks += [allocate() for _ in range(length - len(request.blocks))]
        if capacity.window_groups:
            length = min(length, request.window_start + capacity.window_blocks)
            held = (length - request.window_start) * capacity.window_groups
            request.window_blocks += [allocate() for _ in range(held - len(request.window_blocks))]
        request.room = length * self._size

    # Growing

    def blocks_to_grow(self, request: Request) -> int:
        """How many blocks would give a request room for one more block of tokens."""
        return (len(request.blocks) * self._size == request.room) + self._capacity.window_groups

    def grow(self, request: Request, needed: int) -> bool:
        """Give a request its `blocks_to_grow`. False if that has to wait for a save."""
        pool, groups = self._pool, self._capacity.window_groups
        if pool.num_empty < needed and not self._offloader.make_room(needed):
            return False
        if needed > groups:
            request.blocks.append(block := pool.allocate())
            self._grown.append((request.row, block))
        if groups:
            request.window_blocks += (blocks := [pool.allocate() for _ in range(groups)])
            self._slid.setdefault(request.row, []).extend(blocks)
        request.room += self._size
        return True

    def grow_if_spare(self, request: Request, tokens: int, rows: int) -> int:
        """Return how many of `tokens` more fit, after growing by what `rows` rows can spare."""
        while request.room - request.planned < tokens:
            needed = self.blocks_to_grow(request)
            if self._pool.num_free < needed + rows * self.groups or not self.grow(request, needed):
                break
        return min(tokens, request.room - request.planned)

    # Giving back

    @property
    def blocks_are_coming(self) -> bool:
        """Whether the steps in flight will give blocks back, or end a request that holds some."""
        if self._cache.snapshots.copying or any(step.releases for step in self.in_flight):
            return True
        return any(
            request.planned == request.limit - 1 or self._behind(request, request.planned) > 0
            for request in self.by_row.values()
        )

    def _behind(self, request: Request, position: int) -> int:
        """How many of a request's blocks lie behind the window of the token at a position."""
        indices = self._cache.groups.first_in_window(position) - request.window_start
        return indices * self._capacity.window_groups

    def free_behind_window(self, request: Request) -> None:
        """Let go of the blocks that no token after the committed ones reads."""
        if (behind := self._behind(request, request.computed)) > 0:
            self._pool.release(request.window_blocks[behind - 1 :: -1])  # the oldest goes first
            del request.window_blocks[:behind]
            request.window_start += behind // self._capacity.window_groups

    def vacate(self, request: Request, has_finished: bool = False) -> None:
        """Free a request's row at once, as plans run in order, and its blocks after its steps."""
        del self.by_row[request.row]
        self._grown = [grown for grown in self._grown if grown[0] != request.row]
        self._slid.pop(request.row, None)
        if not (self._capacity.grid and self._cache.snapshots.end(request, has_finished)):
            self._free_row(request.row)
        self._cache.end(request)
        if request.computed < request.planned:
            self.in_flight[-1].releases.append(request.held_blocks)
        else:
            self._pool.release(request.held_blocks)
        request.serial, request.blocks, request.window_blocks = -1, [], []

    def take_snapshots(self, plan: Plan, step: StepInFlight) -> None:
        taken, rows = self._cache.snapshots.take()
        plan.snapshots, step.snapshots = [(one.row, one.blocks) for one in taken], len(taken)
        for row in rows:
            self._free_row(row)

    def _free_row(self, row: int) -> None:
        self.free_rows.append(row)
        self._released_rows.append(row)
