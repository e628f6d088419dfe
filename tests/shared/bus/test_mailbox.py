import msgspec
import pytest
import redis

from sluice.shared.bus.connection import connect
from sluice.shared.bus.mailbox import Mailbox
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
