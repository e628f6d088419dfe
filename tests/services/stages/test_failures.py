"""Aborts, pauses, slow clients and dead processes, over a pipeline of two stages."""

import contextlib
import json
import signal
import socket

import httpx
import msgspec
import pytest

from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.tenants.usage import report
from sluice.shared.protocol import stages as stage_messages
from sluice.shared.protocol.messages import Output, Refusal
from sluice.shared.settings import Settings
from tests.services.stages.toy_mesh import AUDIO, STAGES, heard, until_audio
from tests.support import wait_for

TEXT = "One. Hold. Three. Four. Five. Six. Seven."
CHUNKS = list(enumerate(["ONE. ", "HOLD. ", "THREE. ", "FOUR. ", "FIVE. ", "SIX. ", "SEVEN."]))


def held(mesh, stream, times=1):
    """The events up to the first audio, once the last stage is stuck in the second chunk."""
    seen = until_audio(stream)
    wait_for(lambda: [n for _, n in mesh.diary("forward")].count("1") == times, "the held chunk")
    return seen


@pytest.mark.parametrize("victim", [*STAGES, "redis"])
def test_a_kill_in_mid_reply_loses_and_repeats_no_chunk(mesh, victim):
    mesh.will_say(TEXT)
    with mesh.chat() as stream:
        seen = held(mesh, stream)
        wait_for(lambda: mesh.holds(1), "both stages to have the request")
        mesh.restart_redis() if victim == "redis" else mesh.restart(victim)
        mesh.go()
        seen += stream
    assert heard(seen) == CHUNKS
    assert seen[-2]["choices"][0]["finish_reason"] == "length"
    assert len(mesh.diary("added")) == 1
    mesh.gateway.wait_until("/ready", 200)


def test_a_stalled_stage_is_failed_over_and_its_late_answers_are_ignored(mesh):
    mesh.will_say(TEXT + " Eight", None)
    with mesh.chat() as stream:
        seen, stalled = held(mesh, stream), mesh.processes["numbered"]
        stalled.send_signal(signal.SIGSTOP)
        try:
            spare = mesh.start("numbered", "--replica-id", "spare")
            mesh.go()
            seen += until_audio(stream)
        finally:
            stalled.send_signal(signal.SIGCONT)
            mesh.processes["numbered"] = stalled
        wait_for(lambda: mesh.diary("release"), "the stalled stage to let go")
        mesh.scheduler.emit(
            mesh.scheduler.submitted(), len(mesh.encode(TEXT + " Eight")), [], "stop"
        )
        seen += stream
    spare.kill()
    spare.wait()
    mesh.scheduler.redis.delete(stage_messages.status_key("numbered", "spare"))
    assert heard(seen) == [*CHUNKS[:6], (6, "SEVEN. "), (7, "EIGHT")]


def test_a_request_that_sees_two_deaths_fails(mesh):
    mesh.will_say(TEXT)
    with mesh.chat() as stream:
        held(mesh, stream)
        mesh.restart("numbered")
        wait_for(lambda: len(mesh.diary("forward")) == 3, "the second attempt")
        mesh.restart("numbered")
        *_, error, done = stream
    assert (error["error"]["code"], done) == ("stage_lost", "[DONE]")
    mesh.reset()  # the dead wrote no release


def test_a_stage_that_is_told_to_stop_is_no_death(mesh):
    mesh.will_say(TEXT)
    with mesh.chat() as stream:
        seen = held(mesh, stream)
        for count in (3, 4):
            mesh.processes["numbered"].terminate()
            mesh.processes["numbered"].wait()
            mesh.restart("numbered")
            wait_for(lambda n=count: len(mesh.diary("forward")) == n, "the next attempt")
        mesh.go()
        seen += stream
    assert heard(seen) == CHUNKS


@contextlib.contextmanager
def silent_stand_in(mesh, name, **changes):
    """The heartbeat of a process that does no work, and that is subscribed for the whole test."""
    client, key = mesh.scheduler.redis, stage_messages.status_key("shout", name)
    status = msgspec.to_builtins(stage_messages.StageStatus(name, name, 1, requests=-100))
    status = {field: value for field, value in (status | changes).items() if value is not None}
    client.set(key, msgspec.msgpack.encode(status))
    client.sadd(stage_messages.members_key("shout"), name)
    try:
        yield lambda: client.exists(stage_messages.inbox_key(name))
    finally:
        client.delete(key)


def test_stages_that_stall_are_no_deaths(mesh):
    mesh.will_say("One. Two.")
    with mesh.scheduler.redis.pubsub() as present, contextlib.ExitStack() as first:
        for channel in "ab":
            present.subscribe(channel)
            wait_for(present.get_message, "the subscription")
        first.enter_context(silent_stand_in(mesh, "a", presence="a"))
        with mesh.chat() as stream:
            with silent_stand_in(mesh, "b", presence="b") as was_sent_to:
                first.close()
                wait_for(was_sent_to, "the second stage to get it")
            assert heard(list(stream)) == [(0, "ONE. "), (1, "TWO.")]


