"""Which replicas a gateway takes for dead, for stalled, and for another protocol version's."""

import contextlib
import uuid

import msgspec
import pytest

from sluice.shared.bus import redis_keys
from sluice.shared.protocol.messages import AbortNamed
from tests.services.gateway.stand_in import Scheduler
from tests.support import wait_for


def replicas(gateway):
    return {one["id"]: one for one in gateway.http.get("/admin/status").json()["replicas"]}


def url_of(scheduler):
    return f"unix://{scheduler.redis.connection_pool.connection_kwargs['path']}"


@contextlib.contextmanager
def only_others(gateway, scheduler):
    scheduler.status.ready = False
    gateway.wait_until("/ready", 503)
    try:
        yield
    finally:
        scheduler.status.ready = True
        gateway.wait_until("/ready", 200)


@pytest.mark.parametrize(
    ("changes", "version"),
    [({}, 0), ({"protocol": 99}, 99), ({"protocol": 99, "capacity": "of a new kind"}, 99)],
)
def test_a_scheduler_of_another_version_gets_no_request(gateway, scheduler, changes, version):
    other = Scheduler(url_of(scheduler), "other")
    fields = msgspec.to_builtins(other.status)
    fields.pop("protocol", None)
    other.status, scheduler.status.load.waiting = fields | changes, 50
    with other:
        report = wait_for(lambda: replicas(gateway).get("other"), "it to be seen")
        assert f"scheduler speaks protocol version {version}" in str(report["excluded"])
        assert gateway.complete().status_code == 200
        assert (len(scheduler.submits), other.submits) == (1, [])
        refused = gateway.http.post("/admin/pause")  # as it could not be seen to follow
        assert (refused.status_code, refused.json()["error"]["code"]) == (409, "upgrading")
    scheduler.status.load.waiting = 0
    wait_for(lambda: "other" not in replicas(gateway), "it to be gone")


def test_an_operation_is_not_done_until_a_replica_of_another_version_follows(gateway, scheduler):
    other = Scheduler(url_of(scheduler), "other")
    other.status.protocol, other.status.model = 99, "by another release's fingerprint"
    other.status.control.follows, scheduler.status.control.revision = 0, 10**6
    with other:
        wait_for(lambda: replicas(gateway).get("other"), "it to be seen")
        operation = gateway.http.post("/admin/resume", json={"timeout": 0.3}).json()
        assert operation["state"] == "committed"
        other.status.control.revision = 10**6
        path = f"/admin/operations/{operation['id']}"
        wait_for(lambda: gateway.http.get(path).json()["state"] == "done", "its end")
    wait_for(lambda: "other" not in replicas(gateway), "it to be gone")


def test_an_abort_that_redis_delivers_again_is_ignored(gateway, scheduler):
    gateway.complete()
    inbox = redis_keys.gateway_aborts(scheduler.submitted().gateway)
    for call in ("first", "first", "second"):
        scheduler.redis.rpush(inbox, msgspec.msgpack.encode(AbortNamed(call, None)))
    wait_for(lambda: scheduler.redis.exists(redis_keys.abort_counts("second")), "the answers")
    assert scheduler.redis.llen(redis_keys.abort_counts("first")) == 1


@pytest.mark.parametrize("may_subscribe", [True, False])
@pytest.mark.parametrize("killed", [False, True])
def test_silent_schedulers_count_as_deaths_only_once_they_are_gone(
    gateway, scheduler, killed, may_subscribe
):
    """Each stalls in turn with the request, which has moved on by the time that they are killed."""

    def stand_in(name):
        one = Scheduler(url_of(scheduler), name)
        one.script, one.status.process = one.accept, uuid.uuid4().hex
        if may_subscribe:
            one.status.presence = f"sluice:present:{one.status.process}"
            subscriptions.subscribe(one.status.presence)
            wait_for(subscriptions.get_message, "the subscription")
        return one

    with contextlib.ExitStack() as stack:
        subscriptions = stack.enter_context(scheduler.redis.pubsub())
        stack.enter_context(only_others(gateway, scheduler))
        stream = None
        for position, name in enumerate("ab"):
            with stand_in(name) as one:
                gateway.wait_until("/ready", 200)
                stream = stream or stack.enter_context(gateway.stream())
                one.emit(one.submitted(), position, [100])
                assert "choices" in next(stream)
        last = stack.enter_context(stand_in("c"))
        submit = last.submitted()
        if not killed:
            last.emit(submit, 2, [100], "length")
            assert next(stream)["choices"][0]["finish_reason"] == "length"
            return
        if may_subscribe:
            subscriptions.unsubscribe(
                *(c for c in subscriptions.channels if c.decode() != last.status.presence)
            )
        else:
            for name in "ab":
                stack.enter_context(stand_in(name))
        assert next(stream)["error"]["code"] == "replica_lost"


def test_a_request_that_kills_schedulers_before_they_accept_it_fails(gateway, scheduler):
    def die(submit):
        scheduler.status.instance = uuid.uuid4().hex

    scheduler.script = die
    assert gateway.complete().json()["error"]["code"] == "replica_lost"
    assert len(scheduler.submits) == 4
