"""Every request ends once, whatever becomes of its client, its replica, Redis or the gateway."""

import contextlib
import http.client
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import openai
import pytest

from tests.services.gateway.stand_in import CAPACITY, MODEL, Scheduler, events, running_gateway
from tests.support import need_program, wait_for


@pytest.fixture
def start(smollm2_folder, redis_url):
    """Start a gateway and a scheduler that the test may break. Requests stay running."""
    with contextlib.ExitStack() as stack:

        def start(url=redis_url, **settings):
            scheduler = stack.enter_context(Scheduler(url))
            scheduler.will_say([100], finish=None)
            gateway = stack.enter_context(running_gateway(smollm2_folder, url, **settings))
            gateway.wait_until("/ready", 200)
            return gateway, scheduler

        yield start


def ending_error(stream):
    *_, last, done = stream
    assert done == "[DONE]"
    return last["error"]["code"]


def ending_reason(stream):
    *_, last, done = stream
    assert done == "[DONE]"
    return last["choices"][0]["finish_reason"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["unanswered", "queued", "running"])
def test_a_closed_socket_aborts_its_request(gateway, scheduler, stream, stage):
    scheduler.will_say([100] if stage == "running" else [], finish=None)
    if stage == "unanswered":
        scheduler.script = lambda submit: None
    with gateway.send_raw(stream=stream) as client:
        submit = scheduler.submitted()
        if stream and stage != "unanswered":
            assert client.recv(12) == b"HTTP/1.1 200"
    scheduler.wait_for_abort(submit)


def test_two_live_requests_with_one_request_id_are_independent(gateway, scheduler, monkeypatch):
    monkeypatch.setitem(gateway.http.headers, "X-Request-Id", "same")
    scheduler.will_say([])
    with gateway.stream(return_token_ids=True) as kept:
        with gateway.stream():
            scheduler.emit(scheduler.submitted(2), 0, [200])
        scheduler.wait_for_abort(scheduler.submitted(2))
        scheduler.emit(scheduler.submitted(1), 0, [100], "length")
        assert next(kept)["choices"][0]["token_ids"] == [100]


@pytest.mark.parametrize("position", [0, 2])
def test_a_repeated_or_skipped_position_ends_the_request(gateway, scheduler, position):
    scheduler.will_say([100], finish=None)
    with gateway.stream(return_token_ids=True) as stream:
        next(stream)
        scheduler.emit(scheduler.submitted(), position, [101])
        error, done = stream
    assert (error["error"]["code"], done) == ("output_lost", "[DONE]")
    scheduler.wait_for_abort(scheduler.submitted())


def test_an_error_in_the_replica_reaches_the_client_after_the_tokens(gateway, scheduler):
    def script(submit):
        scheduler.accept(submit)
        scheduler.emit(submit, 0, [26843])
        scheduler.emit(submit, 1, [], "error", "The worker failed.")

    scheduler.script = script
    ask = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(openai.InternalServerError, match="The worker failed"):
        gateway.openai.chat.completions.create(**ask)
    stream = gateway.openai.chat.completions.create(**ask, stream=True)
    assert next(stream).choices[0].delta.content == "Hi"
    with pytest.raises(openai.APIError, match="The worker failed"):
        next(stream)


def test_a_client_that_stops_reading_stalls_nobody_and_is_cut_off(gateway, scheduler):
    scheduler.will_say([])
    with gateway.send_raw(stream=True, logprobs=20) as client:
        stalled = scheduler.submitted()
        scheduler.will_say([100])
        position = 0
        while stalled.request not in scheduler.aborts:
            assert position < 200_000, "the buffer has no bound"
            scheduler.emit(stalled, position, [100] * 2000)
            position += 2000
            assert gateway.complete().status_code == 200
        reply = http.client.HTTPResponse(client)
        reply.begin()
        assert ending_error(events(reply.read().decode().split("\n"))) == "slow_reader"


def test_a_request_past_its_deadline_gets_an_error_and_is_aborted(start):
    gateway, scheduler = start(request_timeout=2)  # in which the stand-in must accept it
    with gateway.stream() as stream:
        assert ending_error(stream) == "timeout"
    scheduler.script = lambda submit: None
    assert gateway.complete(stream=True).status_code == 504
    scheduler.wait_for_abort(scheduler.submitted(1))
    scheduler.wait_for_abort(scheduler.submitted(2))


def test_a_replica_without_its_worker_keeps_its_requests_and_takes_no_more(start):
    gateway, scheduler = start(failover_timeout=0.3)
    with gateway.stream() as stream:
        next(stream)
        scheduler.status.ready = False
        gateway.wait_until("/ready", 503)
        assert gateway.http.get("/health").status_code == 503
        assert gateway.http.get("/live").status_code == 200
        assert gateway.complete().status_code == 503
        scheduler.emit(scheduler.submitted(), 1, [101], "length")
        assert ending_reason(stream) == "length"