@pytest.mark.parametrize("version", [None, 99])
def test_a_stage_of_another_protocol_version_gets_no_request(mesh, version):
    with silent_stand_in(mesh, f"version {version}", protocol=version) as was_sent_to:
        assert mesh.speak("Fine.").content == b"<0 ann FINE.>"
        assert not was_sent_to()


def test_speech_is_in_the_usage(mesh, tmp_path):
    url = f"sqlite:///{tmp_path}/usage.db"
    with mesh.another_gateway(database_url=url) as gateway:
        gateway.http.post("/v1/audio/speech", json={"input": "a" * 39, "voice": "ann"})
        engine = open_database(Settings(model="m", database_url=url))
        (row,) = wait_for(lambda: report(engine), "the usage", 10)
    assert (row["requests"], row["prompt_tokens"]) == (1, 10)


@pytest.mark.parametrize("finish", [None, "length"])
def test_a_closed_socket_frees_every_stage(mesh, finish):
    mesh.will_say(TEXT, finish)
    with mesh.chat() as stream:
        held(mesh, stream)
        wait_for(lambda: mesh.holds(1), "both stages to have the request")
    if finish is None:
        mesh.scheduler.wait_for_abort(mesh.scheduler.submitted())
    wait_for(lambda: mesh.status("shout").requests == 0, "the first stage to let go")
    mesh.go()
    mesh.wait_until_free()
    assert len(mesh.diary("forward")) == 2


def test_an_abort_of_the_text_ends_the_audio(mesh):
    mesh.will_say(TEXT, None)
    with mesh.chat() as stream:
        held(mesh, stream)
        mesh.scheduler.emit(mesh.scheduler.submitted(), 0, [], "abort")
        rest = list(stream)
    assert (heard(rest), rest[-2]["choices"][0]["finish_reason"]) == ([], "abort")


def test_a_refused_request_gets_its_status_and_leaves_no_placeholder(mesh):
    def refuse(submit):
        wait_for(lambda: mesh.diary("added"), "the placeholder")
        mesh.scheduler.send(submit, Output(refused=[Refusal(submit.request, "queue_full", "Full")]))

    mesh.scheduler.script = refuse
    assert mesh.gateway.chat(stream=True, **AUDIO).status_code == 429


def test_a_failed_chunk_ends_its_own_request_and_stops_its_text(mesh):
    mesh.will_say("One. Refuse. More", None)
    with mesh.chat() as stream:
        *_, error, _ = stream
    assert error["error"]["message"] == "The numbered stage failed. It will not say that."
    mesh.scheduler.wait_for_abort(mesh.scheduler.submitted())
    crashed = mesh.speak("Crash.")
    assert crashed.status_code == 500 and "secret" not in crashed.text
    assert mesh.speak("Fine.").content == b"<0 ann FINE.>"


def test_speech_that_fails_midway_does_not_look_whole(mesh):
    body = {"input": "One. Hold and refuse.", "voice": "ann"}
    with mesh.gateway.http.stream("POST", "/v1/audio/speech", json=body) as reply:
        mesh.go()
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()


def test_a_client_that_does_not_read_stops_its_stages_and_nobody_else(mesh):
    body = json.dumps({"input": "Loud. " * 60, "voice": "ann"}).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", mesh.gateway.port))
        head = b"POST /v1/audio/speech HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        client.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        ((slow, _), *_) = wait_for(lambda: mesh.diary("forward"), "the first chunk")
        # Requests take turns, so without backpressure the slow one would keep pace with this.
        assert mesh.speak("Hi. " * 200).content.count(b"HI") == 200
        assert sum(request == slow for request, _ in mesh.diary("forward")) < 20
        wait_for(lambda: mesh.status("shout").requests, "the first stage to show the slow one")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        client.settimeout(60)
        with client.makefile("rb") as reply:
            assert reply.read().count(b"LOUD") == 60


def test_the_requests_of_a_dead_gateway_are_dropped(mesh):
    mesh.will_say("One. Two", None)
    redis = mesh.scheduler.redis
    before = redis.smembers(stage_messages.GATEWAYS)
    with mesh.another_gateway() as gateway, mesh.chat(gateway) as stream:
        until_audio(stream)
        gateway.process.kill()
        gateway.process.wait()
        (name,) = redis.smembers(stage_messages.GATEWAYS) - before
        lease = stage_messages.lease_key(name.decode())
        assert 0 < redis.ttl(lease) <= stage_messages.LEASE_SECONDS
        redis.delete(lease)  # as its expiry would


def test_a_deadline_and_a_drain_both_count_the_speech_after_the_text(mesh):
    mesh.will_say(TEXT)
    with mesh.another_gateway(request_timeout=3) as gateway, mesh.chat(gateway) as stream:
        gateway.process.terminate()
        *_, error, _ = stream
        assert error["error"]["code"] == "timeout"
        gateway.process.wait(30)
