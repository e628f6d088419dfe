"""Tokens are charged as they are made, and a key's running requests count against its limit."""

import contextlib
import itertools
import json
import socket
import sqlite3

import pytest
import redis

from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.services.gateway.tenants.usage import report
from sluice.shared.settings import Settings
from tests.mesh.tenants.support import Tenant, request_line, total_of
from tests.services.gateway.stand_in import Scheduler, running_gateway
from tests.support import running_redis, wait_for

NAMES = map(str, itertools.count())


class Site:
    def __init__(self, model, folder, stack):
        self.model, self.database = model, folder / "keys.db"
        self.url = stack.enter_context(running_redis())
        self.engine = open_database(Settings(model="m", database_url=f"sqlite:///{self.database}"))
        self.scheduler = stack.enter_context(Scheduler(self.url))
        self.gateway = stack.enter_context(self.another_gateway())

    @contextlib.contextmanager
    def another_gateway(self):
        with running_gateway(self.model, self.url, database_url=str(self.engine.url)) as gateway:
            gateway.wait_until("/ready", 200)
            yield gateway

    def new_key(self, gateway=None, **limits):
        key, secret = KeyStore(self.engine).create(next(NAMES), **limits)
        holder = Tenant(f"http://127.0.0.1:{(gateway or self.gateway).port}", secret)
        holder.id = key.id
        return holder

    def send(self, holder, **fields):
        """Return the socket of a request whose reply nobody reads."""
        body = json.dumps({"prompt": [5, 6]} | fields).encode()
        client = socket.create_connection(("127.0.0.1", self.gateway.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        client.sendall(f"{head}\r\nAuthorization: Bearer {holder.key}\r\n\r\n".encode() + body)
        return client

    def wait_for_usage(self, holder, requests, prompt_tokens, completion_tokens):
        def counts():
            total = total_of(report(self.engine, holder.id))
            return total["requests"], total["prompt_tokens"], total["completion_tokens"]

        wait_for(lambda: counts() == (requests, prompt_tokens, completion_tokens), "the usage", 15)


@pytest.fixture(scope="module")
def shared(smollm2_folder, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Site(smollm2_folder, tmp_path_factory.mktemp("charging"), stack)


@pytest.fixture
def site(shared):
    shared.scheduler.reset()
    return shared


@pytest.mark.parametrize("stream", [False, True])
def test_tokens_are_charged_while_a_request_runs_and_once_though_its_caller_leaves(site, stream):
    holder, scheduler = site.new_key(tokens_per_minute=300), site.scheduler
    scheduler.will_say([100] * 500, None, per_delta=100)
    with site.send(holder, n=2, max_tokens=None, stream=stream):
        site.wait_for_usage(holder, 1, 2, 1000)
        assert int(holder.complete().headers["retry-after"]) > 100
        scheduler.emit(last := scheduler.submitted(), 500, [100] * 7)
        wait_for(lambda: not scheduler.redis.keys("sluice:gateway:*:outputs"), "the last tokens")
    scheduler.wait_for_abort(last)
    site.wait_for_usage(holder, 1, 2, 1007)


def test_a_caller_that_leaves_before_any_token_pays_for_its_prompt(site):
    holder, site.scheduler.script = site.new_key(), site.scheduler.accept
    with site.send(holder, prompt=[5] * 900, stream=True) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
    site.wait_for_usage(holder, 1, 900, 0)


def test_a_request_that_fails_pays_for_what_was_made(site):
    holder = site.new_key()
    site.scheduler.will_say([100] * 5, "error")
    assert holder.complete(max_tokens=9).status_code == 500
    site.wait_for_usage(holder, 1, 2, 5)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [[5]] * 4, "n": 1024},
        {"n": 2, "max_tokens": 1000},
        {"n": 2, "max_tokens": None},
        {"prompt": [[5] * 500] * 2},
    ],
)
def test_choices_that_could_never_fit_a_keys_limit_are_refused_before_any_work(site, fields):
    holder = site.new_key(tokens_per_minute=100)
    refusal = holder.complete(**fields)
    assert (refusal.status_code, refusal.headers.get("x-should-retry")) == (429, "false")
    assert "Lower n or max_tokens" in refusal.text and site.scheduler.submits == []
    assert holder.complete(n=10, max_tokens=10).status_code == 200  # the refusal cost nothing


def test_such_a_line_of_a_batch_fails_and_is_not_tried_for_ever(site):
    holder = site.new_key(tokens_per_minute=100)
    batch = holder.wait(holder.start([request_line(0, prompt=[5], n=1000)]), timeout=30)
    assert batch.request_counts.failed == 1 and site.scheduler.submits == []


def test_running_requests_keep_their_tokens_from_new_ones_until_they_end(site):
    holder, other = (site.new_key(tokens_per_minute=1000) for _ in "ab")
    scheduler = site.scheduler
    scheduler.script = scheduler.accept
    with site.send(holder, max_tokens=600), site.send(holder, max_tokens=600) as second:
        scheduler.submitted(2)
        scheduler.will_say([100])
        refusal = holder.complete()
        assert (refusal.status_code, refusal.headers.get("retry-after")) == (429, "1")
        assert "reserved 1200" in refusal.text and other.complete().status_code == 200
        second.close()
        wait_for(lambda: scheduler.aborts, "the abort")
        assert holder.complete(n=2, max_tokens=300).status_code == 200
        assert holder.complete(n=2, max_tokens=800).status_code == 429


def test_a_killed_gateways_usage_is_written_by_another(site):
    with site.another_gateway() as gateway, redis.Redis.from_url(site.url) as client:
        holder = site.new_key(gateway)
        holder.http.get("/v1/models").raise_for_status()
        with contextlib.closing(sqlite3.connect(site.database)) as lock:
            lock.execute("BEGIN IMMEDIATE")  # so that it cannot write
            assert holder.complete().status_code == 200

            def is_copied():
                rows = (row for key in client.keys("sluice:usage:*") for row in client.hkeys(key))
                return any(holder.id.encode() in row for row in rows)

            wait_for(is_copied, "the copy in Redis", 10)
            gateway.process.kill()
            gateway.process.wait()
        site.wait_for_usage(holder, 1, 2, 1)
        wait_for(lambda: not client.keys("sluice:usage:*"), "the copy to be dropped")