def test_a_replica_that_dies_or_restarts_loses_only_its_own_attempts(start, redis_url):
    gateway, busy = start()
    with gateway.stream() as on_busy:
        busy.status.load.waiting = 50
        with contextlib.ExitStack() as idle_is_up:
            idle = idle_is_up.enter_context(Scheduler(redis_url, "1"))
            idle.will_say([100], finish=None)
            wanted = ['replica="1"', 'replica="0"} 50.0']
            wait_for(lambda: all(w in gateway.http.get("/metrics").text for w in wanted), "both")
            with gateway.stream() as on_idle:
                assert (len(busy.submits), len(idle.submits)) == (1, 1)
                next(on_idle), next(on_busy)
                busy.script = busy.accept
                idle_is_up.close()
                assert (busy.submitted(2).output, busy.aborts) == ([100], [])
                busy.emit(busy.submitted(2), 1, [101])
                next(on_idle)
                busy.status.instance = "restarted"
                assert ending_error(on_idle) == "replica_lost"  # it has seen two die
        busy.emit(busy.submitted(3), 1, [101], "length")
        assert ending_reason(on_busy) == "length"


def test_a_pool_smaller_than_the_context_is_the_limit(start):
    gateway, scheduler = start()
    scheduler.will_say([100])
    scheduler.status.capacity = msgspec.structs.replace(CAPACITY, num_blocks=64)
    wait_for(lambda: gateway.complete(prompt=[5] * 1100).status_code == 400, "the smaller pool")
    gateway.complete(max_tokens=None)
    assert scheduler.submits[-1].params.max_tokens == 64 * 16 - 2
    gateway.complete(prompt=[5] * 1100, max_tokens=24, truncate_prompt_tokens=-1).raise_for_status()
    assert len(scheduler.submits[-1].prompt) == 1000
    info, [card] = gateway.http.get("/server_info").json(), gateway.openai.models.list()
    lengths = info["context_length"], info["vllm_config"]["model_config"]["max_model_len"]
    assert (*lengths, card.max_model_len) == (1024, 1024, 1024)


@contextlib.contextmanager
def redis_at(path):
    command = [need_program("redis-server"), "--port", "0", "--unixsocket", path, "--save", ""]
    path.unlink(missing_ok=True)
    with subprocess.Popen(command, cwd=path.parent, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for(path.exists, "Redis to listen")
            yield server
        finally:
            server.kill()


def test_the_gateway_outlives_redis_and_aborts_what_it_gave_up_on(start):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        path = Path(folder) / "redis.sock"
        server = stack.enter_context(redis_at(path))
        gateway, scheduler = start(f"unix://{path}", failover_timeout=0.3)
        for _ in range(3):
            with gateway.stream() as stream:
                next(stream)
                server.kill()
                assert ending_error(stream) == "redis_lost"
            server.wait()
            assert gateway.complete().status_code == 503
            server = stack.enter_context(redis_at(path))
            gateway.wait_until("/ready", 200)
            scheduler.wait_for_abort(scheduler.submits[-1])
        scheduler.will_say([100])
        assert gateway.complete().status_code == 200


def test_sigterm_refuses_new_requests_and_lets_running_ones_finish(start):
    gateway, scheduler = start(drain_timeout=600)
    with gateway.stream() as stream:
        next(stream)
        gateway.process.send_signal(signal.SIGTERM)
        gateway.wait_until("/ready", 503)
        assert gateway.complete().json()["error"]["code"] == "shutting_down"
        assert gateway.http.get("/health").status_code == 200
        scheduler.emit(scheduler.submitted(), 1, [101], "length")
        assert ending_reason(stream) == "length"
    assert gateway.process.wait(30) == 0


@pytest.mark.parametrize(("sig", "drain_timeout"), [(signal.SIGTERM, 0.2), (signal.SIGINT, 600)])
def test_requests_that_outlast_a_shutdown_end_with_an_error(start, sig, drain_timeout):
    gateway, scheduler = start(drain_timeout=drain_timeout)
    with ThreadPoolExecutor() as pool, gateway.stream() as stream:
        whole = pool.submit(gateway.complete)
        scheduler.submitted(2)
        gateway.process.send_signal(sig)
        assert ending_error(stream) == "shutting_down"
        assert whole.result().status_code == 503
    assert gateway.process.wait(30) == 0
    for submit in scheduler.submits:
        scheduler.wait_for_abort(submit)
