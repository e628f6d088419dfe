"""What the gateway sends when a request moves, and what it lets through."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from sluice.shared.bus import redis_keys
from sluice.shared.protocol.messages import Delta, Output, Refusal
from tests.services.gateway.stand_in import Scheduler, running_gateway
from tests.support import running_redis, wait_for

MAX_WAITING = 2


@pytest.fixture(scope="module")
def url():
    with running_redis() as url:
        yield url


@pytest.fixture(scope="module")
def mesh(smollm2_folder, url):
    with (
        Scheduler(url) as scheduler,
        running_gateway(smollm2_folder, url, max_waiting=MAX_WAITING) as gateway,
    ):
        gateway.wait_until("/ready", 200)
        yield gateway, scheduler


@contextlib.contextmanager
def second(gateway, url):
    with Scheduler(url, "1") as other:
        wait_for(lambda: len(gateway.http.get("/v1/loads").json()["loads"]) == 2, "both")
        yield other
    wait_for(lambda: len(gateway.http.get("/v1/loads").json()["loads"]) == 1, "one")


def restart(scheduler):
    scheduler.status.instance = uuid.uuid4().hex


def test_a_second_attempt_goes_on_from_the_delivered_tokens(gateway, scheduler, encode):
    before, after = encode("one, two, three, four"), encode(", five, six")
    scheduler.script = scheduler.accept
    fields = {"prompt": [5] * 20, "temperature": 1, "max_tokens": 50, "prompt_logprobs": 0}
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(gateway.complete, stop=["ur, fi"], **fields)
        first = scheduler.submitted()
        scheduler.emit(first, 0, before)
        wait_for(
            lambda: not scheduler.redis.exists(redis_keys.gateway_inbox(first.gateway)), "a read"
        )
        restart(scheduler)
        again = scheduler.submitted(2)
        assert (again.prompt, again.output, again.attempt) == (first.prompt, before, 1)
        assert (again.params.seed, again.params.max_tokens) == (first.params.seed, 50)
        assert again.params.prompt_logprobs is None and first.request in again.names
        scheduler.wait_for_abort(first)
        scheduler.emit(first, len(before), [999], "length")  # it was only stalled
        again.prompt = []  # so the stand-in reports no cached tokens
        scheduler.emit(again, len(before), after)
        reply = reply.result().json()
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("one, two, three, fo", "stop")
    assert len(choice["prompt_logprobs"]) == 20
    assert reply["usage"]["completion_tokens"] == len(before) + 2
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 16


def test_drains_and_an_empty_redis_are_no_deaths(gateway, scheduler, url):
    scheduler.script = scheduler.accept
    with gateway.stream() as stream:
        for count in (2, 3):
            redis.Redis.from_url(url).flushall()
            scheduler.submitted(count)
        for count in (4, 5):
            scheduler.status.draining = True
            gateway.wait_until("/ready", 503)
            restart(scheduler)
            scheduler.status.draining = False
            scheduler.submitted(count)
        scheduler.emit(scheduler.submits[-1], 0, [100], "length")
        assert next(stream)["choices"][0]["finish_reason"] == "length"


def test_a_request_fails_with_the_second_worker_that_dies_under_it(gateway, scheduler):
    scheduler.will_say([100], finish=None)
    with gateway.stream() as stream:
        next(stream)
        scheduler.status.deaths += 1
        scheduler.status.ready = False
        gateway.wait_until("/ready", 503)
        scheduler.status.ready = True
        scheduler.emit(scheduler.submitted(), 1, [101])
        assert "choices" in next(stream)
        scheduler.status.deaths += 1
        assert next(stream)["error"]["code"] == "replica_lost"
    gateway.wait_until("/ready", 200)


def test_new_requests_wait_for_a_replica_and_too_many_get_429(gateway, scheduler):
    scheduler.status.ready = False
    gateway.wait_until("/ready", 503)
    with ThreadPoolExecutor(MAX_WAITING + 1) as threads:
        replies = [threads.submit(gateway.complete) for _ in range(MAX_WAITING + 1)]
        (refused,) = wait_for(lambda: [r.result() for r in replies if r.done()], "a refusal")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert scheduler.submits == []
        scheduler.status.ready = True
    assert sorted(reply.result().status_code for reply in replies) == [200, 200, 429]


def test_an_abort_ends_a_request_that_waits_at_another_gateway(smollm2_folder, redis_url):
    def abort(name):
        return other.http.post("/admin/abort", json={"request_ids": [name]}).json()["aborted"]

    with (
        running_gateway(smollm2_folder, redis_url) as gateway,
        running_gateway(smollm2_folder, redis_url) as other,
        ThreadPoolExecutor(2) as threads,
    ):
        with Scheduler(redis_url):
            gateway.wait_until("/ready", 200)
        gateway.wait_until("/ready", 503)
        kept, ended = (threads.submit(gateway.complete, request_id=name) for name in "ab")
        assert wait_for(lambda: abort("b"), "the request to be found") == 1
        assert ended.result().json()["choices"][0]["finish_reason"] == "abort"
        with Scheduler(redis_url):
            assert kept.result().json()["choices"][0]["finish_reason"] == "length"


def test_a_full_replica_passes_a_request_on_and_only_two_full_ones_give_429(
    gateway, scheduler, url
):
    def full(submit):
        scheduler.send(submit, Output(refused=[Refusal(submit.request, "queue_full", "Full.")]))

    scheduler.script = full
    with second(gateway, url) as other:
        assert gateway.complete().status_code == 200
        other.script = full
        reply = gateway.complete()
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert (len(scheduler.submits), len(other.submits)) == (2, 2)


@pytest.mark.parametrize(("code", "status"), [("invalid_grammar", 400), (None, 500)])
def test_an_errors_code_and_not_its_words_give_the_status(gateway, scheduler, code, status):
    def script(submit):
        delta = Delta(submit.request, 0, [], [], None, 0, "error", "The grammar broke.", code=code)
        scheduler.send(submit, Output([submit.request], deltas=[delta]))

    scheduler.script = script
    assert gateway.complete().status_code == status


def test_with_no_failover_timeout_an_outage_gives_503_and_not_a_wait(smollm2_folder, redis_url):
    """With --max-waiting 0, a request that was made to wait would get 429."""
    with (
        Scheduler(redis_url) as scheduler,
        running_gateway(smollm2_folder, redis_url, failover_timeout=0, max_waiting=0) as gateway,
    ):
        gateway.wait_until("/ready", 200)
        scheduler.status.ready = False
        gateway.wait_until("/ready", 503)
        reply = gateway.complete()
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "not_ready")
        assert reply.headers["retry-after"] == "1"
