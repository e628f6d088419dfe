"""The bounds on stored responses, in both databases."""

import asyncio
import time

import pytest
import sqlalchemy as sql

from sluice.services.gateway.api.responses.store import ROW_BYTES, ResponseStore, StoredPart
from sluice.services.gateway.db.schema import FILE_PARTS
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants.key_store import KeyStore
from tests.services.gateway.tenants.conftest import engine, settings  # noqa: F401

SIZE = 4096


@pytest.fixture
def store(engine, settings):  # noqa: F811
    store = ResponseStore(engine, settings.model_copy(update={"response_quota": 3 * SIZE / 2**30}))
    store.engine = engine
    return store


def id_of(number):
    return f"resp_{number:032x}"


def save(store, owner, number, size=SIZE):
    items = b"secret".ljust(size - ROW_BYTES - 2)
    return asyncio.run(store.save(owner, id_of(number), b"{}", items))


def kept(store):
    with store.engine.begin() as connection:
        return sorted({int(id[5:], 16) for id in connection.scalars(sql.select(FILE_PARTS.c.file))})


def sweep(store):
    while store.sweep():
        pass


def test_a_keys_oldest_responses_make_room_and_no_other_keys(store):
    assert save(store, "admin-key", 0)
    assert all(save(store, "api-key", number) for number in range(1, 6))
    assert kept(store) == [0, 3, 4, 5]
    assert save(store, "api-key", 6, 2 * SIZE) and not save(store, "api-key", 7, 4 * SIZE)
    assert kept(store) == [0, 5, 6]


def test_an_expired_response_is_hidden_at_once_and_then_removed(store, monkeypatch):
    now = time.time()
    save(store, "no-key", 1)
    monkeypatch.setattr(time, "time", lambda: now + 29 * 86400)
    save(store, "no-key", 2)
    assert asyncio.run(store.load("no-key", id_of(1), StoredPart.OBJECT, "id")) == b"{}"
    monkeypatch.setattr(time, "time", lambda: now + 31 * 86400)
    with pytest.raises(ApiError, match="not found"):
        asyncio.run(store.load("no-key", id_of(1), StoredPart.OBJECT, "id"))
    sweep(store)
    assert kept(store) == [2]


def test_a_keys_responses_are_erased_once_it_is_forgotten(store, tmp_path):
    keys = KeyStore(store.engine)
    owners = [keys.create(name)[0].id for name in ("ann", "bo")]
    for number, owner in enumerate(owners):
        save(store, owner, number)
        keys.revoke(owner)
    for number, owner in enumerate(owners):
        sweep(store)
        assert kept(store) == [0, 1][number:]
        keys.forget(owner)
    sweep(store)
    assert kept(store) == []
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.rglob("*.db*"))


def test_responses_that_end_together_are_all_stored_in_their_order(store):
    async def save_all():
        items = bytes(SIZE - ROW_BYTES - 2)
        return await asyncio.gather(
            *(store.save("no-key", id_of(n), b"{}", items) for n in range(9))
        )

    assert all(asyncio.run(save_all())) and kept(store) == [6, 7, 8]


def test_a_reply_does_not_wait_long_for_a_locked_database(store, monkeypatch):
    with monkeypatch.context() as patch, store.engine.begin() as connection:
        patch.setattr("sluice.services.gateway.api.responses.store.SAVE_SECONDS", 0.05)
        if connection.dialect.name == "postgresql":  # on SQLite, to begin is to lock
            connection.exec_driver_sql("LOCK TABLE responses")
        assert not save(store, "no-key", 1) and not save(store, "no-key", 2)
    assert save(store, "no-key", 3) and 2 not in kept(store)
