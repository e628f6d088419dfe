"""The record as two real gateways show it, with a stand-in scheduler."""

import contextlib
import json
import sqlite3
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.shared.protocol.messages import Output, Refusal
from sluice.shared.settings import Settings
from tests.record import assert_adds_up, states
from tests.services.gateway.stand_in import MODEL, Scheduler, running_gateway
from tests.support import running_redis, wait_for

ADMIN = {"Authorization": "Bearer admin"}
SECRET = "rhubarb"


@pytest.fixture(scope="module")
def pair(smollm2_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("record")
    settings = {"database_url": f"sqlite:///{folder}/sluice.db", "admin_key": "admin"}
    engine = open_database(Settings(model="unused", **settings))
    keys = {name: KeyStore(engine).create(name)[1] for name in ("alice", "bob")}
    engine.dispose()
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(contextlib.ExitStack())
        url = redis.enter_context(running_redis(folder / "redis.sock"))
        scheduler = stack.enter_context(Scheduler(url))
        gateways = [
            stack.enter_context(running_gateway(smollm2_folder, url, **settings)) for _ in range(2)
        ]
        for gateway in gateways:
            gateway.http.headers["Authorization"] = f"Bearer {keys['alice']}"
        yield SimpleNamespace(
            gateways=gateways, scheduler=scheduler, folder=folder, keys=keys, redis=redis
        )


@pytest.fixture
def scheduler(pair):
    pair.scheduler.reset()
    return pair.scheduler


@pytest.fixture
def gateway(pair, scheduler):
    """The gateway that serves, under a new request id. The other one is asked about it."""
    for gateway in pair.gateways:
        gateway.wait_until("/ready", 200)
        gateway.http.headers["X-Request-Id"] = uuid.uuid4().hex
    return pair.gateways[0]


@pytest.fixture
def read(pair):
    def read(route="requests", **parameters):
        reply = pair.gateways[1].http.get(f"/admin/{route}", params=parameters, headers=ADMIN)
        return reply.raise_for_status().json()["data"]

    return read


@pytest.fixture
def own(gateway, read):
    """Wait until the test's newest request has these values, and return it."""

    def own(**values):
        def found():
            newest = read(request_id=gateway.http.headers["X-Request-Id"])[:1]
            return next((one for one in newest if values.items() <= one.items()), None)

        request = wait_for(found, f"a request with {values}")
        assert_adds_up(request)
        return request

    return own


def stored(pair):
    with contextlib.closing(sqlite3.connect(pair.folder / "sluice.db")) as database:
        return "\n".join(database.iterdump())


def test_a_request_says_why_it_waits_and_then_where_its_time_went(gateway, scheduler, own, read):
    scheduler.script = scheduler.accept
    with gateway.stream(prompt=[5] * 20) as events:
        submit = scheduler.submitted()
        own(state="queued", ending=None, status=None)
        for state in ("paused", "fetching", "prefill"):
            scheduler.send(submit, Output(states=[(submit.request, state)]))
            own(state=state)
            time.sleep(0.2 * (state == "paused"))
        scheduler.emit(submit, 0, [100])
        own(state="decode")
        scheduler.send(submit, Output(states=[(submit.request, "preempted")]))
        scheduler.send(submit, Output(states=[(submit.request, "prefill")]))
        scheduler.emit(submit, 1, [100, 100], "length")
        id = list(events)[-2]["id"]
    request = own(ending="length", status=200, id=id, key="alice", preemptions=1, attempts=1)
    before, after = ["prepare", "queued", "paused", "fetching"], ["prefill", "decode"]
    assert states(request) == [*before, *after, "preempted", *after, "reply"]
    assert [request[f"{kind}_tokens"] for kind in ("prompt", "cached", "completion")] == [20, 16, 3]
    assert 0.2 <= request["parts"]["paused"] < request["first_token_seconds"]
    assert read(id=id) == read(id=request["request_id"], key="alice", slow=0.2) == [request]
    for other in ({"key": "bob"}, {"slow": 1e6}, {"failed": True}, {"running": True}):
        assert read(id=id, **other) == []


def test_a_timeline_stays_short_and_its_sums_exact(gateway, scheduler, own):
    scheduler.script = scheduler.accept
    with gateway.stream(n=2) as events:
        first, last = scheduler.submitted(1), scheduler.submitted(2)
        scheduler.emit(first, 0, [100], "stop")
        thrash = [(last.request, state) for state in ("prefill", "preempted") * 50]
        scheduler.send(last, Output(states=[*thrash, (last.request, "paused")]))
        own(state="paused")
        time.sleep(0.1)
        scheduler.send(last, Output(states=thrash))
        scheduler.emit(last, 0, [100], "length")
        list(events)
    request = own(ending="length", preemptions=100, choices=2, completion_tokens=2)
    assert len(request["timeline"]) < 40 and request["parts"]["paused"] >= 0.1


def test_each_route_and_each_ending_is_recorded_with_no_text(pair, gateway, scheduler, own, read):
    messages = [{"role": "user", "content": SECRET}]
    post, ids = gateway.http.post, {"sampling_params": {}}
    for route, body in {
        "/v1/chat/completions": {"messages": messages},
        "/v1/messages": {"messages": messages, "max_tokens": 1, "model": MODEL},
        "/v1/responses": {"input": SECRET, "store": False},
        "/generate": {"text": SECRET, "rid": "from-the-body"},
        "/inference/v1/generate": {"token_ids": [5]} | ids,
    }.items():
        post(route, json=body).raise_for_status()
        own(route=route, ending="length")
    assert read(request_id="from-the-body")[0]["route"] == "/generate"

    assert SECRET in gateway.chat(messages=messages, model=SECRET).text
    own(ending="refused", status=404, id=None, key="alice", attempts=0)
    post("/v1/completions", json={"prompt": SECRET}, headers={"Authorization": "Bearer wrong"})
    own(ending="refused", status=401, error="invalid_api_key", key=None)
    scheduler.script = lambda s: scheduler.send(
        s, Output(refused=[Refusal(s.request, "too_long", SECRET)])
    )
    gateway.complete(prompt=SECRET)
    own(ending="refused", status=400, error="too_long")

    scheduler.script = scheduler.accept
    with gateway.stream(prompt=SECRET) as events:
        scheduler.emit(scheduler.submits[-1], 0, [], "error", SECRET)
        assert SECRET in str(list(events))
    own(ending="error", status=200, error="generation_failed")
    with gateway.stream() as events:
        scheduler.emit(scheduler.submits[-1], 0, [], "abort")
        list(events)
    own(ending="abort", error=None)
    with gateway.stream():
        pass
    last = own(ending="client_left")

    failed = read(request_id=last["request_id"], failed=True)
    assert [request["status"] for request in failed] == [200, 400, 401, 404]
    wait_for(lambda: last["id"] in stored(pair), "the write")
    assert SECRET not in stored(pair)
    assert len(read(request_id=last["request_id"])) == 11


def test_the_lines_of_a_batch_are_found_by_its_id(gateway, read):
    bodies = [{"model": MODEL, "prompt": [5]}, {"model": MODEL, "prompt": [5], "top_p": 7}]
    line = {"method": "POST", "url": "/v1/completions"}
    lines = [json.dumps(line | {"custom_id": str(n), "body": b}) for n, b in enumerate(bodies)]
    upload = {"files": {"file": "\n".join(lines).encode()}, "data": {"purpose": "batch"}}
    order = {"endpoint": line["url"], "completion_window": "24h"}
    order["input_file_id"] = gateway.http.post("/v1/files", **upload).json()["id"]
    batch = gateway.http.post("/v1/batches", json=order).json()["id"]
    wait_for(lambda: len(read(request_id=batch, running=False)) == 2, "both lines")
    found = {(one["ending"], one["key"], one["batch"]) for one in read(request_id=batch)}
    assert found == {("length", "alice", True), ("refused", "alice", True)}


def test_usage_and_the_plots_count_both_gateways(pair, gateway, scheduler, read):
    scheduler.will_say([100] * 3)
    newest = wait_for(lambda: read("history"), "a point")[0]["at"]
    bob = {"Authorization": f"Bearer {pair.keys['bob']}"}
    for one in pair.gateways:
        one.http.post("/v1/completions", json={"prompt": [5] * 20}, headers=bob).raise_for_status()
    wait_for(lambda: [row["requests"] for row in read("usage", key="bob")] == [2], "the usage")
    (row,) = read("usage", key="bob")
    assert (row["prompt_tokens"], row["cached_tokens"], row["total_tokens"]) == (40, 32, 46)
    assert read("usage", until="2020-01-01") == []

    def busy():
        gateway.complete()
        return [p for p in read("history", since=newest) if p["first_token_p50"]]

    point = wait_for(busy, "a point with requests")[0]
    assert point["state"] == "serving" and point["output_tokens_per_second"] > 0
    times = [point["at"] for point in read("history")]
    assert times == sorted(set(times), reverse=True)


@pytest.mark.parametrize("route", ["requests", "events", "usage", "history", "state"])
def test_only_an_admin_reads_it_and_a_wrong_parameter_is_named(gateway, route):
    assert gateway.http.get(f"/admin/{route}").status_code == 403
    for name in ("kye", "limit", "since"):
        reply = gateway.http.get(f"/admin/{route}", params={name: "nan"}, headers=ADMIN)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)


