"""The two audio routes over a pipeline of two stages."""

import base64
import io
import wave

import pytest

from tests.services.gateway.stand_in import running_gateway
from tests.services.stages.toy_mesh import AUDIO, audio_of, heard, until_audio
from tests.support import wait_for

HI = [{"role": "user", "content": "Hi"}]


def test_the_placeholder_comes_before_any_token_and_audio_before_the_last(mesh):
    mesh.scheduler.will_say([], None)
    with mesh.chat(stream_options={"include_usage": True}) as stream:
        wait_for(lambda: mesh.holds(1) and mesh.diary("prefetch"), "the placeholders")
        assert not mesh.diary("forward")
        submit, opening, rest = mesh.scheduler.submitted(), mesh.encode("One. Two"), [30]
        mesh.scheduler.emit(submit, 0, opening)
        early = until_audio(stream)
        assert audio_of(early[0])["transcript"] == "One. Two"
        assert base64.b64decode(audio_of(early[-1])["data"]).startswith(b"<0 ann ONE.")
        mesh.scheduler.emit(submit, len(opening), rest, "length")
        *late, closing, usage, done = stream
    assert heard(early + late) == [(0, "ONE. "), (1, "TWO.")]
    assert not any(event["choices"][0]["finish_reason"] for event in early + late)
    assert closing["choices"][0]["finish_reason"] == "length"
    assert list(audio_of(closing)) == ["expires_at"]
    assert (usage["usage"]["completion_tokens"], done) == (len(opening) + 1, "[DONE]")
    assert [voice for _, voice in mesh.diary("added")] == ["ann"]


def test_the_official_client_joins_a_stream_into_the_whole_reply(mesh):
    mesh.will_say("One. Two, three.")
    chat, fields = mesh.gateway.openai.chat.completions, {"messages": HI, "logprobs": True} | AUDIO
    whole = chat.create(model="smol", **fields)
    with chat.stream(model="smol", **fields) as stream:
        joined = stream.until_done().current_completion_snapshot
    for reply in (whole, joined):
        (choice,) = reply.choices
        assert (choice.message.role, choice.message.content) == ("assistant", None)
        assert choice.message.audio.transcript == "One. Two, three."
        assert choice.message.audio.id == f"audio_{reply.id.partition('-')[2]}"
        assert choice.finish_reason == "length"
        assert base64.b64decode(choice.message.audio.data) == b"<0 ann ONE. ><1 ann TWO, THREE.>"
    assert whole.choices[0].logprobs == joined.choices[0].logprobs
    assert whole.usage.completion_tokens == len(mesh.encode("One. Two, three."))


def test_a_spoken_reply_can_be_sent_back_as_a_turn(mesh):
    mesh.will_say("Paris.")
    chat = mesh.gateway.openai.chat.completions
    spoken = chat.create(model="smol", messages=HI, **AUDIO).choices[0].message
    for turn in (spoken, {"role": "assistant", "content": "Paris."}):
        chat.create(model="smol", messages=[*HI, turn, *HI])
    assert mesh.scheduler.submits[1].prompt == mesh.scheduler.submits[2].prompt
    by_id = {"role": "assistant", "audio": {"id": spoken.audio.id}}
    reply = mesh.gateway.chat(messages=[*HI, by_id, *HI], **AUDIO)
    assert reply.status_code == 400 and "messages[1] needs its transcript" in reply.text


@pytest.mark.parametrize("audio", [{"id": "audio_1"}, {"transcript": None}, "audio_1"])
def test_a_text_request_needs_the_transcript_of_a_spoken_turn_too(mesh, audio):
    reply = mesh.gateway.chat(messages=[*HI, {"role": "assistant", "audio": audio}, *HI])
    assert reply.status_code == 400 and "messages[1] needs its transcript" in reply.text


def test_reasoning_is_returned_but_not_spoken(mesh):
    mesh.will_say("<think>Let me see.</think>Yes.")
    with mesh.another_gateway(reasoning_parser="deepseek_r1") as gateway:
        gateway.wait_until("/ready", 200)
        message = gateway.chat(**AUDIO).json()["choices"][0]["message"]
        with mesh.chat(gateway) as stream:
            assert heard(stream) == [(0, "YES.")]
    assert (message["reasoning"], message["audio"]["transcript"]) == ("Let me see.", "Yes.")
    assert base64.b64decode(message["audio"]["data"]) == b"<0 ann YES.>"


