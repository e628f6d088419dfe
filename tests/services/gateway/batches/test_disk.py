"""Who can read the data folder, what it keeps of deleted files, and how full it gets."""

import contextlib
import io
import os
import random
import shutil
import sqlite3
from types import SimpleNamespace

import pytest
import sqlalchemy as sql

from sluice.services.cli.serve.data_folder import claim_data_folder
from sluice.services.gateway.batches import batch_store, file_store
from sluice.services.gateway.batches.batch_objects import BatchBody, line_result
from sluice.services.gateway.batches.batch_store import BatchStore
from sluice.services.gateway.batches.file_store import FileStore
from sluice.services.gateway.db import erasing, rewrite
from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.db.schema import BATCHES
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.shared.settings import Settings
from tests.services.gateway.batches.test_batch_store import OWNER, add, create, swept

MIB = 2**20
DISK_BYTES = 48 * MIB
only_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


def folder_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def long_answer(number, size, text=b"x"):
    return line_result(number, str(number), (200, b'"%s"' % (text * size)))


def claimed(files, batches, total):
    batches.begin(lease := batches.claim(create(files, batches).id), total)
    return lease


@pytest.fixture
def free_bytes(monkeypatch, tmp_path):
    """Has the data folder seem to be alone on a small disk."""

    def free():
        return DISK_BYTES - sum(path.stat().st_size for path in tmp_path.iterdir())

    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(total=DISK_BYTES, free=free())
    )
    return free


@pytest.mark.parametrize("is_old", [False, True])
def test_only_its_owner_can_read_the_files_of_an_open_folder(tmp_path, is_old):
    tmp_path.chmod(0o755)
    settings, umask = Settings(model="unused", data_dir=tmp_path), os.umask(0o022)
    try:
        if is_old:
            old = sqlite3.connect(tmp_path / "sluice.db")
            old.executescript("PRAGMA journal_mode = WAL; CREATE TABLE other (a)")
        with claim_data_folder(settings):
            KeyStore(engine := open_database(settings)).create("alice")
    finally:
        os.umask(umask)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["lock", "sluice.db", "sluice.db-wal", "sluice.db-shm"], 0o600)
    engine.dispose()


@pytest.fixture
def too_large_to_vacuum(monkeypatch):
    monkeypatch.setattr(erasing, "MAX_VACUUM_BYTES", 0)


@only_sqlite
@pytest.mark.parametrize("is_large", [False, True])
def test_nothing_of_a_deleted_file_or_a_forgotten_keys_batch_stays_on_the_disk(
    engine, tmp_path, request, is_large
):
    if is_large:
        request.getfixturevalue("too_large_to_vacuum")
    batches, dice = BatchStore(engine, files := FileStore(engine, 2**30)), random.Random(2)
    keys, numbers = KeyStore(engine), dice.sample(range(1, 1501), 1500)
    kept, gone = (claimed(files, batches, 1500) for _ in range(2))
    for start in range(0, 1500, 30):  # the two files share pages, which deleting one rebalances
        for lease, text in ((kept, b"kept"), (gone, b"SECRET")):
            some = numbers[start : start + 30]
            batches.save(lease, [long_answer(n, dice.randrange(20, 150), text) for n in some])
    for lease in (kept, gone):
        batches.finish(lease, "completed")
    upload = files.add(OWNER, "SECRET.jsonl", io.BytesIO(b"SECRET" * MIB), 6 * MIB, None)
    key, _ = keys.create("alice")
    body = BatchBody(add(files, b"SECRET", key.id), "/v1/completions", metadata={"a": "SECRET"})
    batches.finish(batches.claim(batches.create(key.id, body).id), "failed")
    for id in (upload.id, gone.output_file):
        files.delete(OWNER, id)
    keys.forget(keys.revoke("alice").id)
    files.sweep_batches()
    swept(engine, files)
    left = folder_bytes(tmp_path)
    assert left.count(b"SECRET") == 0 and b"kept" in left and len(left) < 2 * MIB


