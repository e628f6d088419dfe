"""Keys and usage in SQLite and in PostgreSQL, and the way there from the released schema."""

import asyncio
import datetime
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sql

from sluice.services.gateway.control.ledger import Ledger
from sluice.services.gateway.db import engine as database
from sluice.services.gateway.db.engine import durable_transaction, open_database, read_transaction
from sluice.services.gateway.db.schema import METADATA
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants import keyring, usage
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.services.gateway.tenants.keyring import Keyring
from sluice.services.gateway.tenants.usage import UsageBook, UsageCounts, report
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.mesh.tenants.support import sluice_keys
from tests.services.gateway.db.support import differences
from tests.support import DATA


def everything_in(engine, tables):
    with engine.connect() as connection:
        return [connection.exec_driver_sql(f"SELECT * FROM {name}").all() for name in tables]


def test_a_database_of_the_first_release_opens_whole_under_gateways_that_start_at_once(settings):
    old = sql.create_engine(database._url(settings))
    script = (DATA / f"released.{old.dialect.name}.sql").read_text()
    with old.begin() as connection:
        for statement in filter(str.strip, script.split(";\n")):
            connection.exec_driver_sql(statement)
    before = everything_in(old, ["control", "operations"])
    with ThreadPoolExecutor(3) as threads:
        engines = list(threads.map(open_database, [settings] * 3))
    assert everything_in(old, ["control", "operations"]) == before
    with old.connect() as connection:
        assert differences(connection, METADATA) == []
    book = Ledger(engines[0], None)
    control, running = book.read()
    assert (control.paused, control.weights.version, running) == (True, "step 7 🦊", None)
    assert [one.state for one in book.newest(5)] == ["done"]
    assert not Keyring(settings, KeyStore(engines[1])).is_needed
    key, _ = KeyStore(engines[1]).create("first")
    assert KeyStore(engines[2]).all() == [key]
    for engine in (old, *engines):
        engine.dispose()


def test_no_table_holds_a_secret(engine):
    _, secret = KeyStore(engine).create("alice")
    stored = str(everything_in(engine, METADATA.tables))
    assert "alice" in stored and secret.removeprefix("sk-sluice-") not in stored


@pytest.mark.parametrize(
    "name", ["", " a", "a\n", "=1+1", "-x", "a\x1b[2J", "a" * 65, "api-key", "key_1", "taken"]
)
def test_a_name_that_could_be_misread_is_refused(tmp_path, name):
    store = KeyStore(open_database(Settings(model="unused", data_dir=tmp_path)))
    store.create("taken")
    with pytest.raises(SluiceError, match="name"):
        store.create(name)
    assert len(store.all()) == 1


def test_a_name_may_have_combining_marks_but_not_start_with_one(tmp_path):
    store = KeyStore(open_database(Settings(model="unused", data_dir=tmp_path)))
    for name in ("हिन्दी", "ทีม 2", "Jose\u0301"):
        key, _ = store.create(name)
        assert store.revoke(name).id == key.id
    with pytest.raises(SluiceError, match="name"):
        store.create("\u0301e")


def test_a_mistyped_database_file_is_reported_and_not_made(tmp_path):
    file = tmp_path / "typo" / "keys.db"
    done = sluice_keys("usage", "--database-url", f"sqlite:///{file}", status=1)
    assert f"No server has used {file} yet" in done.stderr
    assert not file.parent.exists()


def test_sqlite_syncs_only_when_asked_and_a_reader_waits_for_no_writer(tmp_path):
    engine = open_database(Settings(model="unused", data_dir=tmp_path))
    levels = []
    for transaction in (
        durable_transaction(engine),
        engine.begin(),
        durable_transaction(engine),
        read_transaction(engine),
    ):
        with transaction as connection:
            levels.append(connection.exec_driver_sql("PRAGMA synchronous").scalar())
    assert levels == [2, 1, 2, 1]
    with engine.begin():
        assert KeyStore(engine).all() == []


def test_a_keyring_that_cannot_be_refreshed_stops_trusting_stored_keys_alone(engine, monkeypatch):
    _, secret = KeyStore(engine).create("alice")
    ring = Keyring(Settings(model="unused", api_key="flag"), KeyStore(engine))
    assert asyncio.run(ring.identify(secret.encode()))
    monkeypatch.setattr(keyring, "TRUSTED_SECONDS", 0)
    with pytest.raises(ApiError, match="database"):
        asyncio.run(ring.identify(secret.encode()))
    assert asyncio.run(ring.identify(b"flag")).id == "api-key"


def test_usage_is_counted_once_whether_a_write_or_only_its_answer_is_lost(engine):
    book, other = UsageBook(engine), UsageBook(engine)
    write = book._replace

    def fail(rows, written):
        if written:
            write(rows)
        raise sql.exc.OperationalError("", None, OSError("gone"))

    async def count():
        for written in (False, True):
            book.add("no-key", UsageCounts(1, 10, 4, 2))
            book._replace = lambda rows, written=written: fail(rows, written)
            await book.write()
        book._replace = write
        other.add("no-key", UsageCounts(1, 10, 4, 2))
        await asyncio.gather(book.write(), other.write())

    asyncio.run(count())
    (row,) = report(engine)
    assert [row[name] for name in (*usage.COUNTS, "total_tokens")] == [3, 30, 12, 6, 36]


def test_usage_is_by_day_and_key_and_outlives_a_forgotten_key(engine, monkeypatch):
    store, book = KeyStore(engine), UsageBook(engine)
    key, _ = store.create("Zoë at work")
    days = [datetime.date(2026, 1, day) for day in (1, 2, 5)]
    for count, day in enumerate(days, 1):
        monkeypatch.setattr(usage, "today", lambda day=day: day)
        book.add(key.id, UsageCounts(count, 2**40, 0, 1))
        book.add("api-key", UsageCounts(9, 1, 0, 1))
        asyncio.run(book.write())
    rows = report(engine, key.name, since=days[1])
    assert [(row["day"], row["requests"]) for row in rows] == [("2026-01-02", 2), ("2026-01-05", 3)]
    assert len(report(engine, until=days[1])) == 4
    with pytest.raises(SluiceError, match="Revoke it first"):
        store.forget(key.name)
    assert store.revoke(key.id).revoked_at <= time.time()
    store.forget(key.name)
    assert [row["key"] for row in report(engine, key.id)] == [key.id] * 3
