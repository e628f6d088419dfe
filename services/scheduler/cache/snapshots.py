"""Snapshots of recurrent state: where a request leaves them, and their way into the prefix cache.

    marked ──a chunk ends at it──▶ due ──blocks──▶ copied before a step ──its result──▶ published

A row's state stands at its last grid line, so a snapshot can be taken only until the row passes the
next one. Chunks are cut for that. A row does not run while its snapshot waits for a save, and is
not given to another request. With too few free blocks, the snapshot is dropped.

A reply may end where the row can leave none: at a stop string, which the row has run past, or far
from a line that ends a block. Such a request leaves a trail of snapshots as it goes. Only its
latest stay cached, and only those that it ends with go down the tiers.
"""

from dataclasses import dataclass, field

from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.groups import CacheGroups
from sluice.services.scheduler.cache.offload import Offloader
from sluice.services.scheduler.request import Request

MOST_REPLAYED = 64  # tokens that are computed again, rather than spared by one more snapshot
# A prompt's last tokens open the reply, and a template may write them otherwise in the next turn.
PROMPT_MARGIN = 8
INTERVAL = 4096  # tokens, after which a long prompt or reply leaves one more
TRAIL = 2  # snapshots, so that the older lies before a stop string even if the newer does not
SPARED = 1024  # empty blocks that the snapshots of requests that have left leave to the others


@dataclass
class Snapshot:
    """A row's state at a grid line, on its way into blocks."""

    key: bytes  # of the block that ends at the line
    row: int
    serial: int
    request: Request | None  # None once that has left the row
    line: int
    is_of_trail: bool = False
    blocks: list[int] = field(default_factory=list)
    is_void: bool = False