@only_sqlite
def test_a_large_database_erases_while_it_is_written_to_and_restarted(
    engine, tmp_path, too_large_to_vacuum, monkeypatch
):
    monkeypatch.setattr(rewrite, "STEP_ROWS", 150)
    batches, dice = BatchStore(engine, files := FileStore(engine, 2**30)), random.Random(2)
    leases = {text: claimed(files, batches, 900) for text in (b"<1st>", b"<2nd>", b"kept")}
    numbers, kept = dice.sample(range(1, 901), 900), {}

    def write(text, numbers):
        answers = [long_answer(n, dice.randrange(20, 150), text) for n in numbers]
        kept.update({one.number: one.data for one in answers if text == b"kept"})
        batches.save(leases[text], answers)

    for start in range(0, 900, 30):
        for text in leases:
            write(text, numbers[start : start + 30])
    for text in (b"<1st>", b"<2nd>"):
        batches.finish(leases[text], "completed")
        files.delete(OWNER, leases[text].output_file)
        while FileStore(engine, 2**30).sweep():  # each step is a new gateway's
            write(b"kept", [len(kept) + 1])
        assert folder_bytes(tmp_path).count(text) == 0
    output = b"".join(files.pages(leases[b"kept"].output_file))
    assert output == b"".join(data for _, data in sorted(kept.items()))
    assert rewrite.NO_FILE not in swept(engine, files)


def test_a_large_database_erases_what_an_older_version_left_in_free_pages(
    tmp_path, too_large_to_vacuum
):
    with contextlib.closing(sqlite3.connect(tmp_path / "sluice.db")) as old:
        old.executescript("PRAGMA secure_delete = OFF; CREATE TABLE other (a)")
        old.execute("INSERT INTO other VALUES (?)", [b"SECRET" * MIB])
        old.executescript("DROP TABLE other")
    engine = open_database(Settings(model="unused", data_dir=tmp_path))
    assert b"SECRET" in folder_bytes(tmp_path)
    assert swept(engine, FileStore(engine, MIB)) == set()
    assert folder_bytes(tmp_path).count(b"SECRET") == 0
    engine.dispose()


@only_sqlite
def test_uploads_and_then_answers_are_refused_short_of_a_full_disk(engine, free_bytes):
    batches = BatchStore(engine, files := FileStore(engine, 2**30))
    lease, uploads = claimed(files, batches, 100), []
    with pytest.raises(ApiError, match="disk is nearly full") as refusal:
        for _ in range(DISK_BYTES // MIB):
            uploads.append(add(files, bytes(MIB)))
    assert refusal.value.status == 507 and len(uploads) > 20 and free_bytes() > DISK_BYTES / 4
    with pytest.raises(batch_store.OutOfRoom):
        for number in range(1, 101):
            batches.save(lease, [long_answer(number, MIB // 2)])
    assert number > 5 and free_bytes() > DISK_BYTES / 8
    for id in uploads:
        files.delete(OWNER, id)
    swept(engine, files)
    assert free_bytes() > DISK_BYTES * 3 / 4
    add(files, bytes(10 * MIB))


def test_the_quota_counts_a_deleted_input_and_the_answers_of_a_running_batch(engine, monkeypatch):
    monkeypatch.setattr(file_store, "QUOTA_GRACE_BYTES", 1000, raising=False)
    batches = BatchStore(engine, files := FileStore(engine, 2000))
    body = BatchBody(add(files, bytes(1000)), "/v1/completions")
    lease = batches.claim(batches.create(OWNER, body).id)
    files.delete(OWNER, body.input_file_id)
    with pytest.raises(ApiError, match="--file-quota"):
        add(files, bytes(1001))
    batches.save(lease, [long_answer(1, 1200)])
    with pytest.raises(batch_store.OutOfRoom):
        batches.save(lease, [long_answer(2, 1200)])


def test_a_key_has_a_limit_of_files_and_keeps_only_its_newest_batches(engine, monkeypatch):
    monkeypatch.setattr(file_store, "MAX_FILES", 5, raising=False)
    monkeypatch.setattr(batch_store, "MAX_KEPT", 3, raising=False)
    batches = BatchStore(engine, files := FileStore(engine, MIB))
    ids = []
    for number in range(4):
        ids.append(create(files, batches).id)
        if number:  # the oldest still runs
            batches.finish(batches.claim(ids[-1]), "failed")
    with engine.connect() as connection:
        assert set(connection.scalars(sql.select(BATCHES.c.id))) == {ids[0], *ids[2:]}
    add(files, b"")
    with pytest.raises(ApiError, match="may have 5"):
        add(files, b"")
    add(files, owner="api-key")


def test_a_long_answer_is_downloaded_in_bounded_pieces(engine):
    batches = BatchStore(engine, files := FileStore(engine, 2**30))
    lease = claimed(files, batches, 3)
    answers = [long_answer(1, 5), long_answer(2, 3 * MIB, "aé".encode()), long_answer(3, 5)]
    batches.save(lease, answers)
    pages = list(files.pages(lease.output_file))
    assert b"".join(pages) == b"".join(one.data for one in answers)
    assert max(map(len, pages)) <= 5 * MIB
