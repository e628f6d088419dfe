"""Both kinds of store."""

import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sluice.services.cache_transfer.redis_store import PREFIX
from sluice.services.cache_transfer.service import open_store
from sluice.services.cache_transfer.store import HEADER
from sluice.shared.bus.connection import connect
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.rig.mesh import store_files
from tests.support import wait_for

BLOCK, ROOM = 1000, 20  # bytes, and entries


def key(n):
    return bytes([n]) * 32


def block(n):
    return np.random.default_rng(n).integers(0, 256, BLOCK, np.uint8)


def holds(store, n):
    found = np.zeros(BLOCK, np.uint8)
    if hit := store.read(key(n), found):
        assert (found == block(n)).all()
    return hit


class Place:
    """A store's place, and its entries' raw bytes."""

    def __init__(self, folder, redis_url):
        self.folder, self.redis = folder, redis_url and connect(redis_url)
        self.name = redis_url or str(folder)

    def open(self, entries=ROOM):
        size = entries * (HEADER.size + BLOCK) / 2**30
        return open_store(Settings(model="unused", kv_store=self.name, kv_store_size=size))

    def count(self):
        return len(self.redis.keys(PREFIX + "?" * 64) if self.redis else store_files(self.folder))

    def get(self, n):
        return self.redis.get(PREFIX + key(n).hex()) if self.redis else self._path(n).read_bytes()

    def set(self, n, data):
        self.redis.set(PREFIX + key(n).hex(), data) if self.redis else self._path(n).write_bytes(
            data
        )

    def _path(self, n):
        return next(path for path in store_files(self.folder) if path.name == key(n).hex())


@pytest.fixture(params=["folder", "redis"])
def place(request, tmp_path):
    return Place(tmp_path, request.param == "redis" and request.getfixturevalue("redis_url"))


def test_an_entry_outlives_the_process_that_wrote_it(place):
    for n in (1, 2, 4):
        place.open().write(key(n), block(n))
    store = place.open()
    assert [holds(store, n) for n in (1, 2, 3, 4)] == [True, True, False, True]
    assert store.count([key(n) for n in (1, 2, 3, 4)]) == 2


DAMAGE = {
    "empty": lambda place, data: b"",
    "truncated": lambda place, data: data[:-1],
    "longer": lambda place, data: data + b"x",
    "altered": lambda place, data: data[:-1] + bytes([data[-1] ^ 1]),
    "a later format": lambda place, data: data[:4] + struct.pack("<I", 2) + data[8:],
    "another key's": lambda place, data: place.get(2),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_makes_way(place, damage):
    store = place.open()
    for n in (1, 2):
        store.write(key(n), block(n))
    place.set(1, DAMAGE[damage](place, place.get(1)))
    assert not holds(store, 1)
    store.write(key(1), block(1))
    assert holds(store, 1)


def test_the_size_is_kept_by_evicting_what_was_used_longest_ago(place):
    store = place.open()
    for n in range(100):
        store.write(key(n), block(n))
        store.touch([key(0), key(n)])
        assert place.count() <= ROOM
    assert place.count() >= 0.8 * ROOM
    assert [holds(store, n) for n in (0, 1, 70, 90, 99)] == [True, False, False, True, True]
    place.open(entries=5).write(key(100), block(100))
    assert place.count() <= 5


def test_an_entry_larger_than_the_store_is_not_kept(place):
    place.open(entries=0.5).write(key(1), block(1))
    assert place.count() == 0


def test_replicas_that_write_at_once_never_show_half_an_entry(place):
    def work(store):
        for n in range(200):
            store.write(key(n), block(n))
            assert holds(store, n)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, [place.open(entries=1000) for _ in range(3)]))
    assert place.count() == 200


def test_a_clear_removes_every_entry_and_nothing_else(place):
    (place.folder / "notes.txt").write_text("mine")
    if place.redis:
        place.redis.set("notes", "mine")
    store = place.open()
    store.write(key(1), block(1))
    store.clear()
    assert not holds(store, 1)
    wait_for(lambda: [path.name for path in place.folder.iterdir()] == ["notes.txt"], "the trash")
    assert not place.redis or place.redis.get("notes") == b"mine"
    store.write(key(1), block(1))
    assert holds(store, 1)


def test_no_name_of_an_entry_is_interned(place, monkeypatch):
    """Python 3.12.3, for one, would keep each for good."""
    store, interned = place.open(), []
    monkeypatch.setattr(sys, "intern", lambda text: interned.append(text) or text)
    for n in range(2 * ROOM):
        store.write(key(n), block(n))
        store.touch([key(n)])
        assert holds(store, n)
    assert not [text for text in interned for n in range(2 * ROOM) if key(n).hex() in text]


def test_a_store_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    for name, words in [
        (str(tmp_path / "file"), "as --kv-store"),
        ("s3://bucket", "--kv-store is not a Redis URL"),
        (f"unix://{tmp_path}/none", "Cannot use Redis"),
        ("unix:///mesh", "a Redis of its own"),
    ]:
        with pytest.raises(SluiceError, match=words):
            open_store(Settings(model="unused", kv_store=name, redis_url="unix:///mesh"))