def test_a_locked_database_holds_no_request_up_and_loses_none(pair, gateway, read):
    with contextlib.closing(sqlite3.connect(pair.folder / "sluice.db", timeout=30)) as database:
        database.execute("BEGIN IMMEDIATE")
        ids, until = [], time.monotonic() + 2.2  # so that a write is under way
        while time.monotonic() < until:
            ids.append(gateway.complete().raise_for_status().json()["id"])
            time.sleep(0.05)
        assert len(read(id=ids[0])) == 1
    wait_for(lambda: ids[-1] in stored(pair), "the write")
    found = read(request_id=gateway.http.headers["X-Request-Id"])
    assert [request["id"] for request in found] == ids[::-1]


def test_an_outage_and_its_failover_are_listed_once(pair, gateway, scheduler, own, read):
    def kinds():
        return [event["kind"] for event in read("events") if event["kind"] != "start"]

    def parked_states():
        return [request["state"] for request in read(request_id="parked")]

    scheduler.will_say([100], finish=None)
    second, other = pair.gateways[1], {"X-Request-Id": "parked"}
    with ThreadPoolExecutor(1) as threads, gateway.stream() as events, second.stream() as others:
        next(events), next(others)
        pair.redis.close()
        assert read("state", seen="serving")[0]["state"] == "redis_down"
        assert (
            'sluice:redis_up{model_name="smol"} 0.0' in pair.gateways[1].http.get("/metrics").text
        )
        wait_for(lambda: {"redis_down", "failover"} <= set(kinds()), "events while Redis is down")
        threads.submit(second.http.post, "/v1/completions", json={"prompt": [5]}, headers=other)
        wait_for(lambda: parked_states() == ["no_replica"], "a request that waits for Redis")
        scheduler.script = lambda s: scheduler.emit(s, len(s.output), [100], "stop")
        pair.redis.enter_context(running_redis(pair.folder / "redis.sock"))
        list(events), list(others)
    request = own(ending="stop", attempts=2, failovers=["redis_lost"])
    assert [one["state"] for one in request["timeline"]][-5:-2] == [
        "decode",
        "no_replica",
        "queued",
    ]

    def witnesses():
        with contextlib.closing(sqlite3.connect(pair.folder / "sluice.db")) as database:
            rows = database.execute("SELECT witnesses FROM events WHERE kind != 'start'")
            return sum(len(json.loads(row[0])) for row in rows)

    wait_for(lambda: witnesses() == 6, "both gateways' sightings")
    assert sorted(kinds()) == ["failover", "redis_down", "redis_up"]
    assert read("events", kind="failover")[0]["details"] == {"cause": "redis_lost", "requests": 2}


def test_a_gateway_says_that_it_shuts_down_and_its_record_outlives_it(gateway, read):
    id = gateway.complete().json()["id"]
    with ThreadPoolExecutor(1) as thread:
        poll = thread.submit(gateway.http.get, "/admin/state?seen=serving", headers=ADMIN)
        time.sleep(0.2)
        assert not poll.done()
        gateway.process.terminate()
        assert poll.result().json()["data"][0]["state"] == "shutting_down"
    gateway.process.wait(30)
    assert read(id=id)[0]["ending"] == "length"
    assert read("events", kind="stop")[0]["pid"] == gateway.process.pid