def test_wav_holds_the_same_samples_on_both_routes(mesh):
    mesh.will_say("Good day")
    reply = mesh.gateway.chat(**AUDIO | {"audio": {"voice": {"id": "bob"}, "format": "wav"}})
    whole = base64.b64decode(reply.json()["choices"][0]["message"]["audio"]["data"])
    streamed = mesh.gateway.openai.audio.speech.create(model="tts-1", voice="bob", input="Good day")
    for data in (whole, streamed.content):
        with wave.open(io.BytesIO(data)) as wav:
            assert wav.getparams()[:3] == (1, 2, 24_000)
            assert wav.readframes(100) == b"<0 bob GOOD DAY>"
    assert len(whole) == 44 + int.from_bytes(whole[40:44], "little")


def test_speech_is_streamed_as_it_is_made(mesh):
    speech = mesh.gateway.openai.audio.speech.with_streaming_response
    with speech.create(model="x", voice="ann", input="Go. Hold.", response_format="pcm") as reply:
        parts = reply.iter_bytes()
        assert next(parts) == b"<0 ann GO. >"
        mesh.go()
        assert b"".join(parts) == b"<1 ann HOLD.>"


def test_a_text_request_never_reaches_a_stage(mesh):
    mesh.will_say("Hello.")
    message = mesh.gateway.chat(modalities=["text"]).json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "Hello."}
    assert mesh.speak("Hi").content == b"<0 ann HI>"  # behind anything that the chat had sent
    assert len(mesh.diary("added")) == len(mesh.diary("forward")) == 1


@pytest.mark.parametrize(
    ("fields", "param", "remedy"),
    [
        ({"audio": {"voice": "anne", "format": "wav"}}, "audio", "such as ann."),
        ({"audio": {"voice": "../x", "format": "wav"}}, "audio", "/v1/audio/voices"),
        ({"audio": {"voice": "ann", "format": "mp3"}}, "audio", "pcm16"),
        ({"audio": {"voice": "ann", "format": "wav"}, "stream": True}, "audio", "not streamed"),
        ({"audio": {"voice": "ann"}}, "audio", "format"),
        ({"audio": None}, "modalities", "give both"),
        ({"modalities": ["text"]}, "audio", "give both"),
        ({"modalities": ["image"]}, "modalities", "image"),
        ({"n": 2}, "n", "n must be 1"),
    ],
)
def test_a_bad_chat_gets_400_and_runs_nothing(mesh, fields, param, remedy):
    reply = mesh.gateway.chat(**AUDIO | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert remedy in reply.json()["error"]["message"]
    assert not mesh.scheduler.submits


@pytest.mark.parametrize(
    "fields",
    [
        *({"voice": "alloy"}, {"input": ""}, {"input": "a" * 4097}, {"speed": 0}, {"speed": 5}),
        *({"response_format": "mp3"}, {"instructions": "Whisper."}, {"stream_format": "sse"}),
    ],
)
def test_bad_speech_gets_400_that_names_the_field(mesh, fields):
    reply = mesh.speak("Hi", **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *fields)


def test_the_voices_are_those_of_the_stages(mesh):
    assert mesh.gateway.http.get("/v1/audio/voices").json() == {"voices": ["ann", "bob"]}


def test_a_server_with_no_pipeline_gives_the_remedy(smollm2_folder, redis_url):
    with running_gateway(smollm2_folder, redis_url) as gateway:
        speech = gateway.http.post("/v1/audio/speech", json={"input": "Hi", "voice": "ann"})
        for reply in (gateway.chat(**AUDIO), speech):
            assert reply.status_code == 400
            assert "[speech]" in reply.text and "--speech-model" in reply.text
        assert gateway.complete(**AUDIO).json()["error"]["code"] == "unsupported_parameter"
        assert gateway.http.get("/v1/audio/voices").json() == {"voices": []}
