"""Files and batches in SQLite and in PostgreSQL."""

import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sql

from sluice.services.gateway.batches.batch_objects import BatchBody, line_result
from sluice.services.gateway.batches.batch_store import BatchStore, LeaseLost
from sluice.services.gateway.batches.file_store import PAGE_BYTES, FileStore
from sluice.services.gateway.db.schema import BATCHES, FILE_PARTS, FILES
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.services.gateway.tenants.usage import UsageCounts, report

OWNER = "no-key"


@pytest.fixture
def files(engine):
    return FileStore(engine, 4 * PAGE_BYTES)


@pytest.fixture
def batches(engine, files):
    return BatchStore(engine, files)


def add(files, data=b"{}\n", owner=OWNER, seconds=None):
    return files.add(owner, "a.jsonl", io.BytesIO(data), len(data), seconds).id


def create(files, batches):
    return batches.create(OWNER, BatchBody(add(files), "/v1/completions"))


def done(number, by):
    return line_result(number, by, (200, b"{}"), usage=UsageCounts(1, 5, 0, 2))


def change(engine, table, **values):
    with engine.begin() as connection:
        connection.execute(sql.update(table).values(values))


def swept(engine, files):
    """The files that still have a row or a part."""
    while files.sweep():
        pass
    with engine.connect() as connection:
        return set(connection.scalars(sql.select(FILES.c.id).union(sql.select(FILE_PARTS.c.file))))


def test_one_gateway_gets_a_lease_and_one_that_stalled_past_it_writes_nothing(
    engine, files, batches
):
    batch = create(files, batches)
    with ThreadPoolExecutor(4) as threads:
        (old,) = filter(None, threads.map(batches.claim, [batch.id] * 4))
    batches.begin(old, 3)
    batches.save(old, [done(3, "old")])
    assert batches.unheld() == []
    change(engine, BATCHES, held_until=1)
    new = batches.claim(batches.unheld()[0].id)
    assert (new.total, batches.answered(new)) == (3, {3})
    for write in (lambda: batches.save(old, [done(1, "old")]), lambda: batches.release(old)):
        with pytest.raises(LeaseLost):
            write()
    batches.save(new, [done(2, "new"), done(1, "new")])
    batches.finish(new, "completed")
    output = b"".join(files.pages(batches.find(OWNER, batch.id).output_file_id))
    assert [b'"old"' in line for line in output.splitlines()] == [False, False, True]
    assert [(row["requests"], row["total_tokens"]) for row in report(engine)] == [(3, 21)]
    assert batches.claim(batch.id) is None


def test_a_file_comes_back_in_bounded_pages_and_a_key_has_a_quota(files):
    data = random.Random(0).randbytes(3 * PAGE_BYTES + 5)
    pages = list(files.pages(id := add(files, data)))
    assert b"".join(pages) == data and max(map(len, pages)) == PAGE_BYTES
    with pytest.raises(ApiError, match="--file-quota"):
        add(files, data)
    add(files, data, owner="api-key")
    files.delete(OWNER, id)
    add(files, data)


def test_a_deleted_input_is_kept_for_its_batch_and_no_longer(engine, files, batches):
    batch = create(files, batches)
    files.delete(OWNER, batch.input_file_id)
    assert swept(engine, files) == {batch.input_file_id}
    assert files.listed(OWNER, None, None, 9, True) == []
    batches.finish(batches.claim(batch.id), "failed")
    assert swept(engine, files) == set()


def test_files_that_expired_broke_off_or_lost_their_key_are_swept(engine, files):
    class Broken(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise OSError("The disk failed.")
            return super().read(size)

    add(files, seconds=3600)
    change(engine, FILES, expires_at=1)
    with pytest.raises(OSError):
        files.add(OWNER, "a", Broken(b"x"), 2, None)
    keys = KeyStore(engine)
    kept, owned = add(files, seconds=3600), add(files, owner=keys.create("a")[0].id)
    keys.revoke("a")
    assert swept(engine, files) == {kept, owned}
    keys.forget("a")
    assert swept(engine, files) == {kept}


@pytest.mark.parametrize("told", ["before the takeover", "after it", "never"])
def test_a_lapsed_lease_is_a_death_unless_its_gateway_says_otherwise(engine, files, batches, told):
    old = batches.claim(create(files, batches).id)
    batches.note_started(old, 40)
    if told == "before the takeover":
        batches.report_alive(old)
    change(engine, BATCHES, held_until=1)
    new = batches.claim(old.id)
    if told == "after it":
        batches.report_alive(old)
    batches.note_alone(new, 7)
    change(engine, BATCHES, held_until=1)
    assert batches.claim(old.id).crashes.fatal == ((7,) if told == "never" else ())