class Snapshots:
    """Chooses the lines at which requests leave snapshots, and takes and publishes them."""

    def __init__(self, groups: CacheGroups, pool: BlockPool, offloader: Offloader) -> None:
        self.coming: set[bytes] = set()  # the keys of those that are marked, due or being copied
        self.due: dict[int, Snapshot] = {}  # by row
        self.copying: list[Snapshot] = []
        self._groups, self._pool, self._offloader = groups, pool, offloader
        self._size, self._grid = groups.capacity.block_size, groups.capacity.grid

    def is_wanted(self, tokens: int, line: int) -> bool:
        """True if so many tokens are too far past the snapshot at a line to go on from that."""
        return tokens - line > MOST_REPLAYED

    def mark(self, request: Request, shared: int) -> None:
        """Mark an admitted request's lines: where it leaves a known prefix, and its prompt's end.

        Its first `shared` tokens are those of earlier requests.
        """
        last = request.snapshot_at = request.computed
        end, stride = request.prompt_length, self._groups.stride * self._size
        branch, *ends = (n // stride * stride for n in (shared, end - PROMPT_MARGIN, end - 1))
        lines = [branch] if last + MOST_REPLAYED <= branch < ends[0] else []
        for line in ends:
            if line > (last := max([last, *lines])) and self.is_wanted(end, last):
                lines.append(line)
        request.marks = [line for line in lines if self._claim(request, line)]

    def cut(self, request: Request, tokens: int) -> int:
        """Shorten a chunk that would carry the state past the request's next mark."""
        if not request.marks:
            return tokens
        return min(tokens, request.marks[0] + self._grid - 1 - request.planned)

    def see_chunk(self, request: Request) -> None:
        """Take note of a planned chunk. Its tokens are known, so it will surely end there."""
        line = request.planned // self._grid * self._grid
        if request.marks and request.marks[0] == line:
            self._add(request, request.marks.pop(0))
        elif line - request.snapshot_at >= INTERVAL and not self._has_mark_near(request, line):
            self._add_if_new(request, line)

    def see_committed(self, request: Request) -> None:
        reached, last = request.published * self._size, request.snapshot_at
        if request.has_stop_strings or self._grid % self._size:
            if reached > request.prompt_length and reached - last >= MOST_REPLAYED:
                is_kept = reached // INTERVAL > last // INTERVAL
                self._add_if_settled(request, request.planned, is_of_trail=not is_kept)
        elif reached - last >= INTERVAL:
            self._add_if_settled(request, request.planned)

    def end(self, request: Request, has_finished: bool) -> bool:
        """Take note of a request that gives up its row. True if the row is kept for a snapshot."""
        self.coming -= {self._key(request, line) for line in request.marks}
        for key in request.trail:
            self._offloader.add(self._groups.snapshot_keys(key))
        request.marks, request.trail = [], []
        if request.may_publish and self.is_wanted(request.computed, request.snapshot_at):
            # Steps that are queued for a finished row leave its state alone.
            self._add_if_settled(request, request.computed if has_finished else request.planned)
        if snapshot := self.due.get(request.row):
            snapshot.request = None
        return snapshot is not None

    def take(self) -> tuple[list[Snapshot], list[int]]:
        """Give blocks to those that are due. Return them, and the kept rows that are now free."""
        taken, rows, count = [], [], len(self._groups.snapshot_suffixes)
        for snapshot in list(self.due.values()):
            spared = 0 if snapshot.request else min(SPARED, (self._pool.num_free - count) // 16)
            if snapshot.is_void or self._pool.num_free < count:
                self._forget(snapshot)
            elif self._offloader.make_room(count + spared):
                snapshot.blocks = [self._pool.allocate() for _ in range(count)]
                taken.append(snapshot)
                if snapshot.request:
                    snapshot.request.snapshot_at = snapshot.line
            else:
                continue
            del self.due[snapshot.row]
            if snapshot.request is None:
                rows.append(snapshot.row)
        self.copying += taken
        return taken, rows

    def publish(self, count: int) -> None:
        """Offer the oldest `count` copies, whose step has ended, to later requests."""
        copied, self.copying = self.copying[:count], self.copying[count:]
        for snapshot in copied:
            if not snapshot.is_void:
                keys = self._groups.snapshot_keys(snapshot.key)
                for block, key in zip(snapshot.blocks, keys, strict=True):
                    self._pool.publish(block, key, snapshot.key)
                request = snapshot.request
                if snapshot.is_of_trail and request and request.serial == snapshot.serial:
                    self._extend_trail(request.trail, snapshot.key)
                else:
                    self._offloader.add(keys)
            self._forget(snapshot)
            self._pool.release(snapshot.blocks)

    def void(self, serial: int | None = None) -> None:
        """Publish none of those on their way: of one use of a row, or of all."""
        for snapshot in (*self.due.values(), *self.copying):
            if serial in (None, snapshot.serial):
                self._forget(snapshot)
                snapshot.is_void = True

    def _extend_trail(self, trail: list[bytes], key: bytes) -> None:
        trail.append(key)
        if len(trail) > TRAIL:
            blocks = map(self._pool.take, self._groups.snapshot_keys(trail.pop(0)))
            self._pool.release([block for block in blocks if block is not None])

    def _forget(self, snapshot: Snapshot) -> None:
        if not snapshot.is_void:  # or its key may be another's by now
            self.coming.discard(snapshot.key)

    def _has_mark_near(self, request: Request, line: int) -> bool:
        return bool(request.marks) and request.marks[0] - line < INTERVAL // 4

    def _add_if_settled(self, request: Request, most: int, is_of_trail: bool = False) -> None:
        """Add one at the last committed line, if `most` tokens do not reach the next."""
        line = request.computed // self._grid * self._grid
        if most < line + self._grid:
            self._add_if_new(request, line, is_of_trail)

    def _add_if_new(self, request: Request, line: int, is_of_trail: bool = False) -> None:
        is_keyed = line % self._size == 0 and line <= len(request.keys) * self._size
        may_add = request.may_publish and request.snapshot_at < line and request.row not in self.due
        if is_keyed and may_add and self._claim(request, line):
            self._add(request, line, is_of_trail)

    def _add(self, request: Request, line: int, is_of_trail: bool = False) -> None:
        key, row = self._key(request, line), request.row
        self.due[row] = Snapshot(key, row, request.serial, request, line, is_of_trail)

    def _claim(self, request: Request, line: int) -> bool:
        """Announce a snapshot, unless it exists or is coming."""
        key = self._key(request, line)
        if key in self.coming or all(k in self._pool for k in self._groups.snapshot_keys(key)):
            return False
        self.coming.add(key)
        return True

    def _key(self, request: Request, line: int) -> bytes:
        return request.keys[line // self._size - 1]
