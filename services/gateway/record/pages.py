"""The requests that have ended: in memory for a moment, and then in SQL, many to a row.

A row and its indexes for each request would cost a gateway more than all the rest of the record.
So a row is a page of entries, and a search reads pages from the newest until it has enough.

Each request goes on one shelf, by how it ended and how long it took. A shelf keeps its newest
entries, so a flood pushes out only requests of its own kind.
"""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import TypeVar

import msgspec
import sqlalchemy as sql

from sluice.services.gateway.db.engine import read_transaction
from sluice.services.gateway.db.schema import REQUEST_PAGES
from sluice.services.gateway.record.entries import FAILED, RequestEntry, RequestFilter, spellings

T = TypeVar("T")
KEPT = 10_000  # entries of each shelf, in SQL
MAX_UNWRITTEN = 5000  # entries of each shelf, in a gateway whose database is down
PAGE_ENTRIES = 200
PAGES_A_READ = 100
BY_SECONDS = ("under 0.1 s", "under 1 s", "under 10 s", "longer")
BORDERS = (0.1, 1, 10)
FAILED_SHELVES = (*FAILED, "unavailable")

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(RequestEntry).decode
_decode_page = msgspec.json.Decoder(list[RequestEntry]).decode
PAGE = REQUEST_PAGES.c
# Made once, as building a statement costs several times what running it does.
END = "SELECT coalesce(max(position), 0) FROM request_pages WHERE shelf = :of"
ADD_PAGE = sql.text(
    "INSERT INTO request_pages (shelf, position, oldest, newest, longest, entries)"
    f" VALUES (:shelf, ({END}) + :count, :oldest, :newest, :longest, :entries)"
)
DROP_PAGES = sql.text(
    f"DELETE FROM request_pages WHERE shelf = :of AND position <= ({END}) - :kept"
)

EncodedEntry = tuple[float, float, bytes]  # when it started, its seconds, and its JSON
Shelves = dict[str, list[EncodedEntry]]


class UnwrittenEntries:
    """The entries that this gateway has yet to write."""

    def __init__(self) -> None:
        self._shelves = defaultdict[str, deque[EncodedEntry]](lambda: deque(maxlen=MAX_UNWRITTEN))

    def __iter__(self) -> Iterator[RequestEntry]:
        return (_decode(json) for shelf in self._shelves.values() for _, _, json in shelf)

    def add(self, entry: RequestEntry) -> None:
        if entry.ending in FAILED:
            shelf = (
                "unavailable" if (entry.ending, entry.status) == ("refused", 503) else entry.ending
            )
        else:
            shelf = "batch" if entry.is_batch else BY_SECONDS[bisect(BORDERS, entry.seconds)]
        self._shelves[shelf].append((entry.started_at, entry.seconds, _encode(entry)))

    def copy(self) -> Shelves:
        return {name: list(shelf) for name, shelf in self._shelves.items() if shelf}

    def forget(self, written: Shelves) -> None:
        """Drop the entries of a `copy`, but not those that came since."""
        for name, entries in written.items():
            forget_written(self._shelves[name], entries)


def forget_written(unwritten: deque[T], written: list[T]) -> None:
    """Drop a queue's head, of which some may have been pushed out while it was written."""
    came_since = list(takewhile(partial(is_not, written[-1]), reversed(unwritten)))
    unwritten.clear()
    unwritten.extendleft(came_since)


def write_pages(connection: sql.Connection, shelves: Shelves) -> None:
    """Add pages to their shelves, and delete the oldest. The caller holds the record's lock."""
    rows = []
    for shelf, entries in shelves.items():
        for start in range(0, len(entries), PAGE_ENTRIES):
            times, seconds, texts = zip(*entries[start : start + PAGE_ENTRIES], strict=True)
            row = {"shelf": shelf, "of": shelf, "count": len(texts), "longest": max(seconds)}
            row |= {"oldest": min(times), "newest": max(times)}
            rows.append(row | {"entries": f"[{b','.join(texts).decode()}]"})
    connection.execute(ADD_PAGE, rows)
    connection.execute(DROP_PAGES, [{"of": shelf, "kept": KEPT} for shelf in shelves])


def search_pages(engine: sql.Engine, wanted: RequestFilter) -> list[RequestEntry]:
    """The newest stored entries that match."""
    order = PAGE.newest, PAGE.shelf, PAGE.position
    query = sql.select(*order, PAGE.entries).where(*_may_match(wanted))
    rest = query = query.order_by(*map(sql.desc, order)).limit(PAGES_A_READ)
    found: list[RequestEntry] = []
    while True:
        with read_transaction(engine) as connection:
            pages = connection.execute(rest).all()
        for page in pages:
            if len(found) >= wanted.limit and page.newest < found[wanted.limit - 1].started_at:
                return wanted.newest(found)
            found += wanted.newest(_decode_page(page.entries))
            found = sorted(found, key=lambda entry: -entry.started_at)[: wanted.limit]
        if len(pages) < PAGES_A_READ:
            return wanted.newest(found)
        rest = query.where(sql.tuple_(*order) < tuple(pages[-1][:3]))


def _may_match(wanted: RequestFilter) -> Iterator[sql.ColumnElement[bool]]:
    """Conditions that spare the reading of most pages with no match."""
    yield PAGE.longest >= wanted.seconds
    if wanted.before is not None:
        yield PAGE.oldest < wanted.before
    if wanted.failed is not None:
        is_failed = PAGE.shelf.in_(FAILED_SHELVES)
        yield is_failed if wanted.failed else ~is_failed
    for text in filter(None, (wanted.id, wanted.name, wanted.key_id)):
        forms = (_encode(spelling).decode() for spelling in {text, *spellings(text)})
        yield sql.or_(*(PAGE.entries.contains(form, autoescape=True) for form in forms))
