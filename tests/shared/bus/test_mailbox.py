import msgspec
import pytest
import redis

from sluice.shared.bus import inboxes, redis_keys
from sluice.shared.bus.connection import connect
from sluice.shared.bus.mailbox import TURN_BYTES, Mailbox
from tests.support import running_redis


def test_exchanges_that_could_not_connect_cost_no_later_message(tmp_path):
    with running_redis(tmp_path / "r") as url:
        mailbox = Mailbox(client := connect(url), "inbox", int)
    for _ in range(3):
        with pytest.raises(redis.ConnectionError):
            mailbox.exchange(0.01)
    with running_redis(tmp_path / "r"):
        client.rpush("inbox", msgspec.msgpack.encode(7))
        assert mailbox.exchange(0.01) == [7]


def test_a_full_redis_that_evicts_keys_with_an_expiry_loses_no_message(tmp_path):
    with running_redis(tmp_path / "r") as url, connect(url) as client:
        mailbox = Mailbox(client, "inbox", int)
        mailbox.send("inbox", 7)
        mailbox.flush()
        client.config_set("maxmemory-policy", "volatile-lru", "maxmemory", 1)
        with pytest.raises(redis.ConnectionError, match="full"):
            client.set("other", 1)
        assert mailbox.exchange(0.01) == [7]


def test_only_an_inbox_that_nobody_writes_to_is_dropped_and_a_full_redis_does_it_too(tmp_path):
    with running_redis(tmp_path / "r") as url, connect(url) as client:
        mailbox = Mailbox(client, "inbox", int)

        def write(*names):
            for name in names:
                mailbox.send(name, 7)
            mailbox.flush()

        write("abandoned", "in use")
        inboxes.sweep(client, seconds=0)
        write("in use")
        client.config_set("maxmemory", 1)
        for _ in range(2):
            inboxes.sweep(client)
        assert (client.llen("abandoned"), client.llen("in use")) == (0, 2)
        assert client.zrange(redis_keys.INBOXES, 0, -1) == [b"in use"]


def test_large_messages_leave_over_several_turns_in_order_and_a_plan_does_not_wait(monkeypatch):
    monkeypatch.setattr("sluice.shared.bus.mailbox.MOST_DELAY", 60)
    with running_redis() as url:
        mailbox = Mailbox(client := connect(url), "inbox", int)

        def send_large():
            for letter in b"abc":
                mailbox.send("gateway", bytes([letter]) * TURN_BYTES)

        send_large()
        mailbox.publish("status", 1, 60)
        assert mailbox.exchange(60) == []  # at once, as there is more to send
        mailbox.send_first("worker", 7)
        client.rpush("inbox", b"\x05")
        assert mailbox.exchange(60) == [5]
        assert (client.llen("gateway"), client.llen("worker"), client.get("status")) == (2, 1, None)
        mailbox.flush()
        assert bytes(one[-1] for one in client.lrange("gateway", 0, -1)) == b"abc"
        assert client.get("status")

        monkeypatch.setattr("sluice.shared.bus.mailbox.MOST_DELAY", 0)
        send_large()
        mailbox.exchange(0.01)
        assert client.llen("gateway") == 6
