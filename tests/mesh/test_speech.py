"""`sluice serve --speech-model`, with SmolLM2, a real voice and the official client."""

import base64
import io
import os
import signal
import time
import wave
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import redis
from playwright.sync_api import expect

from tests.browser import console_page, running_browser, say
from tests.otlp import running_collector
from tests.rig.cluster import stopped
from tests.server import serving
from tests.services.stages.toy_mesh import stage_status
from tests.support import PIPER_VOICES, VOICE, running_redis, wait_for

STORY = [{"role": "user", "content": "Tell me a story about a cat, in short sentences."}]
LONG = "This is one of many sentences. " * 100


@pytest.fixture(scope="module")
def server(smollm2_folder):
    with running_redis() as url, redis.Redis.from_url(url) as client, running_collector() as otlp:
        flags = ["--speech-model", PIPER_VOICES, "--redis-url", url, "--swap-space", 0]
        flags += ["--otlp-traces-endpoint", otlp.url]
        with serving(smollm2_folder, "--served-model-name", "smol", *flags) as server:
            server.stage = lambda: stage_status(client, "speech")
            server.collector = otlp
            yield server


def chat(server, format="pcm16", max_tokens=40, **fields):
    return server.client.chat.completions.create(
        model="smol",
        messages=STORY,
        modalities=["text", "audio"],
        audio={"voice": VOICE, "format": format},
        temperature=0,
        max_tokens=max_tokens,
        **fields,
    )


def deltas(stream):
    return (chunk.choices[0].delta.model_dump().get("audio") or {} for chunk in stream)


def sounds(stream):
    return (base64.b64decode(audio["data"]) for audio in deltas(stream) if audio.get("data"))


def speak(server, text, **fields):
    speech = server.client.audio.speech
    return speech.create(model="piper", voice=VOICE, input=text, response_format="pcm", **fields)


def admin(server, route, **body):
    reply = httpx.post(f"{server.url}/admin/{route}", json=body, timeout=120, trust_env=False)
    return reply.raise_for_status().json()


def is_free(server):
    (replica,) = httpx.get(f"{server.url}/admin/status", trust_env=False).json()["replicas"]
    blocks = replica["blocks"]["device"]["used"]
    return not (replica["running"] or blocks or server.stage().requests)


def test_both_routes_give_the_same_sound_streamed_or_whole(server):
    parts = list(deltas(chat(server, stream=True)))
    transcript = "".join(audio.get("transcript") or "" for audio in parts)
    pcm = b"".join(base64.b64decode(audio.get("data") or "") for audio in parts)
    samples = np.frombuffer(pcm, "<i2")
    assert 8 < len(transcript) / (len(samples) / 24_000) < 25  # characters a second
    assert samples.std() > 1000

    whole = chat(server, "wav").choices[0].message.audio
    with wave.open(io.BytesIO(base64.b64decode(whole.data))) as wav:
        assert (whole.transcript, wav.readframes(wav.getnframes())) == (transcript, pcm)
    assert speak(server, transcript).content == pcm


def test_killing_the_stage_or_the_scheduler_in_mid_reply_changes_no_sample(server):
    def pids():
        status = httpx.get(f"{server.url}/admin/status", trust_env=False).json()
        return {
            "stage": server.stage().pid,
            "scheduler": status["replicas"][0]["pids"]["scheduler"],
        }

    undisturbed = list(sounds(chat(server, max_tokens=60, stream=True)))
    assert len(undisturbed) > 2
    for victim in ("stage", "scheduler"):
        pid, stream = pids()[victim], sounds(chat(server, max_tokens=60, stream=True))
        first = next(stream)
        os.kill(pid, signal.SIGKILL)
        assert [first, *stream] == undisturbed
    assert "The stage (pid" in server.log()


