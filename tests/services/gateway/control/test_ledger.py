"""Control state in SQLite and in PostgreSQL."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import sqlalchemy as sql

from sluice.services.gateway.control import changes, ledger
from sluice.services.gateway.control.ledger import Busy, Ledger, Operation, Overtaken
from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.db.schema import CONTROL
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.control import MEMORY_TAGS, Preparation
from sluice.shared.settings import Settings

ODD_TEXT = "'; DROP TABLE control; -- %s :name \\ 🦊"


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
    return Settings(model="unused", data_dir=tmp_path / "a b%20#?", database_url=url)


@pytest.fixture
def open_ledger(settings):
    engines = []

    def open_one(run=None):
        engines.append(open_database(settings))
        return Ledger(engines[-1], run)

    yield open_one
    for engine in engines:
        engine.dispose()


def operation(owner="a"):
    return Operation(uuid.uuid4().hex, "test", {"text": ODD_TEXT}, owner, "preparing", time.time())


def carry_out(book, change, digest=None):
    control = book.commit(one := operation(), change.apply_to(book.begin(one), digest))
    book.finish(one)
    return control


def test_of_gateways_that_begin_at_once_one_owns_the_operation(open_ledger):
    def begin(book):
        try:
            return book.begin(operation()) and "begun"
        except Busy:
            return "busy"

    books = [open_ledger("run") for _ in range(4)]
    assert len({book.read()[0].database for book in books}) == 1
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(begin, books)) == ["begun", "busy", "busy", "busy"]


def test_a_rolled_back_operation_leaves_the_state_and_cannot_commit(open_ledger):
    owner, other = open_ledger(), open_ledger()
    before = owner.begin(one := operation())
    shut = owner.prepare(one, Preparation(one.id, shut_gate=True))
    after = other.roll_back(one, ODD_TEXT + "\0")
    assert (shut.gate_is_open, after.gate_is_open, after.epoch) == (False, True, before.epoch)
    with pytest.raises(Overtaken):
        owner.commit(one, changes.pause("keep").apply_to(shut, None))
    found = other.find(one.id)
    assert (found.state, found.error, found.arguments) == ("failed", ODD_TEXT, one.arguments)
    assert owner.read() == (after, None)


def test_a_committed_operation_only_rolls_forward_and_one_gateway_adopts_it(open_ledger):
    book = open_ledger()
    book.commit(one := operation(), changes.pause("keep").apply_to(book.begin(one), None))
    with pytest.raises(Overtaken):
        book.roll_back(one, "too late")
    adopted = book.adopt(one, "b")
    with pytest.raises(Overtaken):
        book.adopt(one, "c")
    book.finish(adopted)
    assert book.read()[0].paused and book.find(one.id).state == "done"


def test_a_new_run_is_unpaused_and_awake_and_no_epoch_repeats(open_ledger):
    book = open_ledger("first")
    carry_out(book, changes.update_weights("folder", ODD_TEXT, then_pause=True), "digest")
    old = carry_out(book, changes.sleep(2, "abort", MEMORY_TAGS))
    book.begin(unfinished := operation())
    assert open_ledger("first").read()[0] == open_ledger().read()[0] == old
    assert (old.weights.version, old.paused, old.asleep) == (ODD_TEXT, True, MEMORY_TAGS)
    new, running = open_ledger("second").read()
    assert (new.weights, new.paused, new.asleep, running) == (None, False, (), None)
    assert new.epoch > old.epoch and new.revision > old.revision
    assert new.generation == old.generation == 1
    assert book.find(unfinished.id).state == "failed"


def test_the_log_keeps_the_newest_operations(open_ledger, monkeypatch):
    monkeypatch.setattr(ledger, "LOG_LENGTH", 3)
    book = open_ledger()
    for _ in range(5):
        carry_out(book, changes.resume())
    times = [one.started_at for one in book.newest(100)]
    assert len(times) == 3 and times == sorted(times, reverse=True)


def test_an_operation_keeps_and_mirrors_the_fields_of_a_later_release(open_ledger, settings):
    book, later = open_ledger(), {"novelty": {"a": [1]}}
    with (engine := open_database(settings)).begin() as connection:
        state = connection.scalar(sql.select(CONTROL.c.state))
        connection.execute(sql.update(CONTROL).values(state=state | later))
    engine.dispose()
    for control in (carry_out(book, changes.pause("keep")), book.read()[0]):
        mirrored = msgspec.msgpack.decode(msgspec.msgpack.encode(control))
        assert (mirrored["paused"], mirrored["novelty"]) == (True, later["novelty"])


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("mysql://me:hunter2@host/db", "should look like"),
        ("hunter2", "should look like"),
        ("sqlite://", "should look like"),
        ("sqlite:///{folder}/junk", "not a database"),
        ("postgresql://me:hunter2@/db?host={folder}", "Cannot use the database"),
    ],
)
def test_a_database_that_cannot_be_used_is_named_without_its_password(tmp_path, url, words):
    (tmp_path / "junk").write_text("no database" * 100)
    with pytest.raises(SluiceError, match=words) as error:
        open_database(Settings(model="unused", database_url=url.format(folder=tmp_path)))
    assert "hunter2" not in str(error.value)
