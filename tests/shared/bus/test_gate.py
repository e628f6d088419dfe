"""The gate's scripts, on a real Redis."""

import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import redis
from msgspec.structs import replace

from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import connect, connect_async
from sluice.shared.bus.gate import Gate, GateKeeper
from sluice.shared.process import Process
from sluice.shared.protocol.control import Control, Preparation, decode_control
from sluice.shared.protocol.transfers import Transfer, Transferred, TransferStatus
from tests.support import wait_for

CONTROL = Control(database="ours", revision=5, epoch=3)
ME = Process.current()


class Bench:
    def __init__(self, url):
        self.url, self.redis = url, connect(url)
        self.gate = Gate(connect(url, strict=True), "0")

    def _keeper(self, call):
        async def run():
            async with connect_async(self.url) as client:
                return await call(GateKeeper(client))

        return asyncio.run(run())

    def mirror(self, **changes):
        return self._keeper(lambda keeper: keeper.mirror(replace(CONTROL, **changes)))

    def in_flight(self):
        return self._keeper(GateKeeper.in_flight)

    def issue(self, ticket="t", holder=ME):
        self.gate.issue(ticket)
        return Transfer(ticket, "save", CONTROL.epoch, "pool", holder, [], [], [])

    def lapse(self, ticket="t"):
        self.redis.zadd(redis_keys.LEASES, {ticket: 1})

    @contextlib.contextmanager
    def lost_in_a_failover(self):
        """Put Redis back as it was before the block, and break the other clients' connections."""
        before = {key: self.redis.dump(key) for key in self.redis.scan_iter()}
        yield
        self.redis.flushall()
        for key, value in before.items():
            self.redis.restore(key, 0, value)
        self.redis.client_kill_filter(_type="normal", skipme=True)

    def outcomes(self):
        results = self.redis.lrange(redis_keys.scheduler_inbox("0"), 0, -1)
        return [msgspec.msgpack.decode(data, type=Transferred).outcome for data in results]


@pytest.fixture
def bench(redis_url):
    bench = Bench(redis_url)
    bench.mirror()
    return bench


@pytest.fixture
def other_process():
    code = "from sluice.shared.process import *; import msgspec; "
    code += "print(msgspec.json.encode(Process.current()).decode(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        yield child, msgspec.json.decode(child.stdout.readline(), type=Process)
        child.kill()


def test_of_many_deliveries_at_once_one_enters_and_none_after_it_has_left(bench):
    transfer = bench.issue()
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(bench.gate.enter, [transfer] * 32)) == 1
    assert (bench.in_flight(), bench.outcomes()) == (1, [])
    bench.gate.leave(Transferred("t", "done"))
    assert not bench.gate.enter(transfer)
    assert (bench.in_flight(), bench.outcomes()) == (0, ["done"])


@pytest.mark.parametrize(
    "change",
    [
        {"epoch": 4},
        {"transfers_paused": True},
        {"asleep": ("kv_cache",)},
        {"preparing": Preparation("clear", shut_gate=True)},
        None,
    ],
    ids=["older epoch", "paused", "asleep", "in a clear", "no gate key"],
)
def test_a_refused_task_is_skipped_once_and_for_all(bench, change):
    transfer = bench.issue()
    bench.mirror(revision=6, **change) if change else bench.redis.delete(redis_keys.GATE)
    assert not bench.gate.enter(transfer)
    bench.mirror(revision=7)
    assert not bench.gate.enter(transfer)
    assert (bench.in_flight(), bench.outcomes()) == (0, ["skipped"])


def test_a_lapsed_lease_is_not_counted_until_it_is_renewed(bench):
    bench.gate.enter(bench.issue())
    bench.lapse()
    assert bench.in_flight() == 0
    bench.gate.renew(TransferStatus(ME, False), ["t"])
    assert bench.in_flight() == 1


def test_an_unused_ticket_is_revoked(bench):
    transfer = bench.issue()
    bench.gate.revoke("t", ME)
    assert not bench.gate.enter(transfer)
    assert bench.outcomes() == ["skipped"]