@pytest.mark.parametrize("how", ["close", "admin"])
def test_an_abort_frees_the_language_model_and_the_stage(server, how):
    extra = {"ignore_eos": True, "request_id": "mine"}
    with chat(server, max_tokens=4000, stream=True, extra_body=extra) as stream:
        sound = sounds(stream)
        next(sound)
        wait_for(lambda: server.stage().requests == 1, "the stage to have the request")
        if how == "admin":
            assert admin(server, "abort", request_ids=["mine"]) == {"aborted": 1}
            assert list(stream)[-1].choices[0].finish_reason == "abort"
    wait_for(lambda: is_free(server), "both to be free")


@pytest.mark.parametrize("route", ["abort", "pause"])
def test_an_admins_abort_reaches_a_request_that_has_only_speech_left(server, route):
    body, headers = {"input": LONG, "voice": VOICE}, {"x-request-id": "long"}
    with httpx.stream(
        "POST", f"{server.url}/v1/audio/speech", json=body, headers=headers, timeout=60
    ) as reply:
        if route == "abort":
            assert admin(server, "abort", request_ids=["other"]) == {"aborted": 0}
            assert admin(server, "abort", request_ids=["long"]) == {"aborted": 1}
        else:
            admin(server, "pause", mode="abort")
            admin(server, "resume")
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()
    wait_for(lambda: is_free(server), "the stage to be free")


@pytest.mark.parametrize("mode", ["keep", "wait"])
def test_a_pause_holds_new_speech_and_running_speech_unless_it_waits(server, mode):
    body = {"input": "One more. " * 30, "voice": VOICE}
    url = f"{server.url}/v1/audio/speech"
    with ThreadPoolExecutor() as pool, httpx.stream("POST", url, json=body, timeout=120) as reply:
        with stopped(psutil.Process(server.stage().pid)):  # so that it cannot end before the pause
            admin(server, "pause", mode=mode)
        try:
            running, new = pool.submit(reply.read), pool.submit(speak, server, "Hi.")
            if mode == "wait":
                running.result()
            else:
                wait_for(lambda: server.stage().requests == 2, "the new request")
            time.sleep(1)  # a first chunk goes before all others, so it would be done by now
            assert not new.done() and running.done() == (mode == "wait")
        finally:
            admin(server, "resume")
        assert new.result().content
        assert len(running.result()) == 44 + 30 * len(speak(server, "One more.").content)


def test_the_requests_trace_has_a_span_for_each_chunk(server):
    trace = "ab" * 16
    speak(server, "One. Two.", extra_headers={"traceparent": f"00-{trace}-{'cd' * 8}-01"})
    wait_for(lambda: len(server.collector.trace(trace)) == 3, "the spans")
    root, *chunks = server.collector.trace(trace)
    assert [(s.service, s.name, s.parent, s.attributes["sluice.chunk"]) for s in chunks] == [
        ("sluice-stage", "speech", root.id, index) for index in range(2)
    ]


COUNT_PLAYED = """
    const start = AudioBufferSourceNode.prototype.start;
    window.played = 0;
    AudioBufferSourceNode.prototype.start = function (when) {
        window.played += this.buffer.getChannelData(0).reduce((sum, x) => sum + Math.abs(x), 0);
        start.call(this, when);
    };
    null
"""


def test_the_consoles_button_plays_the_reply(server):
    with running_browser() as browser, console_page(browser, server.url) as page:
        page.evaluate(COUNT_PLAYED)
        # The console sets no limit on a reply, and samples.
        page.route(
            "**/v1/chat/completions",
            lambda route: route.continue_(
                post_data=route.request.post_data_json | {"max_tokens": 8, "temperature": 0}
            ),
        )
        answer = say(page, "What is the capital of France?")
        button = answer.get_by_role("button", name="play")
        expect(button).to_have_text("Play")
        expect(page.get_by_label("Voice")).to_have_value(VOICE)
        button.click()
        expect(button).to_have_text("Stop playing")
        expect(button).to_have_text("Play")
        samples = np.frombuffer(
            speak(server, answer.locator(".text").text_content()).content, "<i2"
        )
        assert page.evaluate("played") == pytest.approx(np.abs(samples / 32768).sum())