def test_a_running_transfer_ends_only_once_its_process_is_seen_to_have_exited(bench, other_process):
    child, holder = other_process
    bench.gate.enter(bench.issue(holder=holder))
    bench.issue("unused")
    bench.lapse()
    assert not bench.gate.revoke_all()
    assert bench.outcomes() == ["skipped"]
    child.kill()
    wait_for(holder.has_exited, "the process to be a zombie")
    assert not replace(holder, namespace="another machine").has_exited()
    assert replace(ME, started="earlier").has_exited()
    assert bench.gate.revoke_all()
    assert bench.outcomes() == ["skipped", "failed"]


def test_after_redis_is_emptied_a_ticket_is_given_up_only_on_its_holders_word(bench):
    bench.gate.enter(bench.issue())
    bench.redis.flushall()
    bench.redis.script_flush()
    bench.gate.revoke("t", ME)
    bench.gate.renew(TransferStatus(ME, False), ["t"])
    bench.gate.revoke("t", ME)
    assert bench.outcomes() == []
    bench.gate.revoke("never seen", ME)
    assert bench.outcomes() == ["failed"]


@pytest.mark.parametrize("ending", ["run", "revoked"])
def test_a_ticket_that_a_failover_brings_back_lets_nobody_in(bench, ending):
    """Its scheduler has had the result, and has given its blocks to another request."""
    transfer = bench.issue()
    with bench.lost_in_a_failover():
        if ending == "run":
            assert bench.gate.enter(transfer)
            bench.gate.leave(Transferred("t", "done"))
        else:
            bench.gate.revoke("t", ME)
    with pytest.raises(redis.ConnectionError):
        bench.gate.enter(transfer)
    assert not bench.gate.enter(transfer)
    bench.gate.renew(TransferStatus(ME, False), [])
    assert not bench.gate.enter(transfer)
    assert bench.gate.enter(bench.issue("next"))


def test_a_transfer_whose_end_a_failover_lost_ends_again(bench):
    bench.gate.enter(bench.issue())
    bench.gate.enter(bench.issue("running"))
    with bench.lost_in_a_failover():
        bench.gate.leave(Transferred("t", "done"))
    with pytest.raises(redis.ConnectionError):
        bench.gate.renew(TransferStatus(ME, False), ["running"])
    bench.gate.renew(TransferStatus(ME, False), ["running"])
    assert (bench.in_flight(), bench.outcomes()) == (1, ["skipped"])


@pytest.mark.parametrize("lost", ["its start", "its ticket too"])
def test_a_running_transfer_is_not_revoked_when_a_failover_lost(bench, lost):
    scheduler = Gate(connect(bench.url, strict=True), "0")
    bench.gate.renew(status := TransferStatus(ME, False), [])
    transfer = bench.issue() if lost == "its start" else None
    with bench.lost_in_a_failover():
        assert bench.gate.enter(transfer or bench.issue())
    scheduler.issue("unused")
    scheduler.revoke("t", ME)
    assert bench.outcomes() == []
    with pytest.raises(redis.ConnectionError):
        bench.gate.renew(status, ["t"])
    bench.gate.renew(status, ["t"])
    scheduler.revoke("t", ME)
    assert (bench.in_flight(), bench.outcomes()) == (1, ["skipped"])  # of the unused one
    scheduler.issue("later")
    scheduler.revoke("later", ME)
    assert bench.outcomes() == ["skipped", "skipped"]


def test_the_mirror_never_goes_back_and_follows_one_database_at_a_time(bench):
    assert bench.mirror(revision=4, epoch=2)
    assert not bench.mirror(database="theirs", revision=9)
    assert decode_control(bench.redis.get(redis_keys.CONTROL)) == CONTROL
    bench.redis.delete(redis_keys.CONTROL_DATABASE)  # as when its gateways have gone
    assert bench.mirror(database="theirs", revision=1)
    assert decode_control(bench.redis.get(redis_keys.CONTROL)).database == "theirs"
